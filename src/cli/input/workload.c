#include "cli/input/workload.h"

#include "cli/input/decode.h"
#include "cli/input/template.h"
#include "jobs/run/options.h"
#include "support/json.h"

#include <ctype.h>
#include <stdlib.h>

/* The arguments are the key too: a job is the same if its command is. */
static void add_job(workload *w, const text *arguments, const text *command, field row,
                    const strings *used)
{
    SCOPED text label = {0}, config = {0};
    text_add_char(&config, '{');
    while (row.length) {
        const char *name = take_string(&row);
        field value = take_field(&row);
        json_member(&config, name, value.data);
        if (strings_find(used, name) < 0)
            continue;
        text_format(&label, "%s%s=", label.length ? " " : "", name);
        add_quoted(&label, value);
    }
    text_add_char(&config, '}');
    PACK_MESSAGE(&w->messages, STRING("job"), BYTES(field_of(arguments)),
                 BYTES(field_of(label.length ? &label : command)), BYTES(field_of(command)),
                 BYTES(field_of(&config)), BYTES(field_of(arguments)));
    w->count++;
}

static covey_status add_command(workload *w, char *const *parts, field row, const strings *used)
{
    SCOPED text arguments = {0}, with_empty = {0}, command = {0}, word = {0};
    size_t length = 0;
    for (; *parts && length <= COMMAND_LIMIT; parts++, text_cut(&word, 0)) {
        expand_word(&word, *parts, row, w->count);
        PACK(&with_empty, BYTES(field_of(&word)));
        if (!word.length && is_placeholder(*parts))
            continue;
        length += word.length + (length > 0);
        PACK(&arguments, BYTES(field_of(&word)));
        text_add_string(&command, command.length ? " " : "");
        add_quoted(&command, field_of(&word));
    }
    if (length > COMMAND_LIMIT)
        return FAIL(COVEY_INVALID, "the command of job %d is over the limit of %d bytes", w->count,
                    COMMAND_LIMIT);
    if (!arguments.length)
        return FAIL(COVEY_INVALID, "the command of job %d is empty", w->count);
    if (with_empty.length > arguments.length)
        PACK(&w->former_keys, NUMBER(w->count), BYTES(field_of(&with_empty)));
    add_job(w, &arguments, &command, row, used);
    return COVEY_OK;
}

void workload_use_former_keys(workload *w)
{
    text messages = {0};
    field former = field_of(&w->former_keys), rest = field_of(&w->messages);
    for (int index = 0; rest.length; index++) {
        field message = take_field(&rest), verb = take_field(&message), key = take_field(&message);
        if (former.length && take_number(&(field){former.data, former.length}) == index) {
            take_number(&former);
            key = take_field(&former);
        }
        SCOPED text changed = {0};
        PACK(&changed, BYTES(verb), BYTES(key));
        text_add(&changed, message.data, message.length);
        PACK(&messages, BYTES(field_of(&changed)));
    }
    text_free(&w->messages);
    w->messages = messages;
}

static bool looks_like_a_name(const char *name)
{
    const char *at = name;
    while (isalnum((unsigned char)*at) || (*at && strchr("_-. ", *at)))
        at++;
    return !*at && (isalpha((unsigned char)*name) || *name == '_');
}

static bool is_declared(const char *name, const axes *grid, const table *t)
{
    return axis_named(grid, name, strlen(name)) || strings_find(&t->names, name) >= 0;
}

static void note_stray_names(workload *w, const strings *used, const axes *grid, const table *t)
{
    for (int i = 0; i < used->count; i++) {
        const char *name = used->items[i];
        if (looks_like_a_name(name) && !is_builtin(name) && !is_declared(name, grid, t))
            add_note(&w->notes, "{%s} is in no --grid or --table, so jobs get it as it is", name);
    }
    for (int i = 0; i < grid->count; i++) {
        const axis *a = &grid->items[i];
        if (strings_find(used, a->name) < 0)
            add_note(&w->notes, "the command has no {%s}, so its values only repeat the jobs",
                     a->name);
        else if (a->has_open_bracket)
            add_note(&w->notes,
                     "a bracket in the values of {%s} is never closed, so it is plain text",
                     a->name);
    }
}

typedef struct value_kinds {
    bool has_empty, has_flag;
} value_kinds;

static void add_kind(value_kinds *kinds, const char *value)
{
    if (!*value)
        kinds->has_empty = true;
    else if (*value == '-' && !isdigit((unsigned char)value[1]) && value[1] != '.')
        kinds->has_flag = true;
}

static value_kinds kinds_of(const char *name, size_t length, const axes *grid, const table *t)
{
    value_kinds kinds = {0};
    const axis *a = axis_named(grid, name, length);
    for (int i = 0; a && i < a->values.count; i++)
        add_kind(&kinds, a->values.items[i]);
    for (field rows = field_of(&t->rows); !a && rows.length;) {
        const char *value = packed_value(take_field(&rows), name, length);
        if (value)
            add_kind(&kinds, value);
    }
    return kinds;
}

/* Among flags, an empty value is meant. Elsewhere it may be a stray comma or a cell that was
 * forgotten, and the next argument would take its place. */
static void note_empty_values(workload *w, char *const *command, const axes *grid, const table *t)
{
    for (char *const *word = command; *word; word++) {
        if (!is_placeholder(*word))
            continue;
        value_kinds kinds = kinds_of(*word + 1, strlen(*word) - 2, grid, t);
        if (!kinds.has_empty || kinds.has_flag)
            continue;
        if (word > command && starts_with(word[-1], "--") && word[-1][2] && !strchr(word[-1], '='))
            add_note(&w->notes, "where %s is empty, %s gets no value; %s=%s gives it an empty one",
                     *word, word[-1], word[-1], *word);
        else
            add_note(&w->notes, "where %s is empty, that argument is left out", *word);
    }
    for (int i = 0; i < grid->count; i++) {
        SCOPED text placeholder = text_of("{%s}", grid->items[i].name);
        bool is_in_word = false;
        for (char *const *word = command; *word; word++)
            is_in_word |= strstr(*word, placeholder.data) && !is_placeholder(*word);
        value_kinds kinds = kinds_of(grid->items[i].name, placeholder.length - 2, grid, t);
        if (is_in_word && kinds.has_empty && !kinds.has_flag)
            add_note(&w->notes, "one value of %s is empty", placeholder.data);
    }
}

/* Otherwise {seed} would be covey's own, with a column "Seed" beside it. */
static covey_status check_spelling(const char *declared, const strings *used, const axes *grid,
                                   const table *t)
{
    for (int i = 0; strings_find(used, declared) < 0 && i < used->count; i++) {
        const char *name = used->items[i];
        if (strcasecmp(name, declared) == 0 && !is_declared(name, grid, t))
            return FAIL(COVEY_INVALID,
                        "the command has {%.100s}, but the values are named {%.100s}", name,
                        declared);
    }
    return COVEY_OK;
}

static covey_status add_points(workload *w, char *const *command, const axes *grid, const table *t,
                               const strings *used)
{
    for (int i = 0; i < t->names.count; i++)
        TRY(check_spelling(t->names.items[i], used, grid, t));
    double points = 1;
    for (int i = 0; i < grid->count; i++) {
        TRY(check_spelling(grid->items[i].name, used, grid, t));
        points *= grid->items[i].values.count;
        if (strings_find(&t->names, grid->items[i].name) >= 0)
            return FAIL(COVEY_INVALID, "%.100s is in both --grid and --table", grid->items[i].name);
    }
    if (points * t->row_count > JOB_LIMIT)
        return FAIL(COVEY_INVALID, "that makes %.15g jobs, and the limit is %d",
                    points * t->row_count, JOB_LIMIT);
    SCOPED text values = {0};
    for (field rows = field_of(&t->rows); rows.length;) {
        field row = take_field(&rows);
        for (int point = 0; point < points; point++, text_cut(&values, 0)) {
            text_add(&values, row.data, row.length);
            for (int i = 0, stride = (int)points; i < grid->count; i++) {
                const axis *a = &grid->items[i];
                stride /= a->values.count;
                PACK(&values, STRING(a->name),
                     STRING(a->values.items[point / stride % a->values.count]));
            }
            TRY(add_command(w, command, field_of(&values), used));
        }
    }
    return COVEY_OK;
}

covey_status workload_of_command(workload *w, char *const *command, const axes *grid,
                                 const text *table_text, const char *table_name)
{
    SCOPED_WITH(strings_free) strings used = {0};
    for (char *const *word = command; *word; word++)
        list_placeholders(&used, *word);
    SCOPED_WITH(table_free) table t = {0};
    covey_status status =
        table_text ? table_parse(&t, table_text, &used) : table_add_row(&t, &(text){0});
    if (status)
        error_prefix("%.100s: ", table_name);
    else
        status = add_points(w, command, grid, &t, &used);
    for (int i = 0; i < t.notes.count; i++)
        add_note(&w->notes, "%s: %s", table_name, t.notes.items[i]);
    note_stray_names(w, &used, grid, &t);
    note_empty_values(w, command, grid, &t);
    return status;
}

/* A line that ends in a backslash goes on in the next. */
static size_t command_length(const char *start)
{
    const char *at = start;
    while (*at && *at != '\n')
        at += *at == '\\' && at[1] ? 2 : 1;
    return (size_t)(at - start);
}

static bool ends_in_background(const char *line, size_t length)
{
    char quote = '\0', last = '\0';
    for (size_t i = 0; i < length; i++) {
        if (!quote && line[i] == '#' && i && isspace((unsigned char)line[i - 1]))
            break;
        if (!isspace((unsigned char)line[i]))
            last = line[i];
        if (line[i] == '\\' && quote != '\'')
            i++;
        else if (line[i] == quote)
            quote = '\0';
        else if (!quote && (line[i] == '"' || line[i] == '\''))
            quote = line[i];
    }
    return last == '&';
}

static void add_shell_line(workload *w, const char *start, size_t length)
{
    SCOPED char *line = copy_bytes(start, length);
    SCOPED text expanded = {0}, arguments = {0}, command = {0};
    expand_shell_line(&expanded, line, w->count);
    PACK(&arguments, STRING("/bin/sh"), STRING("-c"), BYTES(field_of(&expanded)));
    add_unmarked(&command, field_of(&expanded));
    add_job(w, &arguments, &command, (field){"", 0}, &(strings){0});
}

covey_status workload_of_lines(workload *w, const char *lines)
{
    for (const char *at = lines; *(at += strspn(at, " \t\n"));) {
        if (*at == '#') {
            at += strcspn(at, "\n");
            continue;
        }
        size_t length = command_length(at), kept = length;
        while (kept > 1 && strchr(" \t", at[kept - 1]) && at[kept - 2] != '\\')
            kept--;
        if (length > COMMAND_LIMIT)
            return FAIL(COVEY_INVALID, "line %d has %zu bytes, and the limit is %d",
                        line_number(lines, at), length, COMMAND_LIMIT);
        if (ends_in_background(at, kept))
            return FAIL(COVEY_INVALID,
                        "line %d ends in &, so its job would end before its command; "
                        "leave that out, since covey runs the lines side by side",
                        line_number(lines, at));
        if (w->count == JOB_LIMIT)
            return FAIL(COVEY_INVALID, "it has over %d commands, the limit on a run's jobs",
                        JOB_LIMIT);
        add_shell_line(w, at, kept);
        at += length;
    }
    return w->count ? COVEY_OK : FAIL(COVEY_INVALID, "it has no commands");
}
