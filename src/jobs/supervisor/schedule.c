/* One pass of placement: releases ended jobs' GPUs, starts the jobs that fit, and updates the
 * ledger. */
#include "base/arithmetic.h"
#include "jobs/supervisor/state.h"

#include <stdio.h>

/* No event signals a change in another program, so poll for it, with a growing interval. */
static const double FIRST_POLL_INTERVAL = 0.005, MAX_POLL_INTERVAL = 0.5, HEALTH_INTERVAL = 5;

typedef struct pass {
    gpu_set claimed;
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
    if (s->default_request.cores)
        return s->default_request.cores;
    int64_t at_once = min64(min64(s->slots, s->workload),
                            gpu_concurrency(&s->machine_state.view, &s->default_request));
    int64_t share = max64(1, s->machine_state.view.cores / max64(at_once, 1));
    return (int)min64(share, inherited_count("OMP_NUM_THREADS", share));
}

static void start(supervisor *s, int index, const request *wanted, gpu_set chosen)
{
    job *j = &s->jobs.items[index];
    const machine_view *view = &s->machine_state.view;
    for (int i = 0; i < s->attempts.count; i++)
        s->attempts.items[i]->shared_machine = true;
    attempt *a = add_attempt(s, index);
    a->since = timestamp();
    a->gpus = chosen;
    a->portion = wanted->portion;
    a->threads = thread_share(s);
    a->port = free_port(s);
    a->is_measured = chosen && s->options.measures_memory && !s->has_measured && !j->retry_reason;
    a->shared_machine = view->running > 0;
    a->host_need = j->host_memory;
    for (int i = 0; i < view->gpu_count; i++)
        if (has_gpu(chosen, i))
            LIST_ADD(a->gpu_slots,
                     (gpu_slot){i, others_memory(view, i), s->machine_state.foreign_memory[i],
                                room_when_alone(view, i)});
    count_attempt(s, a);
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
    for (int i = 0; i < s->gpus.list.count; i++) {
        memcpy(r.gpu, s->gpus.list.items[i].uuid, sizeof r.gpu);
        if (has_gpu(j->claim, i))
            LIST_ADD(s->ledger.own.reservations, r);
    }
}

static void refuse(supervisor *s, int index, const char *reason)
{
    if (place(&s->machine_state.view, &s->default_request, 0).verdict == PLACE_NEVER)
        halt(s, COVEY_SYSTEM, "no job can start any more: %s", reason);
    else
        finish_job(s, index, &BARE_END("failed", reason), NO_BYTES, NO_BYTES);
}

/* False if the job still waits. */
static bool consider(supervisor *s, pass *p, int index)
{
    job *j = &s->jobs.items[index];
    if (j->state != JOB_QUEUED)
        return true;
    if (p->is_blocked || s->is_stopping)
        return false;
    if (s->machine_state.view.running >= s->slots) {
        p->is_blocked = true;
        if (!*p->waiting)
            snprintf(p->waiting, sizeof p->waiting, "a running job to end (%d at once)", s->slots);
        return false;
    }
    j->since = j->since ? j->since : timestamp();
    request wanted = s->default_request;
    if (j->portion.memory || j->portion.per_gpu)
        wanted.portion = j->portion;
    wanted.host_memory = max64(wanted.host_memory, j->host_memory);
    machine_view view = view_for(s, j);
    view.claimed |= p->claimed;
    wanted.portion = reachable_portion(&view, &wanted, s->options.gpu_memory);
    decision d = place(&view, &wanted, j->claim);
    if (d.verdict == PLACE_START) {
        start(s, index, &wanted, d.gpus);
    } else if (d.verdict == PLACE_NEVER) {
        refuse(s, index, d.reason);
    } else {
        j->claim = d.gpus;
        publish_claim(s, j, d.blocks_all ? wanted.cores : 0);
        p->claimed |= d.gpus;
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
    for (int i = 0; i < s->retry_queue.count;) {
        if (consider(s, p, s->retry_queue.items[i]))
            LIST_REMOVE(s->retry_queue, i);
        else
            i++;
    }
    while (has_new_job(s) && consider(s, p, s->next_new_job))
        s->next_new_job++;
}

/* Returns whether any GPU slot became free. */
static bool free_drained_slots(supervisor *s)
{
    SCOPED LIST(attempt *) drained = {0};
    for (int i = 0; i < s->attempts.count; i++)
        if (s->attempts.items[i]->phase == DRAINING && has_drained(s, s->attempts.items[i]))
            LIST_ADD(drained, s->attempts.items[i]);
    for (int i = 0; i < drained.count; i++)
        drained.items[i]->gpu_slots.count = 0;
    return drained.count > 0;
}

static void drop_ended(supervisor *s)
{
    for (int i = s->attempts.count - 1; i >= 0; i--) {
        attempt *a = s->attempts.items[i];
        if (a->phase == DRAINING && !a->gpu_slots.count) {
            free_attempt(a);
            LIST_REMOVE(s->attempts, i);
        }
    }
}

static void update_attempts(supervisor *s)
{
    for (int i = 0; i < s->attempts.count; i++) {
        attempt *a = s->attempts.items[i];
        for (int j = 0; j < a->gpu_slots.count; j++)
            if (s->gpus.list.items[a->gpu_slots.items[j].gpu].is_lost && a->phase == RUNNING)
                stop_attempt(s, a, GPU_LOST, 0);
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
    s->poll_interval = fmin(fmax(s->poll_interval * 1.5, FIRST_POLL_INTERVAL), MAX_POLL_INTERVAL);
    if (must_look_again)
        s->schedule_at = fmin(s->schedule_at, now() + s->poll_interval);
    else if (s->default_request.gpus && s->attempts.count)
        s->schedule_at = fmin(s->schedule_at, now() + HEALTH_INTERVAL);
}

void schedule(supervisor *s)
{
    pass p = {0};
    s->schedule_at = NEVER;
    drop_ended(s);
    advance_generation(s);
    if (s->role == HEAD) {
        update_nodes(s);
        pause_for_others(s);
        return;
    }
    if (ledger_lock(&s->ledger)) {
        read_machine_state(s);
        if (free_drained_slots(s)) {
            drop_ended(s);
            read_machine_state(s);
        }
        update_attempts(s);
        s->ledger.own.reservations.count = 0;
        place_jobs(s, &p);
        pause_for_others(s);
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
