#include "gpu/codegen/writers.h"

#include "gpu/codegen/attention.h"
#include "gpu/codegen/images.h"
#include "gpu/codegen/scan.h"
#include "gpu/codegen/writer.h"
#include "gpu/schedule/image_fusion.h"
#include "gpu/schedule/patches.h"
#include "gpu/schedule/stages.h"
#include "graph/ops/attention.h"
#include "graph/ops/norm.h"
#include "graph/ops/recurrent_scan.h"

static const struct {
    const op *op;
    void (*write)(writer *w, group *g);
    /* For a composite op, of which the rest are expanded. An op and its gradient must agree. */
    bool (*takes)(const schedule *s, const node *n);
} writers[] = {
    {&op_matmul, write_product, NULL},
    {&op_lane_matmul, write_product, NULL},
    {&op_conv, write_convolution, NULL},
    {&op_conv_input_gradient, write_convolution, NULL},
    {&op_conv_weight_gradient, write_convolution, NULL},
    {&op_add_splits, write_added_splits, NULL},
    {&op_channel_moments, NULL, joins_convolution}, /* it never leads a group */
    {&op_max_pool, write_pool, NULL},
    {&op_max_pool_gradient, write_pool, NULL},
    {&op_avg_pool, write_pool, NULL},
    {&op_avg_pool_gradient, write_pool, NULL},
    {&op_attention, write_attention, can_tile_attention},
    {&op_attention_gradient, write_attention_gradient, can_tile_attention},
    {&op_recurrent, NULL, can_scan}, /* these two are divided */
    {&op_recurrent_gradient, NULL, can_scan},
    {&op_scan, write_scan, NULL},
    {&op_scan_gradient, write_scan_gradient, NULL},
    {&op_gather_gradient, write_scattering, NULL},
    {&op_scatter_set, write_scattering, NULL},
    {&op_scatter_max, write_scattering, NULL},
    {&op_argsort, write_argsort, NULL},
    {&op_cat, write_cat, NULL},
    {&op_check, write_check, NULL},
};

enum { WRITER_COUNT = sizeof writers / sizeof *writers };

bool has_writer(const schedule *s, const node *n)
{
    for (int i = 0; i < WRITER_COUNT; i++)
        if (writers[i].op == n->op)
            return !writers[i].takes || writers[i].takes(s, n);
    return false;
}

const char *label_of_group(writer *w, const group *g)
{
    const covey_shape *shape = loop_shape(w->s->graph, node_in(w, g, 0));
    const char *label = "";
    for (int at = 0; at < g->count; at++) {
        const covey_shape *own = loop_shape(w->s->graph, node_in(w, g, at));
        label = text(w, "%s%s ", label, node_in(w, g, at)->op->name);
        if (runs_in_loops(node_in(w, g, 0)) && shape_size(own) > shape_size(shape))
            shape = own;
    }
    return text(w, "%s%s", label, SHOW(shape));
}

void write_group(writer *w, group *g)
{
    const node *head = node_in(w, g, 0);
    w->label = label_of_group(w, g);
    if (runs_in_loops(head)) {
        write_loop(w, g);
        return;
    }
    for (int i = 0; i < WRITER_COUNT; i++)
        if (writers[i].op == head->op) {
            writers[i].write(w, g);
            return;
        }
    graph_fail(w->s->graph, "%s has no GPU kernel", head->op->name);
}
