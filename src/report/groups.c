/* Which members form a group. They are found by sorting, as there may be a million. */
#include "report/groups.h"

#include <stdlib.h>

/* A member, as it is sorted. */
typedef struct entry {
    member *member;
    text settings, spelling; /* without the seeds: by value, and as they were written */
    text seeds;
    int repeat;         /* how many earlier members have the same settings and seeds */
    int first_position; /* in its group */
} entry;

typedef struct sorting {
    study *study;
    entry *entries;
    int count;
    seed_places *places; /* for each column, one for each of `over` */
} sorting;

static void sorting_free(sorting *all)
{
    for (int i = 0; i < all->count; i++) {
        text_free(&all->entries[i].settings);
        text_free(&all->entries[i].spelling);
        text_free(&all->entries[i].seeds);
    }
    free(all->entries);
    free(all->places);
}

static seed_places *places_in(const sorting *all, int index)
{
    return &all->places[(size_t)index * (size_t)all->study->over.count];
}

static bool is_shared(const study *s, int index)
{
    return s->columns.items[index].kind == SETTING && !is_over(s, index);
}

static void add_setting(sorting *all, int index)
{
    const study *s = all->study;
    for (int i = 0; i < s->over.count; i++)
        places_in(all, index)[i] = find_seed(s, index, s->over.items[i]);
    for (entry *e = all->entries; e < all->entries + all->count; e++) {
        cell c = without_seeds(s, e->member, index, places_in(all, index));
        add_canonical(&e->settings, &c);
        text_format(&e->spelling, "%s;", c.written ? c.written : "");
        free(c.written);
    }
}

static sorting describe_members(study *s)
{
    sorting all = {s, allocate((size_t)s->members.count, sizeof(entry)), s->members.count,
                   allocate((size_t)s->columns.count * (size_t)s->over.count, sizeof(seed_places))};
    for (int i = 0; i < all.count; i++) {
        entry *e = &all.entries[i];
        e->member = &s->members.items[i];
        for (int j = 0; j < s->over.count; j++)
            add_canonical(&e->seeds, given_setting(s, e->member, s->over.items[j]));
    }
    for (int i = 0; i < s->columns.count; i++)
        if (is_shared(s, i) && setting_varies(s, i))
            add_setting(&all, i);
    return all;
}

static int compare_texts(const text *a, const text *b)
{
    return strcmp(text_string(a), text_string(b));
}

static int by_seeds(const void *first, const void *second)
{
    const entry *a = first, *b = second;
    int order = compare_texts(&a->settings, &b->settings);
    order = order ? order : compare_texts(&a->seeds, &b->seeds);
    return order ? order : a->member->position - b->member->position;
}

static int by_repeat(const void *first, const void *second)
{
    const entry *a = first, *b = second;
    int order = compare_texts(&a->settings, &b->settings);
    order = order ? order : a->repeat - b->repeat;
    return order ? order : a->member->position - b->member->position;
}

static int by_group(const void *first, const void *second)
{
    const entry *a = first, *b = second;
    int order = a->first_position - b->first_position;
    return order ? order : a->member->position - b->member->position;
}

static void sort(sorting *all, int (*compare)(const void *, const void *))
{
    qsort(all->entries, (size_t)all->count, sizeof *all->entries, compare);
}

static bool have_same_settings(const entry *a, const entry *b)
{
    return compare_texts(&a->settings, &b->settings) == 0;
}

/* Sets `repeat`, and gives whether there is any. */
static bool count_repeats(sorting *all)
{
    bool has_repeats = false;
    sort(all, by_seeds);
    for (entry *e = all->entries; e < all->entries + all->count; e++) {
        bool repeats = e > all->entries && have_same_settings(e, e - 1) &&
                       compare_texts(&e->seeds, &e[-1].seeds) == 0;
        e->repeat = repeats ? e[-1].repeat + 1 : 0;
        has_repeats |= repeats;
    }
    return has_repeats;
}

/* Nobody runs one seed twice to average it, so settings that share a seed only look equal. They may
 * be the versions 3.1 and 3.10, which their spelling tells apart. */
static void part_spellings(sorting *all)
{
    for (entry *start = all->entries, *end = start; start < all->entries + all->count;
         start = end) {
        bool has_repeats = false;
        for (; end < all->entries + all->count && have_same_settings(start, end); end++)
            has_repeats |= end->repeat > 0;
        for (entry *e = start; has_repeats && e < end; e++)
            text_add_string(&e->settings, text_string(&e->spelling));
    }
}

/* Or they differ in what no record shows, such as two lambdas. Then the nth member with each seed
 * joins the nth group, which is right for any grid. Gives the number of groups. */
static int find_groups(sorting *all, bool *has_repeats)
{
    if ((*has_repeats = count_repeats(all))) {
        part_spellings(all);
        *has_repeats = count_repeats(all);
    }
    sort(all, by_repeat);
    int count = 0;
    for (entry *e = all->entries; e < all->entries + all->count; e++) {
        bool joins = e > all->entries && have_same_settings(e, e - 1) && e->repeat == e[-1].repeat;
        e->first_position = joins ? e[-1].first_position : e->member->position;
        count += !joins;
    }
    sort(all, by_group);
    return count;
}

static void make_groups(study *s, const sorting *all)
{
    for (const entry *e = all->entries; e < all->entries + all->count; e++) {
        if (e->first_position == e->member->position) {
            group_cell *own = allocate((size_t)s->columns.count, sizeof *own);
            for (int i = 0; i < s->columns.count; i++)
                if (is_shared(s, i))
                    own[i].cell = without_seeds(s, e->member, i, places_in(all, i));
            LIST_ADD(s->groups, (group){.id = s->groups.count, .cells = own});
        }
        LIST_ADD(s->groups.items[s->groups.count - 1].members, e->member);
    }
}

static void note_lone_members(study *s)
{
    SCOPED text names = {0};
    add_over(&names, s);
    text_format(&s->notes, "No two %ss differ only in ", s->noun);
    add_printable(&s->notes, text_string(&names), names.length);
    text_format(&s->notes, "; %s can name more settings.\n", s->folder ? "--over" : "over=");
}

static void note_partial_groups(study *s)
{
    int partial = 0;
    for (int i = 0; i < s->groups.count; i++)
        partial += !s->groups.items[i].is_whole;
    if (!partial || s->score_column < 0)
        return;
    text_format(&s->notes, "%d group%s a %s that failed, is unfinished or has no finite score",
                partial, partial == 1 ? " has" : "s have", s->noun);
    if (partial < s->groups.count)
        text_format(&s->notes, ", and so come%s last", partial == 1 ? "s" : "");
    text_add_string(&s->notes, ".\n");
}

covey_status study_group(study *s, const grouping *asked)
{
    bool is_named = asked->over.count > 0;
    if (s->is_pbt && is_named)
        return FAIL(COVEY_INVALID,
                    "under PBT, %ss copy each other's weights and settings, so they are no repeats "
                    "to take a mean over",
                    s->noun);
    if (asked->is_off || s->is_pbt || !s->members.count)
        return COVEY_OK;
    TRY(choose_over(s, &asked->over));
    if (!s->over.count)
        return COVEY_OK;
    SCOPED_WITH(sorting_free) sorting all = describe_members(s);
    bool has_repeats;
    if (find_groups(&all, &has_repeats) == all.count) {
        note_lone_members(s);
        if (!is_named) {
            s->over.count = 0;
            return COVEY_OK;
        }
    }
    make_groups(s, &all);
    rank_groups(s);
    note_partial_groups(s);
    if (has_repeats)
        text_format(&s->notes,
                    "Some %ss agree in every setting. They are in separate groups, since they may "
                    "differ in something that is not recorded.\n",
                    s->noun);
    return COVEY_OK;
}
