#include "gpu/schedule/patches.h"

#include "base/arithmetic.h"
#include "gpu/schedule/prologues.h"
#include "gpu/schedule/regrouping.h"
#include "graph/ops.h"
#include "graph/ops/norm.h"

#include <string.h>

const op op_weight_splits = {.name = "weight splits", .kind = KIND_KERNEL};
const op op_add_splits = {.name = "add splits", .kind = KIND_KERNEL};

enum {
    WARPS = 8,
    PATCH_QUADS = 4,
    MAX_CHANNELS = 16,
    WORKING_REGISTERS = 20, /* for a pixel's results and factors */
    MAX_SIDE = 16,
    MAX_STAGED = 3,        /* pixels, for each of a patch's own */
    MAX_BLOCKS = 33,       /* for 8 members, two on each of 132 multiprocessors */
    RESERVED_BYTES = 1024, /* of shared memory, by the driver for each block */
};

/* A warp keeps the whole weight gradient in registers. Most of a patch's quads must be there. */
static bool is_narrow(const convolution *c)
{
    const int64_t sums = 4 * c->taps[0] * c->taps[1] * ceil_div(c->channels, 8);
    return c->groups == 1 && c->options->stride[0] == 1 && c->options->stride[1] == 1 &&
           c->channels <= MAX_CHANNELS && c->outputs <= MAX_CHANNELS &&
           sums + WORKING_REGISTERS + c->spare_registers <= 128 && piece_width(c->samples) == 4 &&
           2 * quads_in(c->samples) > PATCH_QUADS;
}

static patch_tiling patches_of(const convolution *c, int64_t rows, int64_t columns)
{
    patch_tiling t = {{rows, columns}, .steps = ceil_div(c->channels, 8)};
    for (int i = 0; i < 2; i++) {
        t.staged[i] = t.size[i] + (c->taps[i] - 1) * c->options->dilation[i];
        t.counts[i] = ceil_div(c->result[i], t.size[i]);
    }
    t.patches = t.counts[0] * t.counts[1] * ceil_div(quads_in(c->samples), PATCH_QUADS);
    t.turns = ceil_div(t.patches, MAX_BLOCKS);
    t.blocks = ceil_div(t.patches, t.turns);
    t.shared_floats = (t.staged[0] * t.staged[1] + c->taps[0] * c->taps[1]) * t.steps * 128;
    return t;
}

patch_tiling tile_patches(const convolution *c, const gpu_target *gpu)
{
    patch_tiling best = {.blocks = 0};
    int64_t least = INT64_MAX;
    for (int64_t rows = 1; rows <= min64(MAX_SIDE, c->result[0]) && is_narrow(c); rows++)
        for (int64_t columns = 1; columns <= min64(MAX_SIDE, c->result[1]); columns++) {
            const patch_tiling t = patches_of(c, rows, columns);
            const int64_t staged = t.staged[0] * t.staged[1];
            /* A turn is counted for all blocks, also for those that are not there. */
            const int64_t cost = t.turns * (staged + 2 * round_up(rows * columns, WARPS));
            /* One block loads while another multiplies. */
            const bool two_fit = 8 * t.shared_floats + RESERVED_BYTES <= gpu->shared_bytes;
            if (two_fit && staged <= MAX_STAGED * rows * columns && cost < least) {
                best = t;
                least = cost;
            }
        }
    return best;
}

/* Whether `other` is the weight gradient of the convolution whose input gradient is n. */
static bool is_partner(const schedule *s, const node *n, const node *other)
{
    return other->op == &op_conv_weight_gradient && other->inputs[1] == n->inputs[0] &&
           !memcmp(&other->attr.conv, &n->attr.conv, sizeof n->attr.conv) &&
           shape_equal(&other->shape, &input_of(s->graph, n, 1)->shape) &&
           shape_equal(&input_of(s->graph, other, 0)->shape, &n->shape) &&
           terms_for(s, other) == terms_for(s, n);
}

/* Whether the partner's source is there before g runs, and its result is not needed until after. */
static bool can_meet(const schedule *s, const group *g, group *partner)
{
    const node *n = node_at(s, partner, 0);
    for (const group *between = g; between < partner; between++)
        if (has_node(between, input_of(s->graph, n, 0)->place.storage))
            return false;
    const group *reader = next_reader(s, partner, n->id);
    return !reader || reader > g;
}

static void pair(schedule *s, group *g, group *partner, int64_t splits)
{
    node *n = node_at(s, partner, 0);
    const node like = {.op = &op_weight_splits,
                       .shape = {1, {splits * shape_size(&n->shape)}},
                       .place.strides = {1},
                       .input_count = 1};
    const node *shares = add_unstored(s, &like, n->inputs, n->id);
    if (!shares)
        return;
    insert_node(g, g->count, shares->id);
    s->stored[shares->id] = true;
    n->op = &op_add_splits;
    n->inputs[0] = shares->id;
    n->inputs[1] = COVEY_NONE;
    n->input_count = 1;
    if (partner < g) {
        const group moved = *partner;
        memmove(partner, partner + 1, sizeof moved * (size_t)(g - partner));
        *g = moved;
    }
}

void pair_gradients(schedule *s)
{
    group *const end = s->groups + s->group_count;
    for (group *g = s->groups; g < end; g++) {
        const node *n = node_at(s, g, 0);
        if (n->op != &op_conv_input_gradient || !has_conv_kernel(s, n) || !is_large_image(s, n) ||
            node_with_op(s, g, &op_channel_moments))
            continue;
        const convolution c = convolution_of(s, n, false);
        const int64_t splits = tile_patches(&c, s->target.gpu).blocks;
        for (group *partner = s->groups; partner < end && splits; partner++)
            if (is_partner(s, n, node_at(s, partner, 0)) && can_meet(s, g, partner)) {
                pair(s, g, partner, splits);
                break;
            }
    }
}
