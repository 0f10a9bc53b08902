/* A metric named step or epoch is the axis of the curves that came without steps of their own. */
#include "report/study.h"

#include <math.h>
#include <strings.h>

/* The finer comes first. */
static const char *const AXIS_NAMES[] = {"step", "epoch"};

static bool is_metric_named(const column *c, const char *name)
{
    return c->kind == METRIC && strcasecmp(c->name, name) == 0;
}

bool is_axis_metric(const column *c)
{
    for (int i = 0; i < LENGTH(AXIS_NAMES); i++)
        if (is_metric_named(c, AXIS_NAMES[i]))
            return true;
    return false;
}

const char *score_axis(const study *s)
{
    const char *axis = s->score_column < 0 ? NULL : s->columns.items[s->score_column].axis;
    return axis ? axis : s->step_noun;
}

typedef LIST(double) steps;

/* A script may print "Epoch 3" on the line of the values, above them or below them. Below, the
 * axis both begins and ends after the curve. What comes before the first heading is a baseline. */
static void add_steps(steps *to, const points *curve, const points *axis)
{
    const point *at = axis->items, *last = at + axis->count - 1;
    bool is_below =
        at->report > curve->items[0].report && last->report > curve->items[curve->count - 1].report;
    for (int i = 0; i < curve->count; i++) {
        int64_t report = curve->items[i].report;
        while (at < last && (is_below ? at->report < report : at[1].report <= report))
            at++;
        LIST_ADD(*to, is_below || at->report <= report ? at->value : fmin(0, at->value - 1));
    }
}

/* Lists the steps that the axis gives the column's points, member by member. False if they could
 * not be drawn: if they fall, as a step within each epoch does, or if they mostly stand still, as
 * the epoch does for a loss of each batch. */
static bool list_steps(steps *to, const study *s, int index, int axis_index)
{
    int64_t rises = 0, stays = 0;
    for (int i = 0; i < s->members.count; i++) {
        const points *curve = &cell_of(&s->members.items[i], index)->curve,
                     *axis = &cell_of(&s->members.items[i], axis_index)->curve;
        if (!axis->count && curve->count > 1)
            return false;
        if (!axis->count && curve->count)
            LIST_ADD(*to, 0);
        if (!axis->count || !curve->count)
            continue;
        int first = to->count;
        add_steps(to, curve, axis);
        for (int j = first; j < to->count; j++) {
            if (!isfinite(to->items[j]) || (j > first && to->items[j] < to->items[j - 1]))
                return false;
            bool has_risen = j == first || to->items[j] > to->items[j - 1];
            rises += has_risen;
            stays += !has_risen;
        }
    }
    return rises > stays;
}

static bool take_axis(study *s, int index, int axis_index)
{
    SCOPED steps listed = {0};
    if (!list_steps(&listed, s, index, axis_index))
        return false;
    column *c = &s->columns.items[index];
    for (int i = 0, taken = 0; i < s->members.count; i++) {
        const points *curve = &cell_of(&s->members.items[i], index)->curve;
        for (int j = 0; j < curve->count && taken < listed.count; j++) {
            double step = curve->items[j].step = listed.items[taken++];
            c->has_fractional_steps |= step != floor(step);
        }
    }
    c->axis = s->columns.items[axis_index].name;
    return true;
}

/* Whether some member's last value came in one report with a value of the axis. */
static bool comes_with(const study *s, int index, int axis_index)
{
    for (int i = 0; i < s->members.count; i++) {
        const points *curve = &cell_of(&s->members.items[i], index)->curve,
                     *axis = &cell_of(&s->members.items[i], axis_index)->curve;
        for (int j = 0; curve->count && j < axis->count; j++)
            if (axis->items[j].report == curve->items[curve->count - 1].report)
                return true;
    }
    return false;
}

/* A validation that names its epoch is not drawn against the step of the last training batch. */
static void choose_axis(study *s, int index, const column_order *axes)
{
    for (int i = 0; i < axes->count; i++)
        if (comes_with(s, index, axes->items[i]) && take_axis(s, index, axes->items[i]))
            return;
    for (int i = 0; i < axes->count; i++)
        if (take_axis(s, index, axes->items[i]))
            return;
}

static bool has_curve(const study *s, int index)
{
    for (int i = 0; i < s->members.count; i++)
        if (cell_of(&s->members.items[i], index)->curve.count)
            return true;
    return false;
}

void study_choose_axes(study *s)
{
    SCOPED column_order axes = {0};
    bool is_step_taken = false;
    for (int i = 0; i < LENGTH(AXIS_NAMES); i++)
        for (int j = 0; j < s->columns.count; j++)
            if (is_metric_named(&s->columns.items[j], AXIS_NAMES[i]) && has_curve(s, j)) {
                LIST_ADD(axes, j);
                is_step_taken |= is_metric_named(&s->columns.items[j], s->step_noun);
            }
    for (int i = 0; i < s->columns.count; i++) {
        column *c = &s->columns.items[i];
        if (!has_curve(s, i))
            continue;
        /* A count of reports must not pass for the job's own step. */
        c->axis = is_step_taken && !c->has_given_steps ? "report" : s->step_noun;
        if (!c->has_given_steps)
            choose_axis(s, i, &axes);
    }
}
