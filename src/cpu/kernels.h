/* The innermost loops: all that is compiled once per instruction set. Blocking, edges and
 * threading are in the portable code that calls them. No kernel reads or writes past its data. */
#pragma once

#include "graph/ops.h"

enum { MAX_PANEL_WIDTH = 32 }; /* of any instruction set */

/* A stretch of a product's inner dimension, at these offsets into A and B. */
typedef struct segment {
    int64_t a, b, depth;
} segment;

/* C [rows, columns] = the sum over segments of A [rows, depth] times B [depth, columns].
 * The columns of B and C are contiguous. The steps of the epilogue apply in the order given. */
typedef struct product {
    int64_t rows, columns;
    const float *a, *b;
    float *c;
    int64_t a_row, a_step, b_step, c_row;
    const segment *segments;
    int64_t segment_count;

    bool accumulate;
    const float *row_bias, *column_bias;
    bool relu;
    const float *gate; /* laid out as C: zeroes the result where it is not positive */
} product;

/* C[i][j] += the sum over runs of the dot product of A's row i and B's row j. */
typedef struct dot_products {
    int64_t a_rows, b_rows;
    int64_t length; /* of a row; rows follow one another */
    int64_t runs, a_run, b_run;
    const float *a, *b;
    float *c;
    int64_t c_a, c_b;
} dot_products;

/* `count` products C [rows, columns] = A [rows, depth] times B [depth, columns], interleaved: the
 * same element of each lies side by side. */
typedef struct lane_products {
    int64_t rows, columns, depth, count;
    const float *a, *b;
    float *c;
    int64_t a_row, a_step, b_step, b_column, c_row, c_column;
} lane_products;

/* A rectangle of pixels, each `length` contiguous floats. */
typedef struct window {
    int64_t rows, columns, row_stride, column_stride, length;
} window;

/* One parameter's update, with the arithmetic that does not depend on the element done. */
typedef struct update {
    const covey_optimizer *settings;
    float gradient_scale; /* clipping and `maximize` */
    float decay_into_gradient, shrink;
    float step_size, eps, root_scale;
    float momentum, momentum_intake;
    float decay, decay_intake;
    bool uses_momentum;
} update;

typedef void (*map_kernel)(float *out, const float *a, const float *b, const float *c,
                           int64_t count);

typedef struct cpu_kernels {
    const char *name;
    bool reference;  /* every op runs its reference kernel, and only the last two are set */
    int tile_rows, panel_width; /* the rows and columns that `multiply` takes at a time */

    double (*burn)(int64_t rounds);
    void (*multiply)(const product *p);
    void (*multiply_lanes)(const lane_products *p);
    void (*dot)(const dot_products *d);
    /* An entry left NULL falls back on the op's scalar function. `out` may be an operand. */
    map_kernel map[FUNCTION_COUNT];
    /* Between a dense tile [rows, columns] and memory with any strides, 0 included. */
    void (*gather)(float *tile, int64_t tile_row, const float *from, int64_t row_stride,
                   int64_t column_stride, int64_t rows, int64_t columns);
    /* `function` is COVEY_ADD, COVEY_MUL or COVEY_MAXIMUM. */
    void (*fold)(int function, float *into, int64_t row_stride, int64_t column_stride,
                 const float *tile, int64_t rows, int64_t columns);
    /* out[j * out_stride + i] = rows[i][offset + j] */
    void (*interleave)(float *out, int64_t out_stride, const float *const *rows, int64_t row_count,
                       int64_t offset, int64_t length);
    void (*uniform)(float *out, int64_t count, uint64_t key, uint32_t first, uint32_t stride);

    void (*max_pool)(float *y, const float *x, const window *w);
    void (*avg_pool)(float *y, const float *x, const window *w, float divisor);
    /* These add to dx, unless told that no other window touches it. */
    void (*max_unpool)(float *dx, const float *dy, const float *x, const window *w, bool alone);
    void (*avg_unpool)(float *dx, const float *dy, const window *w, float divisor, bool alone);

    double (*sum_of_squares)(const float *x, int64_t count);
    void (*update)(const covey_state *state, const float *gradient, const update *u, int64_t first,
                   int64_t end);
} cpu_kernels;

extern const cpu_kernels reference_kernels, portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

/* The tables that this processor can run, best first, ending in NULL. */
const cpu_kernels *const *supported_kernels(void);
/* The best of those, or the one that COVEY_KERNELS names. */
covey_status select_kernels(const cpu_kernels **kernels);

/* Denormals slow arithmetic a hundredfold. Call this on covey's own threads only. */
void flush_denormals(void);
