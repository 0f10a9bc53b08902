/* The part of each optimizer that is the same for all of a parameter's elements. */
#include "fleet/optimizer.h"

#include <math.h>

enum { UPDATE_WORK = 4 * ELEMENT_WORK, SLICE_UNIT = 1024 };

static bool uses_momentum(const covey_optimizer *o)
{
    return o->algorithm == COVEY_ADAM || o->momentum != 0;
}

/* PyTorch's schedulers may round a rate to just below zero, so that is allowed. */
static const char *bad_setting(const covey_optimizer *o)
{
    if ((unsigned)o->algorithm > COVEY_RMSPROP)
        return "an unknown algorithm";
    if (isnan(o->lr + o->weight_decay + o->eps + o->momentum + o->decay + o->dampening))
        return "a setting that is NaN";
    if (o->algorithm == COVEY_SGD)
        return NULL;
    if (o->eps == 0 && o->decay == 0)
        return "neither eps nor decay, which have no defaults";
    bool adam = o->algorithm == COVEY_ADAM;
    if (o->decay < 0 || o->decay > 1 || o->momentum < 0 ||
        (adam && (o->decay == 1 || o->momentum >= 1)))
        return "a momentum or decay out of range";
    return NULL;
}

static const char *missing_memory(const covey_optimizer *o, const covey_state *s)
{
    if (uses_momentum(o) && !s->momentum)
        return "momentum";
    if (o->algorithm != COVEY_SGD && !s->squares)
        return "squares";
    if (((o->algorithm == COVEY_ADAM && o->amsgrad) ||
         (o->algorithm == COVEY_RMSPROP && o->centered)) &&
        !s->extra)
        return "extra";
    return (o->algorithm != COVEY_SGD || uses_momentum(o)) && !s->updates ? "updates" : NULL;
}

covey_status check_optimizers(const covey_task *task)
{
    if (!(task->clip_norm >= 0))
        return FAIL(COVEY_INVALID, "clip_norm is %g", task->clip_norm);
    int64_t rows = task->scheduled ? task->steps : 1;
    for (int i = 0; i < task->state_count; i++) {
        const covey_state *s = &task->states[i];
        if (!task->plan->states[i].gradient)
            continue;
        if (!task->optimizers || s->group < 0 || s->group >= task->group_count)
            return FAIL(COVEY_INVALID, "state %d is in group %d, which has no optimizer", i,
                        s->group);
        for (int64_t row = 0; row < rows; row++) {
            const covey_optimizer *o = &task->optimizers[row * task->group_count + s->group];
            if (bad_setting(o))
                return FAIL(COVEY_INVALID, "group %d has %s", s->group, bad_setting(o));
            if (task->plan->sgd_only && o->algorithm != COVEY_SGD)
                return FAIL(COVEY_INVALID, "group %d is not SGD, and its plan is sgd_only",
                            s->group);
            if (missing_memory(o, s))
                return FAIL(COVEY_INVALID, "state %d needs `%s` for its optimizer", i,
                            missing_memory(o, s));
        }
    }
    return COVEY_OK;
}

/* `number` counts this update. */
static update prepare(const covey_optimizer *o, double number, double clipping)
{
    update u = {.settings = o,
                .gradient_scale = (float)(o->maximize ? -clipping : clipping),
                .decay_into_gradient = o->decoupled ? 0 : (float)o->weight_decay,
                .shrink = o->decoupled ? (float)(1 - o->lr * o->weight_decay) : 1,
                .step_size = (float)o->lr,
                .eps = (float)o->eps,
                .momentum = (float)o->momentum,
                .decay = (float)o->decay,
                .decay_intake = (float)(1 - o->decay),
                .uses_momentum = uses_momentum(o)};
    if (o->algorithm == COVEY_SGD) {
        /* As in PyTorch, the first gradient is not dampened. */
        u.momentum_intake = number == 1 ? 1 : (float)(1 - o->dampening);
    } else if (o->algorithm == COVEY_ADAM) {
        u.momentum_intake = (float)(1 - o->momentum);
        u.step_size = (float)(o->lr / (1 - pow(o->momentum, number)));
        u.root_scale = (float)(1 / sqrt(1 - pow(o->decay, number)));
    }
    return u;
}

static double clipping_factor(const covey_task *task, const call *c)
{
    if (task->clip_norm == 0)
        return 1;
    const covey_plan *plan = task->plan;
    double squares = 0;
    for (const plan_state *s = plan->states; s < plan->states + task->state_count; s++)
        if (s->gradient)
            squares += plan->kernels->sum_of_squares(address(c, &s->gradient->place), s->size);
    double factor = task->clip_norm / (sqrt(squares) + 1e-6);
    return factor > 1 ? 1 : factor;
}

typedef struct parameter_update {
    const cpu_kernels *kernels;
    const plan_state *planned;
    const covey_state *state;
    const update *u;
    int parts;
} parameter_update;

static void run_update(const void *arguments, const call *c, int first, int end)
{
    const parameter_update *p = arguments;
    int64_t size = p->planned->size, units = ceil_div(size, SLICE_UNIT);
    int64_t start = first ? part_start(units, p->parts, first) * SLICE_UNIT : 0;
    int64_t stop = end < p->parts ? part_start(units, p->parts, end) * SLICE_UNIT : size;
    p->kernels->update(p->state, address(c, &p->planned->gradient->place), p->u, start, stop);
}

void update_member(const covey_task *task, int64_t step, const call *c, team *t, offer *own)
{
    const covey_plan *plan = task->plan;
    const covey_optimizer *groups =
        task->optimizers + (task->scheduled ? step * task->group_count : 0);
    double clipping = clipping_factor(task, c), prepared_number = 0;
    update u = {0};
    for (int i = 0; i < task->state_count; i++) {
        const plan_state *planned = &plan->states[i];
        const covey_state *state = &task->states[i];
        if (!planned->gradient)
            continue;
        const covey_optimizer *o = &groups[state->group];
        double number = o->algorithm != COVEY_SGD || uses_momentum(o) ? ++*state->updates : 0;
        if (u.settings != o || number != prepared_number)
            u = prepare(o, number, clipping);
        prepared_number = number;

        double work = (double)planned->size * UPDATE_WORK;
        parameter_update p = {plan->kernels, planned, state, &u,
                              parts_for(work, ceil_div(planned->size, SLICE_UNIT))};
        team_run(t, own, &(pass){run_update, &p, p.parts, work, .source = NULL}, c);
    }
}
