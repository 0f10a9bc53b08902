/* A job's place in the population, as it starts, resumes and ends. */
#include "jobs/run/standings.h"
#include "jobs/supervisor/state.h"

#include <stdlib.h>

static void mark(supervisor *s, int index, covey_activity activity)
{
    if (s->population.board)
        board_mark(s->population.board, index, activity);
}

void prune_states(supervisor *s)
{
    if (s->population.board)
        covey_board_prune(s->population.board, release_state, s);
}

void post_score(supervisor *s, int index, double score, int64_t state)
{
    if (covey_board_post(s->population.board, index, score, state))
        halt(s, COVEY_NO_MEMORY, "%s", covey_last_error());
}

static int64_t if_present(const supervisor *s, int index, int64_t state)
{
    return state_exists(s, (published){index, state}) ? state : 0;
}

static void post_again(supervisor *s, int index, const stored_step *step)
{
    int64_t state = if_present(s, index, step->state);
    post_score(s, index, step->score, state);
    if (step->copied_age)
        board_adopt(s->population.board, index, step->copied_age);
    covey_verdict verdict = {0};
    if (s->options.policy.kind == COVEY_EARLY_STOPPING)
        covey_board_judge(&verdict, s->population.board, index);
    if (verdict.action == COVEY_KEEP_AS_BEST)
        replace_state(s, index, &s->jobs.items[index].best_state, state);
}

/* Makes the job's standing what the record says. Gives the step of its latest state, or zeros. */
static stored_step recall(supervisor *s, int index)
{
    job *j = &s->jobs.items[index];
    covey_board *board = s->population.board;
    stored_steps steps = {0};
    stored_step latest = {0};
    store_read_steps(&steps, &s->store, j->id);
    replace_state(s, index, &j->latest_state, 0);
    replace_state(s, index, &j->best_state, 0);
    if (board)
        board_forget(board, index);
    for (int i = 0; board && i < steps.count; i++)
        post_again(s, index, &steps.items[i]);
    if (board)
        board_settle(board, index);
    for (int i = steps.count - 1; i >= 0 && !j->latest_state; i--) {
        const stored_step *step = &steps.items[i];
        j->latest_state = if_present(s, index, step->copied_age ? step->copied_state : step->state);
        latest = j->latest_state ? *step : latest;
    }
    free(steps.items);
    return latest;
}

void gather_population(supervisor *s)
{
    population *p = &s->population;
    if (s->options.policy.kind &&
        covey_board_create(&p->board, &s->options.policy, s->jobs.count, (uint64_t)s->store.seed))
        halt(s, COVEY_NO_MEMORY, "%s", covey_last_error());
    bool has_files = has_states(s);
    for (int index = 0; index < s->jobs.count && (has_files || p->board); index++) {
        const job *j = &s->jobs.items[index];
        if (j->attempts)
            recall(s, index);
        if (j->attempts && has_files)
            release_all_states(s, index);
        mark(s, index, j->state == JOB_OVER ? COVEY_HAS_FINISHED : COVEY_WAITS);
    }
    prune_states(s);
}

static void rewind_to(supervisor *s, attempt *a, int64_t steps, int64_t reports)
{
    store_rewind(&s->store, job_of(s, a)->id, steps, reports);
    recall(s, a->index);
    prune_states(s);
    a->steps = steps;
    a->reports = reports;
    a->may_resume = false;
}

void start_afresh(supervisor *s, attempt *a)
{
    if (a->may_resume)
        rewind_to(s, a, 0, 0);
}

void start_member(supervisor *s, attempt *a)
{
    mark(s, a->index, COVEY_RUNS);
    a->may_resume = job_of(s, a)->attempts > 0;
    if (!job_of(s, a)->latest_state)
        start_afresh(s, a);
}

covey_status resume_member(text *answer, supervisor *s, attempt *a)
{
    if (a->has_reported)
        return FAIL(COVEY_INVALID, "a job can resume only before its first report");
    stored_step latest = recall(s, a->index);
    rewind_to(s, a, latest.step, latest.step ? latest.report + 1 : 0);
    text reports = {0};
    store_read_reports(&reports, &s->store, job_of(s, a)->id);
    SEND(&s->owner, STRING("resumed"), NUMBER(a->index), BYTES(field_of(&reports)));
    text_free(&reports);
    PACK(answer, NUMBER(a->steps), NUMBER(a->reports));
    return COVEY_OK;
}

/* Where no job looks at the others, a long run must not pile up the states of all that ended. */
static void keep_for_a_while(supervisor *s, int index)
{
    population *p = &s->population;
    if (p->is_board_read || !s->jobs.items[index].latest_state)
        return;
    LIST_ADD(p->recently_finished, index);
    if (p->recently_finished.count <= RECENT_JOBS)
        return;
    int oldest = p->recently_finished.items[0];
    replace_state(s, oldest, &s->jobs.items[oldest].latest_state, 0);
    LIST_REMOVE(p->recently_finished, 0);
}

void end_member(supervisor *s, attempt *a, bool has_finished)
{
    mark(s, a->index, has_finished ? COVEY_HAS_FINISHED : COVEY_WAITS);
    if (has_finished) {
        start_afresh(s, a);
        replace_state(s, a->index, &job_of(s, a)->best_state, 0);
        keep_for_a_while(s, a->index);
        s->population.finished++;
    } else {
        release_all_states(s, a->index); /* it may have died while it wrote one */
    }
    prune_states(s);
}

void disband_population(supervisor *s)
{
    population *p = &s->population;
    if (s->is_going && s->options.policy.kind == COVEY_PBT) {
        text copies = {0};
        store_read_lineage(&copies, &s->store);
        SEND(&s->owner, STRING("lineage"), BYTES(field_of(&copies)));
        text_free(&copies);
    }
    bool is_complete = p->finished == s->jobs.count && !s->is_unsaved && !s->halt_status;
    if (s->is_going && (is_complete || p->is_throwaway) && has_states(s))
        delete_all_states(s);
    covey_board_destroy(p->board);
    free(p->released.items);
    free(p->recently_finished.items);
    text_free(&p->layout);
    strings_free(&p->notices);
}
