#include "jobs/common/json.h"
#include "cli/report/formats.h"

#include <inttypes.h>
#include <math.h>

enum { JSON_VERSION = 1 };

/* Valid JSON may still hold bytes that are not UTF-8, and controls that a terminal acts on. */
static void add_other_value(text *to, const char *json)
{
    text strict = {0};
    json_strict(&strict, json);
    add_printable(to, text_string(&strict), strict.length);
    text_free(&strict);
}

static void add_cells(text *to, const study *s, const entrant *e, column_kind kind)
{
    json_key(to, kind == METRIC ? "metrics" : "config");
    text_add_char(to, '{');
    for (int i = 0; i < e->cells.count; i++) {
        const cell *c = &e->cells.items[i];
        if (c->kind == ABSENT || s->columns.items[i].kind != kind)
            continue;
        json_key(to, s->columns.items[i].name);
        if (c->kind == TEXTUAL)
            json_string(to, c->written, strlen(c->written));
        else
            add_other_value(to, c->written);
    }
    text_add_char(to, '}');
}

static void add_curves(text *to, const study *s, const entrant *e)
{
    text_add_string(to, ", \"curves\": {");
    for (int i = 0; i < e->cells.count; i++) {
        const cell *c = &e->cells.items[i];
        if (!c->curve.count)
            continue;
        json_key(to, s->columns.items[i].name);
        for (int j = 0; j < c->curve.count; j++) {
            text_add_string(to, j ? ", [" : "[[");
            json_finite(to, c->curve.items[j].step);
            text_add_string(to, ", ");
            json_finite(to, c->curve.items[j].value);
            text_add_char(to, ']');
        }
        text_add_char(to, ']');
    }
    text_add_char(to, '}');
}

static void add_attempts(text *to, const entrant *e)
{
    text_add_string(to, ", \"attempts\": [");
    for (int i = 0; i < e->attempts.count; i++) {
        const attempt *a = &e->attempts.items[i];
        text_add_string(to, i ? ", {" : "{");
        json_member(to, "node", a->node);
        json_key(to, "gpus");
        text_format(to, "[%.*s]", (int)strspn(a->devices, "0123456789,"), a->devices);
        json_key(to, "started");
        json_finite(to, a->started);
        json_key(to, "ended");
        json_finite(to, a->ended);
        text_add_char(to, '}');
    }
    text_add_char(to, ']');
}

static void add_entrant(text *to, const study *s, const entrant *e)
{
    text_format(to, "{\"%s\": %" PRId64 ", \"rank\": ", s->noun, e->id);
    json_finite(to, e->rank ? e->rank : (double)NAN);
    json_member(to, "state", e->state);
    json_key(to, s->step_noun);
    json_finite(to, e->step);
    add_cells(to, s, e, METRIC);
    add_cells(to, s, e, SETTING);
    if (s->folder) {
        text_format(to, ", \"index\": %d", e->position);
        json_member(to, "label", e->label);
        json_member(to, "message", e->message);
        add_attempts(to, e);
    }
    add_curves(to, s, e);
    text_add_char(to, '}');
}

void add_json(text *to, const study *s)
{
    text_format(to, "{\"version\": %d, \"ranking\": %s", JSON_VERSION,
                s->score_column < 0 ? "null" : "{");
    if (s->score_column >= 0) {
        json_member(to, "metric", s->ranked_by.metric);
        json_member(to, "mode", s->ranked_by.direction == HIGHEST ? "max" : "min");
        json_member(to, "at", s->ranked_by.moment == AT_BEST ? "best" : "last");
        text_add_char(to, '}');
    }
    text_add_string(to, ", \"members\": [");
    for (int i = 0; i < s->entrants.count; i++) {
        text_add_string(to, i ? ",\n" : "\n");
        add_entrant(to, s, &s->entrants.items[i]);
    }
    text_add_string(to, "\n], \"lineage\": [");
    for (int i = 0; i < s->lineage.count; i++) {
        const takeover *t = &s->lineage.items[i];
        text_format(to,
                    "%s\n{\"member\": %" PRId64 ", \"step\": %" PRId64 ", \"donor\": %" PRId64
                    ", \"donor_step\": %" PRId64,
                    i ? "," : "", t->taker, t->step, t->donor, t->donor_step);
        json_member(to, "values", t->values);
        text_add_char(to, '}');
    }
    text_add_string(to, "\n]}\n");
}
