#include "report/groups.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

static const char *const USUAL_NAMES[] = {"seed", "fold"};
static const char WORDS_OF_NAMES[] =
    "name id tag run exp experiment out output outdir dir logdir folder path file log ";
static const char DIGITS[] = "0123456789";

enum { MOST_NUMBERS = 64, EXACT_DIGITS = 15 };

bool is_over(const study *s, int index)
{
    for (int i = 0; i < s->over.count; i++)
        if (s->over.items[i] == index)
            return true;
    return false;
}

/* A seed that the job itself put in its config is a seed all the same. */
const cell *given_setting(const study *s, const member *m, int index)
{
    const cell *given = cell_of(&(member){.cells = m->given}, index);
    bool takes_latest = !m->given.count || (given->kind == ABSENT && is_over(s, index));
    return takes_latest ? cell_of(m, index) : given;
}

bool setting_varies(const study *s, int index)
{
    const cell *first = given_setting(s, &s->members.items[0], index);
    for (int i = 1; i < s->members.count; i++)
        if (!is_same_cell(first, given_setting(s, &s->members.items[i], index)))
            return true;
    return false;
}

/* A double would round a long integer. Adding 0 drops the sign of a zero. */
void add_canonical(text *to, const cell *c)
{
    double number;
    if (!cell_number(c, &number))
        text_format(to, "%d:%zu:%s", c->kind, c->written ? strlen(c->written) : 0,
                    c->written ? c->written : "");
    else if (strlen(c->written) > EXACT_DIGITS && !strpbrk(c->written, ".eE"))
        text_format(to, "%s;", c->written);
    else
        text_format(to, "%.17g;", number + 0.0);
}

/* Whether `name` is the end of a dotted name. Hydra's +seed and a table's Seed are seeds too. */
static bool ends_in(const char *dotted, const char *name)
{
    if (strlen(dotted) < strlen(name))
        return false;
    const char *end = dotted + strlen(dotted) - strlen(name);
    return strcasecmp(end, name) == 0 && (end == dotted || end[-1] == '.' || end[-1] == '+');
}

/* Gives whether any setting has that name. */
static bool take_settings(study *s, const char *name, bool (*matches)(const char *, const char *))
{
    bool is_found = false;
    for (int i = 0; i < s->columns.count; i++) {
        if (s->columns.items[i].kind != SETTING || !matches(s->columns.items[i].name, name))
            continue;
        is_found = true;
        if (!is_over(s, i))
            LIST_ADD(s->over, i);
    }
    return is_found;
}

static covey_status refuse_setting(const study *s, const char *name)
{
    SCOPED text names = {0};
    for (int i = 0; i < s->columns.count; i++)
        if (s->columns.items[i].kind == SETTING)
            text_format(&names, "%s%.60s", names.length ? ", " : "", s->columns.items[i].name);
    return FAIL(COVEY_INVALID, "no %s has a setting named \"%.80s\"%s; there is %s%.300s", s->noun,
                name, s->has_jobs ? "" : ", which configs= can add",
                names.length ? "only: " : "none", text_string(&names));
}

covey_status choose_over(study *s, const strings *names)
{
    for (int i = 0; i < names->count; i++)
        if (!take_settings(s, names->items[i], equal) &&
            !take_settings(s, names->items[i], ends_in))
            return refuse_setting(s, names->items[i]);
    if (names->count)
        return COVEY_OK;
    for (int i = 0; i < LENGTH(USUAL_NAMES); i++)
        take_settings(s, USUAL_NAMES[i], ends_in);
    for (int i = s->over.count - 1; i >= 0; i--)
        if (!setting_varies(s, s->over.items[i]))
            LIST_REMOVE(s->over, i);
    return COVEY_OK;
}

/* Lists the first unsigned numbers in a text, and gives their count. The 1 of 0.1 or of 1e-3 is no
 * number by itself. */
static int list_numbers(field numbers[MOST_NUMBERS], const char *string)
{
    int count = 0;
    for (const char *at = string; count < MOST_NUMBERS && *(at += strcspn(at, DIGITS));) {
        const char *start = at;
        at += strspn(at, DIGITS);
        if (*at == '.' && isdigit((unsigned char)at[1]))
            at += 1 + strspn(at + 1, DIGITS);
        if (starts_with(at, "e-") && isdigit((unsigned char)at[2]))
            at += 2 + strspn(at + 2, DIGITS);
        numbers[count++] = (field){start, (size_t)(at - start)};
    }
    return count;
}

/* A path may pad the seed, as in fold03. */
static bool spells(field number, const char *seed)
{
    while (number.length > strlen(seed) && *number.data == '0')
        number = (field){number.data + 1, number.length - 1};
    return number.length == strlen(seed) && starts_with(number.data, seed);
}

static const char *last_part(const char *dotted)
{
    const char *dot = strrchr(dotted, '.');
    return dot ? dot + 1 : dotted;
}

/* The 1 of model=mlp1 may equal the seed by chance. So the setting must also look like a path or a
 * run's name, or speak of the seed. */
static bool can_hold_seed(const cell *c, const char *name, const char *seed_name)
{
    if (c->kind == ABSENT || strcasestr(last_part(name), seed_name))
        return c->kind != ABSENT;
    return c->kind == TEXTUAL &&
           (strchr(c->written, '/') || strcasestr(c->written, seed_name) ||
            (has_word(name, WORDS_OF_NAMES) && !has_word(name, "model arch net data dataset ")));
}

seed_places find_seed(const study *s, int index, int seed)
{
    const char *name = s->columns.items[index].name,
               *seed_name = last_part(s->columns.items[seed].name);
    seed_places common = {UINT64_MAX, UINT64_MAX};
    int seeded = 0;
    for (int i = 0; i < s->members.count && (common.from_start || common.from_end); i++) {
        const cell *c = given_setting(s, &s->members.items[i], index),
                   *value = given_setting(s, &s->members.items[i], seed);
        if (value->kind == ABSENT)
            continue;
        field numbers[MOST_NUMBERS];
        int count = can_hold_seed(c, name, seed_name) ? list_numbers(numbers, c->written) : 0;
        seed_places own = {0};
        for (int j = 0; j < count; j++) {
            uint64_t is_seed = spells(numbers[j], value->written);
            own.from_start |= is_seed << j;
            own.from_end |= is_seed << (count - 1 - j);
        }
        common = (seed_places){common.from_start & own.from_start, common.from_end & own.from_end};
        seeded++;
    }
    /* A seed that never changes proves nothing. */
    if (seeded < 2 || !(common.from_start || common.from_end) || !setting_varies(s, seed))
        return (seed_places){0};
    return common;
}

cell without_seeds(const study *s, const member *m, int index, const seed_places *places)
{
    const cell *c = given_setting(s, m, index);
    if (c->kind == ABSENT)
        return (cell){0};
    field numbers[MOST_NUMBERS];
    int count = list_numbers(numbers, c->written);
    text made = {0};
    const char *rest = c->written;
    for (int i = 0; i < count; i++)
        for (int j = 0; j < s->over.count && rest <= numbers[i].data; j++) {
            if (!((places[j].from_start >> i | places[j].from_end >> (count - 1 - i)) & 1) ||
                given_setting(s, m, s->over.items[j])->kind == ABSENT)
                continue;
            text_add(&made, rest, (size_t)(numbers[i].data - rest));
            text_format(&made, "{%s}", s->columns.items[s->over.items[j]].name);
            rest = numbers[i].data + numbers[i].length;
        }
    if (rest == c->written)
        return (cell){.kind = c->kind, .written = copy_string(rest)};
    text_add_string(&made, rest);
    return (cell){.kind = TEXTUAL, .written = made.data};
}
