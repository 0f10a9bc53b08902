/* Expands the composite ops that have no kernel, takes the aliases out of a graph, decides which of
 * its checks a step makes, and merges what it would compute twice. The public builders cannot
 * merge: a gradient for one of two equal values counts only that one's uses. */
#include "graph/composite.h"
#include "graph/ops.h"
#include "graph/ops/norm.h"
#include "plan/padded_batch.h"

static void skip_aliases(schedule *s)
{
    /* An alias's own operand comes first, so no chain is walked twice. */
    for (covey_value id = 1; id < s->graph->count; id++) {
        node *n = node_of(s->graph, id);
        for (int i = 0; i < n->input_count; i++)
            n->inputs[i] = past_aliases(s->graph, n->inputs[i]);
    }
    for (int i = 0; i < s->result_count; i++)
        s->results[i] = past_aliases(s->graph, s->results[i]);
}

/* Tanh's slope is a node so that higher derivatives sum their terms there. It is cheaper to compute
 * with each product than to store. */
static void inline_slopes(covey_graph *graph)
{
    for (covey_value id = 1; id < graph->count; id++) {
        node *n = node_of(graph, id);
        const node *slope = input_of(graph, n, 1);
        if (n->op == &elementwise_ops[COVEY_MUL] &&
            slope->op == &elementwise_ops[FUNCTION_TANH_SLOPE]) {
            n->op = &elementwise_ops[n->attr.function = FUNCTION_TANH_GATE];
            n->inputs[1] = slope->inputs[0];
        }
    }
}

static bool must_check(const schedule *s, const bounds *allowed, const bool *needed)
{
    if (allowed->is_branch)
        return true;
    return s->checks_only ? !allowed->of_model : needed[past_aliases(s->graph, allowed->result)];
}

/* What a check reads may need checks of its own, so this goes on until it finds no more. */
static void find_needed(bool *needed, schedule *s)
{
    const covey_graph *graph = s->graph;
    for (int i = 0; i < s->result_count; i++)
        needed[s->results[i]] = true;
    for (bool has_grown = true; has_grown;) {
        for (covey_value id = graph->count - 1; id > 0; id--)
            for (int i = 0; needed[id] && i < node_of(graph, id)->input_count; i++)
                needed[node_of(graph, id)->inputs[i]] = true;
        has_grown = false;
        for (covey_value id = 1; id < graph->count; id++) {
            const node *n = node_of(graph, id);
            if (n->op == &op_check && !needed[id] && must_check(s, &n->attr.bounds, needed))
                has_grown = needed[id] = s->checks[id] = true;
        }
    }
}

static covey_value stand_in(const covey_graph *graph, const value_table *t, covey_value value)
{
    return node_of(graph, value)->is_recomputed ? value : t->firsts[value];
}

static void merge_equal_values(schedule *s, const bool *needed)
{
    covey_graph *graph = s->graph;
    value_table t = {.firsts = graph_allocate(graph, (size_t)graph->count, sizeof *t.firsts)};
    if (!t.firsts)
        return;
    for (covey_value id = 1; id < graph->count; id++) {
        node *n = node_of(graph, id);
        /* Of two equal composite ops, the second may need a result that the first does not. */
        if (!needed[n->op == &op_result ? n->inputs[0] : id])
            continue;
        for (int i = 0; i < n->input_count; i++)
            n->inputs[i] = stand_in(graph, &t, n->inputs[i]);
        t.firsts[id] = first_with_value(graph, &t, n);
        node *first = node_of(graph, t.firsts[id]);
        first->is_gradient &= n->is_gradient;
        first->is_new_state |= n->is_new_state;
        s->checks[id] &= first == n;
    }
    for (int i = 0; i < s->result_count; i++)
        s->results[i] = stand_in(graph, &t, s->results[i]);
}

static expansion *expansion_for(const void *context, const node *n)
{
    const schedule *s = context;
    if (!s->target.runs_composite(s, n))
        return n->op->composite->expand;
    return s->target.gpu ? n->op->composite->divide : NULL;
}

/* Whether the moments get a kernel depends on their size, so they wait for the padding. */
static expansion *expansion_before_padding(const void *context, const node *n)
{
    return n->op == &op_channel_moments ? NULL : expansion_for(context, n);
}

/* Gives by node whether it is needed; or NULL, after a failure. */
static bool *expand_and_prune(schedule *s, expansion_choice *choose)
{
    covey_graph *graph = s->graph;
    expand_composites(graph, s->results, s->result_count, choose, s);
    size_t count = (size_t)graph->count;
    bool *needed = graph_allocate(graph, count, sizeof *needed);
    s->checks = graph_allocate(graph, count, sizeof *s->checks);
    if (!needed || !s->checks || graph->status != COVEY_OK)
        return NULL;
    skip_aliases(s);
    if (!s->target.is_reference)
        inline_slopes(graph);
    find_needed(needed, s);
    return needed;
}

void simplify(schedule *s)
{
    const bool *needed = s->padded_rows ? expand_and_prune(s, expansion_before_padding) : NULL;
    if (needed)
        pad_batch(s, needed);
    needed = expand_and_prune(s, expansion_for);
    if (needed && !s->target.is_reference)
        merge_equal_values(s, needed);
}
