#include "jobs/commands/metrics.h"

#include "support/json.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

enum { GROUP = 3, EXACT_DIGITS = 15 };

static size_t digits(const char *at)
{
    return strspn(at, "0123456789");
}

static bool is_in_word(char c)
{
    return isalnum((unsigned char)c) || (unsigned char)c >= 0x80;
}

static bool is_sign(char c)
{
    return c == '-' || c == '+';
}

static size_t special_length(const char *at)
{
    size_t length = strncasecmp(at, "infinity", 8) == 0                                ? 8
                    : strncasecmp(at, "inf", 3) == 0 || strncasecmp(at, "nan", 3) == 0 ? 3
                                                                                       : 0;
    return length && !is_in_word(at[length]) && at[length] != '_' ? length : 0;
}

static size_t exponent_length(const char *at)
{
    if (*at != 'e' && *at != 'E')
        return 0;
    size_t start = is_sign(at[1]) ? 2 : 1, count = digits(at + start);
    /* An exponent without a sign, followed by a letter, is part of a hash. */
    return count && (start > 1 || !is_in_word(at[start + count])) ? start + count : 0;
}

/* The length of the digits of 1,234,567; or 0 if commas do not group these. */
static size_t grouped_length(const char *at)
{
    size_t first = digits(at), length = first;
    if (!first || first > GROUP || *at == '0')
        return 0;
    while (at[length] == ',' && digits(at + length + 1) == GROUP)
        length += 1 + GROUP;
    bool is_list = at[length] == ',' && digits(at + length + 1);
    return length > first && !is_list ? length : 0;
}

/* The length of 0,75, which may be one number or two; or 0. */
static size_t ambiguous_length(const char *at)
{
    size_t first = digits(at), second = first && at[first] == ',' ? digits(at + first + 1) : 0;
    const char *rest = at + first + 1 + second;
    return second && !((*rest == ',' || *rest == '.') && digits(rest + 1)) ? first + 1 + second : 0;
}

static size_t unsigned_length(const char *at, bool joins_commas)
{
    size_t length = joins_commas ? grouped_length(at) : 0;
    if (joins_commas && !length && ambiguous_length(at))
        return ambiguous_length(at);
    length = length ? length : digits(at);
    if (at[length] == '.' &&
        (digits(at + length + 1) || (length && exponent_length(at + length + 1))))
        length += 1 + digits(at + length + 1);
    return length ? length + exponent_length(at + length) : special_length(at);
}

/* The length of the number that begins at `at`, or 0. After a word, a dash or a dot is a hyphen and
 * no sign. */
static size_t length_at(const char *line, size_t start, bool joins_commas)
{
    const char *at = line + start;
    char before = *(start ? at - 1 : " ");
    if (!isdigit((unsigned char)*at) && (is_in_word(before) || before == *at))
        return 0;
    bool is_in_list = before == ',' && start > 1 && isdigit((unsigned char)at[-2]);
    size_t length = unsigned_length(at + is_sign(*at), joins_commas && !is_in_list);
    return length ? length + is_sign(*at) : 0;
}

span whole_number_around(const char *line, span part, bool joins_commas)
{
    for (size_t at = 0, length; at < part.end; at += length ? length : 1) {
        length = length_at(line, at, joins_commas);
        bool is_dotted = false; /* as a version or an address is */
        for (; length && line[at + length] == '.' && digits(line + at + length + 1);
             is_dotted = true)
            length += 1 + digits(line + at + length + 1);
        /* The pattern may have taken a sign that looks like a dash. */
        size_t start = part.start + 1 == at && is_sign(line[part.start]) ? part.start : at;
        if (length && !is_dotted && start <= part.start && part.end <= at + length)
            return (span){start, at + length};
    }
    return part;
}

bool add_number(text *json, const char *line, span number)
{
    SCOPED char *copy = copy_bytes(line + number.start, number.end - number.start);
    char *whole = copy + is_sign(*copy), *end = copy;
    size_t grouped = grouped_length(whole);
    for (const char *from = copy; *from; from++)
        if (*from != ',' || from >= whole + grouped)
            *end++ = *from;
    *end = 0;
    errno = 0;
    double value = strtod(copy, &end);
    bool is_number = end != copy && !*end && !(errno && !isnormal(value)) && !strpbrk(copy, "xX(");
    if (digits(whole) > EXACT_DIGITS && *whole != '0' && !whole[digits(whole)]) {
        text_add_string(json, copy + (*copy == '+'));
        is_number = true;
    } else if (is_number) {
        json_number(json, value);
    }
    return is_number;
}

bool mask_numbers(char *line)
{
    bool has_any = false;
    for (size_t at = 0, length; line[at]; at += length ? length : 1) {
        length = length_at(line, at, false);
        size_t sign = length && is_sign(line[at]);
        bool is_special = length && special_length(line + at + sign);
        memset(line + at, '0', is_special ? length : sign);
        if (is_special)
            line[at + length - 2] = '.';
        has_any |= is_special || sign;
    }
    return has_any;
}
