/* Runs the compiler's passes, and keeps what a step needs of their results. */
#include "fleet/plan.h"

#include "gpu/program.h"

enum { LINE = 16 };

/* The schedule's results: the loss, the outputs, then two per state. */
typedef struct result_list {
    covey_value *loss, *outputs, *gradients, *assigned;
} result_list;

static void check_options(covey_graph *graph, const covey_plan_options *options)
{
    if (options->output_count < 0 || (options->output_count && !options->outputs)) {
        graph_fail(graph, "plan: outputs is NULL or output_count is negative");
        return;
    }
    graph_accepts(graph, "plan outputs", options->outputs, options->output_count);
    if (options->checks_only && (options->loss || options->output_count))
        graph_fail(graph, "plan: checks_only takes no loss or outputs");
    if (!options->loss || !graph_accepts(graph, "plan loss", &options->loss, 1))
        return;
    const node *loss = node_of(graph, options->loss);
    if (shape_size(&loss->shape) != 1)
        graph_fail(graph, "plan: the loss must be one number, not %s", SHOW(&loss->shape));
    if (!loss->needs_gradient)
        graph_fail(graph, "plan: the loss depends on no parameter");
}

static bool list_results(result_list *list, schedule *s, const covey_plan_options *options)
{
    covey_graph *graph = s->graph;
    s->result_count = 1 + options->output_count + 2 * graph->state_count;
    s->results = graph_allocate(graph, (size_t)s->result_count, sizeof *s->results);
    if (!s->results)
        return false;
    list->loss = s->results;
    list->outputs = list->loss + 1;
    list->gradients = list->outputs + options->output_count;
    list->assigned = list->gradients + graph->state_count;
    *list->loss = options->loss;
    for (int i = 0; i < options->output_count; i++)
        list->outputs[i] = options->outputs[i];
    for (covey_value id = 1; id < graph->count; id++) {
        node *n = node_of(graph, id);
        if (n->assigned && !options->checks_only)
            list->assigned[n->attr.index] = n->assigned;
        /* The nodes that the passes add must read the value that their forward node read. */
        n->assigned = COVEY_NONE;
    }
    if (options->loss)
        differentiate(list->gradients, graph, options->loss);
    return graph->status == COVEY_OK;
}

static const node *optional_node(const covey_graph *graph, covey_value value)
{
    return value ? node_of(graph, value) : NULL;
}

static void record_node(covey_plan *plan, const schedule *s, const result_list *list, const node *n)
{
    const covey_graph *graph = plan->graph;
    bool used = n->place.storage == n->id;
    if (n->op->kind == KIND_STATE) {
        int i = n->attr.index;
        plan->states[i] =
            (plan_state){n, optional_node(graph, list->gradients[i]),
                         optional_node(graph, list->assigned[i]), shape_size(&n->shape)};
    } else if (n->op->kind == KIND_INPUT) {
        plan->inputs[n->attr.index] = (plan_input){n, used, plan->batch_size};
        plan->batch_size += used ? round_up(shape_size(&n->shape), LINE) : 0;
    } else if (n->op->kind == KIND_CONSTANT && used) {
        plan->bindings[plan->binding_count++] = (plan_binding){n->id, n->attr.data, 0};
    } else if (s->offsets[n->id] >= 0) {
        plan->bindings[plan->binding_count++] = (plan_binding){n->id, NULL, s->offsets[n->id]};
    }
}

static void record(covey_plan *plan, const schedule *s, const result_list *list)
{
    covey_graph *graph = plan->graph;
    plan->states = graph_allocate(graph, (size_t)graph->state_count, sizeof *plan->states);
    plan->inputs = graph_allocate(graph, (size_t)graph->input_count, sizeof *plan->inputs);
    plan->bindings = graph_allocate(graph, (size_t)graph->count, sizeof *plan->bindings);
    plan->outputs = graph_allocate(graph, (size_t)plan->output_count, sizeof(node *));
    if (!plan->states || !plan->inputs || !plan->bindings || !plan->outputs)
        return;
    for (covey_value id = 1; id < graph->count; id++)
        record_node(plan, s, list, node_of(graph, id));
    plan->loss = optional_node(graph, *list->loss);
    for (int i = 0; i < plan->output_count; i++)
        plan->outputs[i] = node_of(graph, list->outputs[i]);
    plan->arena_size = s->arena_size;
    for (int i = 0; i < plan->pass_count; i++) {
        plan->work += plan->passes[i].work;
        plan->divisible |= plan->passes[i].parts > 1;
    }
}

static covey_plan *compile(covey_graph *graph, const cpu_kernels *kernels,
                           const covey_plan_options *options, bool may_reside)
{
    schedule s = {.graph = graph,
                  .plain = kernels->reference && !options->for_gpu,
                  .checks_only = options->checks_only,
                  .for_gpu = options->for_gpu,
                  .sgd_only = options->sgd_only,
                  .first_gradient = graph->count};
    lowering l = {.s = &s, .kernels = kernels};
    result_list list;
    check_options(graph, options);
    if (graph->status != COVEY_OK || !list_results(&list, &s, options))
        return NULL;
    choose_layouts(&s);
    if (graph->status == COVEY_OK)
        fuse(&s);
    if (graph->status == COVEY_OK && !s.for_gpu)
        lower(&l);
    if (graph->status == COVEY_OK)
        plan_memory(&s);
    covey_plan *plan = graph_allocate(graph, 1, sizeof *plan);
    if (!plan || graph->status != COVEY_OK)
        return NULL;
    *plan = (covey_plan){.graph = graph,
                         .kernels = kernels,
                         .passes = l.passes,
                         .pass_count = l.count,
                         .sgd_only = options->sgd_only,
                         .output_count = options->output_count};
    record(plan, &s, &list);
    if (graph->status == COVEY_OK && s.for_gpu)
        plan->gpu = gpu_compile(plan, &s, may_reside);
    return plan;
}

covey_status covey_plan_create(covey_plan **plan, const covey_graph *graph,
                               covey_plan_options options)
{
    return plan_create(plan, graph, options, true);
}

covey_status plan_create(covey_plan **plan, const covey_graph *graph, covey_plan_options options,
                         bool may_reside)
{
    const cpu_kernels *kernels = NULL;
    covey_graph *clone = NULL;
    *plan = NULL;
    covey_status status = covey_graph_status(graph);
    if (status == COVEY_OK)
        status = select_kernels(&kernels);
    if (status == COVEY_OK)
        status = graph_clone(&clone, graph);
    if (status == COVEY_OK) {
        *plan = compile(clone, kernels, &options, may_reside);
        status = covey_graph_status(clone);
    }
    if (status != COVEY_OK) {
        covey_graph_destroy(clone);
        *plan = NULL;
    }
    return status;
}

void covey_plan_destroy(covey_plan *plan)
{
    if (plan)
        covey_graph_destroy(plan->graph);
}

covey_plan_info covey_plan_describe(const covey_plan *plan)
{
    const gpu_program *gpu = plan->gpu;
    int64_t floats = (gpu ? gpu->arena_size : plan->arena_size) + plan->batch_size;
    covey_plan_info info = {plan->kernels->name, floats * (int64_t)sizeof(float),
                            .passes = plan->pass_count};
    if (!gpu)
        return info;
    for (int i = 0; i < gpu->launch_count; i++)
        info.passes += gpu->launches[i].blocks[0] > 0;
    info.kernels = gpu->is_resident ? "resident cuda" : "cuda";
    info.flops = gpu->flops;
    info.moved_bytes = gpu->moved_bytes;
    info.source = gpu->source;
    return info;
}

bool covey_plan_trains(const covey_plan *plan, int state)
{
    return state >= 0 && state < plan->graph->state_count && plan->states[state].gradient;
}
