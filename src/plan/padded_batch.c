#include "plan/padded_batch.h"

#include "base/arithmetic.h"
#include "graph/ops.h"
#include "graph/ops/recurrent_scan.h"
#include "graph/ops/row_mask.h"
#include "graph/relisting.h"
#include "plan/spare_draws.h"

#include <string.h>

/* Those of the first input that has several. One row cannot be told from a broadcast. */
static int64_t rows_of_batch(const covey_graph *graph)
{
    for (covey_value id = 1; id < graph->count; id++)
        if (node_of(graph, id)->op->kind == KIND_INPUT && shape_of(graph, id)->dims[0] > 1)
            return shape_of(graph, id)->dims[0];
    return 0;
}

/* A padded input is known by its size, and an output's real rows must be one slice. */
static bool fits_the_ends(const schedule *s, const padded_graph *p)
{
    for (covey_value id = 1; id < p->count; id++)
        if (node_of(s->graph, id)->op->kind == KIND_INPUT && !has_rows(p->axes, id) &&
            shape_of(s->graph, id)->dims[0] == p->padded_rows)
            return false;
    for (int i = 0; i < s->result_count; i++) {
        const batch_axis at = p->axes[s->results[i]];
        const bool is_output = i < s->result_count - 2 * s->graph->state_count;
        if (at.inner &&
            (!is_output || shape_of(s->graph, s->results[i])->dims[at.axis] != p->rows * at.inner))
            return false;
    }
    return true;
}

static bool can_pad(const schedule *s, const padded_graph *p)
{
    const covey_value *assigned = s->results + s->result_count - s->graph->state_count;
    const covey_value *gradients = assigned - s->graph->state_count;
    for (covey_value id = 1; id < p->count; id++) {
        const node *n = node_of(s->graph, id);
        if (n->is_parameter)
            p->is_fatal[gradients[n->attr.index]] = p->is_fatal[assigned[n->attr.index]] = true;
    }
    find_fatal_values(p);
    return fits_the_ends(s, p) && !draws_may_spoil_rows(p) && !may_recover_from_infinity(p);
}

/* Spare rows repeat the last real one, as they do in an input. Both count all the rows so far. */
static int64_t real_row(const padded_graph *p, int64_t row)
{
    return row / p->padded_rows * p->rows + min64(row % p->padded_rows, p->rows - 1);
}

static void pad_constant(const padded_graph *p, node *n)
{
    const batch_axis at = p->axes[n->id];
    int64_t run = at.inner * width_of(n->dtype);
    for (int axis = at.axis + 1; axis < n->shape.rank; axis++)
        run *= n->shape.dims[axis];
    const int64_t runs = floats_in(n) / run / p->rows * p->padded_rows;
    float *data = graph_allocate(p->graph, (size_t)(runs * run), sizeof *data);
    for (int64_t i = 0; i < runs && data; i++)
        memcpy(data + i * run, n->attr.data + real_row(p, i) * run, sizeof *data * (size_t)run);
    n->op = &op_data;
    n->attr.data = data;
}

static void pad_node(const padded_graph *p, node *n)
{
    const int axis = p->axes[n->id].axis;
    if (n->op->kind == KIND_CONSTANT)
        pad_constant(p, n);
    if (is_tape(p->graph, n))
        n->shape.dims[axis] = round_up(input_of(p->graph, n, 0)->shape.dims[axis], SCAN_TILE);
    else
        n->shape.dims[axis] = n->shape.dims[axis] / p->rows * p->padded_rows;
    if (!shape_is_valid(&n->shape))
        graph_fail(p->graph, "plan: padded_rows makes %s too large", n->op->name);
}

/* Gives the state its own shape again, and a value of the padded one to read instead. */
static covey_value gather_state(const padded_graph *p, node *n)
{
    covey_graph *graph = p->graph;
    const batch_axis at = p->axes[n->id];
    const covey_shape padded = n->shape;
    const int64_t size = padded.dims[at.axis];
    n->shape.dims[at.axis] = size / p->padded_rows * p->rows;
    float *entries = graph_allocate(graph, (size_t)size, sizeof *entries);
    if (!entries || !is_indexable(graph, &padded, at.axis))
        return COVEY_NONE;
    for (int64_t i = 0; i < size; i++)
        entries[i] = (float)(real_row(p, i / at.inner) * at.inner + i % at.inner);
    const covey_value indices =
        as_data(graph, constant_of(graph, shape_along(padded.rank, at.axis, size), entries));
    return graph_add(graph, &op_gather, &padded, (attributes){.axis = at.axis},
                     VALUES(n->id, indices));
}

/* A trace holds what a step makes without its batch, such as an arange of its rows, as states. */
static void read_states_padded(const padded_graph *p)
{
    const int readers = p->graph->count;
    covey_value *padded = graph_allocate(p->graph, (size_t)readers, sizeof *padded);
    for (covey_value id = 1; id < readers && padded; id++) {
        node *n = node_of(p->graph, id);
        if (n->op->kind == KIND_STATE && has_rows(p->axes, id))
            padded[id] = gather_state(p, n);
        for (int i = 0; i < n->input_count; i++)
            n->inputs[i] = padded[n->inputs[i]] ? padded[n->inputs[i]] : n->inputs[i];
    }
}

static bool may_be_count(const covey_graph *graph, const node *n)
{
    return n->op->kind == KIND_CONSTANT && shape_size(&n->shape) == 1 &&
           !is_number(graph, n->id, 0) && !is_number(graph, n->id, 1) &&
           !is_number(graph, n->id, -1);
}

/* A trace has the number of rows as plain constants. It uses them on single numbers and on sums
 * over the batch, where to read them from memory costs nothing. */
static void mark_counts(const padded_graph *p, const bool *sums)
{
    for (covey_value id = 1; id < p->count; id++) {
        node *n = node_of(p->graph, id);
        if (!p->needed[id] || n->op->kind != KIND_ELEMENTWISE ||
            !(sums[id] || shape_size(&n->shape) == 1))
            continue;
        for (int i = 0; i < n->input_count; i++)
            if (may_be_count(p->graph, input_of(p->graph, n, i)))
                n->inputs[i] = as_data(p->graph, n->inputs[i]);
    }
}

/* By node: whether it is a reduction over the batch, or follows from one and has no rows. */
static bool *find_sums(const padded_graph *p)
{
    bool *sums = graph_allocate(p->graph, (size_t)p->count, sizeof *sums);
    for (covey_value id = 1; id < p->count && sums; id++) {
        const node *n = node_of(p->graph, id);
        sums[id] = sums_rows(p, n) && (n->op->kind == KIND_REDUCTION || n->op->composite);
        for (int i = 0; i < n->input_count && !has_rows(p->axes, id); i++)
            sums[id] |= sums[n->inputs[i]];
    }
    return sums;
}

/* A full batch's are sliced too, so that the later passes see the same graph. */
static void slice_outputs(schedule *s, const padded_graph *p)
{
    for (covey_value *result = s->results; result < s->results + s->result_count; result++) {
        const batch_axis at = p->axes[*result];
        if (!at.inner)
            continue;
        const slicing real = {at.axis, 0, p->rows * at.inner, 1};
        covey_shape shape = *shape_of(s->graph, *result);
        shape.dims[at.axis] = real.count;
        *result = graph_add(s->graph, &op_slice, &shape, (attributes){.slice = real}, result, 1);
    }
}

void pad_batch(schedule *s, const bool *needed)
{
    covey_graph *graph = s->graph;
    batch_axis *axes = graph_allocate(graph, (size_t)graph->count, sizeof *axes);
    bool *is_fatal = graph_allocate(graph, (size_t)graph->count, sizeof *is_fatal);
    const padded_graph p = {.graph = graph,
                            .axes = axes,
                            .needed = needed,
                            .is_fatal = is_fatal,
                            .count = graph->count,
                            .rows = rows_of_batch(graph),
                            .padded_rows = s->padded_rows};
    if (!axes || !is_fatal || !p.rows || p.rows > p.padded_rows ||
        !find_batch_axes(axes, graph, needed, p.rows) || !can_pad(s, &p)) {
        s->padded_rows = 0;
        return;
    }
    s->real_rows = p.rows;
    for (covey_value id = 1; id < p.count && graph->status == COVEY_OK; id++)
        if (has_rows(axes, id))
            pad_node(&p, node_of(graph, id));
    const bool *sums = find_sums(&p);
    if (graph->status != COVEY_OK)
        return;
    mask_spare_rows(&p);
    mark_counts(&p, sums);
    slice_outputs(s, &p);
    read_states_padded(&p);
    restore_order(graph, s->results, s->result_count);
}
