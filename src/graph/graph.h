/* Nodes, and the description of an op that every pass works from. */
#pragma once

#include "base/error.h"
#include "base/region.h"
#include "graph/shape.h"

#include <stdatomic.h>

typedef struct node node;

/* Where a value lies: element i is at frame[storage] + offset + dot(i, strides). */
typedef struct placement {
    covey_value storage;
    int64_t offset;
    int64_t strides[COVEY_MAX_RANK];
} placement;

/* What a running kernel knows of its step. */
typedef struct call {
    const covey_graph *graph;
    float *const *frame; /* the address of each storage node */
    uint64_t random_key;
    const atomic_bool *cancelled; /* once set, a kernel may stop short: its step is abandoned */
    char *fault;                  /* MESSAGE_SIZE bytes. A check writes here to abandon the step */
} call;

typedef enum op_kind {
    KIND_INPUT,
    KIND_STATE,
    KIND_CONSTANT,
    KIND_ALIAS, /* its first input's value, under another gradient rule */
    KIND_VIEW,
    KIND_ELEMENTWISE,
    KIND_REDUCTION,
    KIND_KERNEL,
} op_kind;

/* How the layout pass arranges an op's operands and result. */
typedef enum op_layout {
    LAYOUT_FOLLOW, /* any operands; the result follows them */
    LAYOUT_WISH,   /* any operands; the result is as its reader would like it */
    LAYOUT_MATMUL,
    LAYOUT_POOL,
    LAYOUT_CONV,
    LAYOUT_CONV_INPUT_GRADIENT,
    LAYOUT_CONV_WEIGHT_GRADIENT,
} op_layout;

typedef struct op {
    const char *name;
    op_kind kind;
    op_layout layout;
    bool has_epilogue; /* fast kernels can apply a ReLU, or its gradient, as they store */
    /* Builds, from the result's gradient g, those of the inputs. An entry left COVEY_NONE passes
     * nothing back; one that nobody needs costs nothing. NULL if no gradient flows. */
    void (*gradient)(covey_value *inputs, covey_graph *graph, const node *n, covey_value g);
    /* The obvious implementation, for any strides. It defines the op. */
    void (*reference)(const node *n, const call *c);
    /* Views: false if the source's strides do not allow it. */
    bool (*view)(placement *out, const node *n, const node *source);
    /* Element-wise ops. */
    float (*scalar)(float a, float b, float c);
    const char *formula; /* the same, as source for a GPU */
    int arity;
} op;

typedef struct slicing {
    int axis;
    int64_t start, count, step;
} slicing;

typedef struct bounds {
    const char *name;
    float high;       /* the lowest allowed is 0 */
    const char *unit; /* what a whole number picks one of; NULL allows fractions */
    bool ignores;
    float ignored;
    bool of_model;      /* not of the data. A diverged member's NaN is let through */
    covey_value result; /* the check is made only if this is computed */
} bounds;

typedef union attributes {
    int index;         /* inputs, states, random draws: which one */
    const float *data; /* constants */
    int function;      /* element-wise ops; reductions: the function that combines */
    int axis;
    int axes[COVEY_MAX_RANK];
    slicing slice;
    covey_conv conv;
    covey_pool pool;
    bounds bounds;
} attributes;

struct node {
    const op *op;
    covey_value id;
    covey_shape shape;
    attributes attr;
    bool needs_gradient;
    covey_value assigned; /* buffers: the value that the step leaves in them */
    placement place;      /* set by the layout pass */
    int input_count;
    covey_value inputs[];
};

struct covey_graph {
    region memory;
    node **nodes; /* by id; entry 0 is a blank that stands for COVEY_NONE */
    int count, capacity;
    int input_count, state_count, draw_count;
    covey_status status;
    char message[MESSAGE_SIZE];
};

/* Records the graph's first failure. */
__attribute__((format(printf, 2, 3))) covey_value graph_fail(covey_graph *graph, const char *format,
                                                             ...);
/* Zeroed and owned by the graph; on NULL the graph has failed. */
void *graph_allocate(covey_graph *graph, size_t count, size_t size);
covey_status graph_clone(covey_graph **copy, const covey_graph *graph);

/* Whether the graph is sound and these values are in it; if not, the graph has failed. */
bool graph_accepts(covey_graph *graph, const char *name, const covey_value *values, int count);
#define VALUES(...)                                                                                \
    (const covey_value[]){__VA_ARGS__},                                                            \
        (int)(sizeof((const covey_value[]){__VA_ARGS__}) / sizeof(covey_value))

covey_value graph_add(covey_graph *graph, const op *operation, const covey_shape *shape,
                      attributes attr, const covey_value *inputs, int count);
#define NO_ATTRIBUTES ((attributes){.index = 0})

/* The blank node for a value that is not in the graph, so that builders can read on after a
 * failure. */
static inline node *node_of(const covey_graph *graph, covey_value value)
{
    return graph->nodes[value > 0 && value < graph->count ? value : 0];
}

static inline const covey_shape *shape_of(const covey_graph *graph, covey_value value)
{
    return &node_of(graph, value)->shape;
}

static inline node *input_of(const covey_graph *graph, const node *n, int i)
{
    return node_of(graph, i < n->input_count ? n->inputs[i] : COVEY_NONE);
}

static inline float *address(const call *c, const placement *place)
{
    return c->frame[place->storage] + place->offset;
}

static inline bool is_cancelled(const call *c)
{
    return atomic_load_explicit(c->cancelled, memory_order_relaxed);
}

static inline float *element_in(const call *c, const placement *place, const int64_t *index,
                                int rank)
{
    return address(c, place) + index_offset(index, place->strides, rank);
}

/* For reference kernels. */
static inline float *element(const call *c, const node *n, const int64_t *index)
{
    return element_in(c, &n->place, index, n->shape.rank);
}
#define AT(c, n, ...) (*element(c, n, (const int64_t[COVEY_MAX_RANK]){__VA_ARGS__}))

/* n's placement, seen from a shape that it broadcasts to. */
placement broadcast_placement(const node *n, const covey_shape *shape);
void fill_elements(const call *c, const node *n, float number);
