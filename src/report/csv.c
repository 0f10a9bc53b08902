#include "report/report.h"
#include "support/json.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static bool starts_formula(const char *at)
{
    /* The last four are the full-width forms, which some spreadsheets take too. */
    static const char *const signs[] = {"=", "+", "-", "@", "\uFF1D", "\uFF0B", "\uFF0D", "\uFF20"};
    at += strspn(at, " \"");
    for (int i = 0; i < LENGTH(signs); i++)
        if (starts_with(at, signs[i]))
            return true;
    return false;
}

static bool is_plain_number(const char *string)
{
    char *end;
    strtod(string, &end);
    return !*end && !string[strspn(string, "+-.0123456789eE")];
}

/* An apostrophe keeps a spreadsheet from running it. Where the list separator is a semicolon, one
 * also begins a cell, whatever the quotes say. */
static void add_text(text *to, const char *prefix, const char *string)
{
    SCOPED text printable = {0};
    text_add_string(&printable, prefix);
    add_printable(&printable, string, strlen(string));
    const char *start = text_string(&printable);
    bool is_quoted = strpbrk(start, ",;\""), is_number = is_plain_number(start);
    text_add_string(to, is_quoted ? ",\"" : ",");
    for (const char *at = start; *at; at++) {
        if (!is_number && (at == start || at[-1] == ';') && starts_formula(at))
            text_add_char(to, '\'');
        text_add(to, *at == '"' ? "\"\"" : at, *at == '"' ? 2 : 1);
    }
    text_add_string(to, is_quoted ? "\"" : "");
}

static void add_cells(text *to, const study *s, const member *m, column_kind kind)
{
    for (int i = 0; i < s->columns.count; i++) {
        const cell *c = cell_of(m, i);
        if (s->columns.items[i].kind != kind)
            continue;
        if (c->kind == NUMERIC)
            text_format(to, ",%s", c->written);
        else
            add_text(to, "", c->kind == ABSENT ? "" : c->written);
    }
}

static void add_number(text *to, double number)
{
    text_add_char(to, ',');
    if (!isnan(number))
        json_number(to, number);
}

static void add_group(text *to, const study *s, const group *g)
{
    text_format(to, ",%d,%.0d,%d", g->id, g->rank, g->members.count);
    for (int i = 0; i < s->columns.count; i++) {
        if (!is_averaged(s, i))
            continue;
        add_number(to, g->cells[i].value.mean);
        add_number(to, g->cells[i].value.std);
        text_format(to, ",%d", g->cells[i].value.count);
    }
}

static void add_group_headings(text *to, const study *s)
{
    static const char *const prefixes[] = {"mean.", "std.", "count."};
    text_add_string(to, ",group,group_rank,group_size");
    for (int i = 0; i < s->columns.count; i++)
        for (int j = 0; is_averaged(s, i) && j < LENGTH(prefixes); j++)
            add_text(to, prefixes[j], s->columns.items[i].name);
}

static void add_row(text *to, const study *s, const member *m)
{
    text_format(to, "%.0d,%" PRId64, m->rank, m->id);
    add_text(to, "", m->state);
    add_number(to, m->step);
    add_cells(to, s, m, METRIC);
    add_cells(to, s, m, SETTING);
    if (s->has_jobs) {
        const attempt *last = m->attempts.count ? &m->attempts.items[m->attempts.count - 1] : NULL;
        text_add_char(to, ',');
        if (m->seconds >= 0)
            text_format(to, "%.3f", m->seconds);
        add_text(to, "", last ? last->node : "");
        add_text(to, "", last ? last->devices : "");
        add_text(to, "", m->label);
        add_text(to, "", m->message);
    }
    if (m->group)
        add_group(to, s, m->group);
    text_add_char(to, '\n');
}

void add_csv(text *to, const study *s)
{
    text_format(to, "rank,%s,state,%s", s->noun, s->step_noun);
    for (column_kind kind = METRIC; kind <= SETTING; kind++)
        for (int i = 0; i < s->columns.count; i++)
            if (s->columns.items[i].kind == kind)
                add_text(to, kind == METRIC ? "metrics." : "config.", s->columns.items[i].name);
    text_add_string(to, s->has_jobs ? ",seconds,node,gpus,label,message" : "");
    if (s->groups.count)
        add_group_headings(to, s);
    text_add_char(to, '\n');
    for (int i = 0; i < s->members.count; i++)
        add_row(to, s, &s->members.items[i]);
}
