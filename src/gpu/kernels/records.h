/* What the host and the kernels both read. Addresses are the GPU's, and 0 stands for none. */
#pragma once

#include "graph/ops/optimizer.h"

enum {
    THREADS = 256,     /* in every block */
    MAX_NUMBERS = 109, /* which makes the arguments 512 bytes */
    MAX_HEADS = 24,    /* passes side by side in a launch */
    CHUNK_SIZE = 4 * THREADS,
};

/* The one parameter of every kernel. Passes that differ only in where their operands lie get that
 * in `numbers`, and so share a kernel. */
typedef struct gpu_arguments {
    uint64_t members, progress, slots, arenas, constants;
    int32_t steps;  /* that a resident kernel takes, or by which a load is ahead */
    int32_t blocks; /* in a row of the grid */
    int32_t member_count, feed_count;
    int32_t lets_next_start; /* whether the next launch may start before these blocks end */
    int32_t state_count, arena_size, batch_size;
    int32_t real_rows; /* of a padded batch */
    int32_t numbers[MAX_NUMBERS];
} gpu_arguments;

/* The values of covey_dtype. */
enum { GPU_FLOAT32, GPU_FLOAT64, GPU_INT64, GPU_INT32, GPU_UINT8 };

/* A covey_optimizer. The host takes the logarithms of Adam's betas, in double precision. */
typedef struct gpu_optimizer {
    update_rule rule;
    float log_momentum, log_decay;
} gpu_optimizer;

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
    uint64_t seed, epoch;
} gpu_feed;

/* What a launch group's members and feeds count their own fields of these names from. While they
 * advance together, only this changes from run to run. */
typedef struct gpu_origin {
    uint64_t first_step, epoch;
    int64_t first;
} gpu_origin;

typedef struct gpu_member {
    uint64_t origin, feed, batch, optimizers, settings, outputs;
    uint64_t shared; /* the address of each of its plan's shared values, in the first row */
    int64_t row_size, row_count;
    uint64_t key, first_step;
    int64_t steps;
    int32_t optimizers_per_step, settings_per_step;
    int32_t loader; /* record k names the member that gathers the batches of feed k */
    float clip_norm;
    int32_t arrivals[MAX_HEADS]; /* the kernels count blocks here, and leave zeros */
} gpu_member;

/* What the kernels write of a member. A run starts with zeros. */
typedef struct gpu_progress {
    int32_t failed_check; /* counted from 1 */
    float failed_value;
    int64_t step, steps_done; /* `step` goes on past a failure and past the member's last */
    double loss_sum;
} gpu_progress;

enum { CHUNK_OUTPUT, CHUNK_ASSIGNED, CHUNK_TRAINED };

/* Up to CHUNK_SIZE elements of a state or an output. */
typedef struct gpu_chunk {
    int32_t kind, index, start, size;
    int32_t from; /* where in the arena the whole gradient or new value lies */
} gpu_chunk;
