#include "jobs/commands/metrics.h"

#include "base/error.h"
#include "jobs/common/json.h"
#include "jobs/common/wire.h"

#include <errno.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

covey_status metrics_add(metrics *list, const char *rule)
{
    size_t length = strcspn(rule, "=");
    if (!length || !rule[length] || !rule[length + 1] || strcspn(rule, "(\\[") < length)
        return FAIL(COVEY_INVALID, "must be NAME=REGEX, such as 'loss=loss: (\\S+)', not \"%.80s\"",
                    rule);
    for (int i = 0; i < list->count; i++)
        if (strlen(list->items[i].name) == length && starts_with(rule, list->items[i].name))
            return FAIL(COVEY_INVALID, "names %s twice", list->items[i].name);
    const char *pattern = rule + length + 1;
    int cause;
    size_t offset;
    void *code = pcre2_compile_8((PCRE2_SPTR8)pattern, strlen(pattern), 0, &cause, &offset, NULL);
    if (!code) {
        char message[128] = "";
        pcre2_get_error_message_8(cause, (PCRE2_UCHAR8 *)message, sizeof message);
        return FAIL(COVEY_INVALID, "has a bad pattern, \"%.80s\": %s, at character %zu", pattern,
                    message, offset);
    }
    uint32_t groups = 0;
    pcre2_pattern_info_8(code, PCRE2_INFO_CAPTURECOUNT, &groups);
    void *match = pcre2_match_data_create_from_pattern_8(code, NULL);
    if (!match) {
        pcre2_code_free_8(code);
        return FAIL(COVEY_NO_MEMORY, "is too large for the memory that is left");
    }
    LIST_ADD(*list, (metric){copy_bytes(rule, length), code, match, groups > 0});
    return COVEY_OK;
}

/* Colour codes would stand between a label and its number. */
static void add_without_colours(text *plain, const char *line, size_t length)
{
    for (size_t i = 0; i < length;) {
        size_t skipped = escape_length(line + i, length - i);
        if (!skipped)
            text_add_char(plain, line[i++]);
        i += skipped;
    }
}

static void add_value(text *json, const char *data, size_t length)
{
    enum { EXACT_DIGITS = 15 };
    char *copy = copy_bytes(data, length), *end;
    errno = 0;
    double number = strtod(copy, &end);
    /* A pattern such as [0-9.]+ also takes the full stop of a sentence, and \S+ a comma. */
    bool is_number = end != copy && !errno && !end[strspn(end, " .,;")] && !strpbrk(copy, "xX");
    if (length > EXACT_DIGITS && *copy != '0' && strspn(copy, "0123456789") == length)
        text_add(json, data, length);
    else if (is_number)
        json_number(json, number);
    else
        json_string(json, data, length);
    free(copy);
}

void metrics_find(text *found, const metrics *list, const char *line, size_t length)
{
    text plain = {0}, value = {0};
    add_without_colours(&plain, line, length);
    for (int i = 0; i < list->count; i++) {
        const metric *m = &list->items[i];
        int pairs = pcre2_match_8(m->code, (PCRE2_SPTR8)text_string(&plain), plain.length, 0, 0,
                                  m->match, NULL);
        for (int group = m->has_group; group < pairs; group++) {
            const size_t *span = pcre2_get_ovector_pointer_8(m->match) + 2 * (size_t)group;
            if (span[0] >= span[1])
                continue;
            text_cut(&value, 0);
            add_value(&value, text_string(&plain) + span[0], span[1] - span[0]);
            PACK(found, STRING(m->name), BYTES(field_of(&value)));
            break;
        }
    }
    text_free(&plain);
    text_free(&value);
}

void metrics_free(metrics *list)
{
    for (int i = 0; i < list->count; i++) {
        free(list->items[i].name);
        pcre2_match_data_free_8(list->items[i].match);
        pcre2_code_free_8(list->items[i].code);
    }
    free(list->items);
    *list = (metrics){0};
}
