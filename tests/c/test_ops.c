/* Every op: finite differences judge the reference kernels' gradients, and the reference kernels
 * judge each fast path with its layouts and fusion. A failure names its case and seed. */
#include "harness.h"

#include <math.h>
#include <stdlib.h>

static int seed_count(void)
{
    const char *wanted = getenv("COVEY_TEST_SEEDS");
    return wanted ? (int)strtol(wanted, NULL, 10) : 40;
}

static void take_one_step(trainee *t, const model *m, const covey_plan *plan)
{
    trainee_open(t, m, plan, 1);
    t->optimizer = (covey_optimizer){.algorithm = COVEY_SGD, .lr = 0};
    assert_int_equal(run_trainees(t, 1, 2), COVEY_OK);
}

static void fast_paths_match_the_reference(void **state)
{
    const test_case *c = *state;
    for (int seed = 0; seed < seed_count() / (c->smoothness == LARGE ? 4 : 1); seed++) {
        model m;
        build_case(&m, c, seed);
        covey_plan *reference = model_compile(&m, "reference");
        trainee expected, found;
        take_one_step(&expected, &m, reference);
        for (const cpu_kernels *const *k = supported_kernels(); !(*k)->reference; k++) {
            covey_plan *plan = model_compile(&m, (*k)->name);
            take_one_step(&found, &m, plan);
            double worst = worst_difference(&found, &expected, &m);
            if (worst > 2e-4)
                fail_msg("%s, seed %d, %s kernels: off by %g", c->name, seed, (*k)->name, worst);
            trainee_close(&found);
            covey_plan_destroy(plan);
        }
        trainee_close(&expected);
        covey_plan_destroy(reference);
        model_close(&m);
    }
}

/* The loss, from the output in double precision, with one element moved by `shift`. */
static double loss_at(const model *m, const covey_plan *plan, int state, int64_t at, float shift)
{
    float *element = &m->initial[state][at], before = *element;
    *element += shift;
    trainee t;
    take_one_step(&t, m, plan);
    *element = before;
    double loss = 0;
    for (int64_t i = 0; i < m->sizes[m->state_count - 1]; i++)
        loss += (double)t.output[i] * m->initial[m->state_count - 1][i];
    trainee_close(&t);
    return loss;
}

static double output_noise(const trainee *t, const model *m)
{
    double squares = 0;
    for (int64_t i = 0; i < m->sizes[m->state_count - 1]; i++)
        squares += (double)t->output[i] * t->output[i];
    return 2e-7 * sqrt(squares);
}

/* Returns whether the comparison was sharp enough to tell a gradient from half of it. Where a
 * function has kinks, an element near one is known by its two one-sided slopes, and skipped. */
static bool check_slope(const test_case *c, int seed, const model *m, const covey_plan *plan,
                        const trainee *t, int state)
{
    const float shift = c->smoothness == SMOOTH ? 1e-2F : 1e-3F;
    const float *gradient = t->states[state].gradient;
    int64_t at = random_int(0, (int)m->sizes[state] - 1);
    for (int tries = 0; tries < 4; tries++) {
        int64_t other = random_int(0, (int)m->sizes[state] - 1);
        at = fabsf(gradient[other]) > fabsf(gradient[at]) && seed % 2 ? other : at;
    }
    double middle = loss_at(m, plan, state, at, 0);
    double above = (loss_at(m, plan, state, at, shift) - middle) / shift;
    double below = (middle - loss_at(m, plan, state, at, -shift)) / shift;
    double slope = (above + below) / 2;
    double allowed = 0.01 * fabs(slope) + 1e-4 + 4 * output_noise(t, m) / shift;
    if (c->smoothness == KINKED && fabs(above - below) > allowed)
        return false;
    if (!(fabs(slope - gradient[at]) <= allowed + 0.1 * fabs(above - below)))
        fail_msg("%s, seed %d, state %d: the gradient is %g, and the slope %g", c->name, seed,
                 state, (double)gradient[at], slope);
    return allowed < 0.25 * fabs(slope);
}

static void gradients_match_finite_differences(void **state)
{
    const test_case *c = *state;
    int sharp = 0;
    for (int seed = 0; seed < seed_count(); seed++) {
        model m;
        build_case(&m, c, seed);
        covey_plan *plan = model_compile(&m, "reference");
        trainee t;
        take_one_step(&t, &m, plan);
        for (int i = 0; i < m.state_count; i++)
            if (covey_plan_trains(plan, i))
                sharp += check_slope(c, seed, &m, plan, &t, i);
        trainee_close(&t);
        covey_plan_destroy(plan);
        model_close(&m);
    }
    assert_true(sharp >= seed_count() / 8);
}

int main(void)
{
    struct CMUnitTest fast[32] = {0}, slopes[32] = {0};
    size_t slope_count = 0;
    for (int i = 0; i < test_case_count; i++) {
        const test_case *c = &test_cases[i];
        fast[i] = (struct CMUnitTest){c->name, fast_paths_match_the_reference,
                                      .initial_state = (void *)c};
        if (c->smoothness == SMOOTH || c->smoothness == KINKED)
            slopes[slope_count++] = (struct CMUnitTest){c->name, gradients_match_finite_differences,
                                                        .initial_state = (void *)c};
    }
    return _cmocka_run_group_tests("fast paths", fast, (size_t)test_case_count, NULL, NULL) +
           _cmocka_run_group_tests("finite differences", slopes, slope_count, NULL, NULL);
}
