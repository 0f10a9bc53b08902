/* Element-wise functions. The transcendental ones are within a few units in the last place, or
 * 2e-7 absolute for GELU's normal distribution. */
#pragma once

#include "cpu/simd/vector.h"

#define LN2_HIGH 0.693359375F /* few bits, so that multiples of it are exact */
#define LN2_LOW (-2.12194440e-4F)

/* Highest power first. */
#define POLYNOMIAL(x, ...)                                                                         \
    polynomial(x, (const float[]){__VA_ARGS__},                                                    \
               sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

INLINE vec polynomial(vec x, const float *coefficients, size_t count)
{
    vec sum = splat(coefficients[0]);
    UNROLL
    for (size_t i = 1; i < count; i++)
        sum = fmadd(sum, x, splat(coefficients[i]));
    return sum;
}

INLINE vec power_of_two(ivec exponent)
{
    return (vec)((exponent + 127) << 23);
}

/* Splits e^x into 2^exponent * (1 + result), by Taylor's series on what is left of x. */
INLINE vec exp_fraction(ivec *exponent, vec x)
{
    const vec rounder = splat(0x1.8p23F); /* adding it leaves the nearest integer in the low bits */
    vec shifted = fmadd(x, splat(1.44269504F), rounder), whole = shifted - rounder;
    *exponent = (((ivec)shifted & 511) ^ 256) - 256;
    vec r = fmadd(whole, splat(-LN2_LOW), fmadd(whole, splat(-LN2_HIGH), x));
    return fmadd(r * r, POLYNOMIAL(r, 1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2),
                 r);
}

INLINE vec vec_exp(vec x)
{
    ivec exponent;
    vec fraction = exp_fraction(&exponent, larger(splat(-110), smaller(splat(89), x)));
    /* In two factors, so that the result overflows and underflows where it should. */
    ivec half = exponent >> 1;
    return (fraction + 1) * power_of_two(half) * power_of_two(exponent - half);
}

INLINE vec vec_log(vec x)
{
    const int32_t root_half = 0x3f3504f3, mantissa_bits = 0x7fffff;
    ivec above = (ivec)vec_abs(x) - root_half;
    vec exponent = __builtin_convertvector(above >> 23, vec);
    vec m = (vec)((above & mantissa_bits) + root_half);
    /* log m = 2 atanh s, and m is within a factor of root 2 of 1. */
    vec s = (m - 1) / (m + 1);
    vec series = s * POLYNOMIAL(s * s, 2.F / 9, 2.F / 7, 2.F / 5, 2.F / 3, 2);
    vec y = fmadd(exponent, splat(LN2_HIGH), fmadd(exponent, splat(LN2_LOW), series));
    y = choose(x < INFINITY, y, x);
    return choose(x == 0, splat(-INFINITY), choose(x < 0, splat(NAN), y));
}

/* The second term gives back what rounding 1 + x lost. */
INLINE vec vec_log1p(vec x)
{
    vec sum = x + 1;
    return vec_log(sum) + keep((sum > 0) & (sum < 4), (x - (sum - 1)) / sum);
}

INLINE vec vec_sigmoid(vec x)
{
    return 1 / (1 + vec_exp(-x));
}

/* e^x - 1, with its precision near 0, for x from -20 to 20. */
INLINE vec small_expm1(vec x)
{
    ivec exponent;
    vec fraction = exp_fraction(&exponent, x), scale = power_of_two(exponent);
    return fmadd(scale, fraction, scale - 1);
}

INLINE vec vec_expm1(vec x)
{
    return choose(vec_abs(x) < 20, small_expm1(x), vec_exp(x) - 1);
}

INLINE vec vec_tanh(vec x)
{
    vec rise = small_expm1(smaller(splat(20), 2 * vec_abs(x)));
    return (vec)((ivec)(rise / (rise + 2)) | ((ivec)x & INT32_MIN));
}

/* e^(-x * x / 2), or 0 where that is denormal. The series is a minimax fit of 2^r. */
INLINE vec bell(vec x)
{
    const vec rounder = splat(0x1.8p23F + 127);
    vec power = larger(splat(-127), -0.72134752F * x * x), shifted = power + rounder;
    return POLYNOMIAL(power - (shifted - rounder), 0.00132647387F, 0.00967151667F, 0.0555073375F,
                      0.24022242F, 0.693146978F, 1) *
           (vec)(((ivec)shifted & 255) << 23);
}

/* Abramowitz and Stegun, formula 7.1.26. */
INLINE vec vec_normal_cdf(vec x)
{
    vec t = 1 / fmadd(vec_abs(x), splat(0.3275911F * SQRT_HALF), splat(1));
    vec tail = t * bell(x) *
               POLYNOMIAL(t, 1.061405429F / 2, -1.453152027F / 2, 1.421413741F / 2,
                          -0.284496736F / 2, 0.254829592F / 2);
    return choose(x < 0, tail, 1 - tail);
}

INLINE vec vec_gelu_gate(vec x)
{
    return vec_sigmoid(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
}

/* The derivative of x * sigmoid(f(x)). */
INLINE vec gated_slope(vec x, vec gate, vec f_slope)
{
    return gate * (1 + x * (1 - gate) * f_slope);
}

/* Function, kernel, operands, formula. */
/* clang-format off */
#define SIMD_MAPS(X)                                                                               \
    X(COVEY_NEG, neg, 1, -a)                                                                       \
    X(COVEY_ABS, abs, 1, vec_abs(a))                                                               \
    X(COVEY_SQRT, sqrt, 1, vec_sqrt(a))                                                            \
    X(COVEY_EXP, exp, 1, vec_exp(a))                                                               \
    X(COVEY_EXPM1, expm1, 1, vec_expm1(a))                                                         \
    X(COVEY_LOG, log, 1, vec_log(a))                                                               \
    X(COVEY_LOG1P, log1p, 1, vec_log1p(a))                                                         \
    X(COVEY_RELU, relu, 1, vec_relu(a))                                                            \
    X(COVEY_GELU, gelu, 1, (a * vec_normal_cdf(a)))                                                    \
    X(COVEY_GELU_TANH, gelu_tanh, 1, (a * vec_gelu_gate(a)))                                      \
    X(COVEY_SILU, silu, 1, a / (1 + vec_exp(-a)))                                                  \
    X(COVEY_TANH, tanh, 1, vec_tanh(a))                                                            \
    X(COVEY_SIGMOID, sigmoid, 1, vec_sigmoid(a))                                                   \
    X(COVEY_SOFTPLUS, softplus, 1, vec_relu(a) + vec_log1p(vec_exp(-vec_abs(a))))                  \
    X(COVEY_ADD, add, 2, a + b)                                                                    \
    X(COVEY_SUB, sub, 2, a - b)                                                                    \
    X(COVEY_MUL, mul, 2, (a * b))                                                                  \
    X(COVEY_DIV, div, 2, a / b)                                                                    \
    X(COVEY_MAXIMUM, maximum, 2, vec_maximum(a, b))                                                \
    X(COVEY_MINIMUM, minimum, 2, vec_minimum(a, b))                                                \
    X(COVEY_LEAKY_RELU, leaky_relu, 2, choose(a > 0, a, a * b))                                    \
    X(COVEY_LESS, less, 2, keep(a < b, splat(1)))                                                  \
    X(COVEY_LESS_EQUAL, less_equal, 2, keep(a <= b, splat(1)))                                     \
    X(COVEY_EQUAL, equal, 2, keep(a == b, splat(1)))                                               \
    X(FUNCTION_COPY, copy, 1, a)                                                                   \
    X(FUNCTION_WHERE, where, 3, choose(a != 0, b, c))                                              \
    X(FUNCTION_MUL_ADD, mul_add, 3, fmadd(a, b, c))                                                \
    X(FUNCTION_GATE, gate, 2, vec_gate(a, b))                                                      \
    X(FUNCTION_SIGN, sign, 1, keep(a > 0, splat(1)) - keep(a < 0, splat(1)))                       \
    X(FUNCTION_GELU_SLOPE, gelu_slope, 1, fmadd(a * NORMAL_PEAK, bell(a), vec_normal_cdf(a)))          \
    X(FUNCTION_GELU_TANH_SLOPE, gelu_tanh_slope, 1,                                                \
      gated_slope(a, vec_gelu_gate(a), GELU_SCALE * (1 + 3 * GELU_CUBIC * a * a)))                \
    X(FUNCTION_SILU_SLOPE, silu_slope, 1, gated_slope(a, vec_sigmoid(a), splat(1)))

#define DEFINE_MAP(function, name, arity, formula)                                                 \
    static void map_##name(float *out, const float *as, const float *bs, const float *cs,          \
                           int64_t count)                                                          \
    {                                                                                              \
        FOR_VECTORS(0, count, {                                                                    \
            vec a = load_n(as + i, n);                                                             \
            vec b = (arity) > 1 ? load_n(bs + i, n) : a, c = (arity) > 2 ? load_n(cs + i, n) : a;  \
            (void)b, (void)c;                                                                      \
            store_n(out + i, formula, n);                                                          \
        });                                                                                        \
    }
#define MAP_ENTRY(function, name, arity, formula) [function] = map_##name,
/* clang-format on */

SIMD_MAPS(DEFINE_MAP)
