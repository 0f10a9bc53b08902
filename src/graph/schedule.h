/* The passes that turn a graph into an ordered list of kernels over planned memory. They add
 * nodes and rewire inputs, so they work on a clone. A failure is left in the graph's status. */
#pragma once

#include "graph/graph.h"

enum { MAX_GROUP = 12 };

/* Nodes that run as one kernel, in order. Either element-wise ops and reductions over one shape,
 * or one other op and perhaps its epilogue. On a GPU the reductions share their axes, and the
 * epilogue may be any element-wise ops. */
typedef struct group {
    covey_value nodes[MAX_GROUP];
    int count;
    covey_value workspace; /* a back end's scratch space, alive for this kernel only */
} group;

typedef struct schedule {
    covey_graph *graph;
    bool plain; /* row-major and unfused, so that the reference kernels judge those passes too */
    bool checks_only;
    bool for_gpu; /* its kernels take any strides, and every copy is a launch */

    bool sgd_only;
    covey_value first_gradient; /* earlier nodes are the forward pass */

    /* What must be readable after the last kernel. Layout makes each one row-major, in the arena.
     * Entries may be COVEY_NONE. */
    covey_value *results;
    int result_count;

    covey_value *order; /* from layout: the nodes that are needed, sources first */
    int order_count;

    group *groups; /* from fusion */
    int group_count;
    bool *stored; /* by node: whether it reaches memory */

    int64_t *offsets; /* from the memory plan, by node: where in the arena; -1 if elsewhere */
    int64_t arena_size;
} schedule;

/* Writes each state's gradient, or leaves COVEY_NONE where the loss does not reach it. */
void differentiate(covey_value *state_gradients, covey_graph *graph, covey_value loss);
void choose_layouts(schedule *s);
void fuse(schedule *s);
void plan_memory(schedule *s);

/* Gives `g` a workspace of `size` floats. Call it between fuse and plan_memory. */
covey_value add_workspace(schedule *s, group *g, int64_t size);

static inline bool is_computed(const node *n)
{
    return n->op->kind >= KIND_ELEMENTWISE;
}

static inline bool is_loop(const node *n)
{
    return n->op->kind == KIND_ELEMENTWISE || n->op->kind == KIND_REDUCTION;
}

/* The shape that an element-wise op or a reduction iterates over. */
static inline const covey_shape *loop_shape(const covey_graph *graph, const node *n)
{
    return n->op->kind == KIND_REDUCTION ? &input_of(graph, n, 0)->shape : &n->shape;
}

/* Axes from outermost to innermost. */
typedef struct axis_order {
    int axes[COVEY_MAX_RANK];
} axis_order;

axis_order order_of_strides(const int64_t *strides, const covey_shape *shape);
bool laid_out_alike(const node *a, const node *b);
/* Whether a convolution, or its input gradient, has too few samples to fill vectors with. */
bool runs_along_channels(const node *n);
