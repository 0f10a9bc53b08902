#include "graph/relisting.h"

#include "graph/ops.h"

bool begin_relisting(relisting *r, covey_graph *graph)
{
    *r = (relisting){graph->nodes, graph->count,
                     graph_allocate(graph, (size_t)graph->count, sizeof *r->new_ids)};
    node **nodes = graph_allocate(graph, (size_t)graph->capacity, sizeof(node *));
    if (!nodes || !r->new_ids)
        return false;
    nodes[0] = r->old[0];
    graph->nodes = nodes;
    graph->count = 1;
    graph->made_by_rules = (value_table){0};
    return true;
}

void rename_operands(const relisting *r, node *n)
{
    for (int i = 0; i < n->input_count; i++)
        n->inputs[i] = r->new_ids[n->inputs[i]];
}

void end_relisting(const relisting *r, covey_value *values, int count)
{
    for (covey_value id = 1; id < r->old_count; id++) {
        node *n = r->old[id];
        n->gradient = r->new_ids[n->gradient];
        if (n->op == &op_check)
            n->attr.bounds.result = r->new_ids[n->attr.bounds.result];
        else if (n->op == &op_assigned)
            n->attr.state = r->new_ids[n->attr.state];
    }
    for (int i = 0; i < count; i++)
        values[i] = r->new_ids[values[i]];
}

/* NOLINTNEXTLINE(misc-no-recursion): only through the few nodes that are out of order. */
static void list_after_operands(const relisting *r, covey_graph *graph, covey_value id)
{
    if (!id || r->new_ids[id] || graph->status != COVEY_OK)
        return;
    node *n = r->old[id];
    for (int i = 0; i < n->input_count; i++)
        list_after_operands(r, graph, n->inputs[i]);
    rename_operands(r, n);
    r->new_ids[id] = graph_append(graph, n);
}

void restore_order(covey_graph *graph, covey_value *values, int count)
{
    relisting r;
    if (!begin_relisting(&r, graph))
        return;
    for (covey_value id = 1; id < r.old_count; id++)
        list_after_operands(&r, graph, id);
    end_relisting(&r, values, count);
}
