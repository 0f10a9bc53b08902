/* Runs the compiler's passes, and keeps what a step needs of their results. */
#include "plan/plan.h"

#include "base/arithmetic.h"
#include "graph/composite.h"
#include "graph/ops.h"
#include "plan/backend.h"
#include "plan/pieces.h"

enum { LINE = 16 }; /* floats in a cache line */

/* The schedule's results: the summed value, the outputs, then two per state. */
typedef struct result_list {
    covey_value *summed, *outputs, *gradients, *assigned;
} result_list;

int64_t multiply_adds(const covey_graph *graph, const node *n)
{
    const covey_shape *a = &input_of(graph, n, 0)->shape, *b = &input_of(graph, n, 1)->shape;
    if (n->op->composite && n->op->composite->multiply_adds)
        return n->op->composite->multiply_adds(graph, n);
    if (n->op == &op_matmul || n->op == &op_lane_matmul)
        return shape_size(&n->shape) * a->dims[a->rank - 1];
    if (n->op == &op_conv_weight_gradient)
        return shape_size(b) * (shape_size(&n->shape) / n->shape.dims[0]);
    if (n->op == &op_conv || n->op == &op_conv_input_gradient)
        return shape_size(n->op == &op_conv ? &n->shape : a) * (shape_size(b) / b->dims[0]);
    return 0;
}

static covey_value summed_value(const covey_plan_options *options)
{
    return options->loss ? options->loss : options->summed;
}

static void check_options(covey_graph *graph, const covey_plan_options *options)
{
    if (options->output_count < 0 || (options->output_count && !options->outputs)) {
        graph_fail(graph, "plan: outputs is NULL or output_count is negative");
        return;
    }
    graph_accepts(graph, "plan outputs", options->outputs, options->output_count);
    if (options->checks_only && (options->loss || options->summed || options->output_count))
        graph_fail(graph, "plan: checks_only takes no loss or outputs");
    if (options->padded_rows < 0)
        graph_fail(graph, "plan: padded_rows is negative");
    if (options->loss && options->summed)
        graph_fail(graph, "plan: takes a loss or a summed value, not both");
    covey_value summed = summed_value(options);
    if (summed && graph_accepts(graph, "plan loss", &summed, 1) &&
        shape_size(shape_of(graph, summed)) != 1)
        graph_fail(graph, "plan: the %s must be one number, not %s",
                   options->loss ? "loss" : "summed value", SHOW(shape_of(graph, summed)));
}

static void minimise(covey_graph *graph, covey_value loss)
{
    covey_value *parameters = graph_allocate(graph, 2 * (size_t)graph->state_count, sizeof loss);
    if (!parameters)
        return;
    covey_value *gradients = parameters + graph->state_count;
    int count = 0;
    for (covey_value id = 1; id < graph->count; id++)
        if (node_of(graph, id)->is_parameter)
            parameters[count++] = id;
    covey_gradients(
        graph, gradients,
        (covey_gradient_options){.of = &loss, .count = 1, .wrt = parameters, .wrt_count = count});
    bool trains = false;
    for (int i = 0; i < count; i++)
        trains |= gradients[i] && covey_update(graph, parameters[i], gradients[i]);
    if (!trains)
        graph_fail(graph, "plan: the loss depends on no parameter");
}

static result_list divide_results(covey_value *results, int output_count, int state_count)
{
    covey_value *gradients = results + 1 + output_count;
    return (result_list){results, results + 1, gradients, gradients + state_count};
}

static bool list_results(schedule *s, const covey_plan_options *options)
{
    covey_graph *graph = s->graph;
    s->result_count = 1 + options->output_count + 2 * graph->state_count;
    s->results = graph_allocate(graph, (size_t)s->result_count, sizeof *s->results);
    s->is_written = graph_allocate(graph, (size_t)graph->state_count, sizeof *s->is_written);
    if (!s->results || !s->is_written)
        return false;
    const result_list list = divide_results(s->results, options->output_count, graph->state_count);
    covey_value summed = summed_value(options);
    *list.summed = summed ? cast(graph, summed, COVEY_FLOAT32) : COVEY_NONE;
    for (int i = 0; i < options->output_count; i++)
        list.outputs[i] = options->outputs[i];
    for (covey_value id = 1; id < graph->count; id++) {
        node *n = node_of(graph, id);
        if (n->op->kind == KIND_STATE && !options->checks_only) {
            list.gradients[n->attr.index] = n->gradient;
            list.assigned[n->attr.index] = n->assigned;
            s->is_written[n->attr.index] = n->gradient || n->assigned;
        }
        /* The nodes that the passes add must read the value that their forward node read. */
        n->assigned = COVEY_NONE;
    }
    return graph->status == COVEY_OK;
}

static const node *optional_node(const covey_graph *graph, covey_value value)
{
    return value ? node_of(graph, value) : NULL;
}

static void record_node(covey_plan *plan, const result_list *list, const node *n)
{
    const covey_graph *graph = plan->graph;
    if (n->op->kind == KIND_STATE) {
        int i = n->attr.index;
        plan->states[i] = (plan_state){n, optional_node(graph, list->gradients[i]),
                                       optional_node(graph, list->assigned[i]), floats_in(n)};
        plan->has_updates |= plan->states[i].gradient != NULL;
    } else if (n->op->kind == KIND_SETTING) {
        plan->settings[n->attr.index] = n->id;
    } else if (n->op->kind == KIND_INPUT) {
        bool used = n->place.storage == n->id;
        plan->inputs[n->attr.index] = (plan_input){n, used, plan->batch_size};
        plan->batch_size += used ? round_up(floats_in(n), LINE) : 0;
    }
}

static void record(covey_plan *plan, const result_list *list)
{
    covey_graph *graph = plan->graph;
    plan->states = graph_allocate(graph, (size_t)graph->state_count, sizeof *plan->states);
    plan->inputs = graph_allocate(graph, (size_t)graph->input_count, sizeof *plan->inputs);
    plan->outputs = graph_allocate(graph, (size_t)plan->output_count, sizeof(node *));
    plan->settings = graph_allocate(graph, (size_t)graph->setting_count, sizeof *plan->settings);
    if (!plan->states || !plan->inputs || !plan->settings || !plan->outputs)
        return;
    for (covey_value id = 1; id < graph->count; id++)
        record_node(plan, list, node_of(graph, id));
    plan->summed = optional_node(graph, *list->summed);
    for (int i = 0; i < plan->output_count; i++)
        plan->outputs[i] = node_of(graph, list->outputs[i]);
}

void compile_schedule(covey_plan *plan, bool has_results)
{
    covey_graph *graph = plan->graph;
    const schedule *s = &plan->schedule;
    covey_value *results =
        has_results ? s->results : graph_allocate(graph, (size_t)s->result_count, sizeof *results);
    if (!results)
        return;
    const result_list list = divide_results(results, plan->output_count, graph->state_count);
    record(plan, &list);
    if (graph->status == COVEY_OK)
        plan->backend->compile(plan);
}

/* A failure is left in the graph's status. */
static covey_plan *compile(covey_graph *graph, const covey_plan_options *options, const backend *b,
                           const target *t)
{
    check_options(graph, options);
    if (options->loss)
        minimise(graph, options->loss);
    covey_plan *plan = graph_allocate(graph, 1, sizeof *plan);
    if (!plan || graph->status != COVEY_OK)
        return NULL;
    *plan = (covey_plan){.graph = graph,
                         .schedule = {.graph = graph,
                                      .target = *t,
                                      .checks_only = options->checks_only,
                                      .sgd_only = options->sgd_only,
                                      .allows_tf32 = options->allows_tf32,
                                      .padded_rows = options->padded_rows},
                         .output_count = options->output_count,
                         .has_host_outputs = options->has_host_outputs,
                         .backend = b};
    if (!list_results(&plan->schedule, options))
        return NULL;
    simplify(&plan->schedule);
    if (graph->status == COVEY_OK)
        choose_layouts(&plan->schedule);
    if (graph->status == COVEY_OK)
        (t->fuse ? t->fuse : fuse)(&plan->schedule);
    if (graph->status == COVEY_OK)
        compile_schedule(plan, true);
    if (graph->status == COVEY_OK && !plan->is_resident)
        plan->pieces = list_pieces(plan);
    return plan;
}

covey_status plan_create(covey_plan **plan, const covey_graph *graph, covey_plan_options options,
                         const backend *b, const target *t)
{
    covey_graph *clone = NULL;
    covey_status status = covey_graph_status(graph);
    if (status == COVEY_OK)
        status = graph_clone(&clone, graph);
    if (status == COVEY_OK) {
        *plan = compile(clone, &options, b, t);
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
    if (!plan)
        return;
    destroy_parts(plan);
    covey_graph_destroy(plan->graph);
}

covey_plan_info covey_plan_describe(const covey_plan *plan)
{
    return plan->info;
}

bool covey_plan_trains(const covey_plan *plan, int state)
{
    return state >= 0 && state < plan->graph->state_count && plan->states[state].gradient;
}
