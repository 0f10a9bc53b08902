/* A convolution's weight gradient: a pass for the splits of its long sums, and one that adds them
 * up in the weight's own order. */
#include "gpu/codegen/images.h"
#include "gpu/kernel_text.h"
#include "gpu/schedule/patches.h"
#include "gpu/schedule/prologues.h"
#include "gpu/schedule/updates.h"

enum { FEW_SPLITS = 4 }; /* with more, the weights are too few to give a thread several */

static void write_splits(writer *w, const group *g, const convolution *c, const weight_tiling *t,
                         const placement *partials)
{
    const int64_t sums = 4 * t->row_fragments * t->base.fragments;
    begin_pass(w, t->base.blocks, sums * THREADS,
               (t->split_steps / t->depth_warps + 1) * t->base.pixels * c->taps[1] * sums * 2);
    if (t->base.needs_all_registers)
        use_all_registers(w);
    define_convolution(w, c);
    define_tiling(w, &t->base);
    DEFINE_NUMBERS(w, {"ROW_FRAGMENTS", t->row_fragments}, {"ROW_TILES", t->row_tiles},
                   {"ROW_WARPS", t->row_warps}, {"DEPTH_WARPS", t->depth_warps},
                   {"SPLIT_STEPS", t->split_steps});
    EMIT(w, "/* %" PRId64 " mma instructions */\n", t->base.products);
    define_loader(w, "LOAD_SOURCE", g, 0);
    define_loader(w, "LOAD_GRADIENT", g, 1);
    EMIT(w, "#define PARTIAL_SUMS %s\n%s", pointer(w, partials, INT64_MAX),
         conv_weight_gradient_text);
    end_pass(w);
}

/* The update is most of this pass's code, and saves a small weight next to nothing. So that is left
 * to the step's end, if the sum is there before the last launch. */
static bool is_worth_updating(const writer *w, const group *g)
{
    enum { SMALL_WEIGHT = 1 << 16, LAST_LAYERS = 2 };
    int later = 0;
    for (const group *r = g + 1; r < w->s->groups + w->s->group_count && later < LAST_LAYERS; r++)
        later += node_in(w, r, 0)->op == &op_conv_weight_gradient ||
                 node_in(w, r, 0)->op == &op_add_splits;
    return later < LAST_LAYERS || shape_size(&node_in(w, g, 0)->shape) > SMALL_WEIGHT;
}

static void add_splits(writer *w, const group *g, int64_t splits, const placement *partials)
{
    const node *n = node_in(w, g, 0);
    const int64_t size = shape_size(&n->shape), *dims = n->shape.dims;
    const counter index = counter_of("index", &n->shape, ~0U, n->place.strides);
    const int width = splits <= FEW_SPLITS ? piece_width(size) : 1;
    const int state = is_worth_updating(w, g) ? state_to_update(w->plan, g, n) : -1;
    begin_pass(w, ceil_div(size / width, THREADS), 0, (48 + 2 * splits) * width);
    use_library(w, terms_text);
    use_library(w, images_text);
    DEFINE_NUMBERS(w, {"SIZE", size}, {"WIDTH", width}, {"SPLITS", splits}, {"CHANNELS", dims[1]},
                   {"TAP_ROWS", dims[2]}, {"TAP_COLUMNS", dims[3]}, {"UPDATES", state >= 0});
    const char *from = pointer(w, partials, INT64_MAX), *to = pointer_to(w, n);
    const char *number = state >= 0 ? argument(w, state) : "0";
    EMIT(w,
         "#define LOCATE const int output = %s, channel = %s, row = %s, column = %s\n"
         "#define PARTIAL_SUMS %s\n#define RESULT %s\n#define UPDATED_STATE %s\n%s",
         coordinate(w, &index, 0), coordinate(w, &index, 1), coordinate(w, &index, 2),
         coordinate(w, &index, 3), from, to, number, conv_splits_text);
    if (state >= 0) {
        w->fused[state] = true;
        w->program->moved_bytes += 4 * size;
    }
    end_pass(w);
}

void write_weight_gradient(writer *w, group *g)
{
    const node *n = node_in(w, g, 0);
    const convolution c = fused_convolution(w->s, g);
    const weight_tiling t = tile_weight_gradient(&c);
    const placement partials = workspace(w, g, t.splits * shape_size(&n->shape));
    write_splits(w, g, &c, &t, &partials);
    add_splits(w, g, t.splits, &partials);
}

void write_added_splits(writer *w, group *g)
{
    const node *n = node_in(w, g, 0), *partials = input_of(w->s->graph, n, 0);
    forbid_residence(w);
    add_splits(w, g, shape_size(&partials->shape) / shape_size(&n->shape), &partials->place);
}
