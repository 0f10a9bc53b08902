/* One pass of placement: frees what has drained, starts what fits, and tells the other runs. */
#include "base/arithmetic.h"
#include "jobs/supervisor/state.h"

#include <stdio.h>
#include <stdlib.h>

/* Nothing announces a change in another program, so it is looked for, ever more rarely. */
static const double FIRST_PATIENCE = 0.005, MOST_PATIENCE = 0.5, HEALTH_INTERVAL = 5;

typedef struct pass {
    card_set claimed;
    bool is_blocked, waits_for_others, must_look_again;
    char waiting[MESSAGE_SIZE];
} pass;

/* Strictly increasing, so that no two waits are equally old. */
static int64_t timestamp(void)
{
    static int64_t last;
    last = max64(last + 1, (int64_t)(now() * 1e6));
    return last;
}

static int thread_share(const supervisor *s)
{
    if (s->usual.cores)
        return s->usual.cores;
    int64_t at_once =
        min64(min64(s->slots, s->workload), gpu_concurrency(&s->survey.view, &s->usual));
    int64_t share = max64(1, s->survey.view.cores / max64(at_once, 1));
    return (int)min64(share, inherited_count("OMP_NUM_THREADS", share));
}

static void start(supervisor *s, int index, const request *wanted, card_set chosen)
{
    job *j = &s->jobs.items[index];
    const machine_view *view = &s->survey.view;
    for (int i = 0; i < s->attempts.count; i++)
        s->attempts.items[i]->had_company = true;
    attempt *a = add_attempt(s, index);
    a->since = timestamp();
    a->cards = chosen;
    a->portion = wanted->portion;
    a->threads = thread_share(s);
    a->port = free_port(s);
    a->is_measured = chosen && s->options.measures_memory && !s->has_measured && !j->setback;
    a->had_company = view->running > 0;
    a->host_need = j->host_memory;
    for (int i = 0; i < view->card_count; i++)
        if (has_card(chosen, i))
            LIST_ADD(a->seats, (seat){i, others_memory(view, i), s->survey.strangers[i],
                                      room_when_alone(view, i)});
    survey_add(s, a);
    j->claim = 0;
    if (s->asks_first && !j->attempts)
        SEND(&s->owner, STRING("placed"), NUMBER(index));
    else
        launch(s, a);
}

static void publish_claim(supervisor *s, const job *j, int cores)
{
    reservation r = {.is_claim = true, .since = j->since, .cores = cores};
    LIST_ADD(s->ledger.own.reservations, r);
    r.cores = 0;
    for (int i = 0; i < s->cards.list.count; i++) {
        memcpy(r.card, s->cards.list.items[i].uuid, sizeof r.card);
        if (has_card(j->claim, i))
            LIST_ADD(s->ledger.own.reservations, r);
    }
}

static void refuse(supervisor *s, int index, const char *reason)
{
    job_end end = bare_end("failed", reason);
    if (place(&s->survey.view, &s->usual, 0).verdict == PLACE_NEVER)
        halt(s, COVEY_SYSTEM, "no job can start any more: %s", reason);
    else
        finish_job(s, index, &end, NO_BYTES, NO_BYTES);
}

/* False if the job still waits. */
static bool consider(supervisor *s, pass *p, int index)
{
    job *j = &s->jobs.items[index];
    if (j->state != JOB_QUEUED)
        return true;
    if (p->is_blocked || s->is_stopping)
        return false;
    if (s->survey.view.running >= s->slots) {
        p->is_blocked = true;
        if (!*p->waiting)
            snprintf(p->waiting, sizeof p->waiting, "a running job to end (%d at once)", s->slots);
        return false;
    }
    j->since = j->since ? j->since : timestamp();
    request wanted = s->usual;
    if (j->portion.memory || j->portion.per_gpu)
        wanted.portion = j->portion;
    wanted.host_memory = max64(wanted.host_memory, j->host_memory);
    machine_view view = view_for(s, j);
    view.claimed |= p->claimed;
    decision d = place(&view, &wanted, j->claim);
    if (d.verdict == PLACE_START) {
        start(s, index, &wanted, d.cards);
    } else if (d.verdict == PLACE_NEVER) {
        refuse(s, index, d.reason);
    } else {
        j->claim = d.cards;
        publish_claim(s, j, d.blocks_all ? wanted.cores : 0);
        p->claimed |= d.cards;
        p->is_blocked = d.blocks_all;
        p->must_look_again |= d.depends_on_others;
        if (!*p->waiting) {
            memcpy(p->waiting, d.reason, sizeof p->waiting);
            p->waits_for_others = d.depends_on_others;
        }
    }
    return d.verdict != PLACE_WAIT;
}

static void place_jobs(supervisor *s, pass *p)
{
    for (int i = 0; i < s->again.count;) {
        if (consider(s, p, s->again.items[i]))
            LIST_REMOVE(s->again, i);
        else
            i++;
    }
    while (has_fresh_job(s) && consider(s, p, s->next_fresh))
        s->next_fresh++;
}

/* Gives whether any seat became free. */
static bool free_drained_seats(supervisor *s)
{
    LIST(attempt *) drained = {0};
    for (int i = 0; i < s->attempts.count; i++)
        if (s->attempts.items[i]->phase == DRAINING && has_drained(s, s->attempts.items[i]))
            LIST_ADD(drained, s->attempts.items[i]);
    for (int i = 0; i < drained.count; i++)
        drained.items[i]->seats.count = 0;
    free(drained.items);
    return drained.count > 0;
}

static void drop_ended(supervisor *s)
{
    for (int i = s->attempts.count - 1; i >= 0; i--) {
        attempt *a = s->attempts.items[i];
        if (a->phase == DRAINING && !a->seats.count) {
            free_attempt(a);
            LIST_REMOVE(s->attempts, i);
        }
    }
}

static void tend_attempts(supervisor *s)
{
    for (int i = 0; i < s->attempts.count; i++) {
        attempt *a = s->attempts.items[i];
        for (int j = 0; j < a->seats.count; j++)
            if (s->cards.list.items[a->seats.items[j].card].is_lost && a->phase == RUNNING)
                stop_attempt(s, a, CARD_LOST, 0);
        if (a->phase == RUNNING)
            learn_gpu_need(s, a, a->has_reported);
    }
}

void announce_wait(supervisor *s, const char *reason, bool is_for_others)
{
    if (equal(reason, s->waiting))
        return;
    snprintf(s->waiting, sizeof s->waiting, "%s", reason);
    store_waiting(&s->store, s->waiting);
    SEND(&s->owner, STRING("waiting"), STRING(s->waiting), NUMBER(is_for_others));
}

static void plan_next_pass(supervisor *s, bool must_look_again)
{
    for (int i = 0; i < s->attempts.count; i++)
        must_look_again |=
            s->attempts.items[i]->phase == DRAINING || s->attempts.items[i]->is_measured;
    s->patience = fmin(fmax(s->patience * 1.5, FIRST_PATIENCE), MOST_PATIENCE);
    if (must_look_again)
        s->schedule_at = fmin(s->schedule_at, now() + s->patience);
    else if (s->usual.gpus && s->attempts.count)
        s->schedule_at = fmin(s->schedule_at, now() + HEALTH_INTERVAL);
}

void schedule(supervisor *s)
{
    pass p = {0};
    s->schedule_at = NEVER;
    drop_ended(s);
    if (s->role == HEAD) {
        tend_nodes(s);
        return;
    }
    if (ledger_lock(&s->ledger)) {
        survey_machine(s);
        if (free_drained_seats(s)) {
            drop_ended(s);
            survey_machine(s);
        }
        tend_attempts(s);
        s->ledger.own.reservations.count = 0;
        place_jobs(s, &p);
        list_reservations(s);
        if (ledger_unlock(&s->ledger) && !s->warned_of_ledger) {
            s->warned_of_ledger = true;
            tell_owner(s, "other covey runs cannot see this one: %s", covey_last_error());
        }
    } else {
        p = (pass){.waits_for_others = true,
                   .must_look_again = true,
                   .waiting = "another covey run, which may be suspended"};
    }
    announce_wait(s, p.waiting, p.waits_for_others);
    plan_next_pass(s, p.must_look_again);
}
