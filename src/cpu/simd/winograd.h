/* The transforms of Winograd's F(2 x 2, 3 x 3) and F(4 x 4, 3 x 3), with the matrices of Lavin and
 * Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). All indices are constants once
 * the loops are unrolled, so the zeros and ones cost nothing. */
#pragma once

#include "cpu/simd/vector.h"

/* By tile, then by kind. */
static const float winograd[2][3][6][6] = {
    {[FROM_IMAGE] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}},
     [FROM_WEIGHT] = {{1, 0, 0}, {0.5F, 0.5F, 0.5F}, {0.5F, -0.5F, 0.5F}, {0, 0, 1}},
     [TO_RESULT] = {{1, 1, 1, 0}, {0, 1, -1, -1}}},
    {[FROM_IMAGE] = {{4, 0, -5, 0, 1, 0},
                     {0, -4, -4, 1, 1, 0},
                     {0, 4, -4, -1, 1, 0},
                     {0, -2, -1, 2, 1, 0},
                     {0, 2, -1, -2, 1, 0},
                     {0, 4, 0, -5, 0, 1}},
     [FROM_WEIGHT] = {{1.F / 4, 0, 0},
                      {-1.F / 6, -1.F / 6, -1.F / 6},
                      {-1.F / 6, 1.F / 6, -1.F / 6},
                      {1.F / 24, 1.F / 12, 1.F / 6},
                      {1.F / 24, -1.F / 12, 1.F / 6},
                      {0, 0, 1}},
     [TO_RESULT] =
         {{1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}}},
};

INLINE float coefficient(const transform_kind kind, const int tile, const int to, const int from)
{
    if (kind == FROM_RESULT || kind == TO_WEIGHT)
        return winograd[tile / 4][kind == TO_WEIGHT ? FROM_WEIGHT : TO_RESULT][from][to];
    return winograd[tile / 4][kind][to][from];
}

INLINE int side_before(const transform_kind kind, const int tile)
{
    return kind == FROM_WEIGHT ? 3 : kind == FROM_RESULT ? tile : tile + 2;
}

INLINE int side_after(const transform_kind kind, const int tile)
{
    return kind == TO_WEIGHT ? 3 : kind == TO_RESULT ? tile : tile + 2;
}

INLINE vec mixed(const transform_kind kind, const int tile, const int to, const vec *line)
{
    vec sum = splat(0);
    bool has_begun = false;
    UNROLL
    for (int from = side_before(kind, tile) - 1; from >= 0; from--) {
        const float factor = coefficient(kind, tile, to, from);
        if (factor == 0)
            continue;
        if (!has_begun)
            sum = factor * line[from];
        else if (factor == 1 || factor == -1)
            sum += factor * line[from];
        else
            sum = fmadd(splat(factor), line[from], sum);
        has_begun = true;
    }
    return sum;
}

INLINE void transform_vector(const transform_kind kind, const int tile, const transform *t,
                             int64_t from, int64_t to, vec bias, const int64_t n)
{
    const int before = side_before(kind, tile), after = side_after(kind, tile);
    const bool is_gated = t->gates[0];
    vec half[6][6];
    UNROLL
    for (int column = 0; column < before; column++) {
        vec line[6];
        UNROLL
        for (int row = 0; row < before; row++)
            line[row] = load_n(t->from[row * before + column] + from, n);
        UNROLL
        for (int row = 0; row < after; row++)
            half[row][column] = mixed(kind, tile, row, line);
    }
    UNROLL
    for (int row = 0; row < after; row++) {
        UNROLL
        for (int column = 0; column < after; column++) {
            vec x = mixed(kind, tile, column, half[row]);
            if (kind == TO_RESULT) {
                x += bias;
                x = is_gated ? vec_gate(x, load_n(t->gates[row * after + column] + to, n)) : x;
            }
            store_n(t->to[row * after + column] + to, x, n);
        }
    }
}

INLINE void transform_runs(const transform_kind kind, const int tile, const transform *t)
{
    for (int64_t run = 0; run < t->runs; run++) {
        const vec bias = splat(t->run_bias ? t->run_bias[run] : 0);
        int64_t from = run * t->from_run, to = run * t->to_run, left = t->length;
        for (; left >= LANES; left -= LANES, from += LANES, to += LANES)
            transform_vector(kind, tile, t, from, to, bias, LANES);
        if (left)
            transform_vector(kind, tile, t, from, to, bias, left & (LANES - 1));
    }
}

#define TRANSFORM_CASE(kind)                                                                       \
    case kind:                                                                                     \
        t->tile == 2 ? transform_runs(kind, 2, t) : transform_runs(kind, 4, t);                    \
        break;

static void transform_points(const transform *t)
{
    switch (t->kind) {
        TRANSFORM_CASE(FROM_IMAGE)
        TRANSFORM_CASE(FROM_WEIGHT)
        TRANSFORM_CASE(TO_RESULT)
        TRANSFORM_CASE(FROM_RESULT)
        TRANSFORM_CASE(TO_WEIGHT)
    }
}
