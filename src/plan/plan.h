/* A graph after the passes: what a step reads and leaves, and its back end's program for it. */
#pragma once

#include "base/arithmetic.h"
#include "plan/schedule.h"

typedef struct plan_state {
    const node *n;
    const node *gradient, *assigned; /* NULL if there is none */
    int64_t size;                    /* in floats */
} plan_state;

typedef struct plan_input {
    const node *n;
    bool used;
    int64_t offset; /* in a staged batch */
} plan_input;

/* A value that lies in the row which tasks share, and not in the arena. */
typedef struct plan_shared {
    covey_value id;
    int piece;
    int64_t offset; /* among that piece's values */
} plan_shared;

struct backend;

struct covey_plan {
    covey_graph *graph; /* a clone, which also owns all the memory below */
    schedule schedule;
    plan_state *states;
    plan_input *inputs;
    covey_value *settings;
    const node *summed, **outputs;
    int output_count;
    bool has_updates; /* by the task's optimizers */
    bool has_host_outputs;
    int64_t batch_size; /* in floats */

    const struct backend *backend;
    const void *program; /* these three come from the back end's `compile` */
    covey_plan_info info;
    bool is_resident; /* one launch takes many steps, with the member on the chip */

    struct piece_list *pieces; /* what its tasks may share; or NULL */
    plan_shared *shared;       /* in a part of a plan */
    int shared_count;
};

/* `t` is what the back end's `find_target` gave, or that with less resident memory. */
covey_status plan_create(covey_plan **plan, const covey_graph *graph, covey_plan_options options,
                         const struct backend *b, const target *t);

/* The last stage, after fusion. Without results, a step leaves nothing but its shared values. */
void compile_schedule(covey_plan *plan, bool has_results);

/* Of a product or a convolution, as it is defined; otherwise 0. */
int64_t multiply_adds(const covey_graph *graph, const node *n);

/* Its floats in a row: whole cache lines, as in an arena. */
static inline int64_t shared_size(const node *n)
{
    return round_up(floats_in(n), 16);
}

/* Before plan_memory: has the groups from `first_group` on compute new states in the states' own
 * memory, where nothing reads the old values afterwards. Gives the first group that then does, or
 * the number of groups. From that one on, a step cannot be abandoned. */
int assign_in_place(covey_plan *plan, int first_group);

static inline bool is_assigned_in_place(const covey_plan *plan, const plan_state *state)
{
    const covey_value *homes = plan->schedule.homes;
    return state->assigned && homes && homes[state->assigned->place.storage] == state->n->id;
}

static inline bool is_padded(const covey_plan *plan, const node *input)
{
    return input->shape.dims[0] == plan->schedule.padded_rows;
}

/* How many rows of its column an input takes in a step. Any further ones repeat the last. */
static inline int64_t rows_taken(const covey_plan *plan, const node *input)
{
    return is_padded(plan, input) ? plan->schedule.real_rows : input->shape.dims[0];
}

static inline int64_t rows_in(const covey_feed *feed, int column)
{
    return feed->rows ? feed->row_count : feed->columns[column].shape.dims[0];
}
