#include "cli/report/study.h"

#include "jobs/common/json.h"
#include "jobs/common/units.h"

#include <math.h>
#include <stdlib.h>

covey_status study_begin(study *s, const char *noun, const char *step_noun)
{
    *s = (study){.noun = noun, .step_noun = step_noun, .score_column = -1};
    return json_reader_open(&s->json);
}

entrant *study_add_entrant(study *s, int64_t id, const char *state, const char *label,
                           const char *message)
{
    tally_add(&s->tally, state, 1);
    LIST_ADD(s->entrants, (entrant){.id = id,
                                    .position = s->entrants.count,
                                    .state = copy_string(state),
                                    .label = copy_string(label),
                                    .message = copy_string(equal(message, state) ? "" : message),
                                    .seconds = UNKNOWN,
                                    .score = NAN,
                                    .step = NAN});
    return &s->entrants.items[s->entrants.count - 1];
}

/* Names mostly come in the same order again, so the search goes on from the last one. */
static int find_or_add_column(study *s, column_kind kind, const char *name)
{
    for (int tried = 0; tried < s->columns.count; tried++) {
        int i = (s->last_found + tried) % s->columns.count;
        if (s->columns.items[i].kind == kind && equal(s->columns.items[i].name, name))
            return s->last_found = i;
    }
    if (s->columns.count == COLUMN_LIMIT) {
        s->lacks_columns = true;
        return -1;
    }
    LIST_ADD(s->columns, (column){.name = copy_string(name), .kind = kind});
    return s->columns.count - 1;
}

cell *study_cell(study *s, entrant *e, column_kind kind, const char *name)
{
    int index = find_or_add_column(s, kind, name);
    while (e->cells.count <= index)
        LIST_ADD(e->cells, (cell){0});
    return index < 0 ? NULL : &e->cells.items[index];
}

const cell *cell_of(const entrant *e, int index)
{
    static const cell absent;
    return index < e->cells.count ? &e->cells.items[index] : &absent;
}

static void cell_set(cell *c, value_kind kind, const char *data, size_t length)
{
    free(c->written);
    c->kind = kind;
    c->written = copy_bytes(data, length);
}

void cell_set_number(cell *c, double number)
{
    text digits = {0};
    json_number(&digits, number);
    cell_set(c, NUMERIC, text_string(&digits), digits.length);
    text_free(&digits);
}

void cell_set_json(cell *c, const study *s, const char *json, size_t length)
{
    if (!json_is_valid(&s->json, json, length) || json_past_spaces(json) != json ||
        json_value_end(json) != json + length) {
        cell_set(c, TEXTUAL, json, length);
    } else if (*json == '"') {
        text decoded = {0};
        json_decode_string(&decoded, &s->json, json, length);
        cell_set(c, TEXTUAL, text_string(&decoded), decoded.length);
        text_free(&decoded);
    } else {
        cell_set(c, strchr("[{tfn", *json) ? OTHER_JSON : NUMERIC, json, length);
    }
}

void add_cell(text *to, const cell *c)
{
    if (c->kind == NUMERIC)
        add_metric_value(to, c->written);
    else if (c->kind != ABSENT)
        text_add_string(to, c->written);
}

typedef struct object_reader {
    const char *at; /* the brace or comma before the next member */
    text name;
    const char *value;
    size_t length;
} object_reader;

static object_reader read_object(const study *s, const char *json)
{
    bool is_object = *json == '{' && json_is_valid(&s->json, json, strlen(json));
    return (object_reader){.at = is_object ? json : "}"};
}

static bool next_member(object_reader *r, const study *s)
{
    const char *name = *r->at == '}' ? r->at : json_past_spaces(r->at + 1);
    if (*name == '}') {
        text_free(&r->name);
        return false;
    }
    const char *end = json_value_end(name);
    json_decode_string(&r->name, &s->json, name, (size_t)(end - name));
    r->value = json_past_spaces(json_past_spaces(end) + 1);
    r->length = (size_t)(json_value_end(r->value) - r->value);
    r->at = json_past_spaces(r->value + r->length);
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): SQLite's validation bounds the depth. */
static void add_members(study *s, entrant *e, column_kind kind, const char *prefix, object_reader r)
{
    text name = {0};
    for (; next_member(&r, s); text_cut(&name, 0)) {
        text_format(&name, "%s%s", prefix, text_string(&r.name));
        if (*r.value == '{' && *json_past_spaces(r.value + 1) != '}') {
            text_add_char(&name, '.');
            add_members(s, e, kind, text_string(&name), (object_reader){.at = r.value});
            continue;
        }
        cell *c = study_cell(s, e, kind, text_string(&name));
        /* As for {"a.b": 1, "a": {"b": 2}}, or a metric named "result". */
        while (c && (c->kind != ABSENT || c->curve.count)) {
            text_add_char(&name, '\'');
            c = study_cell(s, e, kind, text_string(&name));
        }
        if (c)
            cell_set_json(c, s, r.value, r.length);
    }
    text_free(&name);
}

void study_add_object(study *s, entrant *e, column_kind kind, const char *prefix, const char *json)
{
    add_members(s, e, kind, prefix, read_object(s, json));
}

/* PBT records a choice among objects as {"choice": position, "shown": text}. */
static void add_varied_value(text *to, const study *s, const object_reader *varied)
{
    cell c = {0};
    cell_set_json(&c, s, varied->value, varied->length);
    if (*varied->value == '{')
        for (object_reader r = {.at = varied->value}; next_member(&r, s);)
            if (equal(text_string(&r.name), "shown"))
                cell_set_json(&c, s, r.value, r.length);
    add_cell(to, &c);
    free(c.written);
}

void study_add_takeover(study *s, takeover t, const char *values_json)
{
    text values = {0};
    for (object_reader r = read_object(s, values_json); next_member(&r, s);) {
        text_format(&values, "%s%s=", values.length ? " " : "", text_string(&r.name));
        add_varied_value(&values, s, &r);
    }
    t.values = copy_string(text_string(&values));
    LIST_ADD(s->lineage, t);
    text_free(&values);
}

void study_set_policy(study *s, const char *policy, const char *metric, bool maximizes)
{
    if (!*policy || s->policy_metric)
        return;
    s->policy_metric = copy_string(metric);
    s->by_policy = (criterion){s->policy_metric, maximizes ? HIGHEST : LOWEST,
                               equal(policy, "early-stopping") ? AT_BEST : AT_LAST};
}

column_order shown_columns(const study *s)
{
    column_order order = {0};
    if (s->score_column >= 0)
        LIST_ADD(order, s->score_column);
    for (int i = 0; i < s->columns.count; i++)
        if (s->columns.items[i].kind == METRIC && i != s->score_column)
            LIST_ADD(order, i);
    for (int i = 0; i < s->columns.count; i++)
        if (s->columns.items[i].kind == SETTING && s->columns.items[i].varies)
            LIST_ADD(order, i);
    return order;
}

static void entrant_free(entrant *e)
{
    for (int i = 0; i < e->cells.count; i++) {
        free(e->cells.items[i].written);
        free(e->cells.items[i].curve.items);
    }
    for (int i = 0; i < e->attempts.count; i++) {
        free(e->attempts.items[i].node);
        free(e->attempts.items[i].devices);
    }
    free(e->cells.items);
    free(e->attempts.items);
    free(e->state);
    free(e->label);
    free(e->message);
}

void study_free(study *s)
{
    for (int i = 0; i < s->entrants.count; i++)
        entrant_free(&s->entrants.items[i]);
    for (int i = 0; i < s->columns.count; i++)
        free(s->columns.items[i].name);
    for (int i = 0; i < s->lineage.count; i++)
        free(s->lineage.items[i].values);
    free(s->entrants.items);
    free(s->columns.items);
    free(s->lineage.items);
    free(s->policy_metric);
    json_reader_close(&s->json);
}
