#include "fleet/profile.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

double monotonic_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double covey_peak_flops(double seconds)
{
    enum { ROUNDS = 1 << 14 };
    double start = monotonic_seconds(), elapsed, done = 0;
    do
        done += supported_kernels()[0]->burn(ROUNDS);
    while ((elapsed = monotonic_seconds() - start) < seconds);
    return 2 * done / elapsed;
}

static int64_t multiply_adds(const covey_graph *graph, const node *n)
{
    const covey_shape *a = &input_of(graph, n, 0)->shape, *b = &input_of(graph, n, 1)->shape;
    if (n->op == &op_matmul || n->op == &op_lane_matmul)
        return shape_size(&n->shape) * a->dims[a->rank - 1];
    if (n->op == &op_conv_weight_gradient)
        return shape_size(b) * (shape_size(&n->shape) / n->shape.dims[0]);
    if (n->op == &op_conv || n->op == &op_conv_input_gradient)
        return shape_size(n->op == &op_conv ? &n->shape : a) * (shape_size(b) / b->dims[0]);
    return 0;
}

/* Such as "conv, relu [32, 6, 28, 28]". A product's depth follows its shape. */
static void name_entry(covey_profile_entry *entry, const covey_graph *graph, const pass *p)
{
    const group *g = p->source;
    enum { OPS_LENGTH = 48 };
    char ops[OPS_LENGTH + sizeof ", ..."] = "", *end = ops, depth[32] = "";
    for (int at = 0; at < g->count; at++) {
        const char *name = node_of(graph, g->nodes[at])->op->name;
        bool fits = (size_t)(end - ops) + strlen(name) + 2 <= OPS_LENGTH;
        end = stpcpy(stpcpy(end, at ? ", " : ""), fits ? name : "...");
        if (!fits)
            break;
    }
    const node *head = node_of(graph, g->nodes[0]);
    if (multiply_adds(graph, head))
        snprintf(depth, sizeof depth, " by %lld%s%s",
                 (long long)(multiply_adds(graph, head) / shape_size(&head->shape)),
                 p->method ? ", " : "", p->method ? p->method : "");
    snprintf(entry->name, sizeof entry->name, "%.53s %.40s%s", ops, SHOW(loop_shape(graph, head)),
             depth);
}

void open_profile(const covey_task *task)
{
    const covey_plan *plan = task->plan;
    if (!task->profile)
        return;
    covey_profile_entry *entry = task->profile;
    *entry++ = (covey_profile_entry){.name = "the batch"};
    for (const pass *p = plan->passes; p < plan->passes + plan->pass_count; p++, entry++) {
        bool is_first = p == plan->passes || p[-1].source != p->source;
        const node *head = node_of(plan->graph, p->source->nodes[0]);
        *entry =
            (covey_profile_entry){.flops = is_first ? 2 * multiply_adds(plan->graph, head) : 0};
        name_entry(entry, plan->graph, p);
    }
    *entry = (covey_profile_entry){.name = "the update"};
}
