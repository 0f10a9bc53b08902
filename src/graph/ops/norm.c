/* Batch norm, as reductions and element-wise ops that the fusion pass joins. */
#include "graph/ops/norm.h"

#include "graph/composite.h"
#include "graph/ops.h"
#include "graph/ops/row_mask.h"

enum { RESULT, X, WEIGHT, BIAS, MEAN, INVERSE_DEVIATION, EPS };

static unsigned all_but_channels(const covey_shape *shape)
{
    return all_axes(shape) & ~2U;
}

static int64_t values_per_channel(const covey_shape *shape)
{
    return shape_size(shape) / shape->dims[1];
}

covey_value centred_again(covey_graph *graph, covey_value x, covey_value mean)
{
    covey_value centred = SUB(x, mean);
    node_of(graph, centred)->is_recomputed = centred != COVEY_NONE;
    return centred;
}

covey_value eps_gradient(covey_graph *graph, covey_value moment, covey_value inverse)
{
    covey_value each = MUL(MUL(moment, MUL(inverse, inverse)), NUMBER(-0.5));
    return sum_to_shape(graph, each, &(covey_shape){0});
}

/* By hand, because it takes two passes over x where differentiating the formula takes three. */
static void norm_gradient(covey_value *inputs, covey_graph *graph, const node *n, covey_value g)
{
    const covey_value *in = n->inputs;
    unsigned axes = all_but_channels(&n->shape);
    covey_value count = NUMBER(values_per_channel(&n->shape));
    inputs[BIAS] = SUM(g, axes);
    inputs[WEIGHT] =
        MUL(SUM(MUL(g, centred_again(graph, in[X], in[MEAN])), axes), in[INVERSE_DEVIATION]);

    /* scale * (g - mean of g - normalised x * mean of their product), with all that is per
     * channel worked out first. */
    covey_value scale = MUL(in[WEIGHT], in[INVERSE_DEVIATION]), share = NEG(DIV(scale, count));
    covey_value slope = MUL(MUL(inputs[WEIGHT], in[INVERSE_DEVIATION]), share);
    covey_value level = MUL(inputs[BIAS], share);
    inputs[X] = MUL_ADD(g, scale, MUL_ADD(centred_again(graph, in[X], in[MEAN]), slope, level));
    inputs[EPS] = eps_gradient(graph, MUL(inputs[WEIGHT], in[WEIGHT]), in[INVERSE_DEVIATION]);
}

static const op op_batch_norm = {
    .name = "batch_norm", .kind = KIND_ALIAS, .gradient = norm_gradient};

static covey_value per_channel(covey_graph *graph, covey_value vector, const covey_shape *x,
                               float absent)
{
    covey_shape shape = shape_along(x->rank, 1, x->dims[1]);
    if (!vector)
        return covey_expand(graph, NUMBER(absent), shape);
    if (!shape_equal(shape_of(graph, vector), &(covey_shape){1, {x->dims[1]}}))
        return graph_fail(graph, "batch_norm: %s is not one value per channel of %s",
                          SHOW(shape_of(graph, vector)), SHOW(x));
    return covey_reshape(graph, vector, shape);
}

static void move_average(covey_graph *graph, covey_value buffer, covey_value observed,
                         covey_value momentum)
{
    const node *state = node_of(graph, buffer);
    if (state->op->kind != KIND_STATE || state->is_parameter) {
        graph_fail(graph, "batch_norm: running statistics must be buffers");
        return;
    }
    observed = covey_reshape(graph, observed, state->shape);
    covey_assign(graph, buffer,
                 ADD(MUL(momentum, observed), MUL(SUB(NUMBER(1), momentum), buffer)));
}

static covey_value real_part(covey_graph *graph, covey_value x, int samples)
{
    const real_rows kept = {0, 1, samples, shape_of(graph, x)->dims[0]};
    return samples ? keep_rows(graph, x, kept, 0) : x;
}

static covey_value real_count(covey_graph *graph, covey_value x, int samples)
{
    covey_shape shape = *shape_of(graph, x);
    shape.dims[0] = samples ? samples : shape.dims[0];
    const covey_value count = number_like(graph, x, (double)values_per_channel(&shape));
    return samples ? as_data(graph, count) : count;
}

static covey_value channel_mean(covey_graph *graph, covey_value x, int samples)
{
    const covey_value sum = SUM(real_part(graph, x, samples), all_but_channels(shape_of(graph, x)));
    return DIV(sum, real_count(graph, x, samples));
}

/* Their sum for each channel, and the channel's mean.
 *
 * A tensor too large for the cache is read once, centred on the mean of one row in several. That
 * guess cannot miss the mean by more than four deviations, so correcting for it cancels a digit at
 * worst. */
static covey_value squared_deviations(covey_graph *graph, covey_value x, int samples,
                                      covey_value *mean)
{
    enum { LARGE = 1 << 18, LEAST_STEP = 4, MOST_STEP = 8 };
    const covey_shape *shape = shape_of(graph, x);
    const unsigned axes = all_but_channels(shape);
    if (shape->rank < 3 || shape->dims[2] < LEAST_STEP || shape_size(shape) < LARGE) {
        *mean = channel_mean(graph, x, samples);
        covey_value centred = real_part(graph, SUB(x, *mean), samples);
        return SUM(MUL(centred, centred), axes);
    }
    int64_t step = shape->dims[2] < MOST_STEP ? shape->dims[2] : MOST_STEP;
    covey_value rows = covey_slice(graph, x, 2, step / 2, shape->dims[2] / step, step);
    covey_value guess = covey_detach(graph, channel_mean(graph, rows, samples));
    covey_value centred = real_part(graph, SUB(x, guess), samples), sum = SUM(centred, axes);
    covey_value squares = SUM(MUL(centred, centred), axes);
    covey_value miss = DIV(sum, real_count(graph, x, samples));
    *mean = ADD(guess, miss);
    /* Rounding must not take a constant channel's below zero. */
    return UNARY(COVEY_RELU, SUB(squares, MUL(sum, miss)));
}

static void expand_moments(covey_value *results, covey_graph *graph, const attributes *attr,
                           const covey_value *operands)
{
    results[MOMENTS_SQUARES] =
        squared_deviations(graph, operands[0], attr->index, &results[MOMENTS_MEAN]);
}

const op op_channel_moments = {.name = "moments",
                               .kind = KIND_KERNEL,
                               .composite = &(const composite){.result_count = MOMENTS_RESULTS,
                                                               .attribute_bytes = sizeof(int),
                                                               .expand = expand_moments}};

covey_value covey_batch_norm(covey_graph *graph, covey_value x, covey_norm options)
{
    if (!has_axis(graph, "batch_norm", x, 1))
        return COVEY_NONE;
    const covey_shape *shape = shape_of(graph, x);
    int64_t count = values_per_channel(shape);
    if (options.training && count == 1)
        return graph_fail(graph, "batch_norm: training needs more than one value per channel");
    if (!options.running_mean != !options.running_var ||
        (!options.training && !options.running_mean))
        return graph_fail(graph, "batch_norm: a running statistic is missing");
    if (shape_of(graph, options.momentum)->rank || shape_of(graph, options.eps)->rank)
        return graph_fail(graph, "batch_norm: momentum and eps must have rank 0");

    covey_value weight = per_channel(graph, options.weight, shape, 1);
    covey_value bias = per_channel(graph, options.bias, shape, 0);
    covey_value mean = per_channel(graph, options.running_mean, shape, 0);
    covey_value variance = per_channel(graph, options.running_var, shape, 1);
    if (options.training) {
        const covey_shape each = shape_along(shape->rank, 1, shape->dims[1]);
        covey_value moments[MOMENTS_RESULTS];
        add_composite(moments, graph, &op_channel_moments, (const covey_shape[]){each, each},
                      NO_ATTRIBUTES, VALUES(x));
        const covey_value squares = moments[MOMENTS_SQUARES];
        mean = moments[MOMENTS_MEAN];
        variance = DIV(squares, NUMBER(count));
        if (options.running_mean) {
            covey_value momentum = options.momentum ? options.momentum : NUMBER(0.1);
            move_average(graph, options.running_mean, mean, momentum);
            move_average(graph, options.running_var, DIV(squares, NUMBER(count - 1)), momentum);
        }
    }
    covey_value eps = options.eps ? options.eps : NUMBER(1e-5);
    covey_value inverse = DIV(NUMBER(1), UNARY(COVEY_SQRT, ADD(variance, eps)));
    covey_value scale = MUL(inverse, weight);
    covey_value y = MUL_ADD(centred_again(graph, x, mean), scale, bias);
    if (!options.training)
        return y;
    return graph_add(graph, &op_batch_norm, shape, NO_ATTRIBUTES,
                     VALUES(y, x, weight, bias, mean, inverse, eps));
}
