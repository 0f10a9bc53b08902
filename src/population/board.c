/* Keeps the members' scores in order. */
#include "population/board.h"

#include "base/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

bool is_better(entry a, entry b)
{
    return a.cost < b.cost || (a.cost == b.cost && a.serial < b.serial);
}

int rank_on(const entries *rung, entry e)
{
    int low = 0;
    for (int high = rung->count; low < high;) {
        int middle = low + (high - low) / 2;
        if (is_better(rung->items[middle], e))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

covey_status covey_board_create(covey_board **board, const covey_policy *policy, int members,
                                uint64_t seed)
{
    *board = NULL;
    if (covey_policy_check(policy))
        return COVEY_INVALID;
    covey_board *b = malloc(sizeof *b);
    board_member *all = calloc((size_t)members + 1, sizeof *all);
    if (!b || !all) {
        free(b);
        free(all);
        return FAIL(COVEY_NO_MEMORY, "out of memory for a board of %d members", members);
    }
    *b = (covey_board){*policy, seed, .members = all, .member_count = members};
    for (int i = 0; i < members; i++)
        all[i].best_cost = INFINITY;
    *board = b;
    return COVEY_OK;
}

void covey_board_destroy(covey_board *b)
{
    if (!b)
        return;
    for (int i = 0; i < b->member_count; i++)
        free(b->members[i].own.items);
    for (int i = 0; i < b->rung_count; i++)
        free(b->rungs[i].items);
    free(b->members);
    free(b->rungs);
    free(b->donors);
    free(b);
}

void board_mark(covey_board *b, int member, covey_activity activity)
{
    b->members[member].activity = activity;
}

/* The array with room for one more, zeroed; or NULL, and then the old one still stands. */
static void *grown(void *items, int count, int *capacity, size_t size)
{
    if (count < *capacity)
        return items;
    void *larger = count < INT32_MAX / 4 ? calloc(2 * (size_t)count + 2, size) : NULL;
    if (!larger)
        return NULL;
    if (count)
        memcpy(larger, items, (size_t)count * size);
    free(items);
    *capacity = 2 * count + 2;
    return larger;
}

static bool reserve_one(entries *list)
{
    entry *items = grown(list->items, list->count, &list->capacity, sizeof *items);
    list->items = items ? items : list->items;
    return items != NULL;
}

static bool reserve_entry(covey_board *b, board_member *c)
{
    donor *donors = grown(b->donors, b->donor_count, &b->donor_capacity, sizeof *donors);
    b->donors = donors ? donors : b->donors;
    entries *rungs = grown(b->rungs, b->rung_count, &b->rung_capacity, sizeof *rungs);
    b->rungs = rungs ? rungs : b->rungs;
    if (!donors || !rungs)
        return false;
    b->rung_count += c->own.count == b->rung_count;
    return reserve_one(&c->own) && reserve_one(&b->rungs[c->own.count]);
}

static void insert_entry(covey_board *b, int member, entry e, int64_t state)
{
    board_member *c = &b->members[member];
    entries *rung = &b->rungs[c->own.count];
    int rank = rank_on(rung, e);
    memmove(rung->items + rank + 1, rung->items + rank, (size_t)(rung->count++ - rank) * sizeof e);
    rung->items[rank] = e;
    if (b->policy.kind == COVEY_PBT && state && e.cost < INFINITY)
        add_donor(b, (donor){c->own.count, member, e, c->step, state});
    c->own.items[c->own.count++] = e;
}

covey_status covey_board_post(covey_board *b, int member, double score, int64_t state)
{
    board_member *c = &b->members[member];
    bool is_on_rung = c->age + 1 == age_of_rung(&b->policy, c->own.count);
    if (is_on_rung && !reserve_entry(b, c))
        return FAIL(COVEY_NO_MEMORY, "out of memory for the board's scores");
    double cost = isnan(score) ? INFINITY : b->policy.maximizes ? -score : score;
    c->step++;
    c->age++;
    if (cost < c->best_cost) {
        c->best_cost = cost;
        c->best_step = c->step;
    }
    /* In a synchronous population, not even a tie depends on who came first. */
    if (is_on_rung)
        insert_entry(b, member, (entry){cost, b->policy.is_synchronous ? member : b->serials++},
                     state);
    return COVEY_OK;
}

int board_rungs_of(const covey_board *b, int member)
{
    return b->members[member].own.count;
}

int board_full_rungs(const covey_board *b)
{
    int full = b->rung_count;
    for (int i = 0; i < b->member_count; i++)
        if (b->members[i].activity != COVEY_HAS_FINISHED && b->members[i].own.count < full)
            full = b->members[i].own.count;
    return full;
}

static void rewind_to_age(covey_board *b, int member, int64_t age)
{
    board_member *c = &b->members[member];
    while (c->own.count && age_of_rung(&b->policy, c->own.count - 1) > age) {
        entries *rung = &b->rungs[--c->own.count];
        int rank = rank_on(rung, c->own.items[c->own.count]);
        memmove(rung->items + rank, rung->items + rank + 1,
                (size_t)(--rung->count - rank) * sizeof(entry));
    }
    withdraw_donors(b, member, c->own.count);
    c->judged = c->own.count;
    c->age = age;
}

void board_adopt(covey_board *b, int member, int64_t age)
{
    rewind_to_age(b, member, age < b->members[member].age ? age : b->members[member].age);
}

void board_forget(covey_board *b, int member)
{
    board_member *c = &b->members[member];
    rewind_to_age(b, member, 0);
    c->step = c->best_step = 0;
    c->best_cost = INFINITY;
}

void board_settle(covey_board *b, int member)
{
    board_member *c = &b->members[member];
    c->judged = c->judged < c->own.count ? c->own.count - 1 : c->judged;
}
