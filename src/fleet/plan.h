#pragma once

#include "cpu/lower.h"

typedef struct plan_state {
    const node *n;
    const node *gradient, *assigned; /* NULL if there is none */
    int64_t size;
} plan_state;

typedef struct plan_input {
    const node *n;
    bool used;
    int64_t offset; /* in a staged batch */
} plan_input;

/* A storage node whose address is the same for every member and batch. */
typedef struct plan_binding {
    covey_value id;
    const float *constant; /* or else in the arena */
    int64_t offset;
} plan_binding;

struct covey_plan {
    covey_graph *graph; /* a clone, which also owns all the memory below */
    const cpu_kernels *kernels;
    const struct gpu_program *gpu; /* a plan for GPUs has this in place of passes */
    pass *passes;
    plan_state *states;
    plan_input *inputs;
    plan_binding *bindings;
    const node *loss, **outputs;
    int pass_count, binding_count, output_count;
    int64_t arena_size, batch_size; /* in floats */
    double work;
    bool sgd_only;
    bool divisible; /* whether other threads can help with a step */
};

/* covey_plan_create. Tests of the other kernels deny a small plan its resident one. */
covey_status plan_create(covey_plan **plan, const covey_graph *graph, covey_plan_options options,
                         bool may_reside);
