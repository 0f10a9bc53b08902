/* Records a job's reports, and carries out what the run's policy makes of them. */
#include "jobs/supervisor/state.h"
#include "support/json.h"

/* The fewest seconds that a command gets to finish after a losing score. */
static const double TIME_TO_FINISH = 10;

static covey_status check_metric(const supervisor *s, const attempt *a, field metrics)
{
    const char *wanted = s->options.ranked_metric,
               *value = packed_value(metrics, wanted, strlen(wanted));
    bool is_number = true;
    if (value)
        json_single_number(value, &is_number);
    if (!is_number)
        return FAIL(COVEY_INVALID, "the policy's metric %.80s must be one number, not %.80s",
                    wanted, value);
    if (value || a->steps || s->metric_rules.length)
        return COVEY_OK;
    SCOPED text names = {0};
    for (; metrics.length; take_field(&metrics))
        text_format(&names, "%s%s", names.length ? ", " : "", take_string(&metrics));
    return FAIL(COVEY_INVALID,
                "the policy's metric is \"%.60s\", but the first report has only: %.180s", wanted,
                text_string(&names));
}

/* `state` is 0 if the job published none. A losing score may be the job's last, so it only marks
 * the job as outdone. The job is stopped if it reports again. */
static covey_action judge(supervisor *s, attempt *a, field metrics, int64_t state)
{
    covey_board *board = s->population.board;
    const char *ranked = s->options.ranked_metric;
    const char *value = board ? packed_value(metrics, ranked, strlen(ranked)) : "";
    job *j = job_of(s, a);
    if (!value || a->is_outdone) {
        release_state(s, a->index, state);
        return value ? COVEY_STOP : COVEY_GO_ON;
    }
    double score = json_single_number(value, &(bool){0});
    a->steps++;
    if (board || state)
        store_step(&s->store, j->id,
                   &(stored_step){a->steps, a->reports - 1, score, .state = state});
    if (state)
        replace_state(s, a->index, &j->latest_state, state);
    if (!board)
        return COVEY_GO_ON;
    post_score(s, a->index, score, state);
    if (!s->options.policy.is_synchronous)
        covey_board_judge(&a->offer, board, a->index);
    if (s->options.policy.kind == COVEY_PBT && a->steps == 1)
        schedule_now(s); /* to find out whether all members have room */
    if (a->offer.action == COVEY_KEEP_AS_BEST)
        replace_state(s, a->index, &j->best_state, state);
    a->is_outdone = a->offer.action == COVEY_STOP;
    prune_states(s);
    return a->is_outdone ? COVEY_GO_ON : a->offer.action;
}

void note_report(supervisor *s, attempt *a)
{
    if (a->is_measured && !a->has_reported)
        schedule_now(s);
    a->has_reported = true;
}

static void record_report(supervisor *s, attempt *a, const char *step, field metrics)
{
    store_report(&s->store, job_of(s, a)->id, a->reports++, step, metrics);
    SEND(&s->owner, STRING("report"), NUMBER(a->index), STRING(step), BYTES(metrics));
    note_report(s, a);
}

/* Scores may come further and further apart, so the next is not awaited for ever. */
static void limit_finishing(supervisor *s, attempt *a)
{
    double so_far = calendar_time() - store_start_time(&s->store, job_of(s, a)->id);
    a->deadline = fmin(a->deadline, now() + fmax(TIME_TO_FINISH, so_far));
}

void take_printed_report(supervisor *s, attempt *a, field report)
{
    const char *step = take_string(&report);
    field metrics = take_field(&report);
    /* A script may print before it resumes. Its earlier attempt has recorded those lines. */
    if (a->may_resume)
        return;
    record_report(s, a, step, metrics);
    bool was_outdone = a->is_outdone;
    if (s->population.board && check_metric(s, a, metrics))
        notice_once(s, "a line is not ranked, since the policy's metric in it is no number");
    else if (judge(s, a, metrics, 0) == COVEY_STOP && !a->was_told_to_stop)
        stop_attempt(s, a, STOPPED_BY_POLICY, STOP_GRACE);
    else if (a->is_outdone && !was_outdone && !a->stopped)
        limit_finishing(s, a);
}

void tell_to_stop(text *answer, supervisor *s, attempt *a)
{
    PACK(answer, STRING("stop"),
         STRING(state_path(s, (published){a->index, job_of(s, a)->best_state}).string));
    if (!a->was_told_to_stop && !a->stopped)
        a->deadline = now() + TIME_TO_UNWIND;
    a->was_told_to_stop = true;
}

void offer_copy(text *answer, const supervisor *s, const attempt *a)
{
    PACK(answer, STRING("copy"),
         STRING(state_path(s, (published){a->offer.donor, a->offer.state}).string));
}

covey_status take_report(text *answer, supervisor *s, attempt *a, field report)
{
    const char *step = take_string(&report);
    field metrics = take_field(&report);
    int64_t state = take_number(&report);
    const char *config = take_string(&report);
    discard_earlier_reports(s, a);
    if (s->population.board && check_metric(s, a, metrics)) {
        release_state(s, a->index, state);
        return COVEY_INVALID;
    }
    if (!a->was_told_to_stop)
        record_report(s, a, step, metrics);
    if (*config)
        store_config(&s->store, job_of(s, a)->id, config);
    a->offer = (covey_verdict){0};
    covey_action action = judge(s, a, metrics, state);
    if (action == COVEY_STOP || a->was_told_to_stop)
        tell_to_stop(answer, s, a);
    else if (a->offer.action == COVEY_STOP)
        PACK(answer, STRING("outdone"));
    else if (action == COVEY_COPY)
        offer_copy(answer, s, a);
    return COVEY_OK;
}

covey_status take_copy(supervisor *s, attempt *a, field message)
{
    if (a->offer.action != COVEY_COPY)
        return FAIL(COVEY_INVALID, "under PBT, only one process of a job may report");
    job *j = job_of(s, a);
    stored_step step = {a->steps, .copied_age = a->offer.age};
    step.copied_state = take_number(&message);
    store_copy(&s->store, j->id, &step, s->jobs.items[a->offer.donor].id, a->offer.donor_step,
               take_string(&message));
    store_config(&s->store, j->id, take_string(&message));
    replace_state(s, a->index, &j->latest_state, step.copied_state);
    board_adopt(s->population.board, a->index, a->offer.age);
    a->offer = (covey_verdict){0};
    prune_states(s);
    return COVEY_OK;
}
