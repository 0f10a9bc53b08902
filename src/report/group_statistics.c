/* The mean and the spread of each group's metrics and curves, and the order of the groups. */
#include "report/groups.h"

#include <math.h>
#include <stdlib.h>

/* Welford's sums, which lose no digits when the spread is small beside the mean. Their extra
 * precision keeps the members' order from deciding a tie. */
typedef struct moments {
    long double mean, squares;
    int count;
} moments;

static void moments_add(moments *m, double value)
{
    if (!isfinite(value))
        return;
    long double before = value - m->mean;
    m->mean += before / ++m->count;
    m->squares += before * (value - m->mean);
}

static statistic statistic_of(const moments *m)
{
    return (statistic){m->count ? (double)m->mean : (double)NAN,
                       m->count > 1 ? (double)sqrtl(m->squares / (m->count - 1)) : (double)NAN,
                       m->count};
}

bool is_averaged(const study *s, int index)
{
    const column *c = &s->columns.items[index];
    return c->kind == METRIC && c->has_numbers && (index == s->score_column || !is_axis_metric(c));
}

/* A stopped member counts, since a mean without the policy's losers would flatter the group. */
static bool has_ended_well(const member *m)
{
    return equal(m->state, "done") || equal(m->state, "stopped");
}

typedef LIST(const member *) member_list;

/* An early value would drag down the mean of final ones. So unfinished members count only until one
 * has ended. */
static member_list counted_members(const group *g)
{
    member_list counted = {0};
    bool has_any_ended = g->state_counts.done + g->state_counts.stopped > 0;
    for (int i = 0; i < g->members.count; i++) {
        const member *m = g->members.items[i];
        if (isfinite(m->score) && (has_any_ended ? has_ended_well(m) : !equal(m->state, "failed")))
            LIST_ADD(counted, m);
    }
    return counted;
}

static int by_step(const void *first, const void *second)
{
    const point *a = first, *b = second;
    if (a->step != b->step)
        return a->step < b->step ? -1 : 1;
    return (a->report > b->report) - (a->report < b->report);
}

/* A copy with rising steps, which has the last value reported for each. */
static points rising(const points *curve)
{
    points made = {allocate((size_t)curve->count, sizeof(point)), 0, curve->count};
    memcpy(made.items, curve->items, (size_t)curve->count * sizeof(point));
    qsort(made.items, (size_t)curve->count, sizeof(point), by_step);
    for (int i = 0; i < curve->count; i++)
        if (i == curve->count - 1 || made.items[i].step < made.items[i + 1].step)
            made.items[made.count++] = made.items[i];
    return made;
}

static double last_step(const points *curve)
{
    return curve->items[curve->count - 1].step;
}

/* The steps of the curve with the most points, and those of the earliest and the latest beyond its
 * ends. All curves' steps together would make the work quadratic where no two are alike. */
static points common_steps(const points *curves, int count)
{
    const points *fullest = curves, *earliest = curves, *latest = curves;
    for (const points *c = curves; c < curves + count; c++) {
        fullest = c->count > fullest->count ? c : fullest;
        earliest = c->items[0].step < earliest->items[0].step ? c : earliest;
        latest = last_step(c) > last_step(latest) ? c : latest;
    }
    points steps = {0};
    for (int i = 0; i < earliest->count && earliest->items[i].step < fullest->items[0].step; i++)
        LIST_ADD(steps, earliest->items[i]);
    for (int i = 0; i < fullest->count; i++)
        LIST_ADD(steps, fullest->items[i]);
    for (int i = 0; i < latest->count; i++)
        if (latest->items[i].step > last_step(fullest))
            LIST_ADD(steps, latest->items[i]);
    return steps;
}

/* Between two of its points, a curve is the line that joins them. Past its ends it has no value. */
static void add_to_band(moments *band, const points *steps, const points *curve)
{
    const point *next = curve->items;
    for (int i = 0; i < steps->count && steps->items[i].step <= last_step(curve); i++) {
        double step = steps->items[i].step;
        while (next->step < step)
            next++;
        if (next->step == step) {
            moments_add(&band[i], next->value);
        } else if (next > curve->items) {
            double part = (step - next[-1].step) / (next->step - next[-1].step);
            moments_add(&band[i], next[-1].value + part * (next->value - next[-1].value));
        }
    }
}

static void average_curves(group_cell *to, const member_list *counted, int index)
{
    SCOPED LIST(points) curves = {0};
    for (int i = 0; i < counted->count; i++)
        if (cell_of(counted->items[i], index)->curve.count)
            LIST_ADD(curves, rising(&cell_of(counted->items[i], index)->curve));
    if (!curves.count)
        return;
    points steps = common_steps(curves.items, curves.count);
    SCOPED moments *band = allocate((size_t)steps.count, sizeof *band);
    for (int i = 0; i < curves.count; i++) {
        add_to_band(band, &steps, &curves.items[i]);
        free(curves.items[i].items);
    }
    to->band = allocate((size_t)steps.count, sizeof *to->band);
    for (int i = 0; i < steps.count; i++) {
        to->band[i] = statistic_of(&band[i]);
        steps.items[i] = (point){i, steps.items[i].step, to->band[i].mean};
    }
    to->cell.curve = steps;
}

static statistic average_values(const member_list *counted, int index)
{
    moments sums = {0};
    for (int i = 0; i < counted->count; i++) {
        double value;
        cell_number(cell_of(counted->items[i], index), &value);
        moments_add(&sums, value);
    }
    return statistic_of(&sums);
}

static void summarize(group *g, const study *s)
{
    for (int i = 0; i < g->members.count; i++)
        state_counts_add(&g->state_counts, g->members.items[i]->state, 1);
    SCOPED member_list counted = counted_members(g);
    g->counted = counted.count;
    g->is_whole = counted.count == g->members.count && has_ended_well(g->members.items[0]);
    g->earliest = g->latest = NAN;
    for (int i = 0; i < counted.count; i++) {
        g->earliest = fmin(g->earliest, counted.items[i]->step);
        g->latest = fmax(g->latest, counted.items[i]->step);
    }
    for (int i = 0; i < s->columns.count; i++) {
        if (!is_averaged(s, i))
            continue;
        g->cells[i].value = average_values(&counted, i);
        average_curves(&g->cells[i], &counted, i);
    }
}

/* A setting on which four seeds of five diverge must not win by the fifth. */
static int league(const group *g)
{
    return g->is_whole ? 0 : g->counted ? 1 : 2;
}

/* 0 for a tie. */
static int compare_scores(const group *a, const group *b, const study *s)
{
    if (league(a) != league(b) || !a->counted)
        return league(a) - league(b);
    double first = a->cells[s->score_column].value.mean,
           second = b->cells[s->score_column].value.mean;
    int order = (first > second) - (first < second);
    return s->ranked_by.direction == LOWEST ? order : -order;
}

static int compare_groups(const void *first, const void *second, void *s)
{
    const group *a = first, *b = second;
    int order = compare_scores(a, b, s);
    return order ? order : a->id - b->id;
}

void rank_groups(study *s)
{
    group *all = s->groups.items;
    for (int i = 0; i < s->groups.count; i++)
        summarize(&all[i], s);
    qsort_r(all, (size_t)s->groups.count, sizeof *all, compare_groups, s);
    for (int i = 0; i < s->groups.count; i++) {
        bool ties = i && compare_scores(&all[i], &all[i - 1], s) == 0;
        all[i].rank = ties ? all[i - 1].rank : all[i].counted ? i + 1 : 0;
        for (int j = 0; j < all[i].members.count; j++)
            all[i].members.items[j]->group = &all[i];
    }
}
