/* range(...) in a grid. It counts in whole units of the last decimal place, so that three steps of
 * 0.1 make 0.3. */
#include "cli/input/grid.h"
#include "jobs/run/options.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { MOST_DIGITS = 18, START = 0, STOP, STEP, ARGUMENTS };

/* Its value is units / 10^places. A long double holds MOST_DIGITS exactly, and cannot wrap. */
typedef struct decimal {
    long double units;
    int places;
    bool has_point;
} decimal;

static bool take_decimal(decimal *number, const char **from)
{
    const char *at = *from + strspn(*from, " ");
    int sign = *at == '-' ? -1 : 1, digits = 0;
    *number = (decimal){0};
    for (at += *at == '-' || *at == '+';
         isdigit((unsigned char)*at) || (*at == '.' && !number->has_point); at++) {
        if (*at == '.') {
            number->has_point = true;
            continue;
        }
        number->units = number->units * 10 + sign * (*at - '0');
        number->places += number->has_point;
        digits++;
    }
    if ((*at == 'e' || *at == 'E') &&
        isdigit((unsigned char)at[1 + (at[1] == '-' || at[1] == '+')])) {
        char *end;
        number->places -= (int)fmax(-999, fmin((double)strtol(at + 1, &end, 10), 999));
        at = end;
    }
    *from = at + strspn(at, " ");
    return digits > 0;
}

static bool read_arguments(decimal *arguments, const char *call)
{
    const char *at = strchr(call, '(');
    int count = 0;
    do {
        at++;
        if (count == ARGUMENTS || !take_decimal(&arguments[count++], &at))
            return false;
    } while (*at == ',');
    if (count == 1) {
        arguments[STOP] = arguments[START];
        arguments[START] = (decimal){0};
    }
    if (count < ARGUMENTS)
        arguments[STEP] = (decimal){.units = 1};
    return *at == ')' && !at[1 + strspn(at + 1, " ")];
}

static bool scale(int64_t *units, decimal number, int places)
{
    for (; number.places < places; number.places++)
        number.units *= 10;
    if (fabsl(number.units) >= powl(10, MOST_DIGITS))
        return false;
    *units = (int64_t)number.units;
    return true;
}

/* With a point, as Python writes a float: 0.25, 0.5 and 1.0. */
static char *written(int64_t units, int places, bool has_point)
{
    SCOPED text digits = text_of("%0*" PRId64, places + 1, imaxabs(units));
    int whole = (int)digits.length - places;
    while (places && digits.data[whole + places - 1] == '0')
        places--;
    return text_of("%s%.*s%s%.*s", units < 0 ? "-" : "", whole, digits.data,
                   !has_point ? ""
                   : places   ? "."
                              : ".0",
                   places, digits.data + whole)
        .data;
}

covey_status add_range(strings *values, const char *call)
{
    decimal given[ARGUMENTS];
    if (!read_arguments(given, call))
        return FAIL(COVEY_INVALID,
                    "has %.80s, but a range is range(STOP) or range(START,STOP[,STEP]), of numbers",
                    call);
    int places = 0;
    bool has_point = given[START].has_point || given[START].places > 0 || given[STEP].has_point ||
                     given[STEP].places > 0;
    for (int i = 0; i < ARGUMENTS; i++)
        places = given[i].places > places ? given[i].places : places;
    int64_t start, stop, step;
    if (places > MOST_DIGITS || !scale(&start, given[START], places) ||
        !scale(&stop, given[STOP], places) || !scale(&step, given[STEP], places))
        return FAIL(COVEY_INVALID, "has %.80s, whose numbers need over %d digits", call,
                    MOST_DIGITS);
    if (!step)
        return FAIL(COVEY_INVALID, "has %.80s, whose step is zero", call);
    int64_t count = (stop - start + step + (step > 0 ? -1 : 1)) / step;
    if (count <= 0)
        return FAIL(COVEY_INVALID, "has %.80s, which has no values", call);
    if (count > JOB_LIMIT - values->count)
        return FAIL(COVEY_INVALID, "has %.80s, which makes %" PRId64 " jobs, and the limit is %d",
                    call, count + values->count, JOB_LIMIT);
    for (int64_t i = 0; i < count; i++)
        LIST_ADD(*values, written(start + i * step, places, has_point));
    return COVEY_OK;
}
