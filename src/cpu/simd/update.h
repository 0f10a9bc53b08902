/* The optimizers; src/cpu/reference.c has the same in scalar form. */
#pragma once

#include "cpu/simd/vector.h"

static double sum_of_squares(const float *x, int64_t count)
{
    enum { BLOCK = 256 }; /* short enough for float sums to stay accurate */
    double total = 0;
    for (int64_t first = 0; first < count; first += BLOCK) {
        vec sum = splat(0);
        FOR_VECTORS(first, min64(first + BLOCK, count),
                    sum = fmadd(load_n(x + i, n), load_n(x + i, n), sum));
        total += combine_lanes(COVEY_ADD, sum);
    }
    return total;
}

INLINE vec blend_into(float *average, float kept, vec intake, int64_t n)
{
    vec blended = fmadd(load_n(average, n), splat(kept), intake);
    store_n(average, blended, n);
    return blended;
}

/* `variant` is Nesterov, AMSGrad or centering. */
INLINE vec direction(const covey_algorithm algorithm, bool variant, const covey_state *s,
                     const update *u, vec g, int64_t i, int64_t n)
{
    if (algorithm == COVEY_SGD) {
        if (!u->uses_momentum)
            return g;
        vec velocity = blend_into(s->momentum + i, u->momentum, u->momentum_intake * g, n);
        return variant ? fmadd(velocity, splat(u->momentum), g) : velocity;
    }
    vec squares = blend_into(s->squares + i, u->decay, u->decay_intake * g * g, n);
    if (algorithm == COVEY_ADAM) {
        if (variant) {
            squares = vec_maximum(load_n(s->extra + i, n), squares);
            store_n(s->extra + i, squares, n);
        }
        return blend_into(s->momentum + i, u->momentum, u->momentum_intake * g, n) /
               fmadd(vec_sqrt(squares), splat(u->root_scale), splat(u->eps));
    }
    if (variant) {
        vec mean = blend_into(s->extra + i, u->decay, u->decay_intake * g, n);
        squares -= mean * mean;
    }
    vec scaled = g / (vec_sqrt(squares) + u->eps);
    return u->uses_momentum ? blend_into(s->momentum + i, u->momentum, scaled, n) : scaled;
}

/* Takes copies, which the stores cannot alias. */
INLINE void update_with(const covey_algorithm algorithm, bool variant, covey_state s,
                        const float *gradient, update u, int64_t first, int64_t end)
{
    const bool decays = u.decay_into_gradient != 0;
    FOR_VECTORS(first, end, {
        vec weight = load_n(s.data + i, n), g = load_n(gradient + i, n) * u.gradient_scale;
        if (decays)
            g = fmadd(weight, splat(u.decay_into_gradient), g);
        vec step = direction(algorithm, variant, &s, &u, g, i, n);
        store_n(s.data + i, fmadd(step, splat(-u.step_size), weight * u.shrink), n);
    });
}

static void update_range(const covey_state *s, const float *gradient, const update *u,
                         int64_t first, int64_t end)
{
    const covey_optimizer *settings = u->settings;
    if (settings->algorithm == COVEY_SGD)
        update_with(COVEY_SGD, settings->nesterov, *s, gradient, *u, first, end);
    else if (settings->algorithm == COVEY_ADAM)
        update_with(COVEY_ADAM, settings->amsgrad, *s, gradient, *u, first, end);
    else
        update_with(COVEY_RMSPROP, settings->centered, *s, gradient, *u, first, end);
}
