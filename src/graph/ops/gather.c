/* Reading through indices, and its gradient, which adds through them. */
#include "graph/ops.h"

indexing indexing_of(const covey_graph *graph, const node *n)
{
    bool adds = n->op == &op_gather_gradient;
    const node *operand = input_of(graph, n, 0), *table = adds ? n : operand;
    const node *picked = adds ? operand : n;
    indexing out = {.shape = picked->shape,
                    .picked = picked->place,
                    .table = broadcast_placement(table, &picked->shape),
                    .indices = broadcast_placement(input_of(graph, n, 1), &picked->shape),
                    .entry = table->place.strides[n->attr.axis],
                    .adds = adds};
    out.table.strides[n->attr.axis] = 0;
    return out;
}

static void gather_reference(const node *n, const call *c)
{
    indexing v = indexing_of(c->graph, n);
    if (v.adds)
        fill_elements(c, n, 0);
    int64_t at[COVEY_MAX_RANK] = {0};
    do {
        float *picked = element_in(c, &v.picked, at, v.shape.rank);
        float *entry = element_in(c, &v.table, at, v.shape.rank) +
                       (int64_t)*element_in(c, &v.indices, at, v.shape.rank) * v.entry;
        if (v.adds)
            *entry += *picked;
        else
            *picked = *entry;
    } while (index_next(at, &v.shape));
}

static void gather_gradient(covey_value *inputs, covey_graph *graph, const node *n, covey_value g)
{
    inputs[0] = graph_add(graph, &op_gather_gradient, &input_of(graph, n, 0)->shape, n->attr,
                          VALUES(g, n->inputs[1]));
}

const op op_gather = {.name = "gather",
                      .kind = KIND_KERNEL,
                      .layout = LAYOUT_WISH,
                      .gradient = gather_gradient,
                      .reference = gather_reference};

const op op_gather_gradient = {.name = "gather gradient",
                               .kind = KIND_KERNEL,
                               .layout = LAYOUT_WISH,
                               .reference = gather_reference};

covey_value covey_gather(covey_graph *graph, covey_value x, covey_value indices, int axis)
{
    if (!graph_accepts(graph, "gather", VALUES(x, indices)) || !has_axis(graph, "gather", x, axis))
        return COVEY_NONE;
    const covey_shape *table = shape_of(graph, x), *wanted = shape_of(graph, indices);
    covey_shape shape = *table;
    shape.dims[axis] = 1;
    if (wanted->rank != table->rank || !shape_broadcast(&shape, wanted))
        return graph_fail(graph, "gather: the indices %s do not fit %s", SHOW(wanted), SHOW(table));
    if (!is_indexable(graph, table, axis))
        return COVEY_NONE;
    indices = covey_detach(graph, indices);
    /* The check comes first, so that the kernels can trust their indices. */
    require_bounds(graph, indices,
                   (bounds){"index", (float)(table->dims[axis] - 1), .unit = "entries",
                            .result = graph->count + 1});
    return graph_add(graph, &op_gather, &shape, (attributes){.axis = axis}, VALUES(x, indices));
}
