/* Sizes are odd, so that every tile and block has an edge. */
#include "gpu/selftest/selftest.h"
#include "graph/ops.h"

#define SHAPE(...)                                                                                 \
    ((covey_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

static covey_value state(selftest_model *s, covey_shape shape, bool is_trained)
{
    s->sizes[s->graph->state_count] = shape_size(&shape);
    return (is_trained ? covey_parameter : covey_buffer)(s->graph, shape);
}

static covey_value input(selftest_model *s, covey_shape shape)
{
    s->input = shape;
    return covey_input(s->graph, shape);
}

static covey_value dense(selftest_model *s, covey_value x, int64_t width)
{
    covey_shape shape = *shape_of(s->graph, x);
    int64_t features = shape_size(&shape) / shape.dims[0];
    x = covey_reshape(s->graph, x, SHAPE(shape.dims[0], features));
    covey_value weight = state(s, SHAPE(width, features), true);
    return covey_linear(s->graph, x, weight, state(s, SHAPE(width), true));
}

static void classify(selftest_model *s, covey_value x)
{
    s->classes = 3;
    s->output = dense(s, x, s->classes);
    covey_value labels = covey_input(s->graph, SHAPE(s->input.dims[0]));
    s->loss = covey_loss(s->graph, COVEY_CROSS_ENTROPY, s->output, labels, (covey_loss_options){0});
}

static void perceptron(selftest_model *s)
{
    covey_graph *graph = s->graph;
    covey_value x = UNARY(COVEY_RELU, dense(s, input(s, SHAPE(12, 7)), 48));
    classify(s, covey_dropout(graph, x, NUMBER(0.25)));
}

/* One block has too few registers for its moments. */
static void large_perceptron(selftest_model *s)
{
    covey_graph *graph = s->graph;
    covey_value x = UNARY(COVEY_TANH, dense(s, input(s, SHAPE(3, 2)), 128));
    classify(s, UNARY(COVEY_TANH, dense(s, x, 109)));
}

/* Tiles of aligned and unaligned factors, a depth of many slices, and fused updates. */
static void wide_layers(selftest_model *s)
{
    covey_graph *graph = s->graph;
    covey_value x = UNARY(COVEY_TANH, dense(s, input(s, SHAPE(13, 1027)), 2));
    classify(s, UNARY(COVEY_GELU, dense(s, UNARY(COVEY_SIN, dense(s, x, 20)), 84)));
}

static void convolutions(selftest_model *s)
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

/* All that joins a convolution on tensor cores: pooling, batch norm and its gradient. */
static void fused_convolutions(selftest_model *s)
{
    covey_graph *graph = s->graph;
    covey_value x = input(s, SHAPE(4, 2, 11, 9));
    x = covey_conv2d(graph, x, state(s, SHAPE(3, 2, 2, 1), true), COVEY_NONE, (covey_conv){0});
    x = covey_max_pool2d(graph, x, (covey_pool){.size = {2, 2}});
    x = covey_conv2d(graph, x, state(s, SHAPE(5, 3, 1, 2), true), COVEY_NONE, (covey_conv){0});
    x = covey_batch_norm(graph, x, (covey_norm){.training = true});
    classify(s, covey_conv2d(graph, x, state(s, SHAPE(2, 5, 2, 2), true), COVEY_NONE,
                             (covey_conv){.stride = {2, 2}, .padding = {1, 0}}));
}

/* Both gradients of a convolution in one pass, with more patches than blocks. */
static void narrow_convolutions(selftest_model *s)
{
    covey_graph *graph = s->graph;
    covey_value x = input(s, SHAPE(12, 1, 1, 530));
    x = covey_conv2d(graph, x, state(s, SHAPE(2, 1, 1, 1), true), state(s, SHAPE(2), true),
                     (covey_conv){0});
    x = covey_conv2d(graph, x, state(s, SHAPE(3, 2, 2, 2), true), COVEY_NONE,
                     (covey_conv){.padding = {1, 0}});
    classify(s, covey_reduce(graph, COVEY_MEAN, UNARY(COVEY_TANH, x), 12));
}

/* Sums that are long enough to be divided among blocks, and tiles that read an image. */
static void large_images(selftest_model *s)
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

static void attention(selftest_model *s)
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

/* Enough tokens for several blocks to share the table's gradient, and a norm in a product's pass.
 */
static void many_tokens(selftest_model *s)
{
    covey_graph *graph = s->graph;
    s->tokens = 11;
    covey_value tokens = covey_reshape(graph, input(s, SHAPE(9, 115)), SHAPE(1035, 1));
    covey_value x = covey_gather(graph, state(s, SHAPE(11, 20), true), tokens, 0);
    x = covey_linear(graph, x, state(s, SHAPE(12, 20), true), COVEY_NONE);
    x = covey_layer_norm(graph, x, 1, state(s, SHAPE(12), true), COVEY_NONE, NUMBER(0.1));
    classify(s, covey_reduce(graph, COVEY_MEAN, covey_reshape(graph, x, SHAPE(9, 115, 12)), 2));
}

/* The attention has enough tokens for their tiles to take turns in shared memory. */
static void sequences(selftest_model *s)
{
    covey_graph *graph = s->graph;
    covey_value x = covey_permute(graph, input(s, SHAPE(9, 5, 3)), (const int[]){1, 0, 2});
    covey_recurrent_options layer = {COVEY_LSTM, .input_weight = state(s, SHAPE(48, 3), true)};
    layer.state_weight = state(s, SHAPE(48, 12), true);
    x = covey_reshape(graph, covey_recurrent(graph, x, layer).outputs, SHAPE(1, 1, 135, 4));
    const covey_value query = state(s, SHAPE(1, 1, 135, 4), true);
    x = covey_attention(graph, query, x, x, (covey_attention_options){.causal = true});
    classify(s, covey_reshape(graph, x, SHAPE(9, 60)));
}

/* The keys are the data's, which no rounding can reorder. */
static void sorting_and_scattering(selftest_model *s)
{
    covey_graph *graph = s->graph;
    covey_value keys = input(s, SHAPE(5, 67)), x = MUL(keys, state(s, SHAPE(67), true));
    covey_value order = covey_argsort(graph, keys, 1, 7, true);
    x = covey_scatter(graph, COVEY_SCATTER_SET, MUL(x, NUMBER(0.01)), order,
                      covey_gather(graph, x, order, 1), 1);
    order = covey_argsort(graph, keys, 0, 5, false);
    classify(s, covey_scatter(graph, COVEY_SCATTER_MAX, NEG(keys), order, x, 0));
}

/* Operands lie between 1 and 2, and apart, where each function is smooth. */
static void functions(selftest_model *s)
{
    covey_graph *graph = s->graph;
    covey_value x = dense(s, input(s, SHAPE(3, 2)), 5);
    x = MUL_ADD(UNARY(COVEY_SIGMOID, x), NUMBER(0.25), NUMBER(1.125));
    covey_value other = ADD(x, NUMBER(0.5)), sum = NUMBER(0);
    for (int function = 0; function < FUNCTION_COPY; function++)
        if (elementwise_ops[function].scalar)
            sum = MUL_ADD(BINARY(function, x, other), NUMBER(0.1 + 0.01 * function), sum);
    classify(s, UNARY(COVEY_SIN, sum));
}

/* Tokens are hashed through all 64 bits, and float64 keeps digits that float32 would lose. */
static void wide_values(selftest_model *s)
{
    covey_graph *graph = s->graph;
    s->tokens = 11;
    s->input = SHAPE(3, 67);
    covey_value tokens = covey_typed_input(graph, s->input, COVEY_INT64);
    covey_value hash = MUL(tokens, covey_int64_constant(graph, 0x2545f4914f6cdd1d));
    hash = BINARY(COVEY_BITWISE_XOR, hash, BINARY(COVEY_SHIFT_RIGHT, SUM(hash, 2), tokens));
    hash = BINARY(COVEY_REMAINDER, hash, covey_int64_constant(graph, 7));
    covey_value far = covey_float64_constant(graph, 1e9);
    covey_value x = covey_gather(graph, ADD(state(s, SHAPE(3, 7), true), far), hash, 1);
    const covey_value parts[] = {covey_slice(graph, x, 1, 4, 2, -2),
                                 covey_reduce(graph, COVEY_MEAN, x, 2)};
    x = UNARY(COVEY_TANH, SUB(covey_cat(graph, parts, 2, 1), far));
    classify(s, covey_cast(graph, x, COVEY_FLOAT32));
}

const selftest_case selftest_cases[] = {
    {"a perceptron on the chip", perceptron, .is_resident = true},
    {"a perceptron on a cluster", large_perceptron, .is_resident = true, .needs_clusters = true},
    {"convolutions on the chip", convolutions, .is_resident = true},
    {"wide layers", wide_layers, .is_resident = false},
    {"convolutions", convolutions, .is_resident = false},
    {"fused convolutions", fused_convolutions, .is_resident = false},
    {"narrow convolutions", narrow_convolutions, .is_resident = false},
    {"large images", large_images, .is_resident = false},
    {"attention", attention, .is_resident = false},
    {"many tokens", many_tokens, .is_resident = false},
    {"sequences", sequences, .is_resident = false},
    {"sorting and scattering", sorting_and_scattering, .is_resident = false},
    {"element-wise functions", functions, .is_resident = false},
    {"float64 and int64 on the chip", wide_values, .is_resident = true},
};
const int selftest_case_count = sizeof selftest_cases / sizeof *selftest_cases;
