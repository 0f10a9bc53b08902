#include "cli/input/decode.h"
#include "cli/input/json_reader.h"
#include "cli/input/table.h"

#include <stdlib.h>

static const char SPACES[] = " \t\r";
enum { NAME_LIMIT = 1000 };

typedef struct reader {
    json_reader json;
    text name, value, row;
} reader;

/* Gives the separator that follows the value, or NULL if no argument could hold it. */
static const char *read_value(text *value, const reader *r, const char *at)
{
    at = json_past_spaces(at);
    size_t length = (size_t)(json_value_end(at) - at);
    text_cut(value, 0);
    if (*at != '"')
        text_add(value, at, length);
    else if (!json_decode_string(value, &r->json, at, length) || require_utf8(value))
        return NULL;
    return json_past_spaces(at + length);
}

static covey_status read_object(table *t, reader *r, const char *at, size_t length)
{
    if (*at != '{' || !json_is_valid(&r->json, at, length))
        return FAIL(COVEY_INVALID, "is not a whole JSON object; JSON Lines has one on each line, "
                                   "with no commas or brackets between them");
    text_cut(&r->row, 0);
    for (bool is_empty = *json_past_spaces(at + 1) == '}'; !is_empty && *at != '}';) {
        if (!(at = read_value(&r->name, r, at + 1)) || !(at = read_value(&r->value, r, at + 1)))
            return FAIL(COVEY_INVALID,
                        "has \\u0000 or half a character, which no argument can hold");
        const char *name = text_string(&r->name);
        if (row_value(field_of(&r->row), name, r->name.length))
            return FAIL(COVEY_INVALID, "has \"%.100s\" twice", name);
        PACK(&r->row, STRING(name), BYTES(field_of(&r->value)));
        if (strings_find(&t->names, name) < 0)
            LIST_ADD(t->names, copy_string(name));
        if (t->names.count > NAME_LIMIT)
            return FAIL(COVEY_INVALID, "takes the file past the limit of %d names", NAME_LIMIT);
    }
    return COVEY_OK;
}

static covey_status check_complete(const table *t, const int *lines, const strings *wanted)
{
    bool uses_any = false;
    for (int i = 0; i < wanted->count; i++) {
        const char *name = wanted->items[i];
        if (strings_find(&t->names, name) < 0)
            continue;
        uses_any = true;
        field rows = field_of(&t->rows);
        for (int row = 0; row < t->row_count; row++)
            if (!row_value(take_field(&rows), name, strlen(name)))
                return FAIL(COVEY_INVALID, "line %d has no \"%.100s\", which the command uses",
                            lines[row], name);
    }
    return uses_any ? COVEY_OK
                    : FAIL(COVEY_INVALID, "the command uses none of its names, such as {%.100s}",
                           t->names.count ? t->names.items[0] : "name");
}

covey_status parse_json_lines(table *t, const char *content, const strings *wanted)
{
    reader r = {0};
    covey_status status = json_reader_open(&r.json);
    LIST(int) lines = {0};
    for (int line = 1; !status && *content; line++) {
        content += strspn(content, SPACES);
        size_t length = strcspn(content, "\n");
        if (length && *content != '#') {
            LIST_ADD(lines, line);
            status = read_object(t, &r, content, length)
                         ? FAIL_WITHIN(COVEY_INVALID, "line %d ", line)
                         : table_add_row(t, &r.row);
        }
        content += length + (content[length] == '\n');
    }
    if (!status && lines.count)
        status = check_complete(t, lines.items, wanted);
    free(lines.items);
    text_free(&r.name);
    text_free(&r.value);
    text_free(&r.row);
    json_reader_close(&r.json);
    return status;
}
