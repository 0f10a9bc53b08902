#include "trials.h"

#include "graph/ops.h"
#include "graph/ops/attention.h"
#include "graph/ops/recurrent.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FLOAT32_BOUND 2e-4
#define TF32_ROUNDING 0x1p-11

static const trial_mode modes[] = {
    {"float32", .may_reside = false},
    {"tf32", .allows_tf32 = true},
    {"resident", .may_reside = true},
    {"fma", .avoids_tensor_cores = true},
    {"resident-tf32", .may_reside = true, .allows_tf32 = true},
};

trial trial_for(const test_case *c, int seed)
{
    const char *named = getenv("COVEY_TEST_MODE");
    const trial_mode *wanted[COUNT(modes)];
    size_t count = 0;
    for (int i = 0; i < COUNT(modes); i++) {
        char list[128], word[32];
        snprintf(list, sizeof list, ",%s,", named ? named : modes[i].name);
        snprintf(word, sizeof word, ",%s,", modes[i].name);
        if (strstr(list, word))
            wanted[count++] = &modes[i];
    }
    if (!count) {
        fail_msg("there is no mode \"%s\"", named);
        abort();
    }
    return (trial){c, seed, .mode = wanted[((size_t)seed + strlen(c->name)) % count]};
}

/* SGD keeps an error in a gradient as small as it is. Some seeds clip, which unfuses updates. */
static void prepare(trainee *member, const model *m, const covey_plan *plan, int seed)
{
    trainee_open(member, m, plan, 1);
    member->optimizer = (covey_optimizer){COVEY_SGD, .lr = 0.125, .momentum = 0.5};
    member->task.clip_norm = seed % 4 == 3 ? 2 : 0;
}

static void step_on_cpu(trainee *member, const model *m, const covey_plan *reference, int seed)
{
    prepare(member, m, reference, seed);
    if (run_trainees(member, 1, 1) != COVEY_OK)
        fail_msg("%s", covey_last_error());
}

static void round_to_tf32(float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        int exponent;
        const float fraction = frexpf(values[i], &exponent);
        values[i] = ldexpf(rintf(fraction * 2048), exponent - 11);
    }
}

/* How many products follow one another in the model, at most. */
static int64_t count_products(const covey_graph *graph)
{
    int64_t count = 0;
    for (covey_value id = 1; id < graph->count; id++) {
        const node *n = node_of(graph, id);
        count += n->op == &op_matmul || n->op == &op_conv || n->op == &op_conv_input_gradient ? 1
                 : n->op == &op_attention                                                     ? 2
                 : n->op == &op_recurrent ? 1 + input_of(graph, n, 0)->shape.dims[0]
                                          : 0;
    }
    return count;
}

/* Rounds the model's states to TF32, and `expected` follows. That shows how far one such rounding
 * moves this model's results. Each product and its two gradients round two factors more, and
 * independent errors add as squares. The first product is now exact, so a ReLU or a maximum after
 * it takes the reference's side. */
static double tf32_bound(model *m, trainee *expected, const covey_plan *reference, int seed)
{
    for (int i = 0; i < m->state_count; i++)
        round_to_tf32(m->initial[i], m->sizes[i]);
    trainee rounded;
    step_on_cpu(&rounded, m, reference, seed);
    const double moved = fmax(TF32_ROUNDING, worst_difference(&rounded, expected, m));
    trainee_close(expected);
    *expected = rounded;
    return FLOAT32_BOUND + moved * sqrt(3 * 2 * (double)count_products(m->graph));
}

static covey_status plan_for_gpu(covey_plan **plan, const model *m, const trial_mode *mode)
{
    enum { ALL_TF32 = COVEY_TF32_PRODUCTS | COVEY_TF32_CONVOLUTIONS | COVEY_TF32_RECURRENT };
    covey_gpu_info card;
    TRY(covey_gpu_describe(&card, 0));
    const covey_plan_options options = {.loss = m->loss,
                                        .outputs = &m->output,
                                        .output_count = 1,
                                        .gpu_architecture =
                                            mode->avoids_tensor_cores ? 0 : card.architecture,
                                        .allows_tf32 = mode->allows_tf32 ? ALL_TF32 : 0,
                                        .padded_rows = m->padded_rows};
    return gpu_plan_create(plan, m->graph, options, mode->may_reside);
}

/* Two members take the same step. Their blocks run in different orders, to the same bits. */
static covey_status compare(trial *t, model *m, const covey_plan *reference, const covey_plan *plan)
{
    const covey_plan_info info = covey_plan_describe(plan);
    assert_non_null(strstr(info.kernels, "cuda"));
    t->is_resident = !strcmp(info.kernels, "resident cuda");
    t->uses_tf32 = info.uses_tf32;
    trainee expected, found[2];
    step_on_cpu(&expected, m, reference, t->seed);
    const double bound =
        t->uses_tf32 ? tf32_bound(m, &expected, reference, t->seed) : FLOAT32_BOUND;
    /* After a rounded product, a kink may fall either way, and only the output is continuous. */
    model compared = *m;
    if (t->uses_tf32 && (t->c->smoothness == KINKED || t->c->smoothness == TIED) &&
        count_products(m->graph) > 1)
        compared.state_count = 0;
    for (int i = 0; i < COUNT(found); i++)
        prepare(&found[i], m, plan, t->seed);
    covey_status status = run_trainees(found, COUNT(found), 1);
    const double worst = worst_difference(found, &expected, &compared);
    if (status == COVEY_OK && worst > bound)
        status = FAIL(COVEY_SYSTEM, "off by %.3g, where %.3g is allowed", worst, bound);
    if (status == COVEY_OK && !trainees_equal(&found[0], &found[1], m))
        status = FAIL(COVEY_SYSTEM, "two equal members differ");
    for (int i = 0; i < COUNT(found); i++)
        trainee_close(&found[i]);
    trainee_close(&expected);
    return status;
}

bool trial_passes(trial *t)
{
    model m;
    (t->pads ? build_batched_case : build_case)(&m, t->c, t->seed);
    for (int order = 1; order < test_setting("COVEY_TEST_ORDER", 1); order++)
        model_differentiate(&m);
    m.sgd_only = false;
    covey_plan *plan = NULL;
    covey_status status = plan_for_gpu(&plan, &m, t->mode);
    t->is_padded = plan && plan->schedule.padded_rows;
    m.padded_rows = 0;
    covey_plan *reference = model_compile(&m, "reference");
    if (status == COVEY_OK && t->is_padded == t->pads &&
        (!t->is_wanted || t->is_wanted(covey_plan_describe(plan).source)))
        status = compare(t, &m, reference, plan);
    if (status != COVEY_OK)
        snprintf(t->failure, sizeof t->failure, "%s, seed %d, mode %s%s: %s", t->c->name, t->seed,
                 t->mode->name, t->mode->may_reside && !t->is_resident ? " (as launches)" : "",
                 covey_last_error());
    covey_plan_destroy(plan);
    covey_plan_destroy(reference);
    model_close(&m);
    return status == COVEY_OK;
}
