/* Policies, and the board on which they rank members. Fleets call this through libcovey_jobs, which
 * is no stable interface, and the supervisor links it. Policies choose which member copies which.
 * The caller does the copying.
 *
 * A member's *step* counts its scores. Its *age* is how many steps its weights have had, which is
 * less once it has copied a state from an earlier step. Members are ranked at equal age. */
#pragma once

#include "covey.h"

/* ---- Search ranges ---- */

typedef enum covey_scale {
    COVEY_UNIFORM,
    COVEY_LOG_UNIFORM,
    COVEY_INTEGER,
    COVEY_CHOICE, /* positions in a list */
    COVEY_LOG_INTEGER
} covey_scale;

COVEY_API covey_status covey_range_check(covey_scale scale, double low, double high);
/* Draw number `index` of the stream that `seed` and `name` select. Both ends are included. */
COVEY_API double covey_range_draw(covey_scale scale, double low, double high, uint64_t seed,
                                  const char *name, int64_t index);
/* A value in the range: near `value`, or drawn anew, as it always is for NaN. */
COVEY_API double covey_range_explore(covey_scale scale, double low, double high, double value,
                                     uint64_t seed, const char *name, int64_t index);
/* The same for a range of evenly spaced values, by their positions from 0 to `last`. `zero` is the
 * position, whole or not, that the value 0 would have. */
COVEY_API double covey_range_explore_steps(double zero, double last, double position, uint64_t seed,
                                           const char *name, int64_t index);

/* ---- Policies ---- */

typedef enum covey_policy_kind {
    COVEY_NO_POLICY,
    COVEY_PBT,
    COVEY_ASHA,
    COVEY_EARLY_STOPPING
} covey_policy_kind;

typedef struct covey_policy {
    covey_policy_kind kind;
    bool maximizes;
    double fraction; /* PBT's, with `every` */
    int64_t every;
    int64_t grace, reduction; /* ASHA's */
    int64_t patience;         /* early stopping's */
    bool is_synchronous;      /* PBT's: the caller has a member judged only on a full rung */
} covey_policy;

COVEY_API covey_status covey_policy_check(const covey_policy *policy);

/* ---- The board ---- */

typedef struct covey_board covey_board;

/* Only running members are waited for, and only finished ones will never need a donor. */
typedef enum covey_activity { COVEY_WAITS, COVEY_RUNS, COVEY_HAS_FINISHED } covey_activity;

typedef enum covey_action { COVEY_GO_ON, COVEY_KEEP_AS_BEST, COVEY_STOP, COVEY_COPY } covey_action;

typedef struct covey_verdict {
    covey_action action;
    int donor; /* this and the rest are for COVEY_COPY */
    int64_t donor_step, age, state;
} covey_verdict;

/* All members start as waiting. */
COVEY_API covey_status covey_board_create(covey_board **board, const covey_policy *policy,
                                          int members, uint64_t seed);
COVEY_API void covey_board_destroy(covey_board *board);
void board_mark(covey_board *board, int member, covey_activity activity);

/* The member's next step. `state` is the caller's name for its state there, or 0 if it has none.
 * After an error the board is as it was. */
covey_status covey_board_post(covey_board *board, int member, double score, int64_t state);
/* Judges the member on its newest score that has a quorum. No score is judged twice. */
void covey_board_judge(covey_verdict *verdict, covey_board *board, int member);
/* For members that take each step together, with their states at hand: posts all scores, and then
 * judges all. Each array has an entry for every member. One that is told to stop has finished, and
 * its later scores are ignored. After an error the board can only be destroyed. */
COVEY_API covey_status covey_board_rank(covey_action *actions, int *donors, covey_board *board,
                                        const double *scores);

/* How many rankings, or *rungs*, the member has a score for. */
int board_rungs_of(const covey_board *board, int member);
/* How many rungs have the score of every member that has not finished. */
int board_full_rungs(const covey_board *board);

/* The member has copied a state of this age. Its scores from greater ages no longer stand. */
void board_adopt(covey_board *board, int member, int64_t age);
/* The member starts again from nothing. */
void board_forget(covey_board *board, int member);
/* After a member's scores are posted again from a record: only its newest is yet to be judged. */
void board_settle(covey_board *board, int member);

/* Gives up the states that no member can be told to copy, and then those past the limit. `release`
 * may be NULL. */
void covey_board_prune(covey_board *board,
                       void (*release)(void *context, int member, int64_t state), void *context);
bool board_keeps(const covey_board *board, int member, int64_t state);

/* ---- Copies ---- */

/* Copies `bytes[i]` from each source to its target, in order. */
COVEY_API void covey_copy_spans(void *const *targets, const void *const *sources,
                                const int64_t *bytes, int64_t count);
