/* Turns the cards' readings, this run's attempts and the ledger into what placement sees. */
#include "base/arithmetic.h"
#include "jobs/supervisor/state.h"

#include <stdio.h>
#include <stdlib.h>

static int card_named(const supervisor *s, const char *uuid)
{
    for (int i = 0; *uuid && i < s->cards.list.count; i++)
        if (equal(s->cards.list.items[i].uuid, uuid))
            return i;
    return -1;
}

static bool competes(const supervisor *s, const ledger_run *run)
{
    return equal(run->scope, s->ledger.own.scope);
}

static bool knows_use(const supervisor *s, int which)
{
    return s->survey.pids_match && s->cards.list.items[which].knows_users;
}

static void add_holding(survey *v, holding h)
{
    LIST_ADD(v->holdings, h);
    v->view.holdings = v->holdings.items;
    v->view.holding_count = v->holdings.count;
}

static holding holding_of(const supervisor *s, const attempt *a, const seat *on)
{
    /* Memory that is late belongs to no process, but is not another program's. */
    int64_t used = knows_use(s, on->card) && a->phase != DRAINING ? 0 : UNKNOWN;
    return (holding){on->card, a->portion, used, on->others, a->since, .is_ours = true};
}

void survey_add(supervisor *s, const attempt *a)
{
    for (int i = 0; i < a->seats.count; i++)
        add_holding(&s->survey, holding_of(s, a, &a->seats.items[i]));
    if (a->phase == DRAINING)
        return;
    s->survey.view.running++;
    s->survey.view.cores_ours += s->usual.cores;
    s->survey.view.host_free -= host_memory_owed(a, s->usual.host_memory);
}

/* `keepers` has one for each holding: 0 where it cannot be seen. */
static void add_other_run(supervisor *s, pids *keepers, const ledger_run *run)
{
    machine_view *view = &s->survey.view;
    bool is_visible = run->pid_namespace == s->ledger.own.pid_namespace;
    for (int i = 0; i < run->reservations.count; i++) {
        const reservation *r = &run->reservations.items[i];
        int which = card_named(s, r->card);
        if (r->is_claim)
            continue;
        view->host_free -= r->host_owed;
        view->cores_others += run->core_set == s->ledger.own.core_set ? r->cores : 0;
        if (which < 0)
            continue;
        int64_t used = is_visible && r->keeper && knows_use(s, which) ? 0 : UNKNOWN;
        add_holding(&s->survey, (holding){which, r->portion, used, r->others, r->since, false});
        LIST_ADD(*keepers, is_visible ? r->keeper : 0);
    }
}

static void attribute(supervisor *s, const pids *keepers, int which, card_user user)
{
    survey *v = &s->survey;
    pids lineage = {0};
    process_lineage(&lineage, user.pid);
    int found = 0;
    while (found < keepers->count &&
           !(v->holdings.items[found].card == which && is_among(&lineage, keepers->items[found])))
        found++;
    free(lineage.items);
    if (found < keepers->count) {
        v->pids_match = true;
        if (v->holdings.items[found].used != UNKNOWN)
            v->holdings.items[found].used += user.bytes;
    } else if (v->pids_match && process_is_alive(user.pid)) {
        v->strangers[which] += user.bytes;
    }
    if (user.pid == s->owner_pid)
        v->view.cards[which].callers += user.bytes;
}

/* This run's holdings come first, in the order of its attempts. */
static void measure_attempts(supervisor *s)
{
    for (int i = 0, next = 0; i < s->attempts.count; i++) {
        attempt *a = s->attempts.items[i];
        for (int j = 0; j < a->seats.count; j++) {
            const holding *h = &s->survey.holdings.items[next++];
            const card_state *state = &s->survey.view.cards[h->card];
            /* Where NVML does not list a lone job, the card's growth stands in for it. */
            bool is_unlisted = h->used <= 0 && a->portion.per_gpu == 1 && state->free != UNKNOWN;
            if (a->phase == RUNNING)
                note_gpu_use(a, is_unlisted ? state->total - state->free - h->others : h->used);
        }
    }
}

static void read_cards(supervisor *s)
{
    card_set known_lost = 0;
    for (int i = 0; i < s->survey.view.card_count; i++)
        known_lost |= s->cards.list.items[i].is_lost ? only_card(i) : 0;
    cards_read(&s->cards);
    s->survey.view.card_count = s->cards.list.count;
    for (int i = 0; i < s->cards.list.count; i++) {
        s->survey.view.cards[i] = s->cards.list.items[i].state;
        if (s->survey.budget) {
            s->survey.view.cards[i].total = s->survey.budget;
            s->survey.view.cards[i].free = UNKNOWN;
        }
        s->survey.strangers[i] = 0;
        if (s->cards.list.items[i].is_lost && !has_card(known_lost, i))
            tell_owner(s, "GPU %d is set aside: %s", i, s->cards.list.items[i].trouble);
    }
}

void survey_machine(supervisor *s)
{
    survey *v = &s->survey;
    read_cards(s);
    v->holdings.count = v->view.holding_count = 0;
    v->view.running = v->view.cores_ours = v->view.cores_others = 0;
    v->view.host_free = covey_available_memory();
    s->usual.host_memory = expected_host_memory(s);
    pids keepers = {0};
    for (int i = 0; i < s->attempts.count; i++) {
        const attempt *a = s->attempts.items[i];
        survey_add(s, a);
        while (keepers.count < v->holdings.count)
            LIST_ADD(keepers, a->keeper ? a->keeper->pid : 0);
    }
    for (int i = 0; i < s->ledger.others.count; i++)
        if (competes(s, &s->ledger.others.items[i]))
            add_other_run(s, &keepers, &s->ledger.others.items[i]);
    for (int i = 0; i < s->cards.list.count; i++) {
        const card *c = &s->cards.list.items[i];
        for (int user = 0; c->knows_users && user < c->users.count; user++)
            attribute(s, &keepers, i, c->users.items[user]);
    }
    free(keepers.items);
    measure_attempts(s);
}

machine_view view_for(const supervisor *s, const job *waiting)
{
    machine_view view = s->survey.view;
    for (int i = 0; i < view.card_count; i++)
        view.cards[i].is_usable &= !has_card(waiting->shunned, i);
    for (int i = 0; i < s->ledger.others.count; i++) {
        const ledger_run *run = &s->ledger.others.items[i];
        for (int j = 0; competes(s, run) && j < run->reservations.count; j++) {
            const reservation *r = &run->reservations.items[j];
            if (!r->is_claim || r->since >= waiting->since)
                continue;
            int which = card_named(s, r->card);
            view.claimed |= which < 0 ? 0 : only_card(which);
            view.cores_others += run->core_set == s->ledger.own.core_set ? r->cores : 0;
        }
    }
    return view;
}

bool has_drained(supervisor *s, const attempt *a)
{
    /* Without any that drain, whose reservations would hide each other's late memory. */
    LIST(holding) rest = {0};
    int next = 0;
    for (int i = 0; i < s->attempts.count; i++)
        for (int j = 0; j < s->attempts.items[i]->seats.count; j++, next++)
            if (s->attempts.items[i]->phase != DRAINING)
                LIST_ADD(rest, s->survey.holdings.items[next]);
    for (; next < s->survey.holdings.count; next++)
        LIST_ADD(rest, s->survey.holdings.items[next]);
    machine_view view = s->survey.view;
    view.holdings = rest.items;
    view.holding_count = rest.count;
    bool is_back = true;
    for (int i = 0; i < a->seats.count; i++) {
        const seat *on = &a->seats.items[i];
        holding ended = holding_of(s, a, on);
        /* What other programs have taken or freed meanwhile is not this job's. */
        ended.others += s->survey.strangers[on->card] - on->strangers;
        is_back &= memory_is_back(&view, &ended);
    }
    free(rest.items);
    return is_back;
}

void list_reservations(supervisor *s)
{
    for (int i = 0; i < s->attempts.count; i++) {
        const attempt *a = s->attempts.items[i];
        if (a->phase != DRAINING)
            LIST_ADD(s->ledger.own.reservations,
                     (reservation){.cores = s->usual.cores,
                                   .port = a->port,
                                   .host_owed = host_memory_owed(a, s->usual.host_memory)});
        for (int j = 0; j < a->seats.count; j++) {
            const seat *on = &a->seats.items[j];
            reservation r = {.portion = a->portion,
                             .others = on->others,
                             .since = a->since,
                             .keeper = a->keeper ? a->keeper->pid : 0};
            memcpy(r.card, s->cards.list.items[on->card].uuid, sizeof r.card);
            LIST_ADD(s->ledger.own.reservations, r);
        }
    }
}
