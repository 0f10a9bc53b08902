#include "fleet/task.h"

#include "base/hash.h"
#include "fleet/batch.h"
#include "fleet/optimizer.h"
#include "fleet/profile.h"

#include <string.h>

covey_status check_task(const covey_task *task)
{
    const covey_plan *plan = task->plan;
    if (!plan || !task->feed || task->steps < 0)
        return FAIL(COVEY_INVALID, "it needs a plan, a feed and a number of steps");
    if (task->profile && plan->gpu)
        return FAIL(COVEY_INVALID, "a plan for GPUs cannot be profiled");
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
    covey_status status = check_feed(plan, task->feed, task->steps);
    return status == COVEY_OK ? check_optimizers(task) : status;
}

void bind_task(bench *b, const covey_task *task)
{
    const covey_plan *plan = task->plan;
    for (const plan_binding *at = plan->bindings; at < plan->bindings + plan->binding_count; at++)
        b->frame[at->id] = at->constant ? (float *)at->constant : b->arena + at->offset;
    for (int i = 0; i < task->state_count; i++)
        b->frame[plan->states[i].n->id] = task->states[i].data;
}

static void copy_out(float *to, const call *c, const node *n)
{
    memcpy(to, address(c, &n->place), sizeof *to * (size_t)shape_size(&n->shape));
}

/* Everything that the caller can see is written here, after the last chance to give up. */
static void commit(const bench *b, const covey_task *task, int64_t step, const call *c)
{
    const covey_plan *plan = task->plan;
    for (int i = 0; i < plan->output_count; i++)
        copy_out(task->outputs[i] + step * shape_size(&plan->outputs[i]->shape), c,
                 plan->outputs[i]);
    for (int i = 0; i < task->state_count; i++) {
        if (plan->states[i].assigned)
            copy_out(task->states[i].data, c, plan->states[i].assigned);
        if (plan->states[i].gradient && task->states[i].gradient)
            copy_out(task->states[i].gradient, c, plan->states[i].gradient);
    }
    if (plan->loss)
        update_member(task, step, c, b->team, b->offer);
}

covey_status take_step(double *loss_sum, bench *b, const covey_task *task, int64_t step,
                       float *staged)
{
    const covey_plan *plan = task->plan;
    for (int i = 0; i < plan->graph->input_count; i++)
        b->frame[plan->inputs[i].n->id] = staged + plan->inputs[i].offset;
    uint64_t key = hash64(hash64(task->seed, task->stream), task->first_step + (uint64_t)step);
    const call c = {plan->graph, b->frame, key, b->cancelled, b->fault};
    b->fault[0] = '\0';
    double since = start_timing(task);
    for (int i = 0; i < plan->pass_count; i++) {
        team_run(b->team, b->offer, &plan->passes[i], &c);
        charge(task, FIRST_PASS_ENTRY + i, &since);
        if (is_cancelled(&c))
            return COVEY_CANCELLED;
        if (b->fault[0])
            return COVEY_INVALID;
    }
    commit(b, task, step, &c);
    charge(task, FIRST_PASS_ENTRY + plan->pass_count, &since);
    if (plan->loss)
        *loss_sum += *address(&c, &plan->loss->place);
    return COVEY_OK;
}
