#include "cli/report/formats.h"
#include "jobs/common/units.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { METRICS_SHOWN = 5, SETTINGS_SHOWN = 12, WIDEST_CELL = 40, FAILURES_SHOWN = 5 };

static column_order few_columns(const study *s, int *left_out)
{
    column_order order = shown_columns(s);
    int room[] = {[METRIC] = METRICS_SHOWN, [SETTING] = SETTINGS_SHOWN}, kept = 0;
    for (int i = 0; i < order.count; i++)
        if (room[s->columns.items[order.items[i]].kind]-- > 0)
            order.items[kept++] = order.items[i];
    *left_out = order.count - kept;
    order.count = kept;
    return order;
}

static void sheet_add_short(sheet *table, const char *string)
{
    text line = {0};
    add_cut_line(&line, string, WIDEST_CELL);
    sheet_add(table, "%.*s", (int)line.length - 1, line.data);
    text_free(&line);
}

static void sheet_add_capitals(sheet *table, const char *word)
{
    sheet_add(table, "%s", word);
    for (char *at = table->cells.items[table->cells.count - 1]; *at; at++)
        *at = (char)toupper(*at);
}

static void add_row(sheet *table, const entrant *e, const column_order *order, bool with_label)
{
    sheet_add(table, "%.0d", e->rank);
    sheet_add(table, "%" PRId64, e->id);
    sheet_add(table, "%s", e->state);
    if (isnan(e->step))
        sheet_add(table, "%s", "");
    else
        sheet_add(table, "%.15g", e->step);
    sheet_add(table, "%s", e->seconds < 0 ? "" : duration_words(e->seconds).string);
    text value = {0};
    for (int i = 0; i < order->count; i++, text_cut(&value, 0)) {
        add_cell(&value, cell_of(e, order->items[i]));
        sheet_add_short(table, text_string(&value));
    }
    text_free(&value);
    sheet_add(table, "%s", with_label ? e->label : "");
}

static void add_table(text *to, const study *s, const column_order *order, int rows, int width)
{
    sheet table = {0};
    const char *const headings[] = {"rank", s->noun, "state", s->step_noun, "time"};
    for (int i = 0; i < LENGTH(headings); i++)
        sheet_add_capitals(&table, headings[i]);
    bool has_settings = false;
    for (int i = 0; i < order->count; i++) {
        const column *c = &s->columns.items[order->items[i]];
        has_settings |= c->kind == SETTING;
        sheet_add_short(&table, c->name);
    }
    sheet_add(&table, "WHAT");
    table.columns = table.cells.count;
    for (int i = 0; i < rows; i++)
        add_row(&table, &s->entrants.items[i], order, !has_settings);
    sheet_finish(to, &table, width);
}

static void add_failures(text *to, const study *s, int width)
{
    text line = {0};
    for (int i = 0, shown = 0; i < s->entrants.count && shown < FAILURES_SHOWN; i++) {
        const entrant *e = &s->entrants.items[i];
        if (!equal(e->state, "failed"))
            continue;
        text_cut(&line, 0);
        text_format(&line, "job %" PRId64 " failed: %.300s", e->id, e->message);
        text_add_string(to, shown++ ? "" : "\n");
        add_cut_line(to, text_string(&line), width);
    }
    if (s->tally.failed > FAILURES_SHOWN)
        text_format(to, "and %d more, which `covey ps` lists\n", s->tally.failed - FAILURES_SHOWN);
    text_free(&line);
}

void add_leaderboard(text *to, const study *s, int rows, int width)
{
    int count = s->entrants.count, columns_left_out;
    text heading = {0};
    text_format(&heading, "%d %s%s: ", count, s->noun, plural(count));
    add_tally(&heading, &s->tally);
    text_add_string(&heading, ". ");
    add_ranking(&heading, s);
    add_printable(to, text_string(&heading), heading.length);
    text_add_string(to, ".\n\n");
    text_free(&heading);

    column_order order = few_columns(s, &columns_left_out);
    if (count)
        add_table(to, s, &order, rows < count ? rows : count, width);
    free(order.items);
    if (rows < count)
        text_format(to, "and %d more %s%s\n", count - rows, s->noun, plural(count - rows));
    if (columns_left_out)
        text_format(to, "The CSV, the JSON and the page have %d more column%s.\n", columns_left_out,
                    plural(columns_left_out));
    add_failures(to, s, width);
}
