#include "plan/spare_draws.h"

#include "graph/ops.h"
#include "graph/ops/attention.h"

typedef struct draw_notes {
    bool is_drawn;   /* it follows from draws for each row. One without rows is their statistic */
    bool is_mixed;   /* with the batch or the weights. A formula for noise alone is made finite */
    bool is_guarded; /* by an epsilon, or by a function that is never 0 */
} draw_notes;

static bool is_function(const node *n, int function)
{
    return n->op == &elementwise_ops[function];
}

static bool is_guarded(const padded_graph *p, const draw_notes *notes, const node *n)
{
    if (is_function(n, COVEY_EXP) || is_function(n, COVEY_SIGMOID) ||
        is_function(n, COVEY_SOFTPLUS))
        return true;
    const bool shifts =
        is_function(n, COVEY_ADD) || is_function(n, COVEY_SUB) || is_function(n, COVEY_MAXIMUM);
    const op_kind kind = n->op->kind;
    bool are_all = kind == KIND_VIEW || kind == KIND_REDUCTION || shifts ||
                   is_function(n, COVEY_MUL) || is_function(n, COVEY_DIV) ||
                   is_function(n, COVEY_SQRT) || is_function(n, COVEY_POW) ||
                   is_function(n, COVEY_MINIMUM) || is_function(n, FUNCTION_CAST) ||
                   is_function(n, COVEY_BFLOAT16);
    for (int i = 0; i < n->input_count; i++) {
        const covey_value x = n->inputs[i];
        const bool is_offset = shifts || (is_function(n, FUNCTION_MUL_ADD) && i == 2);
        if (is_offset && shape_size(shape_of(p->graph, x)) == 1)
            return true;
        are_all &= notes[x].is_guarded || !has_rows(p->axes, x);
    }
    return are_all;
}

/* Whether n, or its gradient, is not finite where operand i is 0. */
static bool is_singular(const node *n, int i)
{
    if (is_function(n, COVEY_LOG) || is_function(n, COVEY_SQRT) || is_function(n, COVEY_POW))
        return i == 0;
    return i == 1 && (is_function(n, COVEY_DIV) || is_function(n, COVEY_FMOD) ||
                      is_function(n, COVEY_REMAINDER) || is_function(n, COVEY_FLOOR_DIVIDE));
}

bool draws_may_spoil_rows(const padded_graph *p)
{
    draw_notes *notes = graph_allocate(p->graph, (size_t)p->count, sizeof *notes);
    for (covey_value id = 1; id < p->count && notes; id++) {
        const node *n = node_of(p->graph, id);
        if (!p->needed[id] || n->is_gradient)
            continue;
        const bool draws =
            n->op == &op_uniform || (n->op == &op_attention && n->inputs[ATTENTION_DRAW]);
        const bool is_by_row = has_rows(p->axes, id);
        notes[id] = (draw_notes){draws && is_by_row, n->op->kind == KIND_INPUT || n->is_parameter,
                                 is_by_row && is_guarded(p, notes, n)};
        for (int i = 0; i < n->input_count; i++) {
            const draw_notes x = notes[n->inputs[i]];
            const bool is_statistic = !has_rows(p->axes, n->inputs[i]);
            if (is_by_row && x.is_drawn &&
                (is_statistic || (is_singular(n, i) && x.is_mixed && !x.is_guarded)))
                return true;
            notes[id].is_drawn |= x.is_drawn;
            notes[id].is_mixed |= x.is_mixed;
        }
    }
    return false;
}
