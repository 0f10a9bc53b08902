/* Products in which both factors are vectors. */
#pragma once

#include "cpu/simd/vector.h"

enum { DOT_ROWS = 3 };

INLINE void dot_tile(const dot_products *d, int64_t a_first, int64_t b_first, const int a_rows,
                     const int b_rows)
{
    const int64_t length = d->length, a_row = d->a_row, b_row = d->b_row;
    vec sums[DOT_ROWS][DOT_ROWS] = {{{0}}};
    for (int64_t run = 0; run < d->runs; run++) {
        const float *a = d->a + a_first * a_row + run * d->a_run;
        const float *b = d->b + b_first * b_row + run * d->b_run;
        FOR_VECTORS(
            0, length, UNROLL for (int x = 0; x < a_rows; x++) {
                vec left = load_n(a + x * a_row + i, n);
                UNROLL
                for (int y = 0; y < b_rows; y++)
                    sums[x][y] = fmadd(left, load_n(b + y * b_row + i, n), sums[x][y]);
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

enum { LANE_ROWS = 4, LANE_COLUMNS = REGISTERS / 8 };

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

enum { ELEMENT_VECTORS = 4 };

INLINE void element_tile(const product *p, int64_t column, const int vectors, const int64_t n)
{
    vec sums[ELEMENT_VECTORS] = {{0}};
    for (const segment *s = p->segments, *end = s + p->segment_count; s < end; s++) {
        const float *a = p->a + column + s->a, *b = p->b + column + s->b;
        for (int64_t k = s->depth; k > 0; k--, a += p->a_step, b += p->b_step) {
            UNROLL
            for (int64_t j = 0; j < vectors; j++)
                sums[j] = fmadd(load_n(a + j * LANES, n), load_n(b + j * LANES, n), sums[j]);
        }
    }
    UNROLL
    for (int j = 0; j < vectors; j++, column += LANES) {
        vec sum = p->accumulate ? sums[j] + load_n(p->c + column, n) : sums[j];
        sum = p->column_bias ? sum + load_n(p->column_bias + column, n) : sum;
        sum = p->relu ? vec_relu(sum) : sum;
        store_n(p->c + column, p->gate ? vec_gate(sum, load_n(p->gate + column, n)) : sum, n);
    }
}

static void multiply_elements(const product *given)
{
    enum { WIDTH = ELEMENT_VECTORS * LANES };
    const product p = *given;
    int64_t column = 0;
    for (; column + WIDTH <= p.columns; column += WIDTH)
        element_tile(&p, column, ELEMENT_VECTORS, LANES);
    FOR_VECTORS(column, p.columns, element_tile(&p, i, 1, n));
}
