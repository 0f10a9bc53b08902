/* The value of a setting or a metric, and when it counts as a number. */
#include "report/study.h"
#include "support/json.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

bool is_same_cell(const cell *a, const cell *b)
{
    return a->kind == b->kind && (a->kind == ABSENT || equal(a->written, b->written));
}

static void cell_set(cell *c, value_kind kind, field written)
{
    char *copy = copy_bytes(written.data, written.length);
    free(c->written);
    c->kind = kind;
    c->written = copy;
}

void cell_set_number(cell *c, double number)
{
    SCOPED text digits = {0};
    json_number(&digits, number);
    cell_set(c, NUMERIC, field_of(&digits));
}

void cell_set_json(cell *c, field json)
{
    if (!json_is_valid(json)) {
        cell_set(c, TEXTUAL, json);
    } else if (*json.data == '"') {
        SCOPED text decoded = {0};
        json_decode_string(&decoded, json);
        cell_set(c, TEXTUAL, field_of(&decoded));
    } else {
        cell_set(c, strchr("[{tfn", *json.data) ? OTHER_JSON : NUMERIC, json);
    }
}

/* Digits that begin with a zero, such as 007 or 0110, are a name. Spaces around a number are what
 * is left of a list that was typed as "0.1, 0.01". */
static bool spells_number(const char *string, size_t length, double *number)
{
    for (; length && *string == ' '; length--)
        string++;
    while (length && string[length - 1] == ' ')
        length--;
    const char *digits = string + (*string == '+' || *string == '-');
    if (!length || strspn(string, "+-.0123456789eE") != length ||
        (digits[0] == '0' && isdigit((unsigned char)digits[1])))
        return false;
    char *end;
    *number = strtod(string, &end);
    return end == string + length && isfinite(*number);
}

bool cell_number(const cell *c, double *number)
{
    if (c->kind == TEXTUAL && spells_number(c->written, strlen(c->written), number))
        return true;
    *number = c->kind == NUMERIC ? strtod(c->written, NULL) : (double)NAN;
    return c->kind == NUMERIC;
}

/* A run may hold millions of values, so only the last of each metric is decoded. */
void study_add_report(study *s, member *m, int64_t report, double step, const char *name,
                      const char *json)
{
    cell *c = study_cell(s, m, METRIC, name);
    if (!c)
        return;
    bool is_number;
    double value = json_single_number(json, &is_number);
    if (is_number || (*json == '"' && spells_number(json + 1, strcspn(json + 1, "\""), &value))) {
        s->columns.items[c - m->cells.items].has_given_steps |= !isnan(step);
        step = isnan(step) ? c->curve.count + 1 : step;
        LIST_ADD(c->curve, (point){report, step, value});
    }
    free(c->written);
    size_t brackets = is_number ? strspn(json, "[") : 0;
    c->written =
        copy_bytes(json + brackets, is_number ? strcspn(json, "]") - brackets : strlen(json));
}

void member_end_reports(member *m)
{
    for (int i = 0; i < m->cells.count; i++)
        if (m->cells.items[i].written)
            cell_set_json(&m->cells.items[i], field_of_string(m->cells.items[i].written));
}

void add_cell(text *to, const cell *c)
{
    if (c->kind == NUMERIC)
        add_metric_value(to, c->written);
    else if (c->kind != ABSENT)
        text_add_string(to, c->written);
}
