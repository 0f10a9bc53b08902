#include "gpu/schedule/convolutions.h"

#include "base/arithmetic.h"
#include "graph/ops.h"

#include <math.h>

enum {
    WARPS = 8,
    /* A strip's columns and the kernel's are unrolled. */
    MAX_PIXELS = 8,
    MAX_TAP_COLUMNS = 11,
    MAX_STRIDE = 4,
    MAX_REACH = 80,
    MAX_UNROLLED = 32,       /* a warp's pixels times its fragments and terms */
    SPARE_REGISTERS = 28,    /* for addresses, and for what is needed after the loop */
    BLACKWELL_REGISTERS = 8, /* more, as the assembler was seen to need from sm_100 */
    MAX_WAVES = 8,
    /* Tilings are compared for so many members on so many multiprocessors. */
    MEMBERS = 8,
    MULTIPROCESSORS = 132,
};

/* Estimates in a multiprocessor's cycles: an mma, a warp's load of quads from the first-level
 * cache, a byte from the second, a wait for it, and what a block costs more if it runs alone. */
static const double PRODUCT = 1.6, QUAD_LOAD = 8, CACHE_BYTE = 1.0 / 24, WAIT = 400,
                    LONE_BLOCK = 16000;

bool has_conv_kernel(const schedule *s, const node *n)
{
    if (n->op != &op_conv && n->op != &op_conv_input_gradient && n->op != &op_conv_weight_gradient)
        return false;
    const convolution c = convolution_of(s, n, false);
    return c.terms != BY_FMA && c.taps[1] <= MAX_TAP_COLUMNS &&
           c.options->padding[1] <= MAX_REACH && c.options->stride[1] <= MAX_STRIDE &&
           (c.taps[1] - 1) * c.options->dilation[1] <= MAX_REACH;
}

convolution convolution_of(const schedule *s, const node *n, bool is_pooled)
{
    const node *source = input_of(s->graph, n, 0), *other = input_of(s->graph, n, 1);
    const int64_t *in = source->shape.dims, groups = n->attr.conv.groups;
    const int64_t *out = (n->op == &op_conv_weight_gradient ? other : n)->shape.dims;
    const int64_t *weight = (n->op == &op_conv_weight_gradient ? n : other)->shape.dims;
    convolution c = {.options = &n->attr.conv,
                     .terms = terms_for(s, n),
                     .is_backwards = n->op == &op_conv_input_gradient,
                     .is_pooled = is_pooled,
                     .operands = {{1, false}, {1, false}},
                     .samples = in[0],
                     .groups = groups,
                     .channels = in[1] / groups,
                     .outputs = out[1] / groups,
                     .taps = {weight[2], weight[3]},
                     .source = {in[2], in[3]},
                     .result = {out[2], out[3]}};
    c.spare_registers = SPARE_REGISTERS + (c.terms == THREE_TERMS ? 16 : 0) +
                        (piece_width(c.samples) < 4 ? 12 : 0) +
                        (s->target.gpu->architecture >= 100 ? BLACKWELL_REGISTERS : 0);
    /* Pooling leaves out an odd row or column. */
    int64_t *pooled = c.is_backwards ? c.source : c.result;
    for (int i = 0; i < 2 && is_pooled; i++)
        pooled[i] -= pooled[i] % 2;
    return c;
}

static int64_t floor_div(int64_t a, int64_t b)
{
    return a >= 0 ? a / b : -ceil_div(-a, b);
}

static conv_tiling tile(const convolution *c, int64_t pixels, int64_t fragments,
                        bool needs_all_registers)
{
    const int64_t stride = c->options->stride[1], padding = c->options->padding[1];
    const int64_t reach = (c->taps[1] - 1) * c->options->dilation[1];
    conv_tiling t = {.pixels = pixels,
                     .fragments = fragments,
                     .needs_all_registers = needs_all_registers,
                     .strips = ceil_div(c->result[1], pixels),
                     .group_tiles = ceil_div(c->outputs, 8 * fragments),
                     .strip_step = pixels * stride,
                     .first_column = -padding,
                     .end_column = (pixels - 1) * stride + reach - padding + 1};
    if (c->is_backwards) {
        t.strip_step = pixels / stride;
        t.first_column = -floor_div(reach - padding, stride);
        t.end_column = (pixels - 1 + padding) / stride + 1;
    }
    /* Columns that are padding for every strip are left out. */
    t.first_column = max64(t.first_column, -(t.strips - 1) * t.strip_step);
    t.end_column = min64(t.end_column, c->source[1]);
    t.tiles = c->groups * t.group_tiles;
    t.slots = t.strips * quads_in(c->samples) *
              round_up(c->result[0], c->is_backwards ? c->options->stride[0] : 1);
    return t;
}

/* The pairs of a pixel and a tap column in a strip. */
static int64_t meetings(const convolution *c, const conv_tiling *t)
{
    return t->pixels * c->taps[1] / (c->is_backwards ? c->options->stride[1] : 1);
}

static int64_t products_in_step(const convolution *c, const conv_tiling *t)
{
    return meetings(c, t) * 2 * t->fragments * c->terms;
}

/* With a stride or a dilation, some columns of the source meet nothing. */
static int64_t loaded_columns(const convolution *c, const conv_tiling *t)
{
    return clamp64(t->end_column - t->first_column, 1, meetings(c, t));
}

/* For a fragment's numbers for each channel, and their addresses; as the compiler was seen to need.
 */
static int64_t prologue_registers(const convolution *c, int operand)
{
    return !c->operands[operand].is_computed ? 0 : operand ? 16 : 6;
}

/* The compiler starts all the loads that it can, even if it then has to spill. So a step's columns
 * come in batches, each of which fits in the registers that are left. Gives how many; 0 if none
 * fits. */
static int64_t batch_columns(conv_tiling *t, const convolution *c, int64_t held, int64_t each)
{
    const int64_t fitting =
        ((t->needs_all_registers ? 232 : 128) - c->spare_registers - held) / each;
    const int64_t batches = fitting > 0 ? ceil_div(loaded_columns(c, t), fitting) : 0;
    t->batch = batches ? ceil_div(max64(t->end_column - t->first_column, 1), batches) : 0;
    return batches;
}

/* Of a step of all a block's warps. The three units overlap, though not wholly. */
static double step_cycles(int64_t products, double quads, double bytes)
{
    const double multiplying = WARPS * PRODUCT * (double)products, fetching = CACHE_BYTE * bytes;
    const double loading = WARPS * QUAD_LOAD * quads;
    return fmax(multiplying, fmax(loading, fetching)) + (multiplying + loading + fetching) / 4;
}

/* Each block works for `busy` cycles, and waits for memory so many times. */
static double launch_cycles(const conv_tiling *t, double busy, double waits)
{
    const int64_t each = ceil_div(t->blocks * MEMBERS, MULTIPROCESSORS);
    /* With one block to a multiprocessor, nothing hides its start and its end, and the passes
     * beside it are slowed too. */
    if (t->needs_all_registers)
        return (double)each * (busy + waits * WAIT + LONE_BLOCK);
    return (double)each * busy + (double)ceil_div(each, 2) * waits * WAIT;
}

static image_tiling try_image_tiling(const convolution *c, const conv_tiling *base,
                                     int64_t tile_warps)
{
    const int64_t slot_warps = WARPS / tile_warps;
    image_tiling t = {*base, tile_warps, .steps = ceil_div(c->channels * c->taps[0], 8),
                      .parts = ceil_div(base->slots, 8 * slot_warps),
                      .held = (c->terms == THREE_TERMS ? 4 : 2) * base->fragments};
    t.base.blocks = t.parts * ceil_div(base->tiles, tile_warps);
    t.base.products = ceil_div(base->slots, 8) * base->tiles * t.steps * products_in_step(c, base);
    const int64_t weights = c->taps[1] * t.held, sums = 8 * base->pixels * base->fragments;
    const int64_t batches = batch_columns(&t.base, c, sums + weights + prologue_registers(c, 0),
                                          8 * c->operands[0].images);

    /* Warps that lie in neighbouring rows find some of their source in the first-level cache. */
    const double stride = c->options->stride[0];
    const double quads = (double)(2 * loaded_columns(c, base) * c->operands[0].images);
    const double rows = 1 + (double)(slot_warps - 1) * fmin(1, stride / (double)c->taps[0]);
    const double busy = step_cycles(products_in_step(c, base), quads + (double)weights / QUAD_LOAD,
                                    512 * quads * rows + (double)(128 * weights * tile_warps));
    const double steps = (double)t.steps / (c->is_backwards ? stride : 1);
    const double waits = steps * (double)batches + (double)(2 * base->fragments);
    t.base.cycles = batches ? launch_cycles(&t.base, steps * busy, waits) : INFINITY;
    return t;
}

image_tiling tile_image(const convolution *c)
{
    const int64_t least = c->is_backwards ? c->options->stride[1] : c->is_pooled ? 2 : 1;
    image_tiling best = {.base.cycles = INFINITY};
    for (int64_t pixels = least; pixels <= MAX_PIXELS; pixels += least)
        for (int64_t fragments = 1; fragments <= 4; fragments++)
            for (int all = 0; all < 2 && pixels * fragments * c->terms <= MAX_UNROLLED; all++) {
                const conv_tiling base = tile(c, pixels, fragments, all);
                for (int64_t tile_warps = 1; tile_warps <= WARPS; tile_warps *= 2) {
                    const image_tiling t = try_image_tiling(c, &base, tile_warps);
                    best = t.base.cycles < best.base.cycles ? t : best;
                }
            }
    return best;
}

/* The block's shape is given, and this chooses the splits. */
static weight_tiling split_depth(const convolution *c, weight_tiling t, int64_t batches)
{
    const conv_tiling *base = &t.base;
    const int64_t tile_warps = WARPS / t.row_warps / t.depth_warps,
                  steps = ceil_div(base->slots, 4);
    const int64_t unsplit = ceil_div(base->tiles, tile_warps) * ceil_div(t.row_tiles, t.row_warps);
    const int64_t products = t.row_fragments * products_in_step(c, base);
    t.base.products = steps * base->tiles * t.row_tiles * products;

    const double source =
        (double)(2 * t.row_fragments * loaded_columns(c, base) * c->operands[0].images);
    const double gradient = (double)(base->pixels * base->fragments * c->operands[1].images);
    const double fresh = fmin(1, c->options->stride[0] / (double)c->taps[0] + 0.2);
    const double busy =
        step_cycles(products, source + gradient,
                    512 * (double)t.depth_warps *
                        (fresh * source * (double)t.row_warps + gradient * (double)tile_warps));
    /* Its sums pass through shared memory, and then to the next pass. */
    const double sums = (double)(4 * c->taps[1] * t.row_fragments * base->fragments * WARPS);
    const double leaving = 2 * sums + 3 * CACHE_BYTE * 128 * sums / (double)t.depth_warps;
    weight_tiling best = {.base.cycles = INFINITY};
    for (int64_t waves = 1; waves <= MAX_WAVES; waves++) {
        const int64_t wanted = waves * MULTIPROCESSORS / MEMBERS;
        const int64_t turns = ceil_div(steps, t.depth_warps * max64(wanted / unsplit, 1));
        t.split_steps = turns * t.depth_warps;
        t.splits = ceil_div(steps, t.split_steps);
        t.base.blocks = unsplit * t.splits;
        t.base.cycles =
            launch_cycles(base, (double)turns * busy + leaving, (double)(turns * batches + 4));
        best = t.base.cycles < best.base.cycles ? t : best;
    }
    return best;
}

static weight_tiling arrange_warps(const convolution *c, conv_tiling base, int64_t row_fragments)
{
    weight_tiling t = {base, row_fragments,
                       .row_tiles = ceil_div(c->channels * c->taps[0], 16 * row_fragments)};
    /* A pixel's gradient is held until the kernel's last column has passed it. */
    const int64_t reach = (c->taps[1] - 1) * c->options->dilation[1] / c->options->stride[1];
    const int64_t gradients = min64(reach, base.pixels - 1) * (c->terms == THREE_TERMS ? 8 : 4);
    const int64_t held =
        (4 * c->taps[1] * row_fragments + gradients + prologue_registers(c, 1)) * base.fragments +
        (4 + prologue_registers(c, 0)) * row_fragments;
    const int64_t batches = batch_columns(&t.base, c, held,
                                          8 * row_fragments * c->operands[0].images +
                                              4 * base.fragments * c->operands[1].images);
    weight_tiling best = {.base.cycles = INFINITY};
    for (t.depth_warps = 1; t.depth_warps <= WARPS && batches; t.depth_warps *= 2)
        for (t.row_warps = 1; t.row_warps * t.depth_warps <= WARPS; t.row_warps *= 2) {
            const weight_tiling tried = split_depth(c, t, batches);
            best = tried.base.cycles < best.base.cycles ? tried : best;
        }
    return best;
}

weight_tiling tile_weight_gradient(const convolution *c)
{
    weight_tiling best = {.base.cycles = INFINITY};
    for (int64_t pixels = 1; pixels <= MAX_PIXELS; pixels++)
        for (int64_t fragments = 1; fragments <= 4; fragments++)
            for (int64_t rows = 1; rows <= 3; rows++) {
                /* Beyond four pixels, a strip gains too little to be worth much code. */
                const int64_t most = pixels > 4 ? MAX_UNROLLED / 4 : MAX_UNROLLED;
                for (int all = 0; all < 2 && pixels * fragments * rows * c->terms <= most; all++) {
                    const weight_tiling t = arrange_warps(c, tile(c, pixels, fragments, all), rows);
                    best = t.base.cycles < best.base.cycles ? t : best;
                }
            }
    return best;
}
