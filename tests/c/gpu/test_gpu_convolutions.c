/* The convolutions' own kernels, and all that is fused to them, against the reference kernels.
 * Usage: test_gpu_convolutions [NAME] */
#include "base/arithmetic.h"
#include "cases/common.h"
#include "graph/ops.h"

#include <string.h>

typedef struct network {
    const char *name;
    void (*build)(model *m, int64_t samples);
    bool is_rounded; /* to TF32 */
    double tolerance;
    const char *labels[4]; /* of passes that it must have */
} network;

static covey_value convolve(model *m, covey_value x, int64_t outputs, int size, covey_conv options,
                            bool has_bias)
{
    const int64_t channels = shape_of(m->graph, x)->dims[1] / (options.groups ? options.groups : 1);
    const covey_value weight = weights(m, SHAPE(outputs, channels, size, size));
    return covey_conv2d(m->graph, x, weight, has_bias ? weights(m, SHAPE(outputs)) : 0, options);
}

/* The first layer gives the second an image whose samples are neighbours. */
static void two_layers(model *m, int64_t samples)
{
    const int groups = coin() ? 1 : random_int(2, 5), most = groups > 1 ? 9 : 44;
    const int64_t channels = (int64_t)groups * (coin() ? random_int(1, most) : most / 8 * 8);
    covey_value x = weights(m, SHAPE(samples, 2, random_int(1, 6), random_int(1, 13)));
    x = convolve(m, x, channels, 1, (covey_conv){0}, false);
    covey_shape kernel = SHAPE((int64_t)groups * random_int(1, most), channels / groups, 1, 1);
    covey_conv options = {.groups = groups};
    for (int i = 0; i < 2; i++) {
        options.stride[i] = coin() ? 1 : random_int(2, 4);
        options.dilation[i] = coin() ? 1 : random_int(1, 3);
        options.padding[i] = random_int(0, 3);
        const int padded = (int)shape_of(m->graph, x)->dims[2 + i] + 2 * options.padding[i];
        kernel.dims[2 + i] = random_int(1, (int)min64(7, (padded - 1) / options.dilation[i] + 1));
    }
    const covey_value bias = perhaps(m, SHAPE(kernel.dims[0]));
    model_finish(m, covey_conv2d(m->graph, x, weights(m, kernel), bias, options));
}

static void pooled_layers(model *m, int64_t samples)
{
    covey_graph *graph = m->graph;
    covey_value x =
        weights(m, SHAPE(samples, random_int(1, 3), random_int(8, 11), random_int(8, 15)));
    for (int layer = 0; layer < 2; layer++) {
        const covey_conv options = {.padding = {layer, 1}};
        x = convolve(m, x, random_int(3, 11), random_int(2, 3), options, true);
        x = covey_max_pool2d(graph, UNARY(COVEY_RELU, x), (covey_pool){.size = {2, 2}});
    }
    model_finish(m, x);
    make_exact(m);
}

static covey_value normalised(model *m, covey_value x)
{
    const covey_shape channels = SHAPE(shape_of(m->graph, x)->dims[1]);
    return covey_batch_norm(m->graph, x,
                            (covey_norm){.weight = model_state(m, channels, true, 0.5F, 1),
                                         .bias = model_state(m, channels, true, -1, 1),
                                         .training = true});
}

static void residual_block(model *m, int64_t samples)
{
    covey_graph *graph = m->graph;
    const int64_t narrow = coin() ? 8 : random_int(2, 10), wide = random_int(2, 20);
    const int stride = random_int(2, 3);
    const covey_conv same = {.padding = {1, 1}},
                     down = {.stride = {stride, stride}, .padding = {1, 1}};
    covey_value x = model_input(m, SHAPE(samples, 3, random_int(4, 6), random_int(4, 9)), -1, 1);
    x = UNARY(COVEY_RELU, normalised(m, convolve(m, x, narrow, 3, same, false)));
    covey_value y = UNARY(COVEY_RELU, normalised(m, convolve(m, x, wide, 3, down, false)));
    y = normalised(m, convolve(m, y, wide, 3, same, false));
    x = convolve(m, x, wide, 1, (covey_conv){.stride = {stride, stride}}, false);
    model_finish(m, UNARY(COVEY_RELU, ADD(y, normalised(m, x))));
}

/* Both gradients of the second layer take patches. */
static covey_value narrow_layer(model *m, int64_t samples, int most_columns, bool is_activated)
{
    covey_graph *graph = m->graph;
    covey_shape kernel = SHAPE(coin() ? 16 : random_int(1, 16), coin() ? 16 : random_int(1, 16),
                               random_int(1, 3), random_int(1, most_columns));
    const covey_conv options = {.padding = {random_int(0, 3), random_int(0, 3)},
                                .dilation = {random_int(1, 2), 1}};
    covey_value x = model_input(m, SHAPE(samples, 2, random_int(8, 11), random_int(5, 11)), -1, 1);
    x = convolve(m, x, kernel.dims[1], 1, (covey_conv){0}, false);
    if (is_activated)
        x = BINARY(COVEY_LEAKY_RELU, normalised(m, x), NUMBER(0.25));
    return covey_conv2d(graph, x, weights(m, kernel), COVEY_NONE, options);
}

static void fused_narrow_layer(model *m, int64_t samples)
{
    const covey_value x = narrow_layer(m, round_up(samples + 8, 4), 2, coin());
    model_finish(m, coin() ? normalised(m, x)
                           : covey_max_pool2d(m->graph, x, (covey_pool){.size = {2, 2}}));
}

static void smooth_narrow_layer(model *m, int64_t samples)
{
    model_finish(m, narrow_layer(m, round_up(samples + 8, 4), 3, false));
}

static void short_narrow_layer(model *m, int64_t samples)
{
    const covey_value x = narrow_layer(m, min64(samples, 12) + 1, 2, true);
    m->batch = x;
    m->padded_rows = (int)round_up(min64(samples, 12) + 9, 4);
    model_finish(m, normalised(m, x));
}

/* A thread packs several of its floats. */
static void large_weight(model *m, int64_t samples)
{
    const covey_value x = weights(m, SHAPE(min64(samples, 3), random_int(61, 72), 3, 3));
    model_finish(m, convolve(m, x, random_int(61, 72), 3, (covey_conv){0}, false));
}

/* A sum of squares about zero would miss this variance by a hundredth or more. The image
 * itself has only four or five digits below its mean. */
static void distant_mean(model *m, int64_t samples)
{
    covey_graph *graph = m->graph;
    const int64_t outputs = random_int(1, 12);
    covey_value x = weights(m, SHAPE(samples, 2, 17, random_int(9, 12)));
    const covey_value weight = weights(m, SHAPE(outputs, 2, 2, 2));
    const covey_value bias = model_state(m, SHAPE(outputs), false, 200, 300);
    model_finish(m, normalised(m, covey_conv2d(graph, x, weight, bias, (covey_conv){0})));
}

static covey_value random_layer(model *m, covey_value x, const covey_value *earlier, int count)
{
    covey_graph *graph = m->graph;
    const covey_shape in = *shape_of(graph, x);
    const int stride = random_int(0, 3) ? 1 : 2, size = coin() ? 1 : 3;
    const covey_conv options = {.stride = {stride, stride}, .padding = {size / 2, size / 2}};
    const covey_pool halving = {.size = {2, 2}};
    const bool is_small = in.dims[2] < 4 || in.dims[3] < 4;
    switch (random_int(m->state_count < MAX_STATES - 3 ? 0 : 4, 8)) {
    case 0:
        x = convolve(m, x, 4, size, options, false);
        return is_small ? x : normalised(m, x);
    case 1:
        return convolve(m, x, 4, size, options, true);
    case 2:
        return covey_conv_transpose2d(graph, x, weights(m, SHAPE(4, 4, size, size)), COVEY_NONE,
                                      options, in.dims[2] * stride, in.dims[3] * stride);
    case 3:
        return MUL(x, model_state(m, SHAPE(4, 1, 1), true, 0.5F, 1));
    case 4:
        return is_small ? x : (coin() ? covey_max_pool2d : covey_avg_pool2d)(graph, x, halving);
    case 5:
        return BINARY(COVEY_LEAKY_RELU, x, NUMBER(0.25));
    case 6:
        return SUB(x, MUL(covey_reduce(graph, COVEY_MEAN, x, 1 | 4 | 8), NUMBER(0.5)));
    default:
        for (int i = random_int(0, count - 1); i < count; i++)
            if (shape_equal(shape_of(graph, earlier[i]), &in))
                return ADD(x, earlier[i]);
        return x;
    }
}

/* Whatever can be fused meets whatever else. */
static void random_layers(model *m, int64_t samples)
{
    enum { LAYERS = 7 };
    covey_value x = weights(m, SHAPE(min64(samples, 12), 2, random_int(5, 8), random_int(5, 8)));
    covey_value values[LAYERS] = {convolve(m, x, 4, 2, (covey_conv){.groups = 1}, false)};
    for (int i = 1; i < LAYERS; i++)
        values[i] = random_layer(m, values[random_int(0, 4) ? i - 1 : i / 2], values, i);
    x = values[LAYERS - 1];
    covey_graph *graph = m->graph;
    model_finish(m, ADD(x, covey_reduce(graph, COVEY_MEAN, values[LAYERS - 2], 4 | 8)));
}

static const network networks[] = {
    {"three terms", two_layers, false, 2e-5, {"TERMS = 3", "BACKWARDS = 1", "DEPTH_WARPS ="}},
    {"one term", two_layers, true, 3e-3, {"TERMS = 1", "BACKWARDS = 1", "DEPTH_WARPS ="}},
    {"pooling", pooled_layers, false, 2e-5, {"conv2d max_pool2d winners relu", "has_won(*x1"}},
    {"batch norm",
     residual_block,
     false,
     2e-4,
     {"MOMENTS = 1", "SUMS = 2", "is_wanted ? t2[e]", "spaced"}},
    {"patches", fused_narrow_layer, false, 2e-4, {"weight splits"}},
    {"patches in one term", smooth_narrow_layer, true, 3e-3, {"weight splits", "TERMS = 1"}},
    {"patches of a short batch",
     short_narrow_layer,
     false,
     2e-4,
     {"weight splits sub mul_add where mul_add", "sample + e <"}},
    {"a large weight", large_weight, false, 2e-5, {"HELD_WIDTH = 4, WIDTH = 4"}},
    {"a distant mean", distant_mean, false, 2e-3, {"MOMENTS = 1"}},
    {"random layers", random_layers, false, 2e-4, {"SPLITS ="}},
};

static void take_one_step(trainee *t, const model *m, const covey_plan *plan)
{
    trainee_open(t, m, plan, 1);
    t->optimizer.lr = 0;
    if (run_trainees(t, 1, 1) != COVEY_OK)
        fail_msg("%s", covey_last_error());
}

static void try_network(const network *n, int seed)
{
    static const int64_t batches[] = {8, 3, 6, 32, 1, 50, 12, 64, 7};
    model m;
    seed_numbers((uint64_t)seed);
    model_open(&m);
    n->build(&m, batches[(seed + (n - networks)) % COUNT(batches)]);
    covey_gpu_info card;
    assert_int_equal(covey_gpu_describe(&card, 0), COVEY_OK);
    const covey_plan_options options = {.loss = m.loss,
                                        .outputs = &m.output,
                                        .output_count = 1,
                                        .gpu_architecture = card.architecture,
                                        .allows_tf32 = n->is_rounded ? COVEY_TF32_CONVOLUTIONS : 0,
                                        .padded_rows = m.padded_rows};
    m.padded_rows = 0;
    covey_plan *reference = model_compile(&m, "reference"), *plan;
    assert_int_equal(gpu_plan_create(&plan, m.graph, options, false), COVEY_OK);
    for (int i = 0; i < COUNT(n->labels) && n->labels[i]; i++)
        if (!strstr(covey_plan_describe(plan).source, n->labels[i]))
            fail_msg("%s, seed %d: no pass has \"%s\"", n->name, seed, n->labels[i]);
    trainee expected, found;
    take_one_step(&expected, &m, reference);
    take_one_step(&found, &m, plan);
    const double worst = worst_difference(&found, &expected, &m);
    if (!(worst <= n->tolerance))
        fail_msg("%s, seed %d: off by %g", n->name, seed, worst);
    trainee_close(&found);
    trainee_close(&expected);
    covey_plan_destroy(plan);
    covey_plan_destroy(reference);
    model_close(&m);
}

static void the_network_matches_the_reference(void **state)
{
    const int first = test_setting("COVEY_TEST_FIRST_SEED", 0);
    for (int seed = first; seed < first + test_setting("COVEY_TEST_GPU_SEEDS", 2); seed++)
        try_network(*state, seed);
}

int main(int count, char **arguments)
{
    struct CMUnitTest tests[COUNT(networks)];
    for (int i = 0; i < COUNT(networks); i++)
        tests[i] = (struct CMUnitTest){networks[i].name, the_network_matches_the_reference,
                                       .initial_state = (void *)&networks[i]};
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    return _cmocka_run_group_tests("GPU convolutions", tests, COUNT(tests), NULL, NULL);
}
