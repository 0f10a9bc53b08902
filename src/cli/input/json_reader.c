#include "cli/input/json_reader.h"

#include "base/error.h"
#include "jobs/common/json.h"
#include "jobs/common/memory.h"

#include <stdlib.h>

covey_status json_reader_open(json_reader *r)
{
    *r = (json_reader){0};
    if (sqlite3_open(":memory:", &r->sqlite) ||
        sqlite3_prepare_v2(r->sqlite, "SELECT 1 WHERE json_valid(?)", -1, &r->validate, NULL) ||
        sqlite3_prepare_v2(r->sqlite, "SELECT json_extract(?, '$')", -1, &r->decode, NULL))
        return FAIL(COVEY_SYSTEM, "cannot read JSON: %s", sqlite3_errmsg(r->sqlite));
    return COVEY_OK;
}

void json_reader_close(json_reader *r)
{
    sqlite3_finalize(r->validate);
    sqlite3_finalize(r->decode);
    sqlite3_close(r->sqlite);
}

/* Replaces `json` with the query's result. */
static bool evaluate(text *json, sqlite3_stmt *query)
{
    char *argument = copy_string(text_string(json));
    sqlite3_bind_text(query, 1, argument, -1, SQLITE_STATIC);
    bool has_row = sqlite3_step(query) == SQLITE_ROW;
    const char *result = has_row ? (const char *)sqlite3_column_text(query, 0) : NULL;
    text_cut(json, 0);
    text_add_string(json, result ? result : "");
    sqlite3_reset(query);
    free(argument);
    return result != NULL;
}

bool json_is_valid(const json_reader *r, const char *json, size_t length)
{
    char *whole = copy_bytes(json, length);
    text strict = {0};
    json_strict(&strict, whole);
    bool is_valid = strlen(whole) == length && evaluate(&strict, r->validate);
    text_free(&strict);
    free(whole);
    return is_valid;
}

const char *json_past_spaces(const char *at)
{
    return at + strspn(at, " \t\r\n");
}

const char *json_value_end(const char *at)
{
    bool in_string = false;
    for (int depth = 0; *at && (in_string || depth || !strchr(",:} \t\r\n", *at)); at++) {
        if (in_string && *at == '\\' && at[1])
            at++;
        else if (*at == '"')
            in_string = !in_string;
        else if (!in_string)
            depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
    }
    return at;
}

bool json_decode_string(text *to, const json_reader *r, const char *json, size_t length)
{
    text_cut(to, 0);
    if (!memchr(json, '\\', length)) {
        text_add(to, json + 1, length - 2);
        return true;
    }
    bool has_zero = false;
    text_add(to, json, length);
    for (char *at = to->data; *at; at += *at == '\\' ? 2 : 1)
        if (starts_with(at, "\\u0000")) {
            has_zero = true;
            memset(at + 2, 'f', 3);
            at[5] = 'd';
        }
    return evaluate(to, r->decode) && !has_zero;
}
