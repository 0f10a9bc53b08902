#include "graph/ops/row_mask.h"

#include "graph/ops.h"

covey_value keep_rows(covey_graph *graph, covey_value x, real_rows kept, float filling)
{
    const node *n = node_of(graph, x);
    const int64_t size = n->shape.dims[kept.axis];
    float *is_real = graph_allocate(graph, (size_t)size, sizeof *is_real);
    if (!is_real)
        return COVEY_NONE;
    for (int64_t i = 0; i < size; i++)
        is_real[i] = i / kept.inner % kept.padded_rows < kept.rows ? 1 : 0;
    const covey_value mask =
        constant_of(graph, shape_along(n->shape.rank, kept.axis, size), is_real);
    const covey_value masked = WHERE(mask, x, cast(graph, NUMBER(filling), n->dtype));
    node_of(graph, masked)->is_gradient = masked && n->is_gradient;
    return masked;
}

const op op_data = {.name = "constant", .kind = KIND_CONSTANT};

covey_value as_data(covey_graph *graph, covey_value constant)
{
    const node *n = node_of(graph, constant);
    return graph_add_typed(graph, &op_data, &n->shape, n->dtype, n->attr, NULL, 0);
}
