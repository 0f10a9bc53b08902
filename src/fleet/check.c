#include "fleet/check.h"

#include "graph/ops/optimizer.h"
#include "plan/plan.h"

#include <inttypes.h>

static covey_status check_column(const covey_feed *feed, int i, const covey_shape *batch,
                                 int64_t steps)
{
    const covey_column *column = &feed->columns[i];
    if (!column->data || (unsigned)column->dtype > COVEY_UINT8)
        return FAIL(COVEY_INVALID, "column %d has no data, or an unknown dtype", i);
    covey_shape rows = *batch;
    rows.dims[0] = column->shape.dims[0];
    if (!shape_is_valid(&column->shape) || !shape_equal(&rows, &column->shape))
        return FAIL(COVEY_INVALID, "column %d is %s, but the plan takes batches of %s", i,
                    SHOW(&column->shape), SHOW(batch));
    if (feed->first < 0 || rows_in(feed, i) < feed->first ||
        steps > (rows_in(feed, i) - feed->first) / batch->dims[0])
        return FAIL(COVEY_INVALID,
                    "column %d has %" PRId64 " rows: too few for %" PRId64 " batches of %" PRId64
                    " from row %" PRId64,
                    i, rows_in(feed, i), steps, batch->dims[0], feed->first);
    if ((feed->shuffle || feed->rows) && rows.dims[0] != feed->columns[0].shape.dims[0])
        return FAIL(COVEY_INVALID, "columns 0 and %d differ in length: %" PRId64 " and %" PRId64, i,
                    feed->columns[0].shape.dims[0], rows.dims[0]);
    return COVEY_OK;
}

/* Whether the feed can supply `steps` batches to the plan. */
static covey_status check_feed(const covey_plan *plan, const covey_feed *feed, int64_t steps)
{
    int inputs = plan->graph->input_count;
    if (feed->column_count != inputs || (inputs && !feed->columns))
        return FAIL(COVEY_INVALID, "the feed has %d columns, but the plan has %d inputs",
                    feed->columns ? feed->column_count : 0, inputs);
    for (int i = 0; i < inputs; i++) {
        covey_shape batch = plan->inputs[i].n->shape;
        batch.dims[0] = rows_taken(plan, plan->inputs[i].n);
        TRY(check_column(feed, i, &batch, steps));
    }
    return COVEY_OK;
}

/* Whether the feed's subset exists. `checked`, if not NULL, is a feed that has passed. */
static covey_status check_rows(const covey_feed *feed, const covey_feed *checked)
{
    if (!feed->rows || !feed->column_count)
        return COVEY_OK;
    int64_t length = feed->columns[0].shape.dims[0];
    if (checked && checked->rows == feed->rows && checked->row_count == feed->row_count &&
        checked->column_count && checked->columns[0].shape.dims[0] == length)
        return COVEY_OK;
    for (int64_t i = 0; i < feed->row_count; i++)
        if (feed->rows[i] < 0 || feed->rows[i] >= length)
            return FAIL(COVEY_INVALID, "the feed names row %" PRId64 " of %" PRId64, feed->rows[i],
                        length);
    return COVEY_OK;
}

static covey_status check_optimizer(const covey_plan *plan, const covey_optimizer *o, int number)
{
    if (bad_setting(o))
        return FAIL(COVEY_INVALID, "group %d has %s", number, bad_setting(o));
    if (plan->schedule.sgd_only && o->algorithm != COVEY_SGD)
        return FAIL(COVEY_INVALID, "group %d is not SGD, and its plan is sgd_only", number);
    return COVEY_OK;
}

/* Whether every trained state has the settings and the memory that its steps will need. */
static covey_status check_optimizers(const covey_task *task)
{
    if (!(task->clip_norm >= 0))
        return FAIL(COVEY_INVALID, "clip_norm is %g", task->clip_norm);
    const int64_t rows = task->scheduled ? task->steps : 1;
    for (int i = 0, checked_group = -1; i < task->state_count && task->plan->has_updates; i++) {
        const covey_state *s = &task->states[i];
        if (!task->plan->states[i].gradient)
            continue;
        if (!task->optimizers || s->group < 0 || s->group >= task->group_count)
            return FAIL(COVEY_INVALID, "state %d is in group %d, which has no optimizer", i,
                        s->group);
        for (int64_t row = 0; row < rows; row++) {
            const covey_optimizer *o = &task->optimizers[row * task->group_count + s->group];
            if (s->group != checked_group)
                TRY(check_optimizer(task->plan, o, s->group));
            if (missing_optimizer_state(o, s))
                return FAIL(COVEY_INVALID, "state %d needs `%s` for its optimizer", i,
                            missing_optimizer_state(o, s));
        }
        checked_group = s->group;
    }
    return COVEY_OK;
}

/* `checked`, if not NULL, is a task that has passed. */
static covey_status check_task(const covey_task *task, const covey_task *checked)
{
    const covey_plan *plan = task->plan;
    if (!plan || !task->feed || task->steps < 0)
        return FAIL(COVEY_INVALID, "it needs a plan, a feed and a number of steps");
    int states = plan->graph->state_count;
    if (task->state_count != states || (states && !task->states))
        return FAIL(COVEY_INVALID, "it has %d states, but its plan has %d",
                    task->states ? task->state_count : 0, states);
    for (int i = 0; i < states; i++)
        if (!task->states[i].data)
            return FAIL(COVEY_INVALID, "state %d has no data", i);
    for (int i = 0; i < plan->output_count; i++)
        if (!task->outputs || !task->outputs[i])
            return FAIL(COVEY_INVALID, "output %d has nowhere to go", i);
    if (plan->graph->setting_count && !task->settings)
        return FAIL(COVEY_INVALID, "it has no settings, but its plan has %d",
                    plan->graph->setting_count);
    if (!checked || checked->plan != plan || checked->feed != task->feed ||
        checked->steps < task->steps)
        TRY(check_feed(plan, task->feed, task->steps));
    TRY(check_optimizers(task));
    return check_rows(task->feed, checked ? checked->feed : NULL);
}

covey_status check_tasks(covey_task *tasks, int count)
{
    if (count < 1 || !tasks)
        return FAIL(COVEY_INVALID, "a run needs at least one task");
    for (int i = 0; i < count; i++) {
        tasks[i].status = COVEY_OK;
        tasks[i].steps_done = 0;
        tasks[i].loss_sum = tasks[i].shared_fraction = 0;
    }
    for (int i = 0; i < count; i++) {
        tasks[i].status = check_task(&tasks[i], i ? &tasks[i - 1] : NULL);
        if (tasks[i].status != COVEY_OK)
            return FAIL_WITHIN(tasks[i].status, "task %d: ", i);
    }
    return COVEY_OK;
}
