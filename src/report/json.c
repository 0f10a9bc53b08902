#include "support/json.h"
#include "report/report.h"

#include <inttypes.h>
#include <math.h>

enum { JSON_VERSION = 1 };

/* Valid JSON may still hold bytes that are not UTF-8, and controls that a terminal acts on. */
static void add_other_value(text *to, const char *json)
{
    SCOPED text strict = {0};
    json_strict(&strict, json);
    add_printable(to, text_string(&strict), strict.length);
}

static void add_named_cell(text *to, const char *name, const cell *c)
{
    if (c->kind == ABSENT)
        return;
    json_key(to, name);
    if (c->kind == TEXTUAL)
        json_string(to, c->written, strlen(c->written));
    else
        add_other_value(to, c->written);
}

static void add_cells(text *to, const study *s, const member *m, column_kind kind)
{
    json_key(to, kind == METRIC ? "metrics" : "config");
    text_add_char(to, '{');
    for (int i = 0; i < m->cells.count; i++)
        if (s->columns.items[i].kind == kind)
            add_named_cell(to, s->columns.items[i].name, &m->cells.items[i]);
    text_add_char(to, '}');
}

/* `band` is NULL for a member's curve. */
static void add_curve(text *to, const char *name, const points *curve, const statistic *band)
{
    if (!curve->count)
        return;
    json_key(to, name);
    for (int i = 0; i < curve->count; i++) {
        text_add_string(to, i ? ", [" : "[[");
        json_finite(to, curve->items[i].step);
        text_add_string(to, ", ");
        json_finite(to, curve->items[i].value);
        if (band) {
            text_add_string(to, ", ");
            json_finite(to, band[i].std);
            text_format(to, ", %d", band[i].count);
        }
        text_add_char(to, ']');
    }
    text_add_char(to, ']');
}

static void add_curves(text *to, const study *s, const member *m)
{
    text_add_string(to, ", \"curves\": {");
    for (int i = 0; i < m->cells.count; i++)
        add_curve(to, s->columns.items[i].name, &m->cells.items[i].curve, NULL);
    text_add_char(to, '}');
}

static void add_attempts(text *to, const member *m)
{
    text_add_string(to, ", \"attempts\": [");
    for (int i = 0; i < m->attempts.count; i++) {
        const attempt *a = &m->attempts.items[i];
        text_add_string(to, i ? ", {" : "{");
        json_member(to, "node", a->node);
        json_key(to, "gpus");
        text_format(to, "[%.*s]", (int)strspn(a->devices, "0123456789,"), a->devices);
        json_finite_member(to, "started", a->started);
        json_finite_member(to, "ended", a->ended);
        if (equal(a->state, "paused"))
            text_add_string(to, ", \"paused\": true");
        text_add_char(to, '}');
    }
    text_add_char(to, ']');
}

static void add_member(text *to, const study *s, const member *m)
{
    text_format(to, "{\"%s\": %" PRId64 ", \"rank\": ", s->noun, m->id);
    json_finite(to, m->rank ? m->rank : (double)NAN);
    json_member(to, "state", m->state);
    json_finite_member(to, s->step_noun, m->step);
    add_cells(to, s, m, METRIC);
    add_cells(to, s, m, SETTING);
    if (m->group)
        text_format(to, ", \"group\": %d", m->group->id);
    if (s->has_jobs) {
        text_format(to, ", \"index\": %d", m->position);
        json_member(to, "label", m->label);
        json_member(to, "message", m->message);
        add_attempts(to, m);
    }
    add_curves(to, s, m);
    text_add_char(to, '}');
}

static void add_group_metrics(text *to, const study *s, const group *g)
{
    text_add_string(to, ", \"metrics\": {");
    for (int i = 0; i < s->columns.count; i++) {
        if (!is_averaged(s, i))
            continue;
        json_key(to, s->columns.items[i].name);
        text_add_char(to, '{');
        json_finite_member(to, "mean", g->cells[i].value.mean);
        json_finite_member(to, "std", g->cells[i].value.std);
        text_format(to, ", \"count\": %d}", g->cells[i].value.count);
    }
    text_add_char(to, '}');
}

static void add_group(text *to, const study *s, const group *g)
{
    text_format(to, "{\"group\": %d", g->id);
    json_finite_member(to, "rank", g->rank ? g->rank : (double)NAN);
    text_add_string(to, ", \"members\": [");
    for (int i = 0; i < g->members.count; i++)
        text_format(to, "%s%" PRId64, i ? ", " : "", g->members.items[i]->id);
    text_add_char(to, ']');
    add_group_metrics(to, s, g);
    text_add_string(to, ", \"config\": {");
    for (int i = 0; i < s->columns.count; i++)
        add_named_cell(to, s->columns.items[i].name, &g->cells[i].cell);
    text_add_string(to, "}, \"curves\": {");
    for (int i = 0; i < s->columns.count; i++)
        add_curve(to, s->columns.items[i].name, &g->cells[i].cell.curve, g->cells[i].band);
    text_add_string(to, "}}");
}

static void add_groups(text *to, const study *s)
{
    text_add_string(to, ", \"over\": [");
    for (int i = 0; i < s->over.count; i++) {
        const char *name = s->columns.items[s->over.items[i]].name;
        text_add_string(to, i ? ", " : "");
        json_string(to, name, strlen(name));
    }
    text_add_string(to, "], \"groups\": [");
    for (int i = 0; i < s->groups.count; i++) {
        text_add_string(to, i ? ",\n" : "\n");
        add_group(to, s, &s->groups.items[i]);
    }
    text_add_char(to, ']');
}

static void add_axes(text *to, const study *s)
{
    text_add_string(to, ", \"axes\": {");
    for (int i = 0; i < s->columns.count; i++)
        if (s->columns.items[i].axis)
            json_member(to, s->columns.items[i].name, s->columns.items[i].axis);
    text_add_char(to, '}');
}

void add_json(text *to, const study *s)
{
    text_format(to, "{\"version\": %d, \"ranking\": %s", JSON_VERSION,
                s->score_column < 0 ? "null" : "{");
    if (s->score_column >= 0) {
        json_member(to, "metric", s->ranked_by.metric);
        json_member(to, "mode", s->ranked_by.direction == HIGHEST ? "max" : "min");
        json_member(to, "at", s->ranked_by.score_time == AT_BEST ? "best" : "last");
        text_add_char(to, '}');
    }
    add_axes(to, s);
    add_groups(to, s);
    text_add_string(to, ", \"members\": [");
    for (int i = 0; i < s->members.count; i++) {
        text_add_string(to, i ? ",\n" : "\n");
        add_member(to, s, &s->members.items[i]);
    }
    text_add_string(to, "\n], \"lineage\": [");
    for (int i = 0; i < s->lineage.count; i++) {
        const state_copy *t = &s->lineage.items[i];
        text_format(to,
                    "%s\n{\"member\": %" PRId64 ", \"step\": %" PRId64 ", \"donor\": %" PRId64
                    ", \"donor_step\": %" PRId64,
                    i ? "," : "", t->recipient, t->step, t->donor, t->donor_step);
        json_member(to, "values", t->values);
        text_add_char(to, '}');
    }
    text_add_string(to, "\n]}\n");
}
