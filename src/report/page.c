/* The page is page/page.html with the study as JSON, from which its script builds all that is seen.
 */
#include "jobs/run/folder.h"
#include "report/report.h"
#include "support/json.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

extern const char page_text[];

/* These keep the page to a few megabytes. */
enum {
    MAX_ROWS = 10000,
    MAX_FAILURES = 200,
    LOG_LINES = 40,
    LOG_BYTES = 8192,
    LONGEST_TEXT = 1000,
    POINTS_IN_ALL = 400000,
    MIN_POINTS = 16,
    MAX_POINTS = 2000,
};

static void add_short_string(text *to, const char *string)
{
    SCOPED text line = {0};
    add_cut_line(&line, string, LONGEST_TEXT);
    json_string(to, line.data, line.length - 1);
}

static void add_short_member(text *to, const char *name, const char *string)
{
    json_key(to, name);
    add_short_string(to, string);
}

/* JavaScript would round a long integer, and JSON has no NaN, so those go as text. */
static void add_value(text *to, const cell *c)
{
    enum { EXACT_DIGITS = 15 };
    bool is_number = c->kind == NUMERIC && isfinite(strtod(c->written, NULL)) &&
                     (strpbrk(c->written, ".eE") || strlen(c->written) <= EXACT_DIGITS);
    if (c->kind == ABSENT)
        text_add_string(to, "null");
    else if (is_number)
        text_add_string(to, c->written);
    else
        add_short_string(to, c->written);
}

static void add_rounded(text *to, double value, int digits)
{
    if (isfinite(value))
        text_format(to, ",%.*g", digits, value);
    else
        text_add_string(to, ",null");
}

typedef LIST(int) indices;

/* The lowest and the highest, so that no spike is lost; a value that is not finite is highest. */
static void keep_extremes(indices *kept, const point *all, int from, int end)
{
    int low = from, high = from;
    for (int i = from; i < end; i++) {
        low = all[i].value < all[low].value || isnan(all[low].value) ? i : low;
        high = all[i].value > all[high].value || !isfinite(all[i].value) ? i : high;
    }
    LIST_ADD(*kept, low < high ? low : high);
    if (low != high)
        LIST_ADD(*kept, low < high ? high : low);
}

static indices thinned(const points *curve, int most)
{
    indices kept = {0};
    int64_t inner = curve->count - 2, stretches = most / 2 - 1;
    if (curve->count <= most) {
        for (int i = 0; i < curve->count; i++)
            LIST_ADD(kept, i);
        return kept;
    }
    LIST_ADD(kept, 0);
    for (int64_t i = 0; i < stretches; i++)
        keep_extremes(&kept, curve->items, (int)(1 + i * inner / stretches),
                      (int)(1 + (i + 1) * inner / stretches));
    LIST_ADD(kept, curve->count - 1);
    return kept;
}

/* Steps and values in turn. With a `band`, each value is followed by its spread and its count. */
static void add_curve(text *to, const points *curve, const statistic *band, int most)
{
    SCOPED indices kept = thinned(curve, most);
    text_add_char(to, '[');
    for (int i = 0; i < kept.count; i++) {
        const point *p = &curve->items[kept.items[i]];
        text_format(to, "%s%.15g", i ? "," : "", isfinite(p->step) ? p->step : 0);
        add_rounded(to, p->value, 6);
        if (band) {
            add_rounded(to, band[kept.items[i]].std, 3);
            text_format(to, ",%d", band[kept.items[i]].count);
        }
    }
    text_add_char(to, ']');
}

static int at_most(int count, int limit)
{
    return count < limit ? count : limit;
}

/* A group's point takes the room of two. */
static int points_for_each_curve(const study *s)
{
    int64_t curves = 1;
    for (int i = 0; i < at_most(s->members.count, MAX_ROWS); i++)
        for (int j = 0; j < s->members.items[i].cells.count; j++)
            curves += s->members.items[i].cells.items[j].curve.count > MIN_POINTS;
    for (int i = 0; i < at_most(s->groups.count, MAX_ROWS); i++)
        for (int j = 0; j < s->columns.count; j++)
            curves += s->groups.items[i].cells[j].cell.curve.count > MIN_POINTS ? 2 : 0;
    int64_t share = POINTS_IN_ALL / curves;
    return share < MIN_POINTS ? MIN_POINTS : share > MAX_POINTS ? MAX_POINTS : (int)share;
}

static void add_attempts(text *to, const member *m)
{
    text_add_string(to, ", \"attempts\": [");
    for (int i = 0; i < m->attempts.count; i++) {
        const attempt *a = &m->attempts.items[i];
        text_add_string(to, i ? ",{" : "{");
        add_short_member(to, "node", a->node);
        add_short_member(to, "gpus", a->devices);
        add_short_member(to, "state", a->state);
        json_finite_member(to, "start", round(a->started * 1e3) / 1e3);
        json_finite_member(to, "end", round(a->ended * 1e3) / 1e3);
        text_add_char(to, '}');
    }
    text_add_char(to, ']');
}

static void add_member(text *to, const member *m, const column_order *order, int most)
{
    text_format(to, "{\"id\": %" PRId64 ", \"rank\": ", m->id);
    json_finite(to, m->rank ? m->rank : (double)NAN);
    json_finite_member(to, "step", m->step);
    json_finite_member(to, "seconds", m->seconds < 0 ? (double)NAN : round(m->seconds * 1e3) / 1e3);
    add_short_member(to, "state", m->state);
    add_short_member(to, "label", m->label);
    add_attempts(to, m);
    text_add_string(to, ", \"values\": [");
    for (int i = 0; i < order->count; i++) {
        text_add_string(to, i ? "," : "");
        add_value(to, cell_of(m, order->items[i]));
    }
    text_add_string(to, "], \"curves\": [");
    for (int i = 0; i < order->count; i++) {
        text_add_string(to, i ? "," : "");
        add_curve(to, &cell_of(m, order->items[i])->curve, NULL, most);
    }
    text_add_string(to, "]}");
}

static void add_fact(text *to, const char *name, const group *g,
                     void (*describe)(text *, const group *))
{
    SCOPED text words = {0};
    describe(&words, g);
    add_short_member(to, name, text_string(&words));
}

static void add_group_column(text *to, const study *s, const group *g, int index, int most)
{
    const group_cell *c = &g->cells[index];
    text_add_string(to, "{\"value\": ");
    if (s->columns.items[index].kind == SETTING) {
        add_value(to, &c->cell);
    } else {
        SCOPED text words = {0};
        json_finite(to, c->value.mean);
        json_finite_member(to, "std", c->value.std);
        add_group_cell(&words, s, g, index);
        json_member(to, "text", text_string(&words));
    }
    json_key(to, "curve");
    add_curve(to, &c->cell.curve, c->band, most);
    text_add_char(to, '}');
}

static void add_group(text *to, const study *s, const group *g, const column_order *order, int most)
{
    text_format(to, "{\"id\": %d, \"counted\": %d", g->id, g->counted);
    json_finite_member(to, "rank", g->rank ? g->rank : (double)NAN);
    json_finite_member(to, "step", g->latest);
    add_fact(to, "count", g, add_group_count);
    add_fact(to, "state", g, add_group_state);
    add_fact(to, "steps", g, add_group_steps);
    add_fact(to, "list", g, add_group_members);
    text_add_string(to, ", \"ids\": [");
    for (int i = 0; i < at_most(g->members.count, MAX_ROWS); i++)
        text_format(to, "%s%" PRId64, i ? "," : "", g->members.items[i]->id);
    text_add_string(to, "], \"cells\": [");
    for (int i = 0; i < order->count; i++) {
        text_add_string(to, i ? "," : "");
        add_group_column(to, s, g, order->items[i], most);
    }
    text_add_string(to, "]}");
}

static void add_end_of_log(text *to, const char *folder, int64_t id)
{
    SCOPED text lines = {0};
    char tail[LOG_BYTES];
    SCOPED_FD int log = open(folder_job_path(folder, JOB_LOG, id).string, O_RDONLY | O_CLOEXEC);
    if (log >= 0) {
        off_t size = lseek(log, 0, SEEK_END);
        ssize_t length = pread(log, tail, sizeof tail, size > LOG_BYTES ? size - LOG_BYTES : 0);
        add_last_lines(&lines, tail, length < 0 ? 0 : (size_t)length, LOG_LINES);
    }
    json_member(to, "log", text_string(&lines));
}

static void add_failures(text *to, const study *s)
{
    text_format(to, ", \"failed\": %d, \"failures\": [", s->state_counts.failed);
    for (int i = 0, added = 0; i < s->members.count && added < MAX_FAILURES; i++) {
        const member *m = &s->members.items[i];
        if (!equal(m->state, "failed"))
            continue;
        text_format(to, "%s{\"id\": %" PRId64, added++ ? ",\n" : "", m->id);
        add_short_member(to, "label", m->label);
        add_short_member(to, "message", m->message);
        if (s->folder)
            add_end_of_log(to, s->folder, m->id);
        text_add_char(to, '}');
    }
    text_add_char(to, ']');
}

static void add_lineage(text *to, const study *s)
{
    text_add_string(to, ", \"lineage\": [");
    for (int i = 0; i < s->lineage.count; i++) {
        const state_copy *t = &s->lineage.items[i];
        text_format(to, "%s[%" PRId64 ",%" PRId64 ",%" PRId64 ",%" PRId64 ",", i ? "," : "",
                    t->recipient, t->step, t->donor, t->donor_step);
        add_short_string(to, t->values);
        text_add_char(to, ']');
    }
    text_add_char(to, ']');
}

static void add_columns(text *to, const study *s, const column_order *order)
{
    text_add_string(to, ", \"columns\": [");
    for (int i = 0; i < order->count; i++) {
        const column *c = &s->columns.items[order->items[i]];
        text_format(to, "%s{\"index\": %d, \"isSetting\": %d, \"isCounter\": %d", i ? "," : "",
                    order->items[i], c->kind == SETTING,
                    is_axis_metric(c) && order->items[i] != s->score_column);
        add_short_member(to, "name", c->name);
        add_short_member(to, "axis", c->axis ? c->axis : s->step_noun);
        text_add_char(to, '}');
    }
    text_add_char(to, ']');
}

/* The leaderboard of the groups, or that of the members. */
static void add_board(text *to, const study *s, bool of_groups, int most)
{
    SCOPED column_order order = of_groups ? shown_group_columns(s) : shown_columns(s);
    SCOPED text words = {0};
    int total = of_groups ? s->groups.count : s->members.count;
    json_key(to, of_groups ? "ofGroups" : "ofMembers");
    text_format(to, "{\"total\": %d", total);
    add_tally(&words, s, of_groups);
    text_add_string(&words, ". ");
    add_ranking(&words, s, of_groups);
    add_short_member(to, "heading", text_string(&words));
    add_columns(to, s, &order);
    text_add_string(to, ", \"entries\": [");
    for (int i = 0; i < at_most(total, MAX_ROWS); i++) {
        text_add_string(to, i ? ",\n" : "\n");
        if (of_groups)
            add_group(to, s, &s->groups.items[i], &order, most);
        else
            add_member(to, &s->members.items[i], &order, most);
    }
    text_add_string(to, "]}");
}

static void add_data(text *to, const study *s)
{
    int most = points_for_each_curve(s);
    text_add_char(to, '{');
    add_short_member(to, "title", s->folder ? s->folder : s->has_jobs ? "Jobs" : "Fleet");
    json_member(to, "noun", s->noun);
    json_member(to, "stepNoun", s->step_noun);
    add_short_member(to, "scoreAxis", score_axis(s));
    json_member(to, "notes", text_string(&s->notes));
    text_format(to, ", \"isScored\": %d", s->score_column >= 0);
    add_board(to, s, false, most);
    if (s->groups.count)
        add_board(to, s, true, most);
    add_lineage(to, s);
    add_failures(to, s);
    text_add_char(to, '}');
}

void add_page(text *to, const study *s)
{
    static const char PLACE[] = "STUDY_AS_JSON";
    const char *place = strstr(page_text, PLACE);
    SCOPED text data = {0};
    add_data(&data, s);
    text_add(to, page_text, (size_t)(place - page_text));
    /* With no "<", nothing in it can end its element. */
    for (const char *at = text_string(&data); *at;) {
        size_t length = strcspn(at, "<");
        text_add(to, at, length);
        text_add_string(to, at[length] ? "\\u003c" : "");
        at += length + (at[length] != '\0');
    }
    text_add_string(to, place + strlen(PLACE));
}
