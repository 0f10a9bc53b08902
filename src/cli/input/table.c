#include "cli/input/table.h"

#include "cli/input/decode.h"
#include "jobs/run/options.h"

#include <stdarg.h>
#include <stdio.h>

static bool has_json_line(const char *content)
{
    /* Also under a title, to be refused for what it is. */
    for (int line = 0; line < 3; line++) {
        content += strspn(content, " \t\n");
        if (*content == '{' ||
            (*content == '[' && content[1 + strspn(content + 1, " \t\n")] == '{'))
            return line == 0 || starts_with(content, "{\"");
        if (strcspn(content, ",;\t") < strcspn(content, "\n"))
            return false;
        content += strcspn(content, "\n");
    }
    return false;
}

covey_status table_parse(table *t, const text *content, const strings *wanted)
{
    const char *data = text_string(content);
    if (require_utf8(content))
        return COVEY_INVALID;
    if (!data[strspn(data, " \t\n")])
        return FAIL(COVEY_INVALID, "it is empty");
    covey_status status = (has_json_line(data) ? parse_json_lines : parse_csv)(t, data, wanted);
    return status || t->row_count ? status : FAIL(COVEY_INVALID, "it has a header and no rows");
}

covey_status table_add_row(table *t, const text *row)
{
    if (t->row_count == JOB_LIMIT)
        return FAIL(COVEY_INVALID, "it has over %d rows, the limit on a run's jobs", JOB_LIMIT);
    PACK(&t->rows, BYTES(field_of(row)));
    t->row_count++;
    return COVEY_OK;
}

void table_note(table *t, const char *format, ...)
{
    char *note;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&note, format, arguments) >= 0)
        LIST_ADD(t->notes, note);
    va_end(arguments);
}

const char *row_value(field row, const char *name, size_t length)
{
    while (row.length) {
        field key = take_field(&row);
        const char *value = take_string(&row);
        if (key.length == length && memcmp(key.data, name, length) == 0)
            return value;
    }
    return NULL;
}

void table_free(table *t)
{
    strings_free(&t->names);
    strings_free(&t->notes);
    text_free(&t->rows);
}
