#include "gpu/schedule/image_fusion.h"

#include "gpu/schedule/patches.h"
#include "gpu/schedule/prologues.h"
#include "gpu/schedule/regrouping.h"
#include "gpu/schedule/values.h"
#include "graph/ops.h"
#include "graph/ops/norm.h"

const op op_spaced = {.name = "spaced", .kind = KIND_KERNEL};
const op op_pool_winners = {.name = "winners", .kind = KIND_KERNEL};

static bool takes_epilogues(const schedule *s, const node *n)
{
    return n->op->has_epilogue && has_conv_kernel(s, n) && is_large_image(s, n);
}

bool joins_convolution(const schedule *s, const node *n)
{
    const node *x = node_of(s->graph, past_aliases(s->graph, n->inputs[0]));
    return takes_epilogues(s, x);
}

/* Whether `loop` can run on each piece of `image` as the convolution of `g` gives it. */
static bool can_follow(const schedule *s, const group *g, const node *image, const group *loop)
{
    const covey_shape channels = shape_along(4, 1, image->shape.dims[1]);
    for (int at = 0; at < loop->count; at++) {
        const node *n = node_at(s, loop, at);
        if (!is_loop(n) || runs_wide(s->graph, n) ||
            !shape_equal(loop_shape(s->graph, n), &image->shape))
            return false;
        for (int i = 0; i < n->input_count; i++) {
            const node *x = input_of(s->graph, n, i);
            if (has_node(g, x->place.storage) &&
                (x->id != x->place.storage || x->op->kind == KIND_REDUCTION))
                return false;
        }
        if (n->op->kind == KIND_REDUCTION &&
            (image->op->layout == LAYOUT_POOL || n->attr.function != COVEY_ADD ||
             !shape_equal(&n->shape, &channels) ||
             !(has_node(g, n->inputs[0]) || has_node(loop, n->inputs[0]))))
            return false;
    }
    return g->count + loop->count <= MAX_EPILOGUE;
}

static bool reads_any(const schedule *s, const group *reader, const group *g)
{
    for (int at = 0; at < g->count; at++)
        if (reads_storage(s, reader, g->nodes[at]))
            return true;
    return false;
}

/* Whether `later` reads a group that lies between the two. */
static bool waits_between(const schedule *s, const group *g, const group *later)
{
    while (++g < later)
        if (reads_any(s, later, g))
            return true;
    return false;
}

/* Joins the loops that can follow the convolution: the group takes the place of its first reader,
 * and later readers rise to it. Gives where it ends up. */
static group *take_loops(schedule *s, group *g, const node *image)
{
    bool is_first = true;
    for (group *r = g + 1; r < s->groups + s->group_count; r++) {
        if (!reads_any(s, r, g))
            continue;
        if (!can_follow(s, g, image, r) || (!is_first && waits_between(s, g, r))) {
            is_first = false;
            continue;
        }
        move_nodes(g, r);
        if (is_first) {
            move_nodes(r, g);
            g = r;
        }
        find_stored(s, g);
    }
    return g;
}

static void take_moments(schedule *s, group *g)
{
    const covey_value conv = g->nodes[0];
    for (group *r = next_reader(s, g, conv); r; r = next_reader(s, r, conv))
        if (node_at(s, r, 0)->op == &op_channel_moments) {
            move_nodes(g, r);
            find_stored(s, g);
        }
}

static bool halves(const node *n, const node *image, const covey_shape *pooled)
{
    const covey_pool *pool = &n->attr.pool;
    for (int i = 0; i < 2; i++)
        if (pool->adaptive || pool->size[i] != 2 || pool->stride[i] != 2 || pool->padding[i] ||
            pool->dilation[i] != 1 || pooled->dims[2 + i] != image->shape.dims[2 + i] / 2)
            return false;
    return true;
}

/* Whether it unpools the gradient of `conv`, for nothing but that convolution's own gradients. */
static bool can_unpool_in_readers(const schedule *s, group *g, const node *conv)
{
    const node *n = node_at(s, g, 0), *pooled = input_of(s->graph, n, 0);
    if (g->count > 1 || n->op != &op_max_pool_gradient || n->inputs[1] != conv->id ||
        pooled->place.storage == conv->id || !halves(n, conv, &pooled->shape) ||
        is_result(s, n->id))
        return false;
    for (group *r = next_reader(s, g, n->id); r; r = next_reader(s, r, n->id)) {
        const node *head = node_at(s, r, 0);
        group rest = *r;
        rest.nodes[0] = COVEY_NONE;
        if (head->op == &op_conv || reads_storage(s, &rest, n->id) ||
            image_operand(s, head, n->id) != (head->op == &op_conv_weight_gradient))
            return false;
    }
    return true;
}

static node *add_winners(schedule *s, const node *pool)
{
    const int64_t *dims = pool->shape.dims, quads = quads_in(dims[0]);
    const node like = {.op = &op_pool_winners,
                       .shape = {4, {quads, dims[1], dims[2], dims[3]}},
                       .place.strides = {1, quads, quads * dims[1] * dims[3], quads * dims[1]},
                       .input_count = 1};
    return add_unstored(s, &like, pool->inputs, pool->id);
}

/* Where nothing else needs the unpooled image, or its gradient, neither reaches memory. */
static void take_pool(schedule *s, group *g)
{
    const node *conv = node_at(s, g, 0);
    group *pooling = next_reader(s, g, conv->id);
    if (g->count > 1 || conv->op != &op_conv || !pooling || pooling->count > 1 ||
        is_result(s, conv->id))
        return;
    const node *pool = node_at(s, pooling, 0);
    group *unpooling = next_reader(s, pooling, conv->id);
    if (pool->op != &op_max_pool || pool->inputs[0] != conv->id ||
        !halves(pool, conv, &pool->shape) ||
        (unpooling &&
         (!can_unpool_in_readers(s, unpooling, conv) || next_reader(s, unpooling, conv->id))))
        return;
    move_nodes(g, pooling);
    const node *winners = unpooling ? add_winners(s, pool) : NULL;
    if (winners) {
        node *unpool = node_at(s, unpooling, 0);
        unpool->inputs[1] = g->nodes[g->count++] = winners->id;
    }
    find_stored(s, g);
    take_loops(s, g, pool);
}

/* A shortcut's input gradient is mostly zeros, since its one tap has a stride. If only a later
 * convolution's epilogue reads it, the other pixels alone are stored. */
static void leave_out_zeros(schedule *s, group *g)
{
    node *n = node_at(s, g, 0);
    const node *source = input_of(s->graph, n, 0);
    const int64_t *taps = input_of(s->graph, n, 1)->shape.dims + 2;
    const covey_conv *o = &n->attr.conv;
    if (g->count > 1 || n->op != &op_conv_input_gradient || taps[0] * taps[1] > 1 ||
        o->padding[0] || o->padding[1] || o->stride[0] * o->stride[1] == 1 || is_result(s, n->id))
        return;
    group *r = next_reader(s, g, n->id);
    if (!r || next_reader(s, r, n->id) || !takes_epilogues(s, node_at(s, r, 0)) ||
        !reads_in_step(s, r, n))
        return;
    const int first = first_reader_in(s, r, n->id);
    const node like = {.op = &op_spaced, .shape = n->shape, .attr = n->attr, .input_count = 1};
    const node *spaced = add_unstored(s, &like, &n->id, r->nodes[first]);
    if (!spaced)
        return;
    replace_reads(s, r, n->id, spaced->id);
    insert_node(r, first, spaced->id);
    n->attr.conv.stride[0] = n->attr.conv.stride[1] = 1;
    n->shape.dims[2] = source->shape.dims[2];
    n->shape.dims[3] = source->shape.dims[3];
    n->place.strides[2] = n->place.strides[3] * n->shape.dims[3];
}

static bool has_images(const schedule *s)
{
    for (int i = 0; i < s->group_count; i++)
        if (has_conv_kernel(s, node_at(s, &s->groups[i], 0)) ||
            node_at(s, &s->groups[i], 0)->op->layout == LAYOUT_POOL)
            return true;
    return false;
}

void fuse_images(schedule *s)
{
    if (!has_images(s) || !make_room(s))
        return;
    for (group *g = s->groups + s->group_count - 1; g >= s->groups; g--)
        if (takes_epilogues(s, node_at(s, g, 0))) {
            take_pool(s, g);
            if (g->count && !node_with_op(s, g, &op_max_pool))
                take_moments(s, take_loops(s, g, node_at(s, g, 0)));
        }
    pair_gradients(s);
    for (group *g = s->groups + s->group_count - 1; g >= s->groups; g--)
        if (is_loop(node_at(s, g, 0)) || node_at(s, g, 0)->op == &op_max_pool_gradient)
            copy_to_readers(s, g);
    for (group *g = s->groups + s->group_count - 1; g >= s->groups; g--)
        if (node_at(s, g, 0)->op->layout == LAYOUT_POOL)
            take_loops(s, g, node_at(s, g, 0));
        else
            leave_out_zeros(s, g);
    drop_empty_groups(s);
}
