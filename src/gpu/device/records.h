/* What the host and the kernels both read. Addresses are the card's, and 0 stands for none. */
#pragma once

#include "base/network.h"

enum {
    THREADS = 256,      /* in every block */
    MOST_NUMBERS = 55,  /* which makes the arguments 256 bytes */
    MOST_PARTIALS = 64, /* of a member's sum of squares */
    CHUNK_SIZE = 4 * THREADS,
};

/* The one parameter of every kernel. Passes that differ only in where their operands lie get that
 * in `numbers`, and so share a kernel. */
typedef struct gpu_arguments {
    uint64_t members, slots, arenas, constants;
    int32_t steps; /* that a resident kernel takes */
    int32_t numbers[MOST_NUMBERS];
} gpu_arguments;

/* These continue covey_algorithm and covey_dtype on the card. */
enum { GPU_SGD, GPU_ADAM, GPU_RMSPROP };
enum { GPU_FLOAT32, GPU_FLOAT64, GPU_INT64, GPU_INT32, GPU_UINT8 };

/* A covey_optimizer, with what needs double precision worked out. */
typedef struct gpu_setting {
    int32_t algorithm, uses_momentum;
    int32_t has_variant; /* Nesterov, AMSGrad or centering */
    float gradient_scale, decay_into_gradient, shrink, step_size, eps, root_scale;
    float momentum, momentum_intake, log_momentum;
    float decay, decay_intake, log_decay;
} gpu_setting;

/* A covey_state. */
typedef struct gpu_slot {
    uint64_t data, momentum, squares, extra, updates, gradient;
    int32_t group, is_trained;
} gpu_slot;

typedef struct gpu_column {
    uint64_t data;
    int64_t dtype, strides[8];
} gpu_column;

typedef struct gpu_feed {
    uint64_t columns, rows;
    int64_t row_count, first, shuffles;
    shuffle_network network;
} gpu_feed;

typedef struct gpu_member {
    uint64_t feed, batch, settings, outputs;
    uint64_t key, first_step;
    int64_t steps;
    int32_t settings_per_step;
    int32_t loads; /* the batch, for all who share its feed */
    float clip_norm;

    /* Written by the kernels. */
    int32_t failed_check; /* counted from 1 */
    float failed_value;
    int32_t unused;
    int64_t step, steps_done; /* `step` goes on past a failure and past the member's last */
    double loss_sum;
} gpu_member;

/* In the order of the plan's table of chunks. */
enum {
    CHUNK_OUTPUT,
    CHUNK_ASSIGNED,
    CHUNK_TRAINED,
    CHUNK_FUSED, /* trained by the product that gives its gradient, unless the member clips */
    CHUNK_FIXED,
    CHUNK_KINDS
};

/* Up to CHUNK_SIZE elements of a state or an output. */
typedef struct gpu_chunk {
    int32_t kind, index, start, size;
    int32_t from; /* where in the arena the whole gradient or new value lies */
    int32_t home; /* where in shared memory a resident state lies, with its two moments after it */
} gpu_chunk;
