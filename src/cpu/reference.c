/* The scalar optimizers, which define the vector ones. The ops' own are in src/graph/ops. */
#include "cpu/kernels.h"

#include <math.h>

static double sum_of_squares(const float *x, int64_t count)
{
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)x[i] * x[i];
    return sum;
}

static float sgd_direction(const covey_state *s, const update *u, int64_t i, float g)
{
    if (!u->uses_momentum)
        return g;
    s->momentum[i] = u->momentum * s->momentum[i] + u->momentum_intake * g;
    return u->settings->nesterov ? g + u->momentum * s->momentum[i] : s->momentum[i];
}

static float adam_direction(const covey_state *s, const update *u, int64_t i, float g)
{
    s->momentum[i] = u->momentum * s->momentum[i] + u->momentum_intake * g;
    float squares = s->squares[i] = u->decay * s->squares[i] + u->decay_intake * g * g;
    if (u->settings->amsgrad)
        squares = s->extra[i] = elementwise_ops[COVEY_MAXIMUM].scalar(s->extra[i], squares, 0);
    return s->momentum[i] / (sqrtf(squares) * u->root_scale + u->eps);
}

static float rmsprop_direction(const covey_state *s, const update *u, int64_t i, float g)
{
    float variance = s->squares[i] = u->decay * s->squares[i] + u->decay_intake * g * g;
    if (u->settings->centered) {
        s->extra[i] = u->decay * s->extra[i] + u->decay_intake * g;
        variance -= s->extra[i] * s->extra[i];
    }
    float scaled = g / (sqrtf(variance) + u->eps);
    if (!u->uses_momentum)
        return scaled;
    s->momentum[i] = u->momentum * s->momentum[i] + scaled;
    return s->momentum[i];
}

static void update_range(const covey_state *s, const float *gradient, const update *u,
                         int64_t first, int64_t end)
{
    covey_algorithm algorithm = u->settings->algorithm;
    for (int64_t i = first; i < end; i++) {
        float g = gradient[i] * u->gradient_scale;
        if (u->decay_into_gradient != 0)
            g += u->decay_into_gradient * s->data[i];
        float direction = algorithm == COVEY_SGD    ? sgd_direction(s, u, i, g)
                          : algorithm == COVEY_ADAM ? adam_direction(s, u, i, g)
                                                    : rmsprop_direction(s, u, i, g);
        s->data[i] = s->data[i] * u->shrink - u->step_size * direction;
    }
}

const cpu_kernels reference_kernels = {.name = "reference",
                                       .reference = true,
                                       .sum_of_squares = sum_of_squares,
                                       .update = update_range};
