/* Functions of vectors. The transcendental ones are within a few units in the last place, or
 * 2e-7 absolute for GELU's normal distribution. */
#pragma once

#include "cpu/simd/vector.h"

#include <float.h>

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

/* The integer from -256 to 255 that was added to 0x1.8p23. */
INLINE ivec low_bits(vec shifted)
{
    return (((ivec)shifted & 511) ^ 256) - 256;
}

/* Adding this leaves the nearest integer in the low bits, as the exponent of a float. */
#define EXPONENT_ROUNDER (0x1.8p23F + 127)

INLINE vec power_from(vec rounded)
{
    typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
    return (vec)((bits)rounded << 23);
}

/* Splits x into n ln 2 and the result. `power` is 2^(n - lowered). */
INLINE vec less_whole_octaves(vec *power, vec x, const float lowered)
{
    const vec rounder = splat(EXPONENT_ROUNDER - lowered);
    vec shifted = fmadd(x, splat(1.44269504F), rounder), whole = shifted - rounder;
    *power = power_from(shifted);
    return fmadd(whole, splat(-LN2_LOW), fmadd(whole, splat(-LN2_HIGH), x));
}

/* A minimax fit of (e^r - 1 - r) / r^2, times a factor. */
#define EXP_SERIES(factor)                                                                         \
    (factor) * 0.00138145597F, (factor)*0.00836873558F, (factor)*0.0416683899F,                    \
        (factor)*0.166665205F, (factor)*0.499999934F

/* Half the power of two, times twice the rest, overflows where it should. Results under 1.5 times
 * the least normal float are 0. */
INLINE vec vec_exp(vec x)
{
    vec half, r = less_whole_octaves(&half, larger(splat(-87.5F), smaller(splat(89), x)), 1);
    return POLYNOMIAL(r, EXP_SERIES(2), 2, 2) * half;
}

/* Splits |x| into 2^exponent times the result, which is within a factor of root 2 of 1. */
INLINE vec mantissa_of(ivec *exponent, vec x)
{
    const int32_t root_half = 0x3f3504f3, mantissa_bits = 0x7fffff;
    ivec above = (ivec)vec_abs(x) - root_half;
    *exponent = above >> 23;
    return (vec)((above & mantissa_bits) + root_half);
}

INLINE vec vec_log(vec x)
{
    ivec whole;
    vec m = mantissa_of(&whole, x), exponent = CONVERT(whole, vec);
    /* log m = 2 atanh s. */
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
    vec scale, r = less_whole_octaves(&scale, x, 0);
    return fmadd(scale, fmadd(r * r, POLYNOMIAL(r, EXP_SERIES(1)), r), scale - 1);
}

INLINE vec vec_expm1(vec x)
{
    return choose(vec_abs(x) < 20, small_expm1(x), vec_exp(x) - 1);
}

INLINE vec with_sign_of(vec x, vec magnitude)
{
    return (vec)((ivec)magnitude | ((ivec)x & INT32_MIN));
}

INLINE vec vec_tanh(vec x)
{
    vec rise = small_expm1(smaller(splat(20), 2 * vec_abs(x)));
    return with_sign_of(x, rise / (rise + 2));
}

/* e^(-x * x / 2), or 0 where that is denormal. The series is a minimax fit of 2^r. */
INLINE vec bell(vec x)
{
    const vec rounder = splat(EXPONENT_ROUNDER), octaves = splat(-0.72134752F);
    vec square = smaller(splat(176), x * x), shifted = fmadd(square, octaves, rounder);
    return POLYNOMIAL(fmadd(square, octaves, rounder - shifted), 0.00132647387F, 0.00967151667F,
                      0.0555073375F, 0.24022242F, 0.693146978F, 1) *
           power_from(shifted);
}

/* Abramowitz and Stegun, formula 7.1.26. */
INLINE vec vec_normal_cdf(vec x)
{
    vec t = 1 / fmadd(vec_abs(x), splat(0.3275911F * (float)SQRT_HALF), splat(1));
    vec tail = t * bell(x) *
               POLYNOMIAL(t, 1.061405429F / 2, -1.453152027F / 2, 1.421413741F / 2,
                          -0.284496736F / 2, 0.254829592F / 2);
    return choose(x < 0, tail, 1 - tail);
}

INLINE vec vec_gelu_gate(vec x)
{
    return vec_sigmoid(x * POLYNOMIAL(x * x, (float)(GELU_SCALE * GELU_CUBIC), (float)GELU_SCALE));
}

/* The derivative of x * sigmoid(f(x)). */
INLINE vec gated_slope(vec x, vec gate, vec f_slope)
{
    return gate * fmadd(x * (1 - gate), f_slope, splat(1));
}

INLINE vec vec_gelu(vec x)
{
    return x * vec_normal_cdf(x);
}

INLINE vec vec_gelu_slope(vec x)
{
    return fmadd(x * (float)NORMAL_PEAK, bell(x), vec_normal_cdf(x));
}

INLINE vec vec_gelu_tanh(vec x)
{
    return x * vec_gelu_gate(x);
}

INLINE vec vec_gelu_tanh_slope(vec x)
{
    return gated_slope(x, vec_gelu_gate(x),
                       POLYNOMIAL(x * x, (float)(3 * GELU_SCALE * GELU_CUBIC), (float)GELU_SCALE));
}

INLINE vec vec_silu(vec x)
{
    return x * vec_sigmoid(x);
}

INLINE vec vec_silu_slope(vec x)
{
    return gated_slope(x, vec_sigmoid(x), splat(1));
}

/* For the rare arguments that a vector formula does not cover. The other lanes keep their results,
 * so that none depends on its neighbours. */
static __attribute__((noinline)) vec redo_lanes(ivec is_rare, vec y, int function, vec a, vec b)
{
    for (int i = 0; i < LANES; i++)
        if (is_rare[i])
            y[i] = elementwise_ops[function].scalar(a[i], b[i], 0);
    return y;
}

/* COVEY_SIN or COVEY_COS, by Taylor's series on what whole quarter turns leave of x. */
INLINE vec vec_sinusoid(const int function, vec x)
{
    const vec rounder = splat(0x1.8p23F);
    vec shifted = fmadd(x, splat((float)M_2_PI), rounder), whole = shifted - rounder;
    /* Half of pi, in parts so short that their multiples are exact. */
    vec r = fmadd(whole, splat(-0x1.92p0F), x);
    r = fmadd(whole, splat(-0x1.fb4p-12F), r);
    r = fmadd(whole, splat(-0x1.444p-24F), r);
    r = fmadd(whole, splat(-0x1.68c234p-39F), r);
    vec square = r * r;
    vec sine = r * POLYNOMIAL(square, 1.F / 362880, -1.F / 5040, 1.F / 120, -1.F / 6, 1);
    vec cosine = POLYNOMIAL(square, 1.F / 40320, -1.F / 720, 1.F / 24, -1.F / 2, 1);
    ivec quarter = ((ivec)shifted & 3) + (function == COVEY_COS);
    vec y = choose((quarter & 1) != 0, cosine, sine);
    y = choose((quarter & 2) != 0, -y, y);
    ivec is_far = ~(vec_abs(x) < 8192);
    return is_any(is_far) ? redo_lanes(is_far, y, function, x, x) : y;
}

INLINE vec vec_atan(vec x)
{
    /* Turns the angle back by an eighth or a quarter of a circle, to where the series is short. */
    vec size = vec_abs(x);
    ivec is_steep = size > 2.41421356F, is_turned = size > 0.41421356F;
    vec rise = choose(is_steep, splat(-1), choose(is_turned, size - 1, size));
    vec r = rise / choose(is_steep, size, choose(is_turned, size + 1, splat(1)));
    vec turn = choose(is_steep, splat((float)M_PI_2), keep(is_turned, splat((float)M_PI_4)));
    vec series =
        POLYNOMIAL(r * r, -1.F / 15, 1.F / 13, -1.F / 11, 1.F / 9, -1.F / 7, 1.F / 5, -1.F / 3, 1);
    return with_sign_of(x, fmadd(r, series, turn));
}

INLINE vec vec_erf(vec x)
{
    vec size = vec_abs(x);
    vec series = POLYNOMIAL(x * x, -1.F / 6894720, 1.F / 685440, -1.F / 75600, 1.F / 9360,
                            -1.F / 1320, 1.F / 216, -1.F / 42, 1.F / 10, -1.F / 3, 1);
    vec far = 1 - 2 * vec_normal_cdf(size * -(float)M_SQRT2);
    return with_sign_of(x, choose(size < 1, size * (float)M_2_SQRTPI * series, far));
}

INLINE vec vec_round(vec x)
{
    vec size = vec_abs(x);
    return with_sign_of(x, choose(size < 0x1p23F, (size + 0x1p23F) - 0x1p23F, size));
}

INLINE vec vec_bfloat16(vec x)
{
    ivec size = (ivec)vec_abs(x) & ~is_nan(x);
    ivec rounded = (size + 0x7fff + ((size >> 16) & 1)) & ~0xffff;
    return with_sign_of(x, (vec)(rounded | is_nan(x)));
}

INLINE vec vec_trunc(vec x)
{
    vec size = vec_abs(x), nearest = vec_round(size);
    return with_sign_of(x, nearest - keep(nearest > size, splat(1)));
}

typedef double doubles __attribute__((vector_size(8 * LANES)));
#define TO_DOUBLES(x) CONVERT(x, doubles)

/* In double precision, so that a power which float32 can hold comes out exactly. */
INLINE vec vec_pow(vec a, vec b)
{
    ivec exponent;
    doubles m = TO_DOUBLES(mantissa_of(&exponent, a));
    doubles s = (m - 1) / (m + 1), square = s * s, series = {0};
    UNROLL
    for (int i = 15; i > 0; i -= 2)
        series = series * square + 2 * M_LOG2E / i;
    doubles power = TO_DOUBLES(b) * (TO_DOUBLES(exponent) + s * series);
    vec near = CONVERT(power, vec), shifted = near + 0x1.8p23F;
    doubles r = (power - TO_DOUBLES(shifted - 0x1.8p23F)) * M_LN2, fraction = {0};
    UNROLL
    for (int i = 9; i > 0; i--)
        fraction = (fraction + 1) * (r * (1.0 / i));
    ivec is_usual = vec_abs(near) < 125, is_whole = vec_round(b) == b;
    vec y = CONVERT(fraction + 1, vec) * power_of_two(low_bits(shifted) & is_usual);
    y = choose((a < 0) & (vec_round(b / 2) != b / 2), -y, y);
    is_usual &= (vec_abs(a) >= FLT_MIN) & (vec_abs(a) < INFINITY) & ((a > 0) | is_whole);
    /* A ReLU's zeros are not rare. */
    ivec is_zero = ((ivec)a == 0) & (b > 0), is_rare = ~(is_usual | is_zero);
    y = keep(~is_zero, y);
    return is_any(is_rare) ? redo_lanes(is_rare, y, COVEY_POW, a, b) : y;
}
