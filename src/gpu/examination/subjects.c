/* Sizes are odd, so that every tile and block has an edge. */
#include "gpu/examination/examination.h"
#include "graph/ops.h"

#define SHAPE(...)                                                                                 \
    ((covey_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

static covey_value state(specimen *s, covey_shape shape, bool is_trained)
{
    s->sizes[s->graph->state_count] = shape_size(&shape);
    return (is_trained ? covey_parameter : covey_buffer)(s->graph, shape);
}

static covey_value input(specimen *s, covey_shape shape)
{
    s->input = shape;
    return covey_input(s->graph, shape);
}

static covey_value dense(specimen *s, covey_value x, int64_t width)
{
    covey_shape shape = *shape_of(s->graph, x);
    int64_t features = shape_size(&shape) / shape.dims[0];
    x = covey_reshape(s->graph, x, SHAPE(shape.dims[0], features));
    covey_value weight = state(s, SHAPE(width, features), true);
    return covey_linear(s->graph, x, weight, state(s, SHAPE(width), true));
}

static void classify(specimen *s, covey_value x)
{
    s->classes = 3;
    s->output = dense(s, x, s->classes);
    covey_value labels = covey_input(s->graph, SHAPE(s->input.dims[0]));
    s->loss = covey_loss(s->graph, COVEY_CROSS_ENTROPY, s->output, labels, (covey_loss_options){0});
}

static void perceptron(specimen *s)
{
    covey_graph *graph = s->graph;
    covey_value x = UNARY(COVEY_RELU, dense(s, input(s, SHAPE(12, 7)), 48));
    classify(s, covey_dropout(graph, x, NUMBER(0.25)));
}

/* Tiles with and without a split of the depth, and an update inside one. */
static void wide_layers(specimen *s)
{
    covey_graph *graph = s->graph;
    covey_value x = UNARY(COVEY_TANH, dense(s, input(s, SHAPE(13, 1027)), 2));
    classify(s, UNARY(COVEY_GELU, dense(s, UNARY(COVEY_SIN, dense(s, x, 19)), 83)));
}

static void convolutions(specimen *s)
{
    covey_graph *graph = s->graph;
    covey_value x = input(s, SHAPE(5, 2, 7, 6));
    x = covey_conv2d(graph, x, state(s, SHAPE(4, 2, 1, 2), true), COVEY_NONE, (covey_conv){0});
    covey_norm norm = {.weight = state(s, SHAPE(4), true), .training = true};
    norm.running_mean = state(s, SHAPE(4), false);
    norm.running_var = state(s, SHAPE(4), false);
    x = UNARY(COVEY_SILU, covey_batch_norm(graph, x, norm));
    covey_value weight = state(s, SHAPE(6, 2, 3, 2), true);
    x = covey_conv2d(
        graph, x, weight, state(s, SHAPE(6), true),
        (covey_conv){.stride = {2, 1}, .padding = {1, 1}, .dilation = {1, 2}, .groups = 2});
    x = covey_max_pool2d(graph, x,
                         (covey_pool){.size = {2, 3}, .stride = {1, 2}, .padding = {0, 1}});
    classify(s, covey_avg_pool2d(graph, x, (covey_pool){.size = {2, 2}, .adaptive = true}));
}

/* Sums that are long enough to be divided among blocks, and tiles that read an image. */
static void large_images(specimen *s)
{
    covey_graph *graph = s->graph;
    covey_value x = input(s, SHAPE(3, 1, 43, 43));
    x = covey_conv2d(graph, x, state(s, SHAPE(2, 1, 4, 4), true), COVEY_NONE,
                     (covey_conv){.stride = {2, 2}});
    covey_value level = covey_reduce(
        graph, COVEY_MEAN,
        covey_expand(graph, covey_reshape(graph, x, SHAPE(1, 2400)), SHAPE(7, 2400)), 3);
    classify(s, covey_reduce(graph, COVEY_MEAN, UNARY(COVEY_TANH, ADD(x, level)), 12));
}

static void attention(specimen *s)
{
    covey_graph *graph = s->graph;
    s->tokens = 11;
    covey_value tokens = covey_reshape(graph, input(s, SHAPE(3, 5)), SHAPE(3, 5, 1));
    covey_value x = covey_gather(graph, state(s, SHAPE(1, 11, 6), true), tokens, 1);
    x = covey_standardize(graph, x, 4, NUMBER(0.1));
    covey_value scores = covey_matmul(graph, x, transposed(graph, x), COVEY_NONE);
    x = covey_matmul(graph, covey_softmax(graph, scores, 2), x, COVEY_NONE);
    const covey_value parts[] = {covey_slice(graph, x, 1, 4, 2, -2),
                                 covey_reduce(graph, COVEY_PRODUCT, x, 2)};
    classify(s, covey_cat(graph, parts, 2, 1));
}

/* Operands lie between 1 and 2, and apart, where each function is smooth. */
static void functions(specimen *s)
{
    covey_graph *graph = s->graph;
    covey_value x = dense(s, input(s, SHAPE(3, 2)), 5);
    x = MUL_ADD(UNARY(COVEY_SIGMOID, x), NUMBER(0.25), NUMBER(1.125));
    covey_value other = ADD(x, NUMBER(0.5)), sum = NUMBER(0);
    for (int function = 0; function < FUNCTION_COPY; function++)
        sum = MUL_ADD(BINARY(function, x, other), NUMBER(0.1 + 0.01 * function), sum);
    classify(s, UNARY(COVEY_SIN, sum));
}

const subject subjects[] = {
    {"a perceptron on the chip", perceptron, true},
    {"convolutions on the chip", convolutions, true},
    {"wide layers", wide_layers, false},
    {"convolutions", convolutions, false},
    {"large images", large_images, false},
    {"attention", attention, false},
    {"element-wise functions", functions, false},
};
const int subject_count = sizeof subjects / sizeof *subjects;
