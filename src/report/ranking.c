/* Which metric ranks the members, in which direction, and the order that it gives. */
#include "report/groups.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

/* Each has a space after every word. */
static const char LOWER_IS_BETTER[] = "loss losses error err mse rmse mae mape nll perplexity ppl "
                                      "bpc bpd wer cer fid regret cost logloss ";
static const char HIGHER_IS_BETTER[] =
    "accuracy acc score reward return returns fitness auc auroc f1 precision recall iou miou dice "
    "map bleu rouge r2 psnr ssim top1 top5 ";
static const char COUNTERS[] = "step steps epoch epochs iter iteration time seconds lr seed std ";

bool has_word(const char *name, const char *words)
{
    for (size_t length; *name; name += length + !length) {
        for (length = 0; isalnum((unsigned char)name[length]); length++)
            if (length && isupper((unsigned char)name[length]) &&
                islower((unsigned char)name[length - 1]))
                break;
        for (const char *word = words; length && *word; word += strcspn(word, " ") + 1)
            if (strncasecmp(word, name, length) == 0 && word[length] == ' ')
                return true;
    }
    return false;
}

static direction default_direction(const char *name)
{
    if (has_word(name, "neg negative std "))
        return UNSTATED;
    return has_word(name, LOWER_IS_BETTER)    ? LOWEST
           : has_word(name, HIGHER_IS_BETTER) ? HIGHEST
                                              : UNSTATED;
}

/* How likely it is that the user wants to rank by this metric. */
static int relevance(const char *name)
{
    direction known = default_direction(name);
    if (!known)
        return has_word(name, COUNTERS) ? 0 : has_word(name, "result ") ? 2 : 1;
    int data = has_word(name, "val valid validation eval dev ") ? 3
               : has_word(name, "test ")                        ? 2
               : has_word(name, "train training ")              ? 0
                                                                : 1;
    return 3 + 2 * data + (known == HIGHEST);
}

static void scan_columns(study *s)
{
    for (int i = 0; i < s->columns.count; i++) {
        column *c = &s->columns.items[i];
        for (int j = 0; j < s->members.count; j++) {
            const cell *own = cell_of(&s->members.items[j], i);
            c->has_numbers |= cell_number(own, &(double){0}) || own->curve.count;
            c->has_text |= own->kind == TEXTUAL;
            c->varies |= !is_same_cell(own, cell_of(&s->members.items[0], i));
        }
    }
}

static bool can_rank(const column *c)
{
    return c->kind == METRIC && c->has_numbers;
}

static int column_named(const study *s, const char *name)
{
    for (int i = 0; name && i < s->columns.count; i++)
        if (can_rank(&s->columns.items[i]) && equal(s->columns.items[i].name, name))
            return i;
    return -1;
}

/* Digits in text may be a name, such as a version, so a real number is likelier. */
static int likeliest_column(const study *s)
{
    int best = -1, highest = -1;
    for (int i = 0; i < s->columns.count; i++) {
        const column *c = &s->columns.items[i];
        int own = can_rank(c) && !is_axis_metric(c) ? 2 * relevance(c->name) + !c->has_text : -1;
        best = own > highest ? i : best;
        highest = own > highest ? own : highest;
    }
    return best;
}

static covey_status refuse_metric(const study *s, const char *name)
{
    SCOPED text names = {0};
    for (int i = 0; i < s->columns.count; i++)
        if (can_rank(&s->columns.items[i]))
            text_format(&names, "%s%.60s", names.length ? ", " : "", s->columns.items[i].name);
    covey_status status =
        FAIL(COVEY_INVALID, "no %s has a number named \"%.80s\"; there is %s%.300s", s->noun, name,
             names.length ? "only: " : "none", text_string(&names));
    return status;
}

static covey_status choose(study *s, criterion asked)
{
    int chosen = column_named(s, asked.metric ? asked.metric : s->by_policy.metric);
    /* A run in progress may yet report it. */
    if (chosen < 0 && asked.metric)
        return s->is_live && likeliest_column(s) < 0 ? COVEY_OK : refuse_metric(s, asked.metric);
    s->score_column = chosen < 0 ? likeliest_column(s) : chosen;
    if (s->score_column < 0)
        return COVEY_OK;
    const char *name = s->columns.items[s->score_column].name;
    criterion usual = s->by_policy.metric && equal(s->by_policy.metric, name)
                          ? s->by_policy
                          : (criterion){name, default_direction(name), AT_LAST};
    direction stated = asked.direction ? asked.direction : usual.direction;
    s->guesses_direction = !stated;
    s->ranked_by = (criterion){name, stated ? stated : HIGHEST,
                               asked.score_time ? asked.score_time : usual.score_time};
    return COVEY_OK;
}

static const point *best_point(const cell *c, direction d)
{
    const point *best = NULL;
    for (const point *p = c->curve.items; p < c->curve.items + c->curve.count; p++)
        if (!isnan(p->value) &&
            (!best || (d == HIGHEST ? p->value > best->value : p->value < best->value)))
            best = p;
    return best;
}

/* One step's metrics may come in several reports, up to the score's `next`. */
static bool is_later(const point *p, const point *best, int64_t next)
{
    return p->report > best->report && (p->step != best->step || p->report >= next);
}

/* A metric first reported after that keeps its last value, as a final test's does. */
static void rewind_to(member *m, const point *best, int64_t next)
{
    for (int i = 0; i < m->cells.count; i++) {
        cell *c = &m->cells.items[i];
        int count = c->curve.count;
        while (count && is_later(&c->curve.items[count - 1], best, next))
            count--;
        if (count && (count < c->curve.count || !cell_number(c, &(double){0})))
            cell_set_number(c, c->curve.items[count - 1].value);
    }
}

static void score(member *m, const study *s)
{
    const cell *c = cell_of(m, s->score_column);
    const point *at = c->curve.count ? &c->curve.items[c->curve.count - 1] : NULL;
    const point *best =
        at && s->ranked_by.score_time == AT_BEST ? best_point(c, s->ranked_by.direction) : NULL;
    if (best)
        rewind_to(m, best, best < at ? best[1].report : INT64_MAX);
    at = best ? best : at;
    m->step = at ? at->step : (double)NAN;
    cell_number(c, &m->score);
}

static int league(const member *m)
{
    return isnan(m->score) ? 2 : equal(m->state, "failed");
}

static int compare_members(const void *first, const void *second, void *order)
{
    const member *a = first, *b = second;
    if (league(a) != league(b))
        return league(a) - league(b);
    if (a->score < b->score || a->score > b->score)
        return (a->score < b->score) == (*(direction *)order == LOWEST) ? -1 : 1;
    return a->position - b->position;
}

covey_status study_rank(study *s, criterion asked)
{
    scan_columns(s);
    study_choose_axes(s);
    covey_status status = choose(s, asked);
    if (s->score_column < 0)
        return status;
    member *all = s->members.items;
    for (int i = 0; i < s->members.count; i++)
        score(&all[i], s);
    qsort_r(all, (size_t)s->members.count, sizeof *all, compare_members, &s->ranked_by.direction);
    for (int i = 0; i < s->members.count && league(&all[i]) == 0; i++)
        all[i].rank = i && all[i].score == all[i - 1].score ? all[i - 1].rank : i + 1;
    return COVEY_OK;
}

static bool is_all_nan(const study *s)
{
    bool has_nan = false;
    for (int i = 0; i < s->members.count; i++) {
        const member *m = &s->members.items[i];
        if (!isnan(m->score))
            return false;
        has_nan |= cell_of(m, s->score_column)->kind == NUMERIC;
    }
    return has_nan;
}

void add_tally(text *to, const study *s, bool of_groups)
{
    text_format(to, "%d %s%s", s->members.count, s->noun, plural(s->members.count));
    if (of_groups)
        text_format(to, " in %d group%s", s->groups.count, plural(s->groups.count));
    text_add_string(to, ": ");
    add_state_counts(to, &s->state_counts);
}

void add_ranking(text *to, const study *s, bool of_groups)
{
    const criterion *by = &s->ranked_by;
    if (s->score_column < 0) {
        text_format(to, "No %s has given a number to rank by", s->noun);
        return;
    }
    if (is_all_nan(s)) {
        text_format(to, "Every %s's last %s is NaN, so none is ranked", s->noun, by->metric);
        return;
    }
    bool has_curves = false;
    for (int i = 0; i < s->members.count; i++)
        has_curves |= cell_of(&s->members.items[i], s->score_column)->curve.count > 1;
    text_add_string(to, "Ranked by ");
    if (of_groups) {
        text_add_string(to, "the mean over ");
        add_over(to, s);
        text_add_string(to, " of ");
    }
    if (has_curves && of_groups)
        text_format(to, "each %s's ", s->noun);
    else if (has_curves)
        text_add_string(to, "the ");
    if (has_curves)
        text_add_string(to, by->score_time == AT_BEST ? "best " : "last ");
    text_format(to, "%s, %s first", by->metric, by->direction == HIGHEST ? "highest" : "lowest");
    if (s->guesses_direction)
        text_format(to, ", which is a guess; %s turns it round",
                    s->folder ? "--minimize" : "mode=\"min\"");
}
