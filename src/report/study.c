#include "report/study.h"

#include "support/units.h"

#include <math.h>
#include <stdlib.h>

void study_begin(study *s, const char *noun, const char *step_noun)
{
    *s = (study){
        .noun = noun, .step_noun = step_noun, .has_jobs = equal(noun, "job"), .score_column = -1};
}

member *study_add_member(study *s, int64_t id, const char *state, const char *label,
                         const char *message)
{
    state_counts_add(&s->state_counts, state, 1);
    LIST_ADD(s->members, (member){.id = id,
                                  .position = s->members.count,
                                  .state = copy_string(state),
                                  .label = copy_string(label),
                                  .message = copy_string(equal(message, state) ? "" : message),
                                  .seconds = UNKNOWN,
                                  .score = NAN,
                                  .step = NAN});
    return &s->members.items[s->members.count - 1];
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

cell *study_cell(study *s, member *m, column_kind kind, const char *name)
{
    int index = find_or_add_column(s, kind, name);
    while (m->cells.count <= index)
        LIST_ADD(m->cells, (cell){0});
    return index < 0 ? NULL : &m->cells.items[index];
}

const cell *cell_of(const member *m, int index)
{
    static const cell absent;
    return index < m->cells.count ? &m->cells.items[index] : &absent;
}

/* NOLINTNEXTLINE(misc-no-recursion): the JSON reader limits the depth. */
static void add_object(study *s, member *m, column_kind kind, const char *prefix,
                       const json_pairs *members)
{
    SCOPED text key = {0}, name = {0};
    SCOPED json_pairs inner = {0};
    for (int i = 0; i < members->count; i++, text_cut(&name, 0)) {
        json_decode_string(&key, members->items[i].name);
        text_format(&name, "%s%s", prefix, text_string(&key));
        if (json_read_object(&inner, members->items[i].value) && inner.count) {
            text_add_char(&name, '.');
            add_object(s, m, kind, text_string(&name), &inner);
            continue;
        }
        cell *c = study_cell(s, m, kind, text_string(&name));
        /* A name may be taken, as in {"a.b": 1, "a": {"b": 2}}, or by a metric named "result". */
        while (c && (c->kind != ABSENT || c->curve.count)) {
            text_add_char(&name, '\'');
            c = study_cell(s, m, kind, text_string(&name));
        }
        if (c)
            cell_set_json(c, members->items[i].value);
    }
}

void study_add_settings(study *s, member *m, const char *json)
{
    SCOPED json_pairs settings = {0};
    json_read_object(&settings, field_of_string(json));
    add_object(s, m, SETTING, "", &settings);
}

void study_add_given_settings(study *s, member *m, const char *json)
{
    member at_first = {0};
    study_add_settings(s, &at_first, json);
    m->given = at_first.cells;
}

/* A result that is no dict is stored as {"result": value}. */
void study_add_result(study *s, member *m, const char *json)
{
    SCOPED json_pairs members = {0};
    json_read_object(&members, field_of_string(json));
    bool is_single = members.count == 1 && starts_with(members.items[0].name.data, "\"result\"");
    add_object(s, m, METRIC, is_single ? "" : "result.", &members);
}

/* PBT records a choice among objects as {"choice": position, "shown": text}. */
static void add_varied_value(text *to, field json)
{
    SCOPED json_pairs members = {0};
    json_read_object(&members, json);
    for (int i = 0; i < members.count; i++)
        if (starts_with(members.items[i].name.data, "\"shown\""))
            json = members.items[i].value;
    cell c = {0};
    cell_set_json(&c, json);
    add_cell(to, &c);
    free(c.written);
}

void study_add_copy(study *s, state_copy t, const char *values_json)
{
    SCOPED text name = {0}, values = {0};
    SCOPED json_pairs members = {0};
    json_read_object(&members, field_of_string(values_json));
    for (int i = 0; i < members.count; i++) {
        json_decode_string(&name, members.items[i].name);
        text_format(&values, "%s%s=", i ? " " : "", text_string(&name));
        add_varied_value(&values, members.items[i].value);
    }
    t.values = copy_string(text_string(&values));
    LIST_ADD(s->lineage, t);
    s->is_pbt = true; /* a run from before format 3 does not name its policy */
}

void study_set_policy(study *s, const char *policy, const char *metric, bool maximizes)
{
    if (!*policy || s->policy_metric)
        return;
    s->is_pbt |= equal(policy, "pbt");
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
        if (s->columns.items[i].kind == METRIC && i != s->score_column &&
            (s->score_column < 0 || !equal(s->columns.items[i].name, score_axis(s)) ||
             !is_axis_metric(&s->columns.items[i])))
            LIST_ADD(order, i);
    for (int i = 0; i < s->columns.count; i++)
        if (s->columns.items[i].kind == SETTING && s->columns.items[i].varies)
            LIST_ADD(order, i);
    return order;
}

static void cell_free(cell *c)
{
    free(c->written);
    free(c->curve.items);
}

static void cells_free(cells *all)
{
    for (int i = 0; i < all->count; i++)
        cell_free(&all->items[i]);
    free(all->items);
}

static void group_free(group *g, int columns)
{
    for (int i = 0; i < columns; i++) {
        cell_free(&g->cells[i].cell);
        free(g->cells[i].band);
    }
    free(g->cells);
    free(g->members.items);
}

static void member_free(member *m)
{
    cells_free(&m->cells);
    cells_free(&m->given);
    for (int i = 0; i < m->attempts.count; i++) {
        free(m->attempts.items[i].node);
        free(m->attempts.items[i].devices);
    }
    free(m->attempts.items);
    free(m->state);
    free(m->label);
    free(m->message);
}

void study_free(study *s)
{
    for (int i = 0; i < s->members.count; i++)
        member_free(&s->members.items[i]);
    for (int i = 0; i < s->columns.count; i++)
        free(s->columns.items[i].name);
    for (int i = 0; i < s->lineage.count; i++)
        free(s->lineage.items[i].values);
    for (int i = 0; i < s->groups.count; i++)
        group_free(&s->groups.items[i], s->columns.count);
    free(s->groups.items);
    free(s->over.items);
    text_free(&s->notes);
    free(s->members.items);
    free(s->columns.items);
    free(s->lineage.items);
    free(s->policy_metric);
}
