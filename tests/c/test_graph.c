/* Shape checks, and what the compiler's passes are for. */
#include "harness.h"

#include <stdlib.h>
#include <string.h>

#define P(...) covey_parameter(graph, SHAPE(__VA_ARGS__))

static void expect_failure(covey_graph *graph, covey_value value, const char *message)
{
    assert_int_equal(value, COVEY_NONE);
    /* Later calls neither crash nor hide the first failure. */
    assert_int_equal(covey_loss(graph, COVEY_MSE, value, P(2), (covey_loss_options){0}),
                     COVEY_NONE);
    covey_plan *plan;
    assert_int_equal(covey_plan_create(&plan, graph, (covey_plan_options){0}), COVEY_INVALID);
    assert_null(plan);
    if (!strstr(covey_last_error(), message))
        fail_msg("\"%s\" lacks \"%s\"", covey_last_error(), message);
    covey_graph_destroy(graph);
}

#define REFUSES(expression, message)                                                               \
    (covey_graph_create(&graph), expect_failure(graph, expression, message))

static void bad_shapes_are_named(void **state)
{
    (void)state;
    covey_graph *graph;
    const covey_loss_options plain = {0};
    REFUSES(P(3, 0), "[3, 0] is empty");
    REFUSES(P(1 << 30, 1 << 30, 1 << 30), "too large");
    REFUSES(covey_buffer(graph, (covey_shape){.rank = 9}), "over 8 axes");
    REFUSES(covey_input(graph, (covey_shape){0}), "first axis");
    REFUSES(covey_unary(graph, COVEY_RELU, 77), "not a value of this graph");
    REFUSES(covey_unary(graph, COVEY_ADD, P(2)), "takes 1 operands");
    REFUSES(covey_binary(graph, COVEY_ADD, P(2, 3), P(2)), "[2, 3] and [2] do not broadcast");
    REFUSES(covey_linear(graph, P(8, 5), P(4, 6), COVEY_NONE),
            "[4, 6] does not fit the input [8, 5]");
    REFUSES(covey_matmul(graph, P(2, 3, 4), P(3, 4, 5), COVEY_NONE), "cannot be multiplied");
    REFUSES(covey_matmul(graph, P(3, 4), P(4, 5), P(4)), "the bias [4]");
    REFUSES(covey_reshape(graph, P(2, 3), SHAPE(4)), "[2, 3] cannot become [4]");
    REFUSES(covey_expand(graph, P(2, 3), SHAPE(4, 3)), "does not broadcast");
    REFUSES(covey_permute(graph, P(2, 3), (int[]){1, 1}), "named twice");
    REFUSES(covey_slice(graph, P(5), 0, 1, 3, 2), "do not fit axis 0");
    REFUSES(covey_cat(graph, VALUES(P(2, 3), P(3, 3)), 1), "differ outside axis 1");
    REFUSES(covey_reduce(graph, COVEY_SUM, P(2, 3), 4), "lacks an axis");
    REFUSES(covey_softmax(graph, P(2, 3), 2), "has no axis 2");
    REFUSES(covey_conv2d(graph, P(1, 3, 8, 8), P(4, 2, 3, 3), COVEY_NONE, (covey_conv){0}),
            "does not fit the input");
    REFUSES(covey_conv2d(graph, P(1, 3, 2, 8), P(4, 3, 3, 3), COVEY_NONE, (covey_conv){0}),
            "reaches past");
    REFUSES(covey_conv_transpose2d(graph, P(1, 3, 4, 4), P(3, 2, 3, 3), COVEY_NONE, (covey_conv){0},
                                   6, 7),
            "cannot take [1, 3, 4, 4] to [1, 2, 6, 7]");
    REFUSES(covey_gather(graph, P(5, 3), P(4, 2), 0), "the indices [4, 2] do not fit [5, 3]");
    REFUSES(covey_gather(graph, P(5, 3), P(4), 0), "the indices [4]");
    REFUSES(covey_standardize(graph, P(5, 3), 2, P(3)), "eps must have rank 0");
    REFUSES(covey_max_pool2d(graph, P(1, 3, 2, 2), (covey_pool){.size = {3, 3}}), "does not fit");
    REFUSES(covey_avg_pool2d(graph, P(1, 3, 2, 2), (covey_pool){0}), "must be positive");
    REFUSES(covey_batch_norm(graph, P(1, 3), (covey_norm){.training = true}), "more than one");
    REFUSES(covey_batch_norm(graph, P(4, 3), (covey_norm){0}), "statistic is missing");
    REFUSES(covey_loss(graph, COVEY_CROSS_ENTROPY, P(4, 3), P(5), plain), "the target [5]");
    REFUSES(covey_loss(graph, COVEY_MSE, P(4, 1), P(4), plain), "the target [4]");
    REFUSES(covey_loss(graph, COVEY_MSE, P(4), P(4), (covey_loss_options){.ignores = true}),
            "does not take");
}

static void bad_plans_are_refused(void **state)
{
    (void)state;
    covey_graph *graph;
    covey_plan *plan;
    covey_graph_create(&graph);
    assert_int_equal(covey_plan_create(&plan, graph, (covey_plan_options){.loss = P(2)}),
                     COVEY_INVALID);
    assert_non_null(strstr(covey_last_error(), "one number, not [2]"));
    covey_plan_options detached = {.loss = covey_detach(graph, P(1))};
    assert_int_equal(covey_plan_create(&plan, graph, detached), COVEY_INVALID);
    assert_non_null(strstr(covey_last_error(), "depends on no parameter"));
    setenv("COVEY_KERNELS", "avx9", 1);
    assert_int_equal(covey_plan_create(&plan, graph, (covey_plan_options){.loss = P(1)}),
                     COVEY_INVALID);
    assert_non_null(strstr(covey_last_error(), "COVEY_KERNELS is \"avx9\""));
    unsetenv("COVEY_KERNELS");
    /* None of that harmed the graph. */
    assert_int_equal(covey_plan_create(&plan, graph, (covey_plan_options){.loss = P(1)}), COVEY_OK);
    assert_false(covey_plan_trains(plan, 0));
    assert_true(covey_plan_trains(plan, 3));
    covey_plan_destroy(plan);
    covey_graph_destroy(graph);
}

static covey_plan_info describe(covey_graph *graph, covey_value output)
{
    covey_plan *plan;
    covey_plan_options options = {.outputs = &output, .output_count = 1};
    assert_int_equal(covey_plan_create(&plan, graph, options), COVEY_OK);
    covey_plan_info info = covey_plan_describe(plan);
    covey_plan_destroy(plan);
    return info;
}

static void element_wise_chains_become_one_pass(void **state)
{
    (void)state;
    covey_graph *graph;
    covey_graph_create(&graph);
    covey_value x = P(32, 32);
    covey_plan_info info = describe(graph, SUM(UNARY(COVEY_TANH, ADD(MUL(x, x), P(32))), 1));
    assert_int_equal(info.passes, 1);
    assert_int_equal(info.bytes, 32 * sizeof(float));
    covey_graph_destroy(graph);
}

static void deep_inference_takes_a_pass_a_layer_and_two_buffers(void **state)
{
    (void)state;
    covey_graph *graph;
    covey_graph_create(&graph);
    covey_value x = covey_input(graph, SHAPE(16, 16));
    for (int layer = 0; layer < 20; layer++)
        x = UNARY(COVEY_RELU, covey_linear(graph, x, P(16, 16), P(16)));
    covey_plan_info info = describe(graph, SUM(x, 3));
    assert_int_equal(info.passes, 21);
    assert_int_equal(info.bytes, sizeof(float) * 3 * 16 * 16); /* and the batch */
    covey_graph_destroy(graph);
}

static void images_stay_in_one_layout(void **state)
{
    (void)state;
    covey_graph *graph;
    covey_graph_create(&graph);
    covey_value x = covey_input(graph, SHAPE(8, 4, 8, 8));
    for (int layer = 0; layer < 3; layer++) {
        x = covey_conv2d(graph, UNARY(COVEY_TANH, x), P(4, 4, 1, 1), P(4), (covey_conv){0});
        x = covey_max_pool2d(graph, UNARY(COVEY_RELU, x), (covey_pool){.size = {2, 2}});
    }
    assert_int_equal(describe(graph, SUM(x, 15)).passes, 3 * 3 + 1);
    covey_graph_destroy(graph);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_shapes_are_named),
        cmocka_unit_test(bad_plans_are_refused),
        cmocka_unit_test(element_wise_chains_become_one_pass),
        cmocka_unit_test(deep_inference_takes_a_pass_a_layer_and_two_buffers),
        cmocka_unit_test(images_stay_in_one_layout),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
