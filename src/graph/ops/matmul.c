#include "graph/ops.h"

static void matmul_reference(const node *n, const call *c)
{
    const node *a = input_of(c->graph, n, 0), *b = input_of(c->graph, n, 1);
    const node *bias = input_of(c->graph, n, 2);
    int row = n->shape.rank - 2, column = row + 1;
    int64_t index[COVEY_MAX_RANK] = {0};
    do {
        int64_t in_a[COVEY_MAX_RANK] = {index[0], index[1]};
        int64_t in_b[COVEY_MAX_RANK] = {index[0], index[1]};
        in_a[row] = index[row];
        in_b[column] = index[column];
        double sum = bias->id ? AT(c, bias, index[column]) : 0;
        for (int64_t k = 0; k < a->shape.dims[column]; k++) {
            in_a[column] = in_b[row] = k;
            sum += (double)*element(c, a, in_a) * *element(c, b, in_b);
        }
        *element(c, n, index) = (float)sum;
    } while (index_next(index, &n->shape));
}

static void matmul_gradient(covey_value *inputs, covey_graph *graph, const node *n, covey_value g)
{
    inputs[0] = covey_matmul(graph, g, transposed(graph, n->inputs[1]), COVEY_NONE);
    inputs[1] = covey_matmul(graph, transposed(graph, n->inputs[0]), g, COVEY_NONE);
    if (n->input_count == 3)
        inputs[2] = sum_to_shape(graph, g, &input_of(graph, n, 2)->shape);
}

const op op_matmul = {.name = "matmul",
                      .kind = KIND_KERNEL,
                      .layout = LAYOUT_MATMUL,
                      .has_epilogue = true,
                      .gradient = matmul_gradient,
                      .reference = matmul_reference};

const op op_lane_matmul = {.name = "matmul", .kind = KIND_KERNEL, .reference = matmul_reference};

covey_value covey_matmul(covey_graph *graph, covey_value a, covey_value b, covey_value bias)
{
    const covey_value operands[] = {a, b, bias};
    int count = bias ? 3 : 2;
    if (!graph_accepts(graph, "matmul", operands, count))
        return COVEY_NONE;
    const covey_shape *left = shape_of(graph, a), *right = shape_of(graph, b);
    int rank = left->rank;
    if (rank < 2 || rank > 4 || right->rank != rank ||
        left->dims[rank - 1] != right->dims[rank - 2] ||
        (rank > 2 && left->dims[0] != right->dims[0]) ||
        (rank > 3 && left->dims[1] != right->dims[1]))
        return graph_fail(graph, "matmul: %s cannot be multiplied by %s", SHOW(left), SHOW(right));
    covey_shape shape = *left;
    shape.dims[rank - 1] = right->dims[rank - 1];
    if (bias && !shape_equal(shape_of(graph, bias), &(covey_shape){1, {shape.dims[rank - 1]}}))
        return graph_fail(graph, "matmul: the bias %s does not fit the product %s",
                          SHOW(shape_of(graph, bias)), SHOW(&shape));
    return graph_add(graph, &op_matmul, &shape, NO_ATTRIBUTES, operands, count);
}

covey_value covey_linear(covey_graph *graph, covey_value x, covey_value weight, covey_value bias)
{
    if (!graph_accepts(graph, "linear", VALUES(x, weight)))
        return COVEY_NONE;
    const covey_shape *rows = shape_of(graph, x), *matrix = shape_of(graph, weight);
    if (rows->rank != 2 || matrix->rank != 2 || rows->dims[1] != matrix->dims[1])
        return graph_fail(graph, "linear: the weight %s does not fit the input %s", SHOW(matrix),
                          SHOW(rows));
    return covey_matmul(graph, x, transposed(graph, weight), bias);
}
