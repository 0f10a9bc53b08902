/* A job's place in the population, as it starts, resumes and ends. */
#include "base/arithmetic.h"
#include "jobs/supervisor/state.h"

#include <unistd.h>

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
    return state && !access(state_path(s, (published){index, state}).string, F_OK) ? state : 0;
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

/* Restores the job's scores and states from the record. Returns the step of its latest state, or
 * zeros. */
static stored_step restore_member(supervisor *s, int index)
{
    job *j = &s->jobs.items[index];
    covey_board *board = s->population.board;
    SCOPED stored_steps steps = {0};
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
    return latest;
}

void open_population(supervisor *s)
{
    population *p = &s->population;
    if (s->options.policy.kind &&
        covey_board_create(&p->board, &s->options.policy, s->jobs.count, (uint64_t)s->store.seed))
        halt(s, COVEY_NO_MEMORY, "%s", covey_last_error());
    bool has_files = has_states(s);
    for (int index = 0; index < s->jobs.count && (has_files || p->board); index++) {
        const job *j = &s->jobs.items[index];
        if (j->attempts)
            restore_member(s, index);
        if (j->attempts && has_files)
            release_all_states(s, index);
        mark(s, index, j->state == JOB_OVER ? COVEY_HAS_FINISHED : COVEY_WAITS);
    }
    prune_states(s);
}

static void rewind_to(supervisor *s, attempt *a, int64_t steps, int64_t reports)
{
    store_rewind(&s->store, job_of(s, a)->id, steps, reports);
    restore_member(s, a->index);
    prune_states(s);
    a->steps = steps;
    a->reports = reports;
    job_of(s, a)->standing_reports = 0;
    a->may_resume = false;
}

void discard_earlier_reports(supervisor *s, attempt *a)
{
    if (a->may_resume)
        rewind_to(s, a, 0, 0);
}

void start_member(supervisor *s, attempt *a)
{
    mark(s, a->index, COVEY_RUNS);
    a->may_resume = job_of(s, a)->attempts > 0;
    if (!job_of(s, a)->latest_state) {
        discard_earlier_reports(s, a);
        forget_position(s, a->index);
    }
}

static void send_standing_reports(supervisor *s, const attempt *a)
{
    SCOPED text reports = {0};
    store_read_reports(&reports, &s->store, job_of(s, a)->id);
    SEND(&s->owner, STRING("resumed"), NUMBER(a->index), BYTES(field_of(&reports)));
}

void stop_member(supervisor *s, const attempt *a)
{
    if (store_end_at_last_step(&s->store, job_of(s, a)->id, a->reports))
        send_standing_reports(s, a);
}

void revise_copy(supervisor *s, const attempt *a, field message)
{
    const char *values = take_string(&message);
    store_revise_copy(&s->store, job_of(s, a)->id, values);
    store_config(&s->store, job_of(s, a)->id, take_string(&message));
    restore_member(s, a->index);
    prune_states(s);
}

covey_status resume_member(text *answer, supervisor *s, attempt *a)
{
    if (a->has_reported)
        return FAIL(COVEY_INVALID, "a job can resume only before its first report");
    stored_step latest = restore_member(s, a->index);
    int64_t reports = max64(latest.report + 1, job_of(s, a)->standing_reports);
    rewind_to(s, a, latest.step, latest.step ? reports : 0);
    send_standing_reports(s, a);
    /* The job may have been killed after a losing score, before the policy stopped it. */
    covey_verdict verdict = {0};
    if (s->population.board && s->options.policy.kind != COVEY_PBT)
        covey_board_judge(&verdict, s->population.board, a->index);
    a->is_outdone = verdict.action == COVEY_STOP;
    PACK(answer, NUMBER(a->steps), NUMBER(a->is_outdone), NUMBER(a->reports));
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
        discard_earlier_reports(s, a);
        replace_state(s, a->index, &job_of(s, a)->best_state, 0);
        forget_position(s, a->index);
        keep_for_a_while(s, a->index);
        s->population.finished++;
    } else {
        release_all_states(s, a->index); /* it may have died while it wrote one */
    }
    prune_states(s);
}

static void mention_nan_scores(supervisor *s)
{
    const char *ranked = s->population.board ? s->options.ranked_metric : "";
    SCOPED text names = {0};
    store_read_nan_metrics(&names, &s->store, ranked);
    for (field rest = field_of(&names); rest.length;) {
        const char *name = take_string(&rest);
        tell_owner(s, "every job's last %.80s is NaN%s", name,
                   equal(name, ranked) ? ", which the policy cannot rank" : "");
    }
}

void close_population(supervisor *s)
{
    population *p = &s->population;
    if (s->is_going && s->role != BRANCH)
        mention_nan_scores(s);
    if (s->is_going && s->options.policy.kind == COVEY_PBT) {
        SCOPED text copies = {0};
        store_read_lineage(&copies, &s->store);
        SEND(&s->owner, STRING("lineage"), BYTES(field_of(&copies)));
    }
    bool is_complete = p->finished == s->jobs.count && !s->is_unsaved && !s->halt_status;
    if (s->is_going && (is_complete || p->is_ephemeral) && has_states(s))
        delete_all_states(s);
}
