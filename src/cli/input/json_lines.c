/* SQLite validates each line and decodes its strings. The members are split here, since SQLite
 * would rewrite numbers, and a job must get 1e-3 or 0.10 as it was written. */
#include "cli/input/decode.h"
#include "cli/input/table.h"
#include "jobs/common/json.h"

#include <sqlite3.h>
#include <stdlib.h>

static const char SPACES[] = " \t\r";
enum { NAME_LIMIT = 1000 };

typedef struct reader {
    sqlite3 *sqlite;
    sqlite3_stmt *validate, *decode;
    text name, value, row;
} reader;

static bool evaluate(text *result, sqlite3_stmt *query, const char *json, size_t length)
{
    sqlite3_bind_text(query, 1, json, (int)length, SQLITE_STATIC);
    bool has_result = sqlite3_step(query) == SQLITE_ROW;
    const char *string = has_result ? (const char *)sqlite3_column_text(query, 0) : NULL;
    text_cut(result, 0);
    text_add_string(result, string ? string : "");
    sqlite3_reset(query);
    return string != NULL;
}

/* The end of the value at `at`, which is valid JSON. */
static const char *value_end(const char *at)
{
    bool in_string = false;
    for (int depth = 0; *at && (in_string || depth || !strchr(",:} \t\r", *at)); at++) {
        if (in_string && *at == '\\' && at[1])
            at++;
        else if (*at == '"')
            in_string = !in_string;
        else if (!in_string)
            depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
    }
    return at;
}

static bool has_zero_escape(const char *at, const char *end)
{
    for (; at < end; at += *at == '\\' ? 2 : 1)
        if (starts_with(at, "\\u0000"))
            return true;
    return false;
}

/* Gives the separator that follows the value, or NULL if no argument could hold it. */
static const char *read_value(text *value, const reader *r, const char *at)
{
    at += strspn(at, SPACES);
    const char *end = value_end(at);
    text_cut(value, 0);
    if (*at != '"')
        text_add(value, at, (size_t)(end - at));
    else if (has_zero_escape(at, end) || !evaluate(value, r->decode, at, (size_t)(end - at)) ||
             require_utf8(value))
        return NULL;
    return end + strspn(end, SPACES);
}

/* Python writes NaN and Infinity, which SQLite refuses. */
static bool is_valid(reader *r, const char *at, size_t length)
{
    char *line = copy_bytes(at, length);
    text strict = {0};
    json_strict(&strict, line);
    bool is_json = evaluate(&r->value, r->validate, text_string(&strict), strict.length);
    text_free(&strict);
    free(line);
    return is_json;
}

static covey_status read_object(table *t, reader *r, const char *at, size_t length)
{
    if (*at != '{' || !is_valid(r, at, length))
        return FAIL(COVEY_INVALID, "is not a whole JSON object; JSON Lines has one on each line, "
                                   "with no commas or brackets between them");
    text_cut(&r->row, 0);
    for (bool is_empty = at[1 + strspn(at + 1, SPACES)] == '}'; !is_empty && *at != '}';) {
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
    covey_status status = COVEY_OK;
    if (sqlite3_open(":memory:", &r.sqlite) ||
        sqlite3_prepare_v2(r.sqlite, "SELECT 1 WHERE json_valid(?)", -1, &r.validate, NULL) ||
        sqlite3_prepare_v2(r.sqlite, "SELECT json_extract(?, '$')", -1, &r.decode, NULL))
        status = FAIL(COVEY_SYSTEM, "cannot read JSON: %s", sqlite3_errmsg(r.sqlite));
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
    sqlite3_finalize(r.validate);
    sqlite3_finalize(r.decode);
    sqlite3_close(r.sqlite);
    return status;
}
