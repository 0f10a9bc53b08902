#include "gpu/schedule/updates.h"

#include "gpu/schedule/patches.h"
#include "graph/ops.h"

#include <string.h>

/* The state whose gradient n is, if it is no other result; or -1. */
static int state_with_gradient(const schedule *s, const node *n)
{
    const int states = s->graph->state_count, first = s->result_count - 2 * states;
    int uses = 0, state = -1;
    for (int i = 0; i < s->result_count; i++) {
        const node *result = node_of(s->graph, s->results[i]);
        uses += result->place.storage == n->id;
        if (result->place.storage == n->id && i >= first && i < first + states &&
            shape_size(&result->shape) == shape_size(&n->shape))
            state = i - first;
    }
    return uses == 1 ? state : -1;
}

/* Whether the group reads the state, or can fail the step. */
static bool precedes_update(const schedule *s, const group *g, int state)
{
    for (int at = 0; at < g->count; at++) {
        const node *n = node_of(s->graph, g->nodes[at]);
        for (int i = 0; i < n->input_count; i++) {
            const node *x = node_of(s->graph, input_of(s->graph, n, i)->place.storage);
            if (n->op == &op_check ||
                (x->id && x->op->kind == KIND_STATE && x->attr.index == state))
                return true;
        }
    }
    return false;
}

static bool reads_value(const schedule *s, const group *g, covey_value storage)
{
    for (int at = 0; at < g->count; at++) {
        const node *n = node_of(s->graph, g->nodes[at]);
        for (int i = 0; i < n->input_count; i++)
            if (input_of(s->graph, n, i)->place.storage == storage)
                return true;
    }
    return false;
}

int state_to_update(const covey_plan *plan, const group *g, const node *n)
{
    const schedule *s = &plan->schedule;
    const int state = state_with_gradient(s, n);
    /* The part of a plan that members share has the whole's results, but updates nothing. */
    if (state < 0 || !plan->states[state].gradient)
        return -1;
    for (; g < s->groups + s->group_count; g++)
        if (reads_value(s, g, n->id) || precedes_update(s, g, state))
            return -1;
    return state;
}

/* Where the group must run in order to update `state`; where it is, if it cannot. */
static int place_to_update(const schedule *s, int number, int state)
{
    const group *g = &s->groups[number];
    int place = s->group_count - 1;
    while (place > number && !precedes_update(s, &s->groups[place], state))
        place--;
    for (int between = number + 1; between <= place; between++)
        for (int at = 0; at < g->count; at++)
            if (reads_value(s, &s->groups[between], g->nodes[at]))
                return number;
    return place;
}

void defer_gradients(schedule *s)
{
    /* A gradient that is far from its place would keep its operands in memory all that while. */
    enum { REACH = 16 };
    for (int number = s->group_count - 1; number >= 0; number--) {
        const group g = s->groups[number];
        const op *head = node_of(s->graph, g.nodes[0])->op;
        const bool multiplies =
            head == &op_matmul || head == &op_conv_weight_gradient || head == &op_add_splits;
        int state = -1;
        for (int at = 0; multiplies && at < g.count && state < 0; at++) {
            const node *n = node_of(s->graph, g.nodes[at]);
            state = n->op->kind == KIND_REDUCTION ? -1 : state_with_gradient(s, n);
        }
        const int place = state < 0 ? number : place_to_update(s, number, state);
        if (place > number + REACH)
            continue;
        memmove(s->groups + number, s->groups + number + 1, sizeof g * (size_t)(place - number));
        s->groups[place] = g;
    }
}
