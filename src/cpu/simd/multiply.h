/* The matrix tiles. Sizes are constants inside each, so that its sums stay in registers. */
#pragma once

#include "cpu/simd/vector.h"

/* 6 x 2 sums, 2 vectors of B and 1 of A take 15 of 16 registers. With 32, more rows than 8 would run
 * out of registers for their addresses. */
#if REGISTERS == 16
#define FOR_HEIGHTS(X, ...)                                                                        \
    X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__)
enum { TILE_ROWS = 6 };
#else
#define FOR_HEIGHTS(X, ...)                                                                        \
    X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__) X(7, __VA_ARGS__) X(8, __VA_ARGS__)
enum { TILE_ROWS = 8 };
#endif
enum { TILE_VECTORS = 2, PANEL_WIDTH = TILE_VECTORS * LANES };

/* Runs a statement for each sum [i][j], with `n` its number of lanes. */
#define FOR_TILE(...)                                                                              \
    UNROLL for (int64_t i = 0; i < rows; i++) UNROLL for (int64_t j = 0; j < vectors; j++)         \
    {                                                                                              \
        const int64_t n = j == vectors - 1 ? last : LANES;                                         \
        (void)n;                                                                                   \
        __VA_ARGS__;                                                                               \
    }

/* As FOR_TILE, with `at` walking a matrix that is laid out as C. The empty asm keeps the compiler
 * from working out every address in advance, for which there are no registers. */
#define FOR_TILE_OF(type, matrix, ...)                                                             \
    do {                                                                                           \
        type line = (matrix) + row * c_row + column;                                               \
        FOR_TILE({                                                                                 \
            line += i > 0 && j == 0 ? c_row : 0;                                                   \
            __asm__("" : "+r"(line));                                                              \
            type at = line + j * LANES;                                                            \
            __VA_ARGS__;                                                                           \
        })                                                                                         \
    } while (0)

/* `last` is the number of lanes in use in the last vector. */
INLINE void multiply_tile(const product *p, int64_t row, int64_t column, const int rows,
                          const int vectors, const int64_t last)
{
    const int64_t a_row = p->a_row, a_step = p->a_step, b_step = p->b_step;
    vec sums[TILE_ROWS][TILE_VECTORS];
    FOR_TILE(sums[i][j] = splat(0))
    for (const segment *s = p->segments, *end = s + p->segment_count; s < end; s++) {
        const float *a = p->a + row * a_row + s->a, *b = p->b + column + s->b;
        _Pragma("GCC unroll 2") for (int64_t k = s->depth; k > 0; k--, a += a_step, b += b_step)
        {
            vec bs[TILE_VECTORS];
            UNROLL
            for (int64_t j = 0; j < vectors; j++)
                bs[j] = load_n(b + j * LANES, j == vectors - 1 ? last : LANES);
            FOR_TILE(sums[i][j] = fmadd(splat(a[i * a_row]), bs[j], sums[i][j]))
        }
    }
    const int64_t c_row = p->c_row;
    if (p->accumulate)
        FOR_TILE_OF(const float *, p->c, sums[i][j] += load_n(at, n));
    if (p->row_bias)
        FOR_TILE(sums[i][j] += splat(p->row_bias[row + i]))
    if (p->column_bias)
        FOR_TILE(sums[i][j] += load_n(p->column_bias + column + j * LANES, n))
    if (p->relu)
        FOR_TILE(sums[i][j] = vec_relu(sums[i][j]))
    if (p->gate)
        FOR_TILE_OF(const float *, p->gate, sums[i][j] = vec_gate(sums[i][j], load_n(at, n)));
    FOR_TILE_OF(float *, p->c, store_n(at, sums[i][j], n));
}

/* Covers rows [row, end), a whole number of tiles. */
typedef void (*tile_kernel)(const product *p, int64_t row, int64_t end, int64_t column,
                            int64_t last);

#define DEFINE_TILE(rows, name, vectors, lanes)                                                    \
    static void tile_##name##rows(const product *p, int64_t row, int64_t end, int64_t column,      \
                                  int64_t last)                                                    \
    {                                                                                              \
        (void)last;                                                                                \
        for (; row < end; row += (rows))                                                           \
            multiply_tile(p, row, column, rows, vectors, lanes);                                   \
    }
#define LIST_TILE(rows, name) tile_##name##rows,
#define DEFINE_TILES(name, vectors, lanes)                                                         \
    FOR_HEIGHTS(DEFINE_TILE, name, vectors, lanes)                                                 \
    static const tile_kernel name##_tiles[TILE_ROWS] = {FOR_HEIGHTS(LIST_TILE, name)};

DEFINE_TILES(wide, 2, LANES)
DEFINE_TILES(wide_ragged, 2, last % LANES)
DEFINE_TILES(narrow, 1, LANES)
DEFINE_TILES(narrow_ragged, 1, last % LANES)

static void multiply(const product *p)
{
    /* Tiles share the rows evenly, since one of few rows cannot hide the FMA's latency. The first
     * `tall` rows go to tiles of `height`, and the rest to tiles one row shorter. */
    int64_t count = ceil_div(p->rows, TILE_ROWS), height = TILE_ROWS;
    while ((height - 1) * count >= p->rows)
        height--;
    int64_t tall = (p->rows - (height - 1) * count) * height;
    for (int64_t column = 0; column < p->columns; column += PANEL_WIDTH) {
        int64_t width = min64(PANEL_WIDTH, p->columns - column), last = width & (LANES - 1);
        const tile_kernel *tiles = width > LANES ? (last ? wide_ragged_tiles : wide_tiles)
                                                 : (last ? narrow_ragged_tiles : narrow_tiles);
        tiles[height - 1](p, 0, tall, column, last);
        if (tall < p->rows)
            tiles[height - 2](p, tall, p->rows, column, last);
    }
}

enum { DOT_ROWS = 3 };

INLINE void dot_tile(const dot_products *d, int64_t a_first, int64_t b_first, const int a_rows,
                     const int b_rows)
{
    const int64_t length = d->length;
    vec sums[DOT_ROWS][DOT_ROWS] = {{{0}}};
    for (int64_t run = 0; run < d->runs; run++) {
        const float *a = d->a + a_first * length + run * d->a_run;
        const float *b = d->b + b_first * length + run * d->b_run;
        FOR_VECTORS(
            0, length, UNROLL for (int x = 0; x < a_rows; x++) {
                vec left = load_n(a + x * length + i, n);
                UNROLL
                for (int y = 0; y < b_rows; y++)
                    sums[x][y] = fmadd(left, load_n(b + y * length + i, n), sums[x][y]);
            });
    }
    UNROLL
    for (int x = 0; x < a_rows; x++) {
        UNROLL
        for (int y = 0; y < b_rows; y++)
            d->c[(a_first + x) * d->c_a + (b_first + y) * d->c_b] +=
                combine_lanes(COVEY_ADD, sums[x][y]);
    }
}

INLINE void dot_row(const dot_products *d, int64_t a_first, const int a_rows)
{
    int64_t b_first = 0;
    for (; b_first + DOT_ROWS <= d->b_rows; b_first += DOT_ROWS)
        dot_tile(d, a_first, b_first, a_rows, DOT_ROWS);
    for (; b_first < d->b_rows; b_first++)
        dot_tile(d, a_first, b_first, a_rows, 1);
}

static void dot(const dot_products *d)
{
    int64_t a_first = 0;
    for (; a_first + DOT_ROWS <= d->a_rows; a_first += DOT_ROWS)
        dot_row(d, a_first, DOT_ROWS);
    for (; a_first < d->a_rows; a_first++)
        dot_row(d, a_first, 1);
}

enum { LANE_ROWS = 4, LANE_COLUMNS = 2 };

/* A tile that hangs over the edge computes the last row or column again. */
INLINE void lane_tile(const lane_products *p, int64_t row, int64_t column, int64_t lane, int64_t n)
{
    int64_t rows[LANE_ROWS], columns[LANE_COLUMNS];
    UNROLL
    for (int i = 0; i < LANE_ROWS; i++)
        rows[i] = min64(row + i, p->rows - 1);
    UNROLL
    for (int j = 0; j < LANE_COLUMNS; j++)
        columns[j] = min64(column + j, p->columns - 1);
    vec sums[LANE_ROWS][LANE_COLUMNS] = {{{0}}};
    const float *a = p->a + lane, *b = p->b + lane;
    for (int64_t k = p->depth; k > 0; k--, a += p->a_step, b += p->b_step) {
        UNROLL
        for (int i = 0; i < LANE_ROWS; i++) {
            vec left = load_n(a + rows[i] * p->a_row, n);
            UNROLL
            for (int j = 0; j < LANE_COLUMNS; j++)
                sums[i][j] = fmadd(left, load_n(b + columns[j] * p->b_column, n), sums[i][j]);
        }
    }
    UNROLL
    for (int i = 0; i < LANE_ROWS; i++) {
        UNROLL
        for (int j = 0; j < LANE_COLUMNS; j++)
            store_n(p->c + rows[i] * p->c_row + columns[j] * p->c_column + lane, sums[i][j], n);
    }
}

static void multiply_lanes(const lane_products *given)
{
    const lane_products p = *given;
    for (int64_t row = 0; row < p.rows; row += LANE_ROWS)
        for (int64_t column = 0; column < p.columns; column += LANE_COLUMNS)
            FOR_VECTORS(0, p.count, lane_tile(&p, row, column, i, n));
}

/* Multiply-adds with nothing else to wait for. Returns how many it did. */
static double burn(int64_t rounds)
{
    vec sums[TILE_ROWS * TILE_VECTORS], factor = splat(0);
    UNROLL
    for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++)
        sums[i] = splat((float)i);
    __asm__("" : "+m"(factor));
    for (int64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++)
            sums[i] = fmadd(sums[i], factor, sums[i]);
    }
    UNROLL
    for (int i = 0; i < TILE_ROWS * TILE_VECTORS; i++)
        factor += sums[i];
    __asm__ volatile("" : : "m"(factor));
    return (double)rounds * TILE_ROWS * PANEL_WIDTH;
}
