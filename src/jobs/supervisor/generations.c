/* Synchronous PBT. A member that has ended a generation waits for its verdict until all have ended
 * it. If another member needs its place meanwhile, it is paused: it exits, and later goes on from
 * its saved state. */
#include "jobs/supervisor/state.h"

#include <unistd.h>

static const char PAUSED[] = "paused";

bool follows_pause(const job *j)
{
    return j->retry_reason && equal(j->retry_reason, PAUSED);
}

void begin_wait(attempt *a)
{
    a->is_waiting = true;
    a->time_left = NEVER;
    if (a->stopped || a->outcome.kind)
        return;
    a->time_left = a->deadline - now();
    a->deadline = NEVER;
}

void end_wait(attempt *a)
{
    if (a->is_waiting && !a->stopped)
        a->deadline = fmin(a->deadline, now() + a->time_left);
    a->is_waiting = false;
}

covey_status await_verdict(supervisor *s, attempt *a, const char *config)
{
    if (a->is_waiting || !s->options.policy.is_synchronous)
        return FAIL(COVEY_INVALID, "under PBT, only one process of a job may report");
    if (*config)
        store_config(&s->store, job_of(s, a)->id, config);
    begin_wait(a);
    schedule_now(s);
    return COVEY_OK;
}

static bool awaits_verdict(const attempt *a)
{
    return a->is_waiting && a->phase == RUNNING && !a->stopped;
}

static void send_verdict(supervisor *s, attempt *a)
{
    SCOPED text answer = {0};
    PACK(&answer, STRING("ok"));
    if (a->must_pause)
        PACK(&answer, STRING("pause"));
    else if (a->offer.action == COVEY_COPY)
        offer_copy(&answer, s, a);
    end_wait(a);
    if (a->node)
        SEND(&a->node->channel, STRING("answer"), NUMBER(a->place), NUMBER(a->ticket),
             BYTES(field_of(&answer)));
    else
        answer_client(s, a->ticket, field_of(&answer));
}

/* A job that is ahead would start only to wait. */
static void hold_back(supervisor *s, int generation)
{
    s->population.held_back = 0;
    for (int index = 0; index < s->jobs.count; index++) {
        job *j = &s->jobs.items[index];
        bool is_ahead = board_rungs_of(s->population.board, index) > generation;
        if (j->state == JOB_QUEUED && is_ahead)
            j->state = JOB_HELD_BACK;
        else if (j->state == JOB_HELD_BACK && !is_ahead)
            enqueue_job(s, index);
        s->population.held_back += j->state == JOB_HELD_BACK;
    }
}

void advance_generation(supervisor *s)
{
    covey_board *board = s->population.board;
    /* The members that a stop interrupts are missing only until the run is resumed. */
    if (!board || !s->options.policy.is_synchronous || s->is_stopping)
        return;
    for (int index = 0; index < s->jobs.count; index++)
        if (s->jobs.items[index].state == JOB_OVER)
            board_mark(board, index, COVEY_HAS_FINISHED);
    int generation = board_full_rungs(board);
    hold_back(s, generation);
    for (int i = 0; i < s->attempts.count; i++) {
        attempt *a = s->attempts.items[i];
        if (awaits_verdict(a) && board_rungs_of(board, a->index) <= generation) {
            covey_board_judge(&a->offer, board, a->index);
            send_verdict(s, a);
        }
    }
    prune_states(s);
}

static void mention_lack_of_places(supervisor *s)
{
    population *p = &s->population;
    int running = 0;
    bool has_score = false;
    for (int i = 0; i < s->attempts.count; i++) {
        running += s->attempts.items[i]->phase != DRAINING;
        has_score |= s->attempts.items[i]->steps > 0;
    }
    if (p->warned_of_places || !has_score || s->next_new_job == s->jobs.count ||
        running >= s->unfinished)
        return;
    p->warned_of_places = true;
    tell_owner(s,
               "PBT has room for only %d of its %d members at once, and cannot improve those that "
               "have finished; with synchronous=True they take turns",
               running, s->unfinished);
}

static bool is_leaving(const attempt *a)
{
    return a->phase == DRAINING || a->phase == UNCONFIRMED || a->must_pause || a->stopped ||
           a->outcome.kind;
}

void pause_for_others(supervisor *s)
{
    if (!s->population.board || s->options.policy.kind != COVEY_PBT || s->is_stopping)
        return;
    if (!s->options.policy.is_synchronous) {
        mention_lack_of_places(s);
        return;
    }
    int needed = 0;
    for (int index = 0; index < s->jobs.count; index++)
        needed += s->jobs.items[index].state == JOB_QUEUED;
    for (int i = 0; i < s->attempts.count; i++)
        needed -= is_leaving(s->attempts.items[i]);
    for (int i = 0; i < s->attempts.count && needed > 0; i++) {
        attempt *a = s->attempts.items[i];
        if (awaits_verdict(a)) {
            a->must_pause = true;
            send_verdict(s, a);
            needed--;
        }
    }
}

void take_pause(supervisor *s, attempt *a, field message)
{
    bool keeps_reports = take_number(&message);
    keep_position(s, a->index, take_field(&message));
    job_of(s, a)->standing_reports = keeps_reports ? a->reports : 0;
    if (!a->has_paused && !a->stopped)
        a->deadline = now() + TIME_TO_UNWIND;
    a->has_paused = true;
}

void end_as_paused(job_end *end, text *message, supervisor *s, const attempt *a)
{
    /* What it returned as it unwound is no result. */
    unlink(folder_job_path(s->folder, JOB_RESULT, job_of(s, a)->id).string);
    bool goes_on = a->stopped != CANCELLED && !s->is_stopping;
    *end = BARE_END(goes_on ? "queued" : a->stopped == CANCELLED ? "cancelled" : "interrupted", "");
    text_add_string(message, goes_on ? PAUSED : end->state);
}
