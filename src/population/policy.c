/* What PBT, ASHA and early stopping make of a member's scores. */
#include "base/error.h"
#include "base/hash.h"
#include "population/board.h"

#include <math.h>

/* A member that is further behind is not waited for, or it would hold up all the others. */
enum { RUNGS_WAITED_FOR = 3 };
static const int64_t NO_RUNG = INT64_MAX, LARGEST_COUNT = 1000000000;
/* 0.29 * 100 is just under 29. */
static const double ROUNDING = 1e-9;

static covey_status check_count(const char *name, int64_t count, int least)
{
    return count >= least && count <= LARGEST_COUNT
               ? COVEY_OK
               : FAIL(COVEY_INVALID, "%s must be a whole number from %d to 1,000,000,000", name,
                      least);
}

covey_status covey_policy_check(const covey_policy *p)
{
    if (p->kind == COVEY_EARLY_STOPPING)
        return check_count("patience", p->patience, 1);
    if (p->kind == COVEY_ASHA)
        return check_count("grace", p->grace, 1) ? COVEY_INVALID
                                                 : check_count("reduction", p->reduction, 2);
    if (p->kind != COVEY_PBT)
        return FAIL(COVEY_INVALID, "there is no such policy");
    if (!(p->fraction > 0 && p->fraction <= 0.5))
        return FAIL(COVEY_INVALID, "fraction must be above 0 and at most 0.5, where top and bottom "
                                   "would begin to overlap");
    return check_count("every", p->every, 1);
}

int64_t age_of_rung(const covey_policy *p, int rung)
{
    if (p->kind == COVEY_PBT)
        return (rung + 1) * p->every;
    int64_t age = p->kind == COVEY_ASHA ? p->grace : NO_RUNG;
    for (; rung > 0 && age != NO_RUNG; rung--)
        age = age < NO_RUNG / p->reduction ? age * p->reduction : NO_RUNG;
    return age;
}

int pbt_share(const covey_policy *p, int count)
{
    return (int)fmax(floor(p->fraction * count + ROUNDING), 1);
}

/* Whether the rung has enough scores for the policy's fraction to be a whole member. Two are enough
 * if no other member will reach the rung soon. */
static bool has_quorum(const covey_board *b, int rung)
{
    const covey_policy *p = &b->policy;
    int count = b->rungs[rung].count;
    if (p->is_synchronous)
        return count >= 2;
    if (p->kind == COVEY_PBT ? p->fraction * count + ROUNDING >= 1 : count >= p->reduction)
        return true;
    for (int i = 0; count >= 2 && i < b->member_count; i++) {
        const board_member *other = &b->members[i];
        int behind = rung + 1 - other->own.count;
        if (other->activity == COVEY_RUNS && behind > 0 && behind <= RUNGS_WAITED_FOR)
            return false;
    }
    return count >= 2;
}

static void choose_donor(covey_verdict *verdict, const covey_board *b, int member, int rung)
{
    const entries *ranked = &b->rungs[rung];
    int first = donors_before(b, rung, ranked->items[0]);
    int end = donors_before(b, rung, ranked->items[pbt_share(&b->policy, ranked->count)]);
    if (first == end)
        return;
    uint64_t draw = hash64(hash64(b->seed, (uint64_t)member), (uint64_t)b->members[member].step);
    const donor *d = &b->donors[first + (int)(draw % (uint64_t)(end - first))];
    *verdict =
        (covey_verdict){COVEY_COPY, d->member, d->step, age_of_rung(&b->policy, rung), d->state};
}

static void judge_on_rung(covey_verdict *verdict, const covey_board *b, int member, int rung)
{
    entry own = b->members[member].own.items[rung];
    int count = b->rungs[rung].count, rank = rank_on(&b->rungs[rung], own);
    bool has_diverged = own.cost == INFINITY;
    if (b->policy.kind == COVEY_ASHA && (has_diverged || rank * b->policy.reduction >= count))
        verdict->action = COVEY_STOP;
    else if (b->policy.kind == COVEY_PBT &&
             (has_diverged || rank >= count - pbt_share(&b->policy, count)))
        choose_donor(verdict, b, member, rung);
}

/* The fastest member is the first on every rung, so it must be judged on an earlier one. */
static int rung_to_judge(const covey_board *b, const board_member *c)
{
    int newest = c->own.count - 1;
    if (newest >= c->judged && b->policy.kind == COVEY_ASHA &&
        c->own.items[newest].cost == INFINITY)
        return newest;
    while (newest >= c->judged && !has_quorum(b, newest))
        newest--;
    return newest;
}

void covey_board_judge(covey_verdict *verdict, covey_board *b, int member)
{
    board_member *c = &b->members[member];
    *verdict = (covey_verdict){.action = COVEY_GO_ON};
    if (b->policy.kind == COVEY_EARLY_STOPPING) {
        if (c->step - c->best_step >= b->policy.patience)
            verdict->action = COVEY_STOP;
        else if (c->step && c->step == c->best_step)
            verdict->action = COVEY_KEEP_AS_BEST;
        return;
    }
    int rung = rung_to_judge(b, c);
    if (rung < c->judged || (b->policy.kind == COVEY_PBT && c->age % b->policy.every))
        return;
    c->judged = rung + 1;
    judge_on_rung(verdict, b, member, rung);
}

covey_status covey_board_rank(covey_action *actions, int *donors, covey_board *b,
                              const double *scores)
{
    for (int i = 0; i < b->member_count; i++)
        if (b->members[i].activity != COVEY_HAS_FINISHED && covey_board_post(b, i, scores[i], 1))
            return COVEY_NO_MEMORY;
    for (int i = 0; i < b->member_count; i++) {
        covey_verdict verdict = {.action = COVEY_GO_ON};
        if (b->members[i].activity != COVEY_HAS_FINISHED)
            covey_board_judge(&verdict, b, i);
        if (verdict.action == COVEY_STOP)
            board_mark(b, i, COVEY_HAS_FINISHED);
        actions[i] = verdict.action;
        donors[i] = verdict.donor;
    }
    covey_board_prune(b, NULL, NULL);
    return COVEY_OK;
}
