#include "support/json_reader.h"

#include <json-c/json.h>
#include <limits.h>
#include <stdlib.h>

enum { DEPTH_LIMIT = 2000, ESCAPE_LENGTH = 6, DIGITS_THAT_FIT = 18 };
static const char SPACES[] = {' ', '\t', '\r', '\n'};

static void skip(field *json, size_t length)
{
    json->data += length;
    json->length -= length;
}

static field trim(field json)
{
    while (json.length && memchr(SPACES, *json.data, sizeof SPACES))
        skip(&json, 1);
    while (json.length && memchr(SPACES, json.data[json.length - 1], sizeof SPACES))
        json.length--;
    return json;
}

/* Gives the length that the first value has if it is valid, and copies it for json-c to judge.
 * Version 0.13 allows nothing after a value. Since 0.17 an integer must fit 64 bits, so the copy
 * lacks the later digits of a long number. */
static size_t copy_value(text *copy, field json)
{
    size_t length = 0, copied = 0;
    bool is_quoted = false, is_escaped = false;
    text_cut(copy, 0);
    for (int depth = 0, digits = 0; length < json.length; length++) {
        char c = json.data[length];
        if (is_quoted) {
            is_quoted = is_escaped || c != '"';
            is_escaped = !is_escaped && c == '\\';
            continue;
        }
        if (!depth && (c == ',' || c == ':' || c == '}' || c == ']'))
            break;
        is_quoted = c == '"';
        depth += (c == '[' || c == '{') - (c == ']' || c == '}');
        digits = c >= '0' && c <= '9' ? digits + 1 : 0;
        if (digits > DIGITS_THAT_FIT) {
            text_add(copy, json.data + copied, length - copied);
            copied = length + 1;
        }
    }
    text_add(copy, json.data + copied, length - copied);
    return length;
}

/* Takes the first value off `json` and gives its text, which is empty if it is not valid. A
 * string's decoded text is added to `decoded`, unless that is NULL. */
static field take_value(field *json, text *decoded)
{
    /* Only the command's main thread reads JSON, so these serve every call. */
    static json_tokener *tokener;
    static text copy;
    if (json->length >= INT_MAX || (!tokener && !(tokener = json_tokener_new_ex(DEPTH_LIMIT))))
        return (field){"", 0};
    json_tokener_reset(tokener);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    size_t length = copy_value(&copy, *json);
    /* The final zero tells json-c that a number has no more digits. It would stop at any other. */
    json_object *parsed = json_tokener_parse_ex(tokener, text_string(&copy), (int)copy.length + 1);
    bool is_valid = !json_tokener_get_error(tokener) && strlen(text_string(&copy)) == copy.length;
    if (decoded && parsed)
        text_add_string(decoded, json_object_get_string(parsed));
    json_object_put(parsed);
    field value = {json->data, is_valid ? length : 0};
    skip(json, value.length);
    return trim(value);
}

bool json_is_valid(field json)
{
    field rest = json;
    return json.length && take_value(&rest, NULL).length == json.length;
}

/* The code of the \u escape at `at`, or -1. */
static long escaped_code(const char *at)
{
    if (at[0] != '\\' || at[1] != 'u')
        return -1;
    return strtol((char[]){at[2], at[3], at[4], at[5], '\0'}, NULL, 16);
}

/* json-c replaces half a surrogate pair without saying so, and version 0.16 also replaces some
 * whole ones, such as U+2D800. So it is given the pairs as UTF-8. */
static bool join_surrogates(text *to, field json)
{
    bool is_whole = true;
    for (size_t length; json.length; skip(&json, length)) {
        long code = escaped_code(json.data);
        long low = (code & ~0x3FF) == 0xD800 ? escaped_code(json.data + ESCAPE_LENGTH) : -1;
        if ((low & ~0x3FF) == 0xDC00) {
            code = 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
            for (int shift = 18; shift >= 0; shift -= 6)
                text_add_char(to, (char)((shift == 18 ? 0xF0 : 0x80) | (code >> shift & 0x3F)));
            length = (size_t)2 * ESCAPE_LENGTH;
        } else if (code == 0 || (code & ~0x7FF) == 0xD800) {
            text_add_string(to, "\uFFFD");
            is_whole = false;
            length = ESCAPE_LENGTH;
        } else {
            length = *json.data == '\\' ? 2 : 1;
            text_add(to, json.data, length);
        }
    }
    return is_whole;
}

bool json_decode_string(text *to, field json)
{
    text_cut(to, 0);
    if (!memchr(json.data, '\\', json.length)) {
        text_add(to, json.data + 1, json.length - 2);
        return true;
    }
    SCOPED text joined = {0};
    bool is_whole = join_surrogates(&joined, json);
    field rest = field_of(&joined);
    take_value(&rest, to);
    return is_whole;
}

static bool take_char(field *json, char wanted)
{
    *json = trim(*json);
    bool is_there = json->length && *json->data == wanted;
    skip(json, is_there);
    return is_there;
}

/* json-c's own objects would drop a repeated name, and keep no value's text. */
bool json_read_object(json_pairs *members, field json)
{
    members->count = 0;
    bool is_valid = take_char(&json, '{');
    while (is_valid && !take_char(&json, '}')) {
        json_pair member = {0};
        is_valid = (!members->count || take_char(&json, ',')) &&
                   (member.name = take_value(&json, NULL)).length && *member.name.data == '"' &&
                   take_char(&json, ':') && (member.value = take_value(&json, NULL)).length;
        LIST_ADD(*members, member);
    }
    is_valid &= !json.length;
    members->count = is_valid ? members->count : 0;
    return is_valid;
}
