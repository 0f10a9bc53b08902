#include "report/report.h"
#include "support/units.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>

enum { METRICS_SHOWN = 5, SETTINGS_SHOWN = 12, WIDEST_CELL = 40, FAILURES_SHOWN = 5 };

/* Gives how many it left out. */
static int keep_few_columns(column_order *order, const study *s)
{
    int room[] = {[METRIC] = METRICS_SHOWN, [SETTING] = SETTINGS_SHOWN}, kept = 0;
    for (int i = 0; i < order->count; i++)
        if (room[s->columns.items[order->items[i]].kind]-- > 0)
            order->items[kept++] = order->items[i];
    int left_out = order->count - kept;
    order->count = kept;
    return left_out;
}

static void add_short_cell(text_table *table, const char *string)
{
    SCOPED text line = {0};
    add_cut_line(&line, string, WIDEST_CELL);
    add_table_cell(table, "%.*s", (int)line.length - 1, line.data);
}

static void add_capital_cell(text_table *table, const char *word)
{
    add_table_cell(table, "%s", word);
    for (char *at = table->cells.items[table->cells.count - 1]; *at; at++)
        *at = (char)toupper(*at);
}

static void add_row(text_table *table, const member *m, const column_order *order, bool with_label)
{
    add_table_cell(table, "%.0d", m->rank);
    add_table_cell(table, "%" PRId64, m->id);
    add_table_cell(table, "%s", m->state);
    if (isnan(m->step))
        add_table_cell(table, "%s", "");
    else
        add_table_cell(table, "%.15g", m->step);
    add_table_cell(table, "%s", m->seconds < 0 ? "" : format_duration(m->seconds).string);
    SCOPED text value = {0};
    for (int i = 0; i < order->count; i++, text_cut(&value, 0)) {
        add_cell(&value, cell_of(m, order->items[i]));
        add_short_cell(table, text_string(&value));
    }
    add_table_cell(table, "%s", with_label ? m->label : "");
}

static void add_rest(text *to, int count, const char *noun)
{
    if (count > 0)
        text_format(to, "and %d more %s%s\n", count, noun, plural(count));
}

/* This and add_group_table give how many columns they left out. */
static int add_member_table(text *to, const study *s, int rows, int width)
{
    SCOPED column_order order = shown_columns(s);
    int left_out = keep_few_columns(&order, s);
    text_table table = {0};
    const char *const headings[] = {"rank", s->noun, "state", score_axis(s), "time"};
    for (int i = 0; i < LENGTH(headings); i++)
        add_capital_cell(&table, headings[i]);
    bool has_settings = false;
    for (int i = 0; i < order.count; i++) {
        const column *c = &s->columns.items[order.items[i]];
        has_settings |= c->kind == SETTING;
        add_short_cell(&table, c->name);
    }
    add_table_cell(&table, "WHAT");
    table.columns = table.cells.count;
    for (int i = 0; i < rows && i < s->members.count; i++)
        add_row(&table, &s->members.items[i], &order, !has_settings);
    text_table_finish(to, &table, width);
    add_rest(to, s->members.count - rows, s->noun);
    return left_out;
}

static void add_group_row(text_table *table, const study *s, const group *g,
                          const column_order *order)
{
    static void (*const add_fact[])(text *, const group *) = {add_group_count, add_group_state,
                                                              add_group_steps};
    SCOPED text value = {0};
    add_table_cell(table, "%.0d", g->rank);
    for (int i = 0; i < LENGTH(add_fact); i++, text_cut(&value, 0)) {
        add_fact[i](&value, g);
        add_short_cell(table, text_string(&value));
    }
    for (int i = 0; i < order->count; i++, text_cut(&value, 0)) {
        add_group_cell(&value, s, g, order->items[i]);
        add_short_cell(table, text_string(&value));
    }
    add_group_members(&value, g);
    add_short_cell(table, text_string(&value));
}

static int add_group_table(text *to, const study *s, int rows, int width)
{
    SCOPED column_order order = shown_group_columns(s);
    int left_out = keep_few_columns(&order, s);
    text_table table = {0};
    const char *const headings[] = {"rank", "count", "state", score_axis(s)};
    for (int i = 0; i < LENGTH(headings); i++)
        add_capital_cell(&table, headings[i]);
    for (int i = 0; i < order.count; i++)
        add_short_cell(&table, s->columns.items[order.items[i]].name);
    add_capital_cell(&table, s->has_jobs ? "jobs" : "members");
    table.columns = table.cells.count;
    for (int i = 0; i < rows && i < s->groups.count; i++)
        add_group_row(&table, s, &s->groups.items[i], &order);
    text_table_finish(to, &table, width);
    add_rest(to, s->groups.count - rows, "group");
    return left_out;
}

static void add_failures(text *to, const study *s, int width)
{
    SCOPED text line = {0};
    for (int i = 0, shown = 0; i < s->members.count && shown < FAILURES_SHOWN; i++) {
        const member *m = &s->members.items[i];
        if (!equal(m->state, "failed"))
            continue;
        text_set(&line, "job %" PRId64 " failed: %.300s", m->id, m->message);
        text_add_string(to, shown++ ? "" : "\n");
        add_cut_line(to, text_string(&line), width);
    }
    if (s->state_counts.failed > FAILURES_SHOWN)
        text_format(to, "and %d more%s\n", s->state_counts.failed - FAILURES_SHOWN,
                    s->folder ? ", which `covey ps` lists" : "");
}

void add_leaderboard(text *to, const study *s, int rows, int width)
{
    SCOPED text heading = {0};
    add_tally(&heading, s, s->groups.count > 0);
    text_add_string(&heading, ". ");
    add_ranking(&heading, s, s->groups.count > 0);
    add_printable(to, text_string(&heading), heading.length);
    text_add_string(to, ".\n\n");

    int columns_left_out = s->groups.count ? add_group_table(to, s, rows, width) : 0;
    /* A single group has no rivals, which leaves room for its members. */
    if (s->members.count && s->groups.count <= 1) {
        text_add_string(to, s->groups.count ? "\n" : "");
        columns_left_out = add_member_table(to, s, rows, width);
    }
    if (columns_left_out)
        text_format(to, "The CSV, the JSON and the page have %d more column%s.\n", columns_left_out,
                    plural(columns_left_out));
    if (s->notes.length)
        text_format(to, "\n%s", text_string(&s->notes));
    add_failures(to, s, width);
}
