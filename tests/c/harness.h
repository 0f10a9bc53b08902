/* What the C tests share: seeded numbers, a model with its memory, and failing system calls. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "cpu/program.h"
#include "fleet/fleet.h"
#include "gpu/selftest/selftest.h"

#define SHAPE(...)                                                                                 \
    ((covey_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* From an environment variable. */
int test_setting(const char *name, int usual);

void seed_numbers(uint64_t seed);
int random_int(int low, int high); /* both included */
float random_float(float low, float high);

/* Calls are numbered from 1, counting allocations and thread starts. aligned_alloc also fills what
 * it gives with NaNs, so that a kernel that reads what nothing wrote is found out. */
void fail_call_number(long number); /* 0 for none */
long calls_made(void);

enum { MAX_STATES = 16, MAX_COLUMNS = 4, MAX_STEPS = 24 };

/* A graph, with starting values for its states and MAX_STEPS batches for its inputs. */
typedef struct model {
    covey_graph *graph;
    covey_value loss, output;
    float *initial[MAX_STATES];
    int64_t sizes[MAX_STATES];
    covey_column columns[MAX_COLUMNS];
    covey_feed feed;
    int state_count;
    bool sgd_only;
    int padded_rows;
    bool is_batched;   /* see build_batched_case */
    covey_value batch; /* then, a number for each row */
} model;

void model_open(model *m);
void model_close(model *m);
covey_value model_state(model *m, covey_shape shape, bool trained, float low, float high);
covey_value model_input(model *m, covey_shape shape, float low, float high);
covey_value model_labels(model *m, covey_shape shape, int classes);
/* Makes `output` the result, and a random weighting of it the loss. */
void model_finish(model *m, covey_value output);
/* Makes gradients the result, so that training takes derivatives of one order more. */
void model_differentiate(model *m);
covey_plan *model_compile(const model *m, const char *kernels);

typedef struct adam_states {
    covey_value parameter, mean, squares, count;
} adam_states;

/* A trainee's optimizer, as a formula. */
void assign_by_adam(covey_graph *graph, adam_states s, covey_value gradient, covey_value rate);

/* One member: its own copy of a model's state, and a task that trains it with Adam. */
typedef struct trainee {
    covey_state states[MAX_STATES];
    covey_optimizer optimizer;
    float *output;
    covey_task task;
} trainee;

void trainee_open(trainee *t, const model *m, const covey_plan *plan, int64_t steps);
void trainee_close(trainee *t);
bool trainees_equal(const trainee *a, const trainee *b, const model *m); /* bit for bit */
covey_status run_trainees(trainee *trainees, int count, int threads);

/* Random graphs, one family of ops each. They are in cases/. */
typedef struct test_case {
    const char *name;
    void (*build)(model *m);
    enum { SMOOTH, KINKED, TIED, LARGE } smoothness; /* what finite differences can expect */
} test_case;

enum { MAX_CASES = 128 };
extern test_case test_cases[MAX_CASES];
extern int test_case_count;
/* A small convolutional network with dropout and batch norm, whose passes have several parts. */
void build_network(model *m);
/* A layer over [steps, rows, inputs], with options at random. */
void build_recurrent(model *m, covey_cell cell, covey_shape sequence, int64_t units);
void build_case(model *m, const test_case *c, int seed);
/* One axis of its first parameter becomes the rows of a batch, which plans are asked to pad. */
void build_batched_case(model *m, const test_case *c, int seed);
/* Of the outputs, gradients and states, each against its largest value. */
double worst_difference(const trainee *found, const trainee *expected, const model *m);
