#include "report/groups.h"

#include <inttypes.h>
#include <math.h>

static bool differs_between_groups(const study *s, int index)
{
    for (int i = 1; i < s->groups.count; i++)
        if (!is_same_cell(&s->groups.items[0].cells[index].cell,
                          &s->groups.items[i].cells[index].cell))
            return true;
    return false;
}

column_order shown_group_columns(const study *s)
{
    column_order order = {0};
    if (s->score_column >= 0)
        LIST_ADD(order, s->score_column);
    for (int i = 0; i < s->columns.count; i++)
        if (is_averaged(s, i) && i != s->score_column)
            LIST_ADD(order, i);
    for (int i = 0; i < s->columns.count; i++)
        if (differs_between_groups(s, i))
            LIST_ADD(order, i);
    return order;
}

void add_over(text *to, const study *s)
{
    for (int i = 0; i < s->over.count; i++) {
        text_add_string(to, i == 0 ? "" : i < s->over.count - 1 ? ", " : " and ");
        text_add_string(to, s->columns.items[s->over.items[i]].name);
    }
}

void add_group_count(text *to, const group *g)
{
    text_format(to, "%d", g->counted);
    if (g->counted < g->members.count)
        text_format(to, "/%d", g->members.count);
}

void add_group_state(text *to, const group *g)
{
    static const char NONE_DONE[] = "0 done, ";
    SCOPED text counts = {0};
    add_state_counts(&counts, &g->state_counts);
    const char *words = text_string(&counts);
    words += starts_with(words, NONE_DONE) ? strlen(NONE_DONE) : 0;
    text_add_string(to, strchr(words, ',') ? words : g->members.items[0]->state);
    int unscored = g->state_counts.done + g->state_counts.stopped - g->counted;
    if (unscored > 0)
        text_format(to, " (%d without a score)", unscored);
}

void add_group_steps(text *to, const group *g)
{
    if (g->earliest < g->latest)
        text_format(to, "%.15g-", g->earliest);
    if (!isnan(g->latest))
        text_format(to, "%.15g", g->latest);
}

void add_group_members(text *to, const group *g)
{
    member *const *all = g->members.items;
    for (int start = 0, end = 0; start < g->members.count; start = ++end) {
        while (end + 1 < g->members.count && all[end + 1]->id == all[end]->id + 1)
            end++;
        text_format(to, "%s%" PRId64, start ? "," : "", all[start]->id);
        if (end > start)
            text_format(to, "-%" PRId64, all[end]->id);
    }
}

static int exponent_of(double number)
{
    return number == 0 ? 0 : (int)floor(log10(fabs(number)));
}

/* The mean gets four digits, or enough to show two of the spread. Both end at the same place. */
static void add_mean_and_spread(text *to, statistic value)
{
    enum { FEWEST = 4, MOST = 13, SMALLEST_FIXED = -4 };
    if (!(value.std > 0 && isfinite(value.std))) {
        text_format(to, "%.6g", value.mean);
        if (value.count > 1)
            text_format(to, " \u00B1 %g", value.std);
        return;
    }
    int first = exponent_of(fmax(fabs(value.mean), value.std));
    int digits = (int)fmax(FEWEST, first - exponent_of(value.std) + 2);
    int decimals = (int)fmax(0, digits - 1 - first);
    if (digits > MOST || first >= MOST || first < SMALLEST_FIXED)
        text_format(to, "%.*g \u00B1 %.2g", digits > MOST ? MOST : digits, value.mean, value.std);
    else
        text_format(to, "%.*f \u00B1 %.*f", decimals, value.mean, decimals, value.std);
}

void add_group_cell(text *to, const study *s, const group *g, int index)
{
    const group_cell *c = &g->cells[index];
    if (s->columns.items[index].kind == SETTING) {
        add_cell(to, &c->cell);
    } else if (c->value.count) {
        add_mean_and_spread(to, c->value);
        if (c->value.count < g->counted)
            text_format(to, " (of %d)", c->value.count);
    }
}
