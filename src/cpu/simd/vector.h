/* The vector type of the file being compiled, and operations on it. */
#pragma once

#include "base/arithmetic.h"
#include "cpu/kernels.h"

#include <math.h>
#include <string.h>

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
/* With no constants folded, inlining would make megabytes of code, and take minutes. */
#define INLINE static inline
#endif
/* Full unrolling is what keeps arrays of vectors in registers. */
#define UNROLL _Pragma("GCC unroll 16")

#include VECTOR_HEADER

INLINE vec load(const float *from)
{
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, vec x)
{
    memcpy(to, &x, sizeof x);
}

/* `count` is from 1 to LANES. */
INLINE vec load_n(const float *from, int64_t count)
{
    return count == LANES ? load(from) : load_some(from, count);
}

#ifndef HAS_STORE_SOME
/* In pieces, because AVX's masked stores are very slow on AMD processors. */
INLINE void store_some(float *to, vec x, int64_t count)
{
    float lanes[LANES];
    store(lanes, x);
    int64_t done = 0;
    UNROLL
    for (int piece = LANES / 2; piece > 0; piece /= 2)
        if (count & piece) {
            memcpy(to + done, lanes + done, sizeof(float) * (size_t)piece);
            done += piece;
        }
}
#endif

INLINE void store_n(float *to, vec x, int64_t count)
{
    if (count == LANES)
        store(to, x);
    else
        store_some(to, x, count);
}

/* Runs a statement with `i` at each vector of [first, end) and `n` its number of lanes. */
#define FOR_VECTORS(first, end, ...)                                                               \
    do {                                                                                           \
        int64_t i = (first), stop = (end);                                                         \
        _Pragma("GCC unroll 2") for (; i + LANES <= stop; i += LANES)                              \
        {                                                                                          \
            const int64_t n = LANES;                                                               \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        if (i < stop) {                                                                            \
            const int64_t n = (stop - i) & (LANES - 1);                                            \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

/* Converts each lane's value, where a cast would keep the bits. */
#if defined __clang__ || __GNUC__ >= 9
#define CONVERT(x, type) __builtin_convertvector(x, type)
#else
#define CONVERT(x, type)                                                                           \
    __extension__({                                                                                \
        __typeof__(x) from = (x);                                                                  \
        type to = {0};                                                                             \
        for (int lane = 0; lane < LANES; lane++)                                                   \
            to[lane] = (__typeof__(to[0]))from[lane];                                              \
        to;                                                                                        \
    })
#endif

INLINE vec keep(ivec mask, vec x)
{
    return (vec)(mask & (ivec)x);
}

INLINE ivec is_nan(vec x)
{
    vec same = x;
    return x != same;
}

INLINE vec vec_abs(vec x)
{
    return (vec)((ivec)x & INT32_MAX);
}

/* These two give NaN if either operand is, since all ones is a NaN. */
INLINE vec vec_maximum(vec a, vec b)
{
    return (vec)((ivec)larger(a, b) | is_nan(a));
}

INLINE vec vec_minimum(vec a, vec b)
{
    return (vec)((ivec)smaller(a, b) | is_nan(a));
}

INLINE vec vec_relu(vec x)
{
    return larger(splat(0), x);
}

INLINE vec vec_gate(vec x, vec gate)
{
    return keep(~(gate <= 0), x);
}

INLINE vec vec_leaky_gate(vec x, vec gate, vec leak)
{
    return choose(gate > 0, x, x * leak);
}

INLINE vec vec_tanh_gate(vec x, vec gate)
{
    return x * (1 - gate * gate);
}

INLINE vec combine(const int function, vec a, vec b)
{
    return function == COVEY_ADD ? a + b : function == COVEY_MUL ? a * b : vec_maximum(a, b);
}

INLINE float combine_lanes(const int function, vec x)
{
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x = combine(function, x, swap_lanes(x, distance));
    return x[0];
}
