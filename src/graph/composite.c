#include "graph/composite.h"

#include "graph/ops.h"
#include "graph/relisting.h"

/* Autodiff passes through it itself. */
const op op_result = {.name = "result", .kind = KIND_KERNEL};

static void expand(covey_value *results, covey_graph *graph, const op *operation, expansion *how,
                   const covey_shape *shapes, const attributes *attr, const covey_value *operands)
{
    how(results, graph, attr, operands);
    for (int i = 0; i < operation->composite->result_count; i++)
        if (!results[i])
            results[i] = covey_expand(graph, NUMBER(0), shapes[i]);
}

void add_composite(covey_value *results, covey_graph *graph, const op *operation,
                   const covey_shape *shapes, attributes attr, const covey_value *operands,
                   int count)
{
    const int result_count = operation->composite->result_count;
    bool has_wide = false;
    for (int i = 0; i < result_count; i++)
        results[i] = COVEY_NONE;
    for (int i = 0; i < count; i++)
        has_wide |= is_wide(node_of(graph, operands[i]));
    if (has_wide) {
        expand(results, graph, operation, operation->composite->expand, shapes, &attr, operands);
        return;
    }
    const covey_value id = graph_add(graph, operation, &shapes[0], attr, operands, count);
    /* If a gradient rule's node is merged with an earlier one, so are its results. */
    for (int i = 0; i < result_count; i++)
        results[i] = graph_add(graph, &op_result, &shapes[i], (attributes){.index = i}, &id, 1);
}

/* `old` lists the op's node and then its results, which become other names for the expansion's. */
static void append_expansion(covey_graph *graph, node *const *old, expansion *how,
                             covey_value *new_ids)
{
    const node *n = old[0];
    const int result_count = n->op->composite->result_count;
    covey_value results[MAX_RESULTS] = {0};
    covey_shape shapes[MAX_RESULTS] = {{0}};
    for (int i = 0; i < result_count; i++)
        shapes[i] = old[1 + i]->shape;
    graph->first_gradient = n->is_gradient ? graph->count : COVEY_NONE;
    expand(results, graph, n->op, how, shapes, &n->attr, n->inputs);
    graph->first_gradient = COVEY_NONE;
    for (int i = 0; i < result_count && graph->status == COVEY_OK; i++) {
        node_of(graph, past_aliases(graph, results[i]))->is_new_state |= old[1 + i]->is_new_state;
        new_ids[result_of(n, i)] = results[i];
    }
}

/* Lists the nodes anew, so that each expansion stands where its op stood. */
static void expand_once(covey_graph *graph, covey_value *values, int count,
                        expansion_choice *choose, const void *context)
{
    relisting r;
    if (!begin_relisting(&r, graph))
        return;
    for (covey_value id = 1; id < r.old_count && graph->status == COVEY_OK; id++) {
        node *n = r.old[id];
        rename_operands(&r, n);
        expansion *how = n->op->composite ? choose(context, n) : NULL;
        if (how)
            append_expansion(graph, &r.old[id], how, r.new_ids);
        else if (n->op != &op_result || n->inputs[0])
            r.new_ids[id] = graph_append(graph, n);
    }
    end_relisting(&r, values, count);
}

static bool has_any_to_expand(const covey_graph *graph, expansion_choice *choose,
                              const void *context)
{
    for (covey_value id = 1; id < graph->count; id++)
        if (node_of(graph, id)->op->composite && choose(context, node_of(graph, id)))
            return true;
    return false;
}

void expand_composites(covey_graph *graph, covey_value *values, int count, expansion_choice *choose,
                       const void *context)
{
    /* An expansion may use other composite ops. */
    while (graph->status == COVEY_OK && has_any_to_expand(graph, choose, context))
        expand_once(graph, values, count, choose, context);
}
