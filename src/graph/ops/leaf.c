/* Values that come from outside the graph. */
#include "graph/ops.h"

static const op op_input = {.name = "input", .kind = KIND_INPUT};
static const op op_state = {.name = "state", .kind = KIND_STATE};
static const op op_constant = {.name = "constant", .kind = KIND_CONSTANT};

covey_value covey_input(covey_graph *graph, covey_shape shape)
{
    if (shape.rank == 0)
        return graph_fail(graph, "input: needs a first axis, for the rows of a batch");
    return graph_add(graph, &op_input, &shape, (attributes){.index = graph->input_count++}, NULL,
                     0);
}

covey_value covey_buffer(covey_graph *graph, covey_shape shape)
{
    return graph_add(graph, &op_state, &shape, (attributes){.index = graph->state_count++}, NULL,
                     0);
}

covey_value covey_parameter(covey_graph *graph, covey_shape shape)
{
    covey_value value = covey_buffer(graph, shape);
    if (value)
        node_of(graph, value)->needs_gradient = true;
    return value;
}

covey_value covey_constant(covey_graph *graph, float number)
{
    float *data = graph_allocate(graph, 1, sizeof *data);
    if (!data)
        return COVEY_NONE;
    *data = number;
    return graph_add(graph, &op_constant, &(covey_shape){0}, (attributes){.data = data}, NULL, 0);
}

bool is_indexable(covey_graph *graph, const covey_shape *shape, int axis)
{
    if (shape->dims[axis] > 1 << 24)
        graph_fail(graph, "axis %d of %s is too long to index in float32", axis, SHOW(shape));
    return graph->status == COVEY_OK;
}

covey_value constant_of(covey_graph *graph, covey_shape shape, const float *data)
{
    return graph_add(graph, &op_constant, &shape, (attributes){.data = data}, NULL, 0);
}

covey_value positions(covey_graph *graph, const covey_shape *shape, int axis)
{
    int64_t count = shape->dims[axis];
    if (!is_indexable(graph, shape, axis))
        return COVEY_NONE;
    float *data = graph_allocate(graph, (size_t)count, sizeof *data);
    if (!data)
        return COVEY_NONE;
    for (int64_t i = 0; i < count; i++)
        data[i] = (float)i;
    return constant_of(graph, shape_along(shape->rank, axis, count), data);
}

bool is_number(const covey_graph *graph, covey_value value, float number)
{
    const node *n = node_of(graph, value);
    return n->op == &op_constant && n->shape.rank == 0 && *n->attr.data == number;
}

bool is_weight(const covey_graph *graph, const node *n)
{
    while (n->op->kind == KIND_VIEW || n->op == &op_cat)
        n = input_of(graph, n, 0);
    return n->op == &op_state;
}
