/* What the element-wise formulas are written in, besides libm. GPUs compile this too. */
#pragma once

#include <math.h>

#define SQRT_HALF 0.70710678F
#define NORMAL_PEAK 0.39894228F /* 1 / sqrt(2 pi) */
/* GELU's tanh form is x * sigmoid(GELU_SCALE * (x + GELU_CUBIC * x^3)). */
#define GELU_SCALE 1.59576912F
#define GELU_CUBIC 0.044715F

static inline float logistic(float x)
{
    return 1 / (1 + expf(-x));
}

static inline float normal_cdf(float x)
{
    return 0.5F * erfcf(-x * SQRT_HALF);
}

static inline float gelu_tanh_gate(float x)
{
    return logistic(GELU_SCALE * (x + GELU_CUBIC * x * x * x));
}
