#include "plan/spare_rows.h"

#include "base/arithmetic.h"
#include "graph/ops.h"
#include "graph/ops/attention.h"
#include "graph/ops/norm.h"
#include "graph/ops/recurrent_scan.h"
#include "graph/ops/row_mask.h"

typedef struct row_notes {
    int depth;        /* the longest way to it from a leaf */
    bool needs_twins; /* some reader is not linear in it, so its spare rows must not be zeroed */
    bool is_wanted;   /* a product over the batch reads it, or something linear in it */
    bool is_zero;     /* in its spare rows */
    covey_value masked;
} row_notes;

typedef struct masking {
    const padded_graph *p;
    covey_graph *graph;
    row_notes *notes;
} masking;

/* Of two factors with rows, a gradient has the longer history. */
static int gradient_factor(const masking *m, const node *n)
{
    const covey_value a = n->inputs[0], b = n->inputs[1];
    if (!has_rows(m->p->axes, a) || !has_rows(m->p->axes, b))
        return has_rows(m->p->axes, b);
    return m->notes[b].depth > m->notes[a].depth;
}

static bool scales_first_operand(const node *n)
{
    static const bool scales[FUNCTION_COUNT] = {
        [COVEY_NEG] = true,           [COVEY_DIV] = true,         [COVEY_BFLOAT16] = true,
        [FUNCTION_COPY] = true,       [FUNCTION_CAST] = true,     [FUNCTION_GATE] = true,
        [FUNCTION_LEAKY_GATE] = true, [FUNCTION_TANH_GATE] = true};
    const op *o = n->op;
    if (o->kind == KIND_ELEMENTWISE)
        return scales[n->attr.function];
    if (o->kind == KIND_REDUCTION)
        return n->attr.function == COVEY_ADD;
    return o->kind == KIND_VIEW || o == &op_result || o == &op_scatter || o == &op_gather ||
           o == &op_gather_gradient || o == &op_conv_input_gradient ||
           (o == &op_conv && n->input_count == 2) ||
           (o->layout == LAYOUT_POOL && o != &op_max_pool);
}

static bool is_product(const op *o)
{
    return o == &op_matmul || o == &op_conv_weight_gradient || o == &elementwise_ops[COVEY_MUL] ||
           o == &elementwise_ops[FUNCTION_MUL_ADD];
}

static bool is_linear_in(const node *n, int i)
{
    const op *o = n->op;
    if (o == &op_cat || o == &elementwise_ops[COVEY_ADD] || o == &elementwise_ops[COVEY_SUB] ||
        is_product(o))
        return true;
    if (o == &elementwise_ops[FUNCTION_WHERE])
        return i > 0;
    if (o == &op_attention_gradient)
        return i == ATTENTION_OUTPUT_GRADIENT;
    if (o == &op_scan_gradient)
        return i >= UNSCAN_FROM_OUTPUTS && n->inputs[i];
    return i == 0 && scales_first_operand(n);
}

/* Whether operand i is a carrier. A row of n is zero if that row of all its carriers is. */
static bool is_carrier(const masking *m, const node *n, int i)
{
    if (is_product(n->op))
        return i == 2 || i == gradient_factor(m, n);
    return is_linear_in(n, i) && !picks_rows(m->p->axes, n);
}

static bool is_all_zeros(const covey_graph *graph, const node *n)
{
    while (n->op->kind == KIND_VIEW || n->op == &elementwise_ops[FUNCTION_CAST])
        n = input_of(graph, n, 0);
    return is_number(graph, n->id, 0);
}

/* Whether it has rows, and masks on its carriers would make the spare ones zero. */
static bool is_linear(const masking *m, const node *n)
{
    bool has_carrier = false;
    for (int i = 0; i < n->input_count; i++) {
        if (!is_carrier(m, n, i))
            continue;
        if (has_rows(m->p->axes, n->inputs[i]))
            has_carrier = true;
        else if (!is_all_zeros(m->graph, input_of(m->graph, n, i)))
            return false;
    }
    return has_carrier && has_rows(m->p->axes, n->id);
}

static bool multiplies_over_rows(const padded_graph *p, const node *n)
{
    return sums_rows(p, n) && (n->op == &op_matmul || n->op == &op_conv_weight_gradient ||
                               n->op == &op_gather_gradient);
}

static bool reduces_rows(const masking *m, const node *n)
{
    return sums_rows(m->p, n) && n->op->kind == KIND_REDUCTION;
}

void find_fatal_values(const padded_graph *p)
{
    /* By node: whether it follows from a sum of gradients over the batch. */
    bool *follows = graph_allocate(p->graph, (size_t)p->count, sizeof *follows);
    for (covey_value id = 1; id < p->count && follows; id++) {
        const node *n = node_of(p->graph, id);
        follows[id] = n->is_gradient && sums_rows(p, n);
        for (int i = 0; i < n->input_count; i++)
            follows[id] |= follows[n->inputs[i]];
    }
    for (covey_value id = p->count - 1; id > 0 && follows; id--) {
        const node *n = node_of(p->graph, id);
        const bool tests_it = n->op == &elementwise_ops[FUNCTION_WHERE] && follows[n->inputs[0]];
        for (int i = 0; i < n->input_count && p->is_fatal[id] && !tests_it; i++)
            p->is_fatal[n->inputs[i]] |= is_linear_in(n, i);
    }
}

bool may_recover_from_infinity(const padded_graph *p)
{
    for (covey_value id = 1; id < p->count; id++) {
        const node *n = node_of(p->graph, id);
        if (p->needed[id] && n->is_gradient && multiplies_over_rows(p, n) && !p->is_fatal[id])
            return true;
    }
    return false;
}

/* Whether its masks move on to its carriers. They stop at the forward pass, to stay few. */
static bool passes_masks_back(const masking *m, const node *n)
{
    const row_notes *own = &m->notes[n->id];
    return n->is_gradient && own->is_wanted && !own->needs_twins && is_linear(m, n);
}

static void tell_operands(const masking *m, const node *n)
{
    const bool wants_zeros = multiplies_over_rows(m->p, n) || passes_masks_back(m, n);
    const bool allows_zeros =
        wants_zeros || reduces_rows(m, n) || (!m->notes[n->id].needs_twins && is_linear(m, n));
    for (int i = 0; i < n->input_count; i++) {
        row_notes *x = &m->notes[n->inputs[i]];
        /* A condition only chooses between zeros. */
        const bool is_harmless = is_carrier(m, n, i) || n->op == &elementwise_ops[FUNCTION_WHERE];
        x->needs_twins |= !(allows_zeros && is_harmless);
        x->is_wanted |= wants_zeros && is_carrier(m, n, i);
    }
}

static covey_value masked(const masking *m, covey_value x, float filling)
{
    const batch_axis at = m->p->axes[x];
    return keep_rows(m->graph, x, (real_rows){at.axis, at.inner, m->p->rows, m->p->padded_rows},
                     filling);
}

static bool is_zero(const masking *m, covey_value x)
{
    return m->notes[x].is_zero || is_all_zeros(m->graph, node_of(m->graph, x));
}

static covey_value zeroed(const masking *m, covey_value x)
{
    if (is_zero(m, x))
        return x;
    if (!m->notes[x].masked)
        m->notes[x].masked = masked(m, x, 0);
    return m->notes[x].masked;
}

static void mask_operands(const masking *m, node *n)
{
    if (n->op == &op_channel_moments && has_rows(m->p->axes, n->inputs[0])) {
        n->attr.index = (int)(m->p->rows * m->p->axes[n->inputs[0]].inner);
        return;
    }
    if (reduces_rows(m, n) && n->attr.function != COVEY_ADD) {
        n->inputs[0] = masked(m, n->inputs[0], reduction_identity(n->attr.function));
        return;
    }
    /* Zeros that have met another factor are NaN where that was infinite. */
    const bool trusts_zeros = n->is_gradient && m->p->is_fatal[n->id];
    if (!trusts_zeros && (multiplies_over_rows(m->p, n) || reduces_rows(m, n))) {
        for (int i = 0; i < (is_product(n->op) ? 2 : 1); i++)
            if (has_rows(m->p->axes, n->inputs[i]))
                n->inputs[i] = masked(m, n->inputs[i], 0);
        return;
    }
    /* A composite op has no value to mask, so its result is zero only if the op made it so. */
    const bool must_be_zero = multiplies_over_rows(m->p, n) || reduces_rows(m, n) ||
                              (passes_masks_back(m, n) && n->op != &op_result);
    bool is_zero_already = is_linear(m, n);
    /* Which operands are carriers depends on the others, so none may change meanwhile. */
    covey_value *inputs = graph_allocate(m->graph, (size_t)n->input_count, sizeof *inputs);
    for (int i = 0; i < n->input_count && inputs; i++) {
        const covey_value x = n->inputs[i];
        const bool carries = is_carrier(m, n, i) && has_rows(m->p->axes, x);
        is_zero_already &= !carries || is_zero(m, x);
        inputs[i] = carries && must_be_zero ? zeroed(m, x) : x;
    }
    for (int i = 0; i < n->input_count && inputs; i++)
        n->inputs[i] = inputs[i];
    m->notes[n->id].is_zero = is_zero_already || (must_be_zero && has_rows(m->p->axes, n->id));
}

void mask_spare_rows(const padded_graph *p)
{
    covey_graph *graph = p->graph;
    const masking m = {p, graph, graph_allocate(graph, (size_t)p->count, sizeof *m.notes)};
    if (!m.notes)
        return;
    for (covey_value id = 1; id < p->count; id++) {
        const node *n = node_of(graph, id);
        for (int i = 0; i < n->input_count; i++)
            m.notes[id].depth = (int)max64(m.notes[id].depth, m.notes[n->inputs[i]].depth +
                                                                  (n->op->kind != KIND_VIEW));
    }
    for (covey_value id = p->count - 1; id > 0; id--)
        if (p->needed[id])
            tell_operands(&m, node_of(graph, id));
    for (covey_value id = 1; id < p->count && graph->status == COVEY_OK; id++)
        if (p->needed[id])
            mask_operands(&m, node_of(graph, id));
}
