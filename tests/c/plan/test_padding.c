/* Every op in a padded batch, against the same graph unpadded. Usage: test_padding [CASE] */
#include "harness.h"

static int padded_count, tried_count;

/* Gives whether the plan was padded. */
static bool train(trainee *t, model *m, int padded_rows, int64_t steps)
{
    m->padded_rows = padded_rows;
    covey_plan *plan = model_compile(m, "reference");
    trainee_open(t, m, plan, steps);
    t->optimizer = (covey_optimizer){COVEY_SGD, .lr = 0.01};
    assert_int_equal(run_trainees(t, 1, 1), COVEY_OK);
    const bool is_padded = plan->schedule.padded_rows != 0;
    covey_plan_destroy(plan);
    return is_padded;
}

static double padding_difference(model *m, int padded_rows, int64_t steps, bool *is_padded)
{
    trainee expected, found;
    *is_padded = train(&found, m, padded_rows, steps);
    train(&expected, m, 0, steps);
    const double worst = worst_difference(&found, &expected, m);
    trainee_close(&expected);
    trainee_close(&found);
    return worst;
}

static void spare_rows_change_nothing(void **state)
{
    const test_case *c = *state;
    for (int seed = 0; seed < test_setting("COVEY_TEST_SEEDS", 12); seed++) {
        model m;
        build_batched_case(&m, c, seed);
        if (seed % 3 == 2)
            model_differentiate(&m);
        bool is_padded;
        const double worst = padding_difference(&m, m.padded_rows, 1, &is_padded);
        if (worst > 1e-6)
            fail_msg("%s, seed %d: off by %g", c->name, seed, worst);
        tried_count++;
        padded_count += is_padded;
        model_close(&m);
    }
}

static void a_network_reads_only_its_own_rows(void **state)
{
    (void)state;
    /* With the last, batch norm takes its statistics in one pass, which rounds otherwise. */
    static const int sizes[] = {23, 24, 29, 92};
    for (int i = 0; i < COUNT(sizes); i++) {
        model m;
        seed_numbers(1);
        model_open(&m);
        build_network(&m);
        m.feed.shuffle = true;
        bool is_padded;
        const double worst = padding_difference(&m, sizes[i], 2, &is_padded);
        if (worst > (i + 1 < COUNT(sizes) ? 0 : 2e-5))
            fail_msg("%d rows: off by %g", sizes[i], worst);
        assert_int_equal(is_padded, sizes[i] >= 24);
        model_close(&m);
    }
}

/* A spare row of zeros would make 0 / 0 here, and 0 times that would reach the gradient. */
static covey_value over_its_norm(covey_graph *graph, covey_value x)
{
    return DIV(x, UNARY(COVEY_SQRT, SUM(MUL(x, x), 2)));
}

static covey_value batch_maximum(covey_graph *graph, covey_value x)
{
    return covey_reduce(graph, COVEY_MAX, NEG(MUL(x, x)), 1);
}

static covey_value batch_product(covey_graph *graph, covey_value x)
{
    return covey_detach(graph, covey_reduce(graph, COVEY_PRODUCT, x, 1));
}

static covey_value covariance(covey_graph *graph, covey_value x)
{
    x = SUB(x, covey_reduce(graph, COVEY_MEAN, x, 1));
    return covey_matmul(graph, transposed(graph, x), x, COVEY_NONE);
}

static covey_value similarities(covey_graph *graph, covey_value x)
{
    return covey_matmul(graph, x, transposed(graph, x), COVEY_NONE);
}

static covey_value reversed(covey_graph *graph, covey_value x)
{
    return ADD(x, covey_slice(graph, x, 0, 4, 5, -1));
}

static covey_value rows_picked(covey_graph *graph, covey_value x)
{
    const covey_value others = SUB(NUMBER(4), positions(graph, shape_of(graph, x), 0));
    return MUL(x, covey_gather(graph, covey_detach(graph, x), others, 0));
}

/* Its draws would move with the number of rows. */
static covey_value turned_dropout(covey_graph *graph, covey_value x)
{
    return covey_dropout(graph, transposed(graph, x), NUMBER(0.5));
}

static covey_value dropped(covey_graph *graph, covey_value x)
{
    return covey_dropout(graph, x, NUMBER(0.5));
}

/* A spare row's own draws may take it above the real rows' peak. */
static covey_value below_a_drawn_peak(covey_graph *graph, covey_value x)
{
    x = ADD(x, MUL(NUMBER(8), covey_random(graph, *shape_of(graph, x))));
    return UNARY(COVEY_LOG, SUB(ADD(covey_reduce(graph, COVEY_MAX, x, 1), NUMBER(0.1)), x));
}

/* Where dropout leaves a channel constant in the real rows, a spare one is divided by almost 0. */
static covey_value normalised_after_dropout(covey_graph *graph, covey_value x)
{
    return UNARY(COVEY_EXP,
                 covey_batch_norm(graph, dropped(graph, x), (covey_norm){.training = true}));
}

static covey_value dropped_after_centring(covey_graph *graph, covey_value x)
{
    return dropped(graph, SUB(x, covey_reduce(graph, COVEY_MEAN, x, 1)));
}

/* Dropout may empty a spare row, and none of the real ones. */
static covey_value dropped_over_its_norm(covey_graph *graph, covey_value x)
{
    return over_its_norm(graph, covey_dropout(graph, x, NUMBER(0.125)));
}

static covey_value dropped_over_a_guarded_norm(covey_graph *graph, covey_value x)
{
    x = dropped(graph, x);
    return DIV(x, UNARY(COVEY_SQRT, ADD(SUM(MUL(x, x), 2), NUMBER(0.01))));
}

static void rows_that_meet_are_masked_or_left_unpadded(void **state)
{
    (void)state;
    static const struct {
        covey_value (*of)(covey_graph *graph, covey_value x);
        bool can_pad;
    } formulas[] = {{over_its_norm, true},
                    {batch_maximum, true},
                    {batch_product, true},
                    {covariance, true},
                    {similarities, false},
                    {reversed, false},
                    {turned_dropout, false},
                    {rows_picked, true},
                    {below_a_drawn_peak, false},
                    {normalised_after_dropout, false},
                    {dropped_after_centring, true},
                    {dropped_over_its_norm, false},
                    {dropped_over_a_guarded_norm, true}};
    for (int i = 0; i < COUNT(formulas); i++) {
        model m;
        seed_numbers(1);
        model_open(&m);
        covey_graph *graph = m.graph;
        const covey_value x = model_input(&m, SHAPE(5, 3), -1, 1);
        const covey_value weight = model_state(&m, SHAPE(4, 3), true, -1, 1);
        m.output = formulas[i].of(graph, covey_linear(graph, x, weight, COVEY_NONE));
        const covey_value each = UNARY(COVEY_SIN, MUL(m.output, SUM(weight, 3)));
        m.loss = covey_reduce(graph, COVEY_MEAN, each, 3);
        bool is_padded;
        assert_true(padding_difference(&m, 8, 3, &is_padded) <= 1e-6);
        assert_int_equal(is_padded, formulas[i].can_pad);
        model_close(&m);
    }
}

static void a_buffer_may_have_rows_unless_it_keeps_them(void **state)
{
    (void)state;
    for (int keeps = 0; keeps < 2; keeps++) {
        model m;
        seed_numbers(1);
        model_open(&m);
        covey_graph *graph = m.graph;
        const covey_value x =
            MUL(model_input(&m, SHAPE(5, 3), -1, 1), model_state(&m, SHAPE(3), true, -1, 1));
        const covey_value buffer = model_state(&m, SHAPE(30), false, -1, 1);
        m.output = MUL(x, covey_reshape(graph, buffer, SHAPE(2, 5, 3)));
        m.loss = SUM(UNARY(COVEY_SIN, m.output), 7);
        if (keeps)
            covey_assign(graph, buffer, covey_reshape(graph, m.output, SHAPE(30)));
        bool is_padded;
        assert_true(padding_difference(&m, 8, 3, &is_padded) <= 1e-6);
        assert_int_equal(is_padded, !keeps);
        model_close(&m);
    }
}

/* The last row is infinite. Each formula takes that in a sum over the batch, and then bounds it. */
static void a_finite_result_stays_finite(void **state)
{
    (void)state;
    enum { PRODUCT, BIAS_GRADIENT, WEIGHT_GRADIENT, KINDS };
    for (int kind = 0; kind < KINDS; kind++) {
        model m;
        seed_numbers(1);
        model_open(&m);
        covey_graph *graph = m.graph;
        const covey_value last = EQUAL(positions(graph, &SHAPE(5, 3), 0), NUMBER(4));
        const covey_value x = WHERE(last, NUMBER(INFINITY), model_input(&m, SHAPE(5, 3), 0.5F, 1));
        const covey_value weight = model_state(&m, SHAPE(3, 3), true, 0.5F, 1);
        const covey_value bias = model_state(&m, SHAPE(3), true, 0.5F, 1);
        covey_value sum = covey_matmul(graph, transposed(graph, x), x, COVEY_NONE);
        if (kind != PRODUCT) {
            const covey_value y = SUM(UNARY(COVEY_EXP, covey_linear(graph, x, weight, bias)), 3);
            const covey_value *wrt = kind == BIAS_GRADIENT ? &bias : &weight;
            covey_gradients(
                graph, &sum,
                (covey_gradient_options){.of = &y, .count = 1, .wrt = wrt, .wrt_count = 1});
        }
        m.output = covey_detach(graph, BINARY(COVEY_MINIMUM, sum, NUMBER(2)));
        m.loss = SUM(MUL(m.output, weight), 3);
        bool is_padded;
        assert_true(padding_difference(&m, 8, 1, &is_padded) == 0);
        assert_int_equal(is_padded, kind != WEIGHT_GRADIENT);
        model_close(&m);
    }
}

int main(int count, char **arguments)
{
    struct CMUnitTest tests[MAX_CASES + 4] = {
        cmocka_unit_test(a_network_reads_only_its_own_rows),
        cmocka_unit_test(rows_that_meet_are_masked_or_left_unpadded),
        cmocka_unit_test(a_finite_result_stays_finite),
        cmocka_unit_test(a_buffer_may_have_rows_unless_it_keeps_them)};
    size_t used = 4;
    for (const test_case *c = test_cases; c < test_cases + test_case_count; c++)
        if (c->smoothness != LARGE)
            tests[used++] =
                (struct CMUnitTest){c->name, spare_rows_change_nothing, .initial_state = (void *)c};
    if (count > 1)
        cmocka_set_test_filter(arguments[1]);
    const int failures = _cmocka_run_group_tests("padding", tests, used, NULL, NULL);
    print_message("%d of %d random graphs were padded\n", padded_count, tried_count);
    return failures || (count == 1 && 3 * padded_count < tried_count);
}
