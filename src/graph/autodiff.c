/* Reverse-mode differentiation. Node ids are in topological order, so one backward sweep has
 * every use of a value summed before it reaches the value. */
#include "graph/ops.h"
#include "graph/schedule.h"

void differentiate(covey_value *state_gradients, covey_graph *graph, covey_value loss)
{
    covey_value *gradients = graph_allocate(graph, (size_t)loss + 1, sizeof *gradients);
    if (!gradients)
        return;
    gradients[loss] = covey_reshape(graph, NUMBER(1), *shape_of(graph, loss));
    for (covey_value id = loss; id > 0; id--) {
        const node *n = node_of(graph, id);
        if (!gradients[id] || !n->needs_gradient)
            continue;
        if (n->op->kind == KIND_STATE) {
            state_gradients[n->attr.index] = gradients[id];
            continue;
        }
        covey_value *passed = graph_allocate(graph, (size_t)n->input_count, sizeof *passed);
        if (!passed)
            return;
        n->op->gradient(passed, graph, n, gradients[id]);
        for (int i = 0; i < n->input_count; i++) {
            covey_value *sum = &gradients[n->inputs[i]];
            if (passed[i])
                *sum = *sum ? ADD(*sum, passed[i]) : passed[i];
        }
    }
}
