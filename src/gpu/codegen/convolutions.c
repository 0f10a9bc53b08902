/* A convolution or its input gradient: a pass that packs the weight, the product with all that
 * is fused to it, and perhaps a pass that adds up its blocks' totals. An input gradient that has
 * its weight's splits takes patches, and packs for itself. */
#include "gpu/codegen/images.h"
#include "gpu/codegen/passes.h"
#include "gpu/kernel_text.h"
#include "gpu/schedule/image_fusion.h"
#include "gpu/schedule/patches.h"
#include "gpu/schedule/prologues.h"
#include "gpu/schedule/regrouping.h"
#include "gpu/schedule/stages.h"
#include "graph/composite.h"
#include "graph/ops/norm.h"

typedef struct conv_passes {
    convolution c;
    image_tiling t;
    group rest; /* without the prologue */
    const node *moments;
    int sums, totals; /* for each channel */
    int64_t parts;    /* of each total */
    placement packed, partials;
    int64_t packed_size, partials_size;
} conv_passes;

static void define_passes(writer *w, const conv_passes *p)
{
    define_convolution(w, &p->c);
    DEFINE_NUMBERS(w, {"PARTS", p->parts}, {"SUMS", p->sums}, {"MOMENTS", p->moments != NULL});
    const int real = p->moments ? p->moments->attr.index : 0;
    EMIT(w, "const int real_samples = %s;\n", real ? argument(w, real) : "SAMPLES");
}

/* An input gradient's operand has its columns reversed. */
static void define_weight(writer *w, const conv_passes *p)
{
    const convolution *c = &p->c;
    const node *weight = input_of(w->s->graph, node_in(w, &p->rest, 0), 1);
    const int64_t *strides = weight->place.strides;
    EMIT(w,
         "#define WEIGHT %s[group * %" PRId64 " + output * %" PRId64 " + tap.channel * %" PRId64
         " + tap.row * %" PRId64 " + %s * %" PRId64 "]\n",
         pointer_to(w, weight), weight->shape.dims[0] / c->groups * strides[0],
         strides[c->is_backwards], strides[!c->is_backwards], strides[2],
         c->is_backwards ? "(TAP_COLUMNS - 1 - tap_column)" : "tap_column", strides[3]);
}

static int held_width(const conv_passes *p)
{
    return p->t.held % 4 ? 2 : 4;
}

/* It names no size of the images, so that layers and batches can share its text. */
static void write_packing(writer *w, const conv_passes *p)
{
    enum { FEW_FLOATS = 1 << 16 }; /* a thread for each of so few is quick, also to compile */
    const convolution *c = &p->c;
    const conv_tiling *t = &p->t.base;
    const int64_t width = p->packed_size > FEW_FLOATS ? held_width(p) : 1;
    begin_pass(w, ceil_div(p->packed_size / width, THREADS), 0, 32 + 8 * width);
    use_library(w, terms_text);
    use_library(w, images_text);
    DEFINE_NUMBERS(w, {"TERMS", c->terms}, {"CHANNELS", c->channels}, {"OUTPUTS", c->outputs},
                   {"TAP_ROWS", c->taps[0]}, {"TAP_COLUMNS", c->taps[1]},
                   {"FRAGMENTS", t->fragments}, {"GROUP_TILES", t->group_tiles},
                   {"TILES", t->tiles}, {"STEPS", p->t.steps}, {"HELD", p->t.held},
                   {"HELD_WIDTH", held_width(p)}, {"WIDTH", width});
    define_weight(w, p);
    EMIT(w, "#define PACKED %s\n%s", pointer(w, &p->packed, p->packed_size), conv_packing_text);
    end_pass(w);
}

static const char *load_spaced(writer *w, const char *name, const node *n, strip piece)
{
    const node *x = input_of(w->s->graph, n, 0);
    const int *stride = n->attr.conv.stride;
    const position at = image_position(w, &x->shape, text(w, "quotient(row, %d)", stride[0]),
                                       text(w, "quotient(column, %d)", stride[1]));
    return text(w, "float %s[WIDTH] = {0}; if (!digit(row, 1, %d) && !digit(column, 1, %d)) { %s} ",
                name, stride[0], stride[1], read_strip(w, name, x, &x->shape, &at, piece));
}

/* Ends `finish` with the piece of the forward source x, which may have been computed there. */
static const char *with_factor(writer *w, const conv_passes *p, const char *finish, const node *x)
{
    const int known = place_in_group(&p->rest, x);
    const position at = image_position(w, &x->shape, "row", "column");
    const strip piece = {0, piece_width(p->c.samples)};
    return known >= 0 ? text(w, "%sEACH(WIDTH) factor[e] = t%d[e]; ", finish, known)
                      : text(w, "%s%s", read_strip(w, "factor", x, &x->shape, &at, piece), finish);
}

/* For the piece of the group's node `last`, which is the convolution or its pool. */
static void define_finish(writer *w, const conv_passes *p, int last)
{
    const node *n = node_in(w, &p->rest, last);
    const position at = image_position(w, &n->shape, "row", "column");
    const strip piece = {0, piece_width(p->c.samples)};
    const strip_code code = compute_strip(w, &p->rest, last + 1, &at, piece);
    const char *finish = text(
        w, "%s%s%s", code.loads,
        w->s->stored[n->id] ? store_strip(w, text(w, "t%d", last), n, &at, piece) : "", code.work);
    for (int j = 0, total = 0; j < p->rest.count; j++) {
        const node *x = node_in(w, &p->rest, j);
        if (x->op == &op_spaced)
            finish = text(w, "%s%s", load_spaced(w, text(w, "t%d", j), x, piece), finish);
        if (x->op == &op_weight_splits)
            finish = with_factor(w, p, finish, input_of(w->s->graph, x, 0));
        if (x->op->kind == KIND_REDUCTION)
            finish = text(w, "%sEACH(WIDTH) totals[%d] += t%d[e]; ", finish, total++,
                          place_in_group(&p->rest, input_of(w->s->graph, x, 0)));
    }
    const node *bias = input_of(w->s->graph, node_in(w, &p->rest, 0), 2);
    const position channel = {{counter_of("channel", &bias->shape, 1, NULL)}};
    EMIT(w, "#define FINISH %s\n#define BIAS %s\n", finish,
         bias->id ? element_at(w, bias, &bias->shape, &channel) : "-0.0F");
}

static void write_pooled_result(writer *w, const conv_passes *p)
{
    const node *winners = node_with_op(w->s, &p->rest, &op_pool_winners);
    const char *keep = "";
    if (winners) {
        position at = image_position(w, &winners->shape, "row", "column");
        at.parts[0].name = "quad";
        keep = text(w, "%s = winners", element_at(w, winners, &winners->shape, &at));
    }
    define_finish(w, p, 1);
    EMIT(w, "#define KEEP_WINNERS %s\n%s", keep, conv_pooled_text);
}

static const char *partial_totals(writer *w, const conv_passes *p)
{
    return p->totals ? pointer(w, &p->partials, p->partials_size) : "shared";
}

static void write_product_pass(writer *w, const group *g, const conv_passes *p)
{
    const convolution *c = &p->c;
    const conv_tiling *t = &p->t.base;
    begin_pass(w, t->blocks, (int64_t)p->totals * THREADS / 32 * 8 * t->fragments,
               (p->t.steps + 4) * t->pixels * t->fragments * c->taps[1] * 8);
    if (t->needs_all_registers)
        use_all_registers(w);
    define_passes(w, p);
    define_tiling(w, t);
    DEFINE_NUMBERS(w, {"BACKWARDS", c->is_backwards}, {"TILE_WARPS", p->t.tile_warps},
                   {"STEPS", p->t.steps}, {"HELD", p->t.held}, {"HELD_WIDTH", held_width(p)},
                   {"TOGETHER", c->is_pooled && !c->is_backwards ? 2 : 1},
                   {"CLASSES", c->is_backwards ? c->options->stride[0] : 1});
    EMIT(w, "/* %" PRId64 " mma instructions */\n", t->products);
    define_loader(w, "LOAD_SOURCE", g, 0);
    EMIT(w, "#define PACKED %s\n%s", pointer(w, &p->packed, p->packed_size), conv_product_text);
    if (node_with_op(w->s, g, &op_max_pool)) {
        write_pooled_result(w, p);
    } else {
        define_finish(w, p, 0);
        EMIT(w, "#define PARTIAL_TOTALS %s\n%s", partial_totals(w, p), conv_result_text);
    }
    end_pass(w);
}

static void write_patches(writer *w, const group *g, const conv_passes *p, const patch_tiling *t)
{
    const int64_t *taps = p->c.taps, leaving = (4 * taps[1] * t->steps + 2L * p->sums) * THREADS;
    begin_pass(w, t->blocks, max64(t->shared_floats, leaving),
               t->turns * t->size[0] * t->size[1] * (taps[0] * taps[1] * t->steps + 16));
    define_passes(w, p);
    DEFINE_NUMBERS(w, {"PATCH_ROWS", t->size[0]}, {"PATCH_COLUMNS", t->size[1]},
                   {"STAGED_ROWS", t->staged[0]}, {"STAGED_COLUMNS", t->staged[1]},
                   {"PATCHES_ACROSS", t->counts[1]}, {"PATCHES", t->patches}, {"TURNS", t->turns},
                   {"STEPS", t->steps}, {"AHEAD", p->c.operands[0].images > 1 ? 2 : 4});
    define_loader(w, "LOAD_SOURCE", g, 0);
    define_weight(w, p);
    define_finish(w, p, 0);
    EMIT(w, "#define PARTIAL_TOTALS %s\n", partial_totals(w, p));
    EMIT(w, "#define PARTIAL_SUMS %s\n%s", pointer_to(w, node_with_op(w->s, g, &op_weight_splits)),
         conv_patches_text);
    /* The weight's gradient is as much work again. */
    w->draft->flops = 2 * multiply_adds(w->s->graph, node_in(w, g, 0));
    w->program->flops += w->draft->flops;
    end_pass(w);
}

static const char *keep_total(writer *w, const char *code, const node *n, const char *value)
{
    if (!n || !w->s->stored[n->id])
        return code;
    const position at = {{counter_of("channel", &n->shape, 2, NULL)}};
    return text(w, "%s%s = %s; ", code, element_at(w, n, &n->shape, &at), value);
}

static void write_totals(writer *w, const conv_passes *p)
{
    enum { PARTS_OF_A_LANE = 16 };
    const int64_t channels = p->c.groups * p->c.outputs;
    int64_t lanes = 1;
    while (lanes < 32 && lanes < p->parts &&
           (2 * lanes * channels <= THREADS || lanes * PARTS_OF_A_LANE < p->parts))
        lanes *= 2;
    begin_pass(w, ceil_div(channels * lanes, THREADS), 0,
               (8 + 2 * ceil_div(p->parts, lanes)) * p->totals);
    define_passes(w, p);
    DEFINE_NUMBERS(w, {"LANES", lanes});
    const char *keep = "";
    for (int j = 0, total = 0; j < p->rest.count; j++)
        if (node_in(w, &p->rest, j)->op->kind == KIND_REDUCTION)
            keep = keep_total(w, keep, node_in(w, &p->rest, j), text(w, "totals[%d]", total++));
    for (int j = 0; j < p->rest.count; j++) {
        const node *n = node_in(w, &p->rest, j);
        if (n->op == &op_result)
            keep =
                keep_total(w, keep, n, n->attr.index == MOMENTS_MEAN ? "mean" : "totals[SUMS + 2]");
    }
    EMIT(w, "#define KEEP %s\n#define PARTIAL_TOTALS %s\n%s", keep,
         pointer(w, &p->partials, p->partials_size), conv_totals_text);
    end_pass(w);
}

/* The totals' parts lie after the packed weights, if there are any. */
static void place_workspace(writer *w, group *g, conv_passes *p, int64_t parts)
{
    p->parts = parts;
    p->partials_size = p->totals * p->c.groups * p->c.outputs * parts;
    if (p->packed_size + p->partials_size)
        p->packed = p->partials = workspace(w, g, p->packed_size + p->partials_size);
    p->partials.offset = p->packed_size;
}

static void write_image(writer *w, group *g)
{
    conv_passes p = {.c = fused_convolution(w->s, g),
                     .rest = without_prologues(w->s, g),
                     .moments = node_with_op(w->s, g, &op_channel_moments)};
    for (int j = 0; j < p.rest.count; j++)
        p.sums += node_in(w, g, j)->op->kind == KIND_REDUCTION;
    p.totals = p.sums + (p.moments ? 3 : 0);
    if (node_with_op(w->s, g, &op_weight_splits)) {
        const patch_tiling t = tile_patches(&p.c, w->program->target);
        place_workspace(w, g, &p, t.blocks);
        write_patches(w, g, &p, &t);
    } else {
        p.t = tile_image(&p.c);
        p.packed_size = p.t.base.tiles * p.t.steps * p.c.taps[1] * 32 * p.t.held;
        place_workspace(w, g, &p, p.t.parts);
        write_packing(w, &p);
        write_product_pass(w, g, &p);
    }
    if (p.totals)
        write_totals(w, &p);
}

void write_convolution(writer *w, group *g)
{
    const node *n = node_in(w, g, 0);
    if (!has_conv_kernel(w->s, n)) {
        write_product(w, g);
        return;
    }
    forbid_residence(w);
    w->program->flops += 2 * multiply_adds(w->s->graph, n);
    if (n->op == &op_conv_weight_gradient)
        write_weight_gradient(w, g);
    else
        write_image(w, g);
}
