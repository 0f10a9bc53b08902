/* The passes that turn a graph into an ordered list of kernels over planned memory. They add
 * nodes and rewire inputs, so they work on a clone. A failure is left in the graph's status. */
#pragma once

#include "graph/graph.h"

/* The most nodes in a group, and in one that the function `fuse` makes. */
enum { MAX_GROUP = 48, MAX_LOOP = 24 };

/* Nodes that run as one kernel, in order. Either element-wise ops and reductions over one shape,
 * or one other op and perhaps its epilogue, or a composite op and the results that are needed.
 * A back end with a `fuse` of its own may make other kinds. */
typedef struct group {
    covey_value nodes[MAX_GROUP];
    int count;
    covey_value workspace; /* a back end's scratch space, alive for this kernel only */
    const char *method;    /* a back end's choice, where an op has several; or NULL */
} group;

typedef struct schedule schedule;

/* What a back end's kernels can do, which is all that the passes know of it. */
typedef struct target {
    const char *name; /* of the kernels; static storage */
    /* Everything stays row-major and unfused, so that the reference kernels judge the layout and
     * fusion passes too. */
    bool is_reference;
    /* Whether it has a kernel for this composite op, which is otherwise expanded. */
    bool (*runs_composite)(const schedule *s, const node *n);
    /* Optional, in place of the function `fuse`. */
    void (*fuse)(schedule *s);
    bool reads_any_strides;  /* so an operand is not copied into the layout that its op prefers */
    bool writes_any_strides; /* so a product's result takes the layout that its reader prefers */
    bool writes_in_place;    /* an element-wise result may overwrite an operand */
    bool fuses_any_epilogue; /* any element-wise ops may follow a product, not only a ReLU */
    bool fuses_activations;  /* a leaky ReLU, its gradient or tanh's may follow a matrix product */
    bool keeps_slopes;       /* an activation's slope is computed with it, and stored */
    bool mixes_reductions;   /* the reductions of one kernel may run along different axes */
    int64_t resident_bytes;  /* of on-chip memory, in which a small member may stay between steps */
    const struct gpu_target *gpu; /* static storage; NULL for a CPU */
} target;

struct schedule {
    covey_graph *graph;
    target target;
    bool checks_only;
    bool sgd_only;
    unsigned allows_tf32;
    /* An input of padded_rows rows gets real_rows from its column. 0, if the batch is not padded.
     */
    int64_t padded_rows, real_rows;

    /* What must be readable after the last kernel. Layout makes each one row-major, in the arena.
     * Entries may be COVEY_NONE. */
    covey_value *results;
    int result_count;
    bool *is_written; /* by state: whether a step assigns or updates it */

    bool *checks; /* from `simplify`, by node: whether it is a check that each step makes */

    covey_value *order; /* from layout: the nodes that are needed, sources first */
    int order_count;

    group *groups; /* from fusion */
    int group_count;
    bool *stored; /* by node: whether it reaches memory */

    placement *nests;   /* optional, by node: where in a cat's result it is computed */
    covey_value *homes; /* optional, by node: the state in whose memory it is computed */
    int64_t *offsets;   /* from the memory plan, by node: where in the arena; -1 if elsewhere */
    int64_t arena_size;
};

void simplify(schedule *s);
void choose_layouts(schedule *s);
void fuse(schedule *s);
/* Before lowering. Has the parts of a cat computed in its result, where each is one run there. */
void nest_parts(schedule *s);
void plan_memory(schedule *s);

/* Gives `g` a workspace of `size` floats. Call it between fuse and plan_memory. */
covey_value add_workspace(schedule *s, group *g, int64_t size);

static inline bool is_computed(const node *n)
{
    return n->op->kind >= KIND_ELEMENTWISE;
}

/* After layout, which places only the nodes that are needed. */
static inline bool is_used_constant(const node *n)
{
    return n->op->kind == KIND_CONSTANT && n->place.storage == n->id;
}

/* Whether it is a constant, or a state that no step writes. */
static inline bool never_changes(const schedule *s, const node *n)
{
    return n->op->kind == KIND_CONSTANT ||
           (n->op->kind == KIND_STATE && !s->is_written[n->attr.index]);
}

static inline bool is_loop(const node *n)
{
    return n->op->kind == KIND_ELEMENTWISE || n->op->kind == KIND_REDUCTION;
}

/* Whether it gives or reads float64 or int64. Such nodes fuse only with each other. */
static inline bool runs_wide(const covey_graph *graph, const node *n)
{
    return is_wide(n) || is_wide(input_of(graph, n, 0));
}

/* The shape that an element-wise op or a reduction iterates over. */
static inline const covey_shape *loop_shape(const covey_graph *graph, const node *n)
{
    return n->op->kind == KIND_REDUCTION ? &input_of(graph, n, 0)->shape : &n->shape;
}

bool laid_out_alike(const node *a, const node *b);
/* Whether a convolution, or its input gradient, has too few samples to fill vectors with. */
bool runs_along_channels(const node *n);
