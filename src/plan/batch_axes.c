/* As in an einsum, each op gives labels to the axes of its operands and results. Rows that lie
 * along one axis lie along all of its label. That spreads both ways, since a draw or a constant has
 * rows only because its reader has. */
#include "plan/batch_axes.h"

#include "graph/ops.h"
#include "graph/ops/attention.h"
#include "graph/ops/norm.h"
#include "graph/ops/recurrent_scan.h"

enum {
    RESULT = -1, /* in place of an operand's number */
    NO_ROWS = -1 /* the label of an axis whose entries the op tells apart, or mixes */
};

typedef struct finder {
    const covey_graph *graph;
    batch_axis *found;
    int64_t rows;
    bool has_grown, has_failed;
} finder;

bool is_tape(const covey_graph *graph, const node *n)
{
    return n->op == &op_result && input_of(graph, n, 0)->op == &op_scan &&
           n->attr.index == SCAN_TAPE;
}

bool picks_rows(const batch_axis *axes, const node *n)
{
    return n->op == &op_gather && has_rows(axes, n->inputs[0]) &&
           axes[n->inputs[0]].axis == n->attr.axis;
}

static int product_label(int rank, int i, int axis)
{
    const int rows = rank - 2, columns = rank - 1, depth = rank;
    if (i == 2)
        return columns;
    return (i == 0 && axis == columns) || (i == 1 && axis == rows) ? depth : axis;
}

/* Sequences and masks are [T, N, ...], and the cells' states [N, H]. */
static int scan_label(const node *n, int i, const node *x, int axis)
{
    const bool is_forward = n->op == &op_scan;
    if (is_forward ? i >= LAYER_INPUT_WEIGHT && i <= LAYER_PROJECTION : i == UNSCAN_WEIGHT)
        return NO_ROWS;
    const bool is_mask = is_forward ? i == LAYER_MASK : i == UNSCAN_MASK;
    return axis == (is_mask || x->shape.rank == 3) ? 0 : NO_ROWS;
}

static int all_but(int fixed, int axis)
{
    return axis == fixed ? NO_ROWS : axis;
}

static int only_first(bool is_sample, int axis)
{
    return is_sample && axis == 0 ? 0 : NO_ROWS;
}

/* For x, which is n's operand i or a result. */
static int label_of(const node *n, int i, const node *x, int axis)
{
    const op *o = n->op;
    if (o->kind == KIND_ELEMENTWISE || o->kind == KIND_REDUCTION || o == &op_expand)
        return n->shape.rank - x->shape.rank + axis;
    if (n->input_count == 0 || o == &op_check)
        return axis;
    if (o == &op_permute)
        return i == RESULT ? n->attr.axes[axis] : axis;
    if (o == &op_slice || o == &op_scatter)
        return all_but(n->attr.slice.axis, axis);
    if (o == &op_cat || o == &op_scatter_set || o == &op_scatter_max)
        return all_but(n->attr.axis, axis);
    if (o == &op_argsort)
        return all_but(n->attr.sort.axis, axis);
    if (o == &op_gather || o == &op_gather_gradient)
        return i == (o == &op_gather ? 0 : RESULT) ? all_but(n->attr.axis, axis) : axis;
    if (o == &op_matmul)
        return product_label(n->shape.rank, i, axis);
    if (o == &op_conv || o == &op_conv_input_gradient)
        return only_first(i == RESULT || i == 0, axis);
    if (o == &op_conv_weight_gradient || o == &op_channel_moments)
        return only_first(i != RESULT, axis);
    if (o == &op_scan || o == &op_scan_gradient)
        return scan_label(n, i, x, axis);
    return only_first(o->layout == LAYOUT_POOL || o == &op_attention || o == &op_attention_gradient,
                      axis);
}

static void set_rows(finder *f, const node *x, batch_axis at)
{
    batch_axis *own = &f->found[x->id];
    if (own->inner) {
        f->has_failed |= own->axis != at.axis || own->inner != at.inner;
    } else {
        *own = at;
        f->has_grown = true;
    }
}

/* The operands come first, then the node, and then a composite op's results. */
static int count_tensors(const node *n)
{
    return n->input_count + 1 + (n->op->composite ? n->op->composite->result_count : 0);
}

static const node *tensor_of(const covey_graph *graph, const node *n, int at)
{
    return at < n->input_count ? input_of(graph, n, at)
                               : node_of(graph, n->id + at - n->input_count);
}

static int label_at(const covey_graph *graph, const node *n, int at, int axis)
{
    return label_of(n, at < n->input_count ? at : RESULT, tensor_of(graph, n, at), axis);
}

static void spread_by_labels(finder *f, const node *n)
{
    const int count = count_tensors(n), unrelated = picks_rows(f->found, n);
    int first = unrelated;
    while (first < count && !has_rows(f->found, tensor_of(f->graph, n, first)->id))
        first++;
    if (first == count)
        return;
    const batch_axis known = f->found[tensor_of(f->graph, n, first)->id];
    const int label = label_at(f->graph, n, first, known.axis);
    f->has_failed |= label == NO_ROWS;
    for (int at = 0; at < count && !f->has_failed; at++) {
        const node *x = tensor_of(f->graph, n, at);
        bool has_label = false;
        for (int axis = 0; axis < x->shape.rank; axis++)
            if (x->shape.dims[axis] > 1 && label_at(f->graph, n, at, axis) == label) {
                set_rows(f, x, (batch_axis){axis, known.inner});
                has_label = true;
            }
        f->has_failed |= at >= unrelated && !has_label && has_rows(f->found, x->id);
    }
}

/* A reshape keeps the distance between rows. One axis must still hold them all. */
static void spread_by_size(finder *f, const node *from, const node *to)
{
    const batch_axis known = f->found[from->id];
    int64_t distance = known.inner, size = 1;
    for (int axis = known.axis + 1; axis < from->shape.rank; axis++)
        distance *= from->shape.dims[axis];
    for (int axis = to->shape.rank - 1; axis >= 0 && distance; size *= to->shape.dims[axis--])
        if (distance % size == 0 && to->shape.dims[axis] % (distance / size * f->rows) == 0) {
            set_rows(f, to, (batch_axis){axis, distance / size});
            return;
        }
    f->has_failed |= distance > 0;
}

static void spread(finder *f, const node *n)
{
    if (n->op == &op_reshape) {
        spread_by_size(f, input_of(f->graph, n, 0), n);
        spread_by_size(f, n, input_of(f->graph, n, 0));
    } else if (n->op != &op_result) {
        spread_by_labels(f, n);
    }
}

/* Whether more rows would change what n gives for the others. A draw depends on the element's
 * row-major index, and which of two writes to an entry lasts on their order. */
static bool minds_more_rows(const finder *f, const node *n)
{
    const node *x = input_of(f->graph, n, 0);
    const bool attends = n->op == &op_attention || n->op == &op_attention_gradient;
    if (n->op == &op_uniform || (attends && n->inputs[ATTENTION_DRAW]))
        return has_rows(f->found, n->id) && !is_outermost(f->found[n->id], &n->shape, f->rows);
    if (n->op == &op_channel_moments)
        return has_rows(f->found, x->id) && !is_outermost(f->found[x->id], &x->shape, f->rows);
    if (picks_rows(f->found, n))
        return x->shape.dims[n->attr.axis] != f->rows * f->found[x->id].inner;
    if (n->op == &op_scatter_set || n->op == &op_scatter_max)
        return has_rows(f->found, x->id) && !has_rows(f->found, n->id);
    return n->op->kind == KIND_INPUT && has_rows(f->found, n->id) && n->shape.dims[0] != f->rows;
}

bool find_batch_axes(batch_axis *found, const covey_graph *graph, const bool *needed, int64_t rows)
{
    finder f = {graph, found, rows, .has_grown = true};
    for (covey_value id = 1; id < graph->count; id++)
        if (node_of(graph, id)->op->kind == KIND_INPUT && shape_of(graph, id)->dims[0] == rows)
            found[id] = (batch_axis){0, 1};
    while (f.has_grown && !f.has_failed) {
        f.has_grown = false;
        for (covey_value id = 1; id < graph->count; id++)
            if (needed[id])
                spread(&f, node_of(graph, id));
        for (covey_value id = graph->count - 1; id > 0; id--)
            if (needed[id])
                spread(&f, node_of(graph, id));
    }
    for (covey_value id = 1; id < graph->count && !f.has_failed; id++)
        f.has_failed = needed[id] && minds_more_rows(&f, node_of(graph, id));
    return !f.has_failed;
}
