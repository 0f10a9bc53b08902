/* What an instruction set must supply; vector.h builds the rest from the compiler's operators. */
#pragma once

#include <immintrin.h>

#define LANES 8
#define REGISTERS 16
typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

INLINE vec splat(float x)
{
    return _mm256_set1_ps(x);
}

INLINE vec fmadd(vec a, vec b, vec c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE vec vec_sqrt(vec x)
{
    return _mm256_sqrt_ps(x);
}

/* a > b ? a : b, and so b if either is NaN. */
INLINE vec larger(vec a, vec b)
{
    return _mm256_max_ps(a, b);
}

INLINE vec smaller(vec a, vec b)
{
    return _mm256_min_ps(a, b);
}

INLINE vec choose(ivec mask, vec yes, vec no)
{
    return _mm256_blendv_ps(no, yes, (vec)mask);
}

/* Bit i is set where lane i is. */
INLINE uint32_t lane_bits(ivec mask)
{
    return (uint32_t)_mm256_movemask_ps((vec)mask);
}

INLINE bool is_any(ivec mask)
{
    return _mm256_movemask_ps((vec)mask) != 0;
}

/* The other lanes are 0. */
INLINE vec load_some(const float *from, int64_t count)
{
    return _mm256_maskload_ps(from, (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count));
}

/* Lane i moves to lane i ^ distance, a power of two. */
INLINE vec swap_lanes(vec x, int distance)
{
    if (distance == 4)
        return _mm256_permute2f128_ps(x, x, 1);
    return distance == 2 ? _mm256_permute_ps(x, 0x4e) : _mm256_permute_ps(x, 0xb1);
}

/* GCC has _mm256_loadu2_m128 only since version 10. */
INLINE vec load_halves(const float *low, const float *high)
{
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)), _mm_loadu_ps(high), 1);
}

/* columns[j][i] = rows[i][offset + j], for `count` columns: 4 or LANES. Crossing the halves while
 * loading saves a third of the shuffles. */
INLINE void load_transposed(vec *columns, const float *const *rows, int64_t offset, const int count)
{
    UNROLL
    for (int j = 0; j < count; j += 4, columns += 4, offset += 4) {
        vec pairs[4];
        UNROLL
        for (int i = 0; i < 4; i++)
            pairs[i] = load_halves(rows[i] + offset, rows[i + 4] + offset);
        vec low01 = _mm256_unpacklo_ps(pairs[0], pairs[1]);
        vec low23 = _mm256_unpacklo_ps(pairs[2], pairs[3]);
        vec high01 = _mm256_unpackhi_ps(pairs[0], pairs[1]);
        vec high23 = _mm256_unpackhi_ps(pairs[2], pairs[3]);
        columns[0] = _mm256_shuffle_ps(low01, low23, 0x44);
        columns[1] = _mm256_shuffle_ps(low01, low23, 0xee);
        columns[2] = _mm256_shuffle_ps(high01, high23, 0x44);
        columns[3] = _mm256_shuffle_ps(high01, high23, 0xee);
    }
}
