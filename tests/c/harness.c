#include "harness.h"

#include "base/hash.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static uint64_t number_key, numbers_drawn;
static atomic_long call_count, failing_call;

int test_setting(const char *name, int usual)
{
    const char *value = getenv(name);
    return value ? (int)strtol(value, NULL, 10) : usual;
}

void seed_numbers(uint64_t seed)
{
    number_key = hash64(seed, 0);
    numbers_drawn = 0;
}

int random_int(int low, int high)
{
    return low + (int)(hash64(number_key, numbers_drawn++) % (uint64_t)(high - low + 1));
}

float random_float(float low, float high)
{
    return low + (high - low) * hash_uniform(number_key, (uint32_t)numbers_drawn++);
}

void fail_call_number(long number)
{
    call_count = 0;
    failing_call = number;
}

long calls_made(void)
{
    return call_count;
}

static bool call_fails(void)
{
    return ++call_count == failing_call;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap dictates these names. */
void *__real_calloc(size_t count, size_t size);
void *__real_malloc(size_t size);
void *__real_aligned_alloc(size_t alignment, size_t size);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

void *__wrap_calloc(size_t count, size_t size)
{
    return call_fails() ? NULL : __real_calloc(count, size);
}

void *__wrap_malloc(size_t size)
{
    return call_fails() ? NULL : __real_malloc(size);
}

void *__wrap_aligned_alloc(size_t alignment, size_t size)
{
    void *memory = call_fails() ? NULL : __real_aligned_alloc(alignment, size);
    return memory ? memset(memory, 0xff, size) : NULL;
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *),
                          void *argument)
{
    return call_fails() ? EAGAIN : __real_pthread_create(thread, attr, run, argument);
}

/* Exactly as long as asked, so that AddressSanitizer sees any access past the end. */
static float *floats(int64_t count)
{
    return __real_calloc((size_t)count, sizeof(float));
}
/* NOLINTEND(bugprone-reserved-identifier) */

static float *random_floats(int64_t count, float low, float high)
{
    float *values = floats(count);
    for (int64_t i = 0; i < count; i++)
        values[i] = random_float(low, high);
    return values;
}

void model_open(model *m)
{
    *m = (model){.feed = {.columns = m->columns}};
    assert_int_equal(covey_graph_create(&m->graph), COVEY_OK);
}

void model_close(model *m)
{
    for (int i = 0; i < m->state_count; i++)
        free(m->initial[i]);
    for (int i = 0; i < m->feed.column_count; i++)
        free((void *)m->columns[i].data);
    covey_graph_destroy(m->graph);
}

static covey_value add_state(model *m, covey_shape shape, bool trained, float low, float high)
{
    assert_true(m->state_count < MAX_STATES);
    m->sizes[m->state_count] = shape_size(&shape);
    m->initial[m->state_count++] = random_floats(shape_size(&shape), low, high);
    return trained ? covey_parameter(m->graph, shape) : covey_buffer(m->graph, shape);
}

/* A state may have no rows, so a constant gives it the axes along which they could lie. */
static covey_value batched_state(model *m, covey_shape shape, bool trained, float low, float high)
{
    covey_graph *graph = m->graph;
    int axis = random_int(0, shape.rank ? shape.rank - 1 : 0);
    covey_value factor = NUMBER(1);
    if (!m->batch && shape.rank && shape.dims[axis] > 1) {
        m->batch = model_input(m, SHAPE(shape.dims[axis]), low > 0 ? 1 : 0.5F, 1);
        m->padded_rows = (int)shape.dims[axis] + random_int(0, 9);
        factor = covey_reshape(graph, m->batch, shape_along(shape.rank, axis, shape.dims[axis]));
    }
    covey_shape narrow = shape;
    for (axis = 0; axis < shape.rank && m->batch; axis++)
        narrow.dims[axis] =
            shape.dims[axis] % shape_of(graph, m->batch)->dims[0] ? shape.dims[axis] : 1;
    float *scales = graph_allocate(graph, (size_t)shape_size(&shape), sizeof *scales);
    for (int64_t i = 0; i < shape_size(&shape); i++)
        scales[i] = low > 0 ? 1 : random_float(0.5F, 1);
    return MUL(MUL(add_state(m, narrow, trained, low, high), factor),
               constant_of(graph, shape, scales));
}

covey_value model_state(model *m, covey_shape shape, bool trained, float low, float high)
{
    return (m->is_batched && trained ? batched_state : add_state)(m, shape, trained, low, high);
}

covey_value model_input(model *m, covey_shape shape, float low, float high)
{
    assert_true(m->feed.column_count < MAX_COLUMNS);
    covey_column *column = &m->columns[m->feed.column_count++];
    *column = (covey_column){.dtype = COVEY_FLOAT32, .shape = shape};
    column->shape.dims[0] *= MAX_STEPS;
    column->data = random_floats(shape_size(&column->shape), low, high);
    return covey_input(m->graph, shape);
}

covey_value model_labels(model *m, covey_shape shape, int classes)
{
    covey_value labels = model_input(m, shape, 0, 1);
    const covey_column *column = &m->columns[m->feed.column_count - 1];
    for (int64_t i = 0; i < shape_size(&column->shape); i++)
        ((float *)column->data)[i] = (float)random_int(0, classes - 1);
    return labels;
}

void model_finish(model *m, covey_value output)
{
    covey_graph *graph = m->graph;
    covey_shape shape = covey_shape_of(graph, output);
    m->output = output;
    const covey_value weighting = (m->batch ? batched_state : add_state)(m, shape, false, -1, 1);
    m->loss = SUM(MUL(output, weighting), all_axes(&shape));
}

void model_differentiate(model *m)
{
    covey_graph *graph = m->graph;
    covey_value parameters[MAX_STATES], gradients[MAX_STATES], weighting = COVEY_NONE;
    int count = 0, found = 0;
    for (covey_value id = 1; id < graph->count; id++) {
        if (node_of(graph, id)->is_parameter)
            parameters[count++] = id;
        weighting = node_of(graph, id)->op->kind == KIND_STATE ? id : weighting;
    }
    /* The seed depends on the parameters, so even a linear op's gradient is differentiated. */
    covey_value seed = MUL(m->output, weighting);
    covey_gradients(graph, gradients,
                    (covey_gradient_options){&m->output, &seed, 1, parameters, .wrt_count = count});
    for (int i = 0; i < count; i++)
        if (gradients[i])
            gradients[found++] = covey_reshape(graph, gradients[i],
                                               SHAPE(shape_size(shape_of(graph, gradients[i]))));
    model_finish(m, covey_cat(graph, gradients, found, 0));
}

covey_plan *model_compile(const model *m, const char *kernels)
{
    setenv("COVEY_KERNELS", kernels, 1);
    covey_plan *plan;
    covey_plan_options options = {.loss = m->loss,
                                  .outputs = &m->output,
                                  .output_count = 1,
                                  .sgd_only = m->sgd_only,
                                  .padded_rows = m->padded_rows};
    if (covey_plan_create(&plan, m->graph, options) != COVEY_OK)
        fail_msg("%s", covey_last_error());
    unsetenv("COVEY_KERNELS");
    if (*kernels)
        assert_string_equal(covey_plan_describe(plan).kernels, kernels);
    return plan;
}

static covey_value move_average(covey_graph *graph, covey_value state, covey_value x, double beta)
{
    return covey_assign(graph, state, ADD(MUL(state, NUMBER(beta)), MUL(x, NUMBER(1 - beta))));
}

static covey_value bias_correction(covey_graph *graph, covey_value count, double beta)
{
    return NEG(UNARY(COVEY_EXPM1, MUL(count, NUMBER(log(beta)))));
}

void assign_by_adam(covey_graph *graph, adam_states s, covey_value gradient, covey_value rate)
{
    covey_value count = covey_assign(graph, s.count, ADD(s.count, NUMBER(1)));
    covey_value mean = move_average(graph, s.mean, gradient, 0.9);
    covey_value squares = move_average(graph, s.squares, MUL(gradient, gradient), 0.999);
    covey_value scale = DIV(NUMBER(1), UNARY(COVEY_SQRT, bias_correction(graph, count, 0.999)));
    covey_value divisor = ADD(MUL(UNARY(COVEY_SQRT, squares), scale), NUMBER(1e-8));
    covey_value step_size = DIV(rate, bias_correction(graph, count, 0.9));
    covey_assign(graph, s.parameter, SUB(s.parameter, MUL(DIV(mean, divisor), step_size)));
}

void trainee_open(trainee *t, const model *m, const covey_plan *plan, int64_t steps)
{
    for (int i = 0; i < m->state_count; i++) {
        int64_t size = m->sizes[i];
        t->states[i] = (covey_state){
            floats(size), floats(size), floats(size), floats(size), floats(1), floats(size), 0};
        memcpy(t->states[i].data, m->initial[i], sizeof(float) * (size_t)size);
    }
    t->optimizer = (covey_optimizer){
        .algorithm = COVEY_ADAM, .lr = 1e-2, .eps = 1e-8, .momentum = 0.9, .decay = 0.999};
    t->output = floats(steps * shape_size(shape_of(m->graph, m->output)));
    t->task = (covey_task){.plan = plan,
                           .feed = &m->feed,
                           .steps = steps,
                           .states = t->states,
                           .state_count = m->state_count,
                           .optimizers = &t->optimizer,
                           .group_count = 1,
                           .outputs = &t->output};
}

void trainee_close(trainee *t)
{
    for (int i = 0; i < t->task.state_count; i++) {
        covey_state *s = &t->states[i];
        float *const all[] = {s->data, s->momentum, s->squares, s->extra, s->updates, s->gradient};
        for (int j = 0; j < COUNT(all); j++)
            free(all[j]);
    }
    free(t->output);
}

bool trainees_equal(const trainee *a, const trainee *b, const model *m)
{
    for (int i = 0; i < m->state_count; i++) {
        size_t bytes = sizeof(float) * (size_t)m->sizes[i];
        const covey_state *x = &a->states[i], *y = &b->states[i];
        if (memcmp(x->data, y->data, bytes) != 0 || memcmp(x->momentum, y->momentum, bytes) != 0 ||
            memcmp(x->squares, y->squares, bytes) != 0 || *x->updates != *y->updates)
            return false;
    }
    return true;
}

covey_status run_trainees(trainee *trainees, int count, int threads)
{
    covey_task tasks[16];
    assert_true(count <= COUNT(tasks));
    for (int i = 0; i < count; i++)
        tasks[i] = trainees[i].task;
    covey_fleet *fleet;
    covey_status status = fleet_create(&fleet, threads);
    if (status != COVEY_OK)
        return status;
    status = covey_fleet_start(fleet, tasks, count);
    if (status == COVEY_OK)
        status = covey_fleet_wait(fleet, -1);
    covey_fleet_destroy(fleet);
    for (int i = 0; i < count; i++)
        trainees[i].task = tasks[i];
    return status;
}

static void build(model *m, const test_case *c, int seed, bool is_batched)
{
    seed_numbers((uint64_t)seed);
    model_open(m);
    m->is_batched = is_batched;
    c->build(m);
    if (covey_graph_status(m->graph) != COVEY_OK)
        fail_msg("%s, seed %d: %s", c->name, seed, covey_last_error());
}

void build_case(model *m, const test_case *c, int seed)
{
    build(m, c, seed, false);
}

void build_batched_case(model *m, const test_case *c, int seed)
{
    build(m, c, seed, true);
}

/* The largest difference, against the largest value. */
static double difference(const float *found, const float *expected, int64_t count)
{
    double worst = 0, scale = 0.05;
    for (int64_t i = 0; i < count; i++) {
        double gap = fabs((double)found[i] - expected[i]);
        worst = isnan(gap) ? INFINITY : fmax(worst, gap);
        scale = fmax(scale, fabsf(expected[i]));
    }
    return worst / scale;
}

double worst_difference(const trainee *found, const trainee *expected, const model *m)
{
    double worst =
        difference(found->output, expected->output, shape_size(shape_of(m->graph, m->output)));
    for (int i = 0; i < m->state_count; i++) {
        const covey_state *a = &found->states[i], *b = &expected->states[i];
        worst = fmax(worst, difference(a->gradient, b->gradient, m->sizes[i]));
        worst = fmax(worst, difference(a->data, b->data, m->sizes[i]));
    }
    return worst;
}
