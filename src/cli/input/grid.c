#include "cli/input/grid.h"

#include <stdlib.h>

/* The end of the quotation that starts at `at`, or else `at`. Quotes count only around whole words,
 * so that an apostrophe opens nothing. */
static const char *skip_quotation(const char *at)
{
    if (!strchr("\"'", *at) || !strchr("=,:([{ ", at[-1]))
        return at;
    const char *end = at + 1;
    while (*end && *end != *at)
        end += *end == '\\' && end[1] ? 2 : 1;
    return *end && strchr(",:)]} ", end[1]) ? end : at;
}

/* Notes where each bracket or quotation in `list` ends, at the place where it starts. Any kind of
 * bracket closes any other, as in [0,1). False if one stays open. */
static bool find_groups(int *ends, const char *list)
{
    LIST(int) open = {0};
    for (const char *at = list + 1; *at; at++) {
        int place = (int)(at - list);
        if (*at == '\\' && at[1]) {
            at++;
        } else if (strchr("([{", *at)) {
            LIST_ADD(open, place);
        } else if (strchr(")]}", *at) && open.count) {
            ends[open.items[--open.count]] = place;
        } else {
            at = skip_quotation(at);
            ends[place] = (int)(at - list);
        }
    }
    free(open.items);
    return !open.count;
}

static covey_status add_value(strings *values, const char *value)
{
    const char *call = value + strspn(value, " ");
    if (starts_with(call, "range("))
        return add_range(values, call);
    LIST_ADD(*values, copy_string(value));
    return COVEY_OK;
}

/* `list` starts at the equals sign. */
static covey_status add_values(axis *a, const char *list)
{
    SCOPED int *ends = allocate(strlen(list) + 1, sizeof *ends);
    a->has_open_bracket = !find_groups(ends, list);
    SCOPED text value = {0};
    for (int at = 0, group_end = 0; list[at]; text_cut(&value, 0)) {
        for (at++; list[at] && (list[at] != ',' || at < group_end); at++) {
            group_end = ends[at] > group_end ? ends[at] : group_end;
            at += starts_with(list + at, "\\,");
            text_add_char(&value, list[at]);
        }
        TRY(add_value(&a->values, text_string(&value)));
    }
    return COVEY_OK;
}

const axis *axis_named(const axes *grid, const char *name, size_t length)
{
    for (int i = 0; i < grid->count; i++)
        if (strlen(grid->items[i].name) == length && starts_with(name, grid->items[i].name))
            return &grid->items[i];
    return NULL;
}

covey_status axes_add(axes *grid, const char *rule)
{
    size_t length = strcspn(rule, "={}");
    if (!length || rule[length] != '=' || !rule[length + 1])
        return FAIL(COVEY_INVALID,
                    "must be NAME=VALUE,VALUE,... such as lr=0.1,0.01, not \"%.80s\"", rule);
    if (axis_named(grid, rule, length))
        return FAIL(COVEY_INVALID, "names %.*s twice; list all its values once", (int)length, rule);
    LIST_ADD(*grid, (axis){.name = copy_bytes(rule, length)});
    return add_values(&grid->items[grid->count - 1], rule + length);
}

void axes_free(axes *grid)
{
    for (int i = 0; i < grid->count; i++) {
        free(grid->items[i].name);
        strings_free(&grid->items[i].values);
    }
    free(grid->items);
    *grid = (axes){0};
}
