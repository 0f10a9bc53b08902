#include "gpu/codegen/images.h"

#include "gpu/kernel_text.h"
#include "gpu/schedule/image_fusion.h"
#include "gpu/schedule/prologues.h"
#include "gpu/schedule/stages.h"

void define_numbers(writer *w, const named_number *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        EMIT(w, "%s%s = %" PRId64, i ? ", " : "enum { ", numbers[i].name, numbers[i].value);
    EMIT(w, " };\n");
}

void define_convolution(writer *w, const convolution *c)
{
    const covey_conv *o = c->options;
    use_library(w, terms_text);
    use_library(w, images_text);
    DEFINE_NUMBERS(
        w, {"TERMS", c->terms}, {"SAMPLES", c->samples}, {"QUADS", quads_in(c->samples)},
        {"WIDTH", piece_width(c->samples)}, {"GROUPS", c->groups}, {"CHANNELS", c->channels},
        {"OUTPUTS", c->outputs}, {"ROWS", c->result[0]}, {"COLUMNS", c->result[1]},
        {"SOURCE_ROWS", c->source[0]}, {"SOURCE_COLUMNS", c->source[1]}, {"TAP_ROWS", c->taps[0]},
        {"TAP_COLUMNS", c->taps[1]}, {"ROW_STRIDE", o->stride[0]}, {"COLUMN_STRIDE", o->stride[1]},
        {"ROW_PADDING", o->padding[0]}, {"COLUMN_PADDING", o->padding[1]},
        {"ROW_DILATION", o->dilation[0]}, {"COLUMN_DILATION", o->dilation[1]});
}

void define_tiling(writer *w, const conv_tiling *t)
{
    DEFINE_NUMBERS(w, {"PIXELS", t->pixels}, {"FRAGMENTS", t->fragments}, {"STRIPS", t->strips},
                   {"SLOTS", t->slots}, {"GROUP_TILES", t->group_tiles}, {"TILES", t->tiles},
                   {"STRIP_STEP", t->strip_step}, {"FIRST_COLUMN", t->first_column},
                   {"END_COLUMN", t->end_column}, {"BATCH_COLUMNS", t->batch});
}

position image_position(writer *w, const covey_shape *shape, const char *row, const char *column)
{
    const char *pixel = text(w, "(%s * %" PRId64 " + %s)", row, shape->dims[3], column);
    return (position){{counter_of("sample", shape, 1, NULL), counter_of("channel", shape, 2, NULL),
                       counter_of(pixel, shape, 4 | 8, NULL)}};
}

typedef struct loader {
    int width;
    int64_t moved; /* of an image's elements */
    bool is_pooled;
    const char *code; /* so far */
    int count;
} loader;

/* Adds the load of a piece, or of zeros unless `is_wanted`, and names its array. The constant part
 * of the column is added last, so that it goes into the instruction. */
static const char *load_piece(writer *w, loader *l, const node *x)
{
    const int64_t *strides = x->place.strides;
    const bool is_winners = x->op == &op_pool_winners;
    const int width = is_winners ? 1 : l->width;
    const char *name = text(w, "x%d", l->count++);
    const char *row = l->is_pooled ? "(row >> 1)" : "row";
    const char *first = l->is_pooled ? "(first_column >> 1)" : "first_column";
    const char *further = l->is_pooled ? "(((first_column & 1) + j) >> 1)" : "j";
    const char *from = text(w,
                            "%s + (%s * %" PRId64 " + channel * %" PRId64 " + %s * %" PRId64
                            " + %s * %" PRId64 ") + %s * %" PRId64,
                            pointer(w, &x->place, min64(l->moved, shape_size(&x->shape))),
                            is_winners ? "quad" : "sample", strides[0], strides[1], row, strides[2],
                            first, strides[3], further, strides[3]);
    l->code = text(w, "%sfloat %s[%d]; load_if(is_wanted, %s, %s, %d, %" PRId64 ", %d); ", l->code,
                   name, width, name, from, width, strides[0],
                   is_vector(w, &x->place, &x->shape, (strip){0, width}));
    return name;
}

/* These give the value of the piece's element e. */
static const char *unpooled(writer *w, loader *l, const node *unpool)
{
    const char *pooled = load_piece(w, l, input_of(w->s->graph, unpool, 0));
    const char *winners = load_piece(w, l, input_of(w->s->graph, unpool, 1));
    return text(w, "has_won(*%s, in_quad + e, row, first_column + j) ? %s[e] : 0", winners, pooled);
}

static const char *operand_of(writer *w, loader *l, const group *prologue, const node *x)
{
    const covey_shape *shape = &node_in(w, prologue, 0)->shape;
    if (place_in_group(prologue, x) >= 0)
        return text(w, "t%d[e]", place_in_group(prologue, x));
    if (samples_kept_by(x, shape))
        return text(w, "(float)(sample + e < %s)", argument(w, samples_kept_by(x, shape)));
    if (!is_per_channel(x, shape))
        return text(w, "%s[e]", load_piece(w, l, x));
    const char *channel = text(w, "min_int(channel, %" PRId64 ")", shape->dims[1] - 1);
    return element_at(w, x, shape, &(position){{counter_of(channel, shape, 2, NULL)}});
}

/* It has no branch, so that the compiler can start all of a batch's loads first. */
static const char *computed(writer *w, loader *l, const group *prologue)
{
    for (int at = 0; at < prologue->count; at++) {
        const node *n = node_in(w, prologue, at);
        const char *operands[] = {"0", "0", "0"};
        for (int i = 0; i < n->input_count; i++)
            operands[i] = operand_of(w, l, prologue, input_of(w->s->graph, n, i));
        const char *function =
            n->attr.function == FUNCTION_MUL_ADD ? "fmaf" : text(w, "scalar_%s", n->op->name);
        l->code = text(w, "%sfloat t%d[WIDTH]; EACH(WIDTH) t%d[e] = %s(%s, %s, %s); ", l->code, at,
                       at, function, operands[0], operands[1], operands[2]);
        w->program->flops += shape_size(&n->shape);
    }
    return text(w, "is_wanted ? t%d[e] : 0", prologue->count - 1);
}

/* A stride may pass over pixels of the source, which are then not moved. */
static int64_t elements_met(const convolution *c)
{
    int64_t size = c->samples * c->groups * c->channels;
    for (int i = 0; i < 2; i++)
        size *= c->is_backwards ? c->source[i] : min64(c->source[i], c->result[i] * c->taps[i]);
    return size;
}

void define_loader(writer *w, const char *name, const group *g, int i)
{
    const convolution c = fused_convolution(w->s, g);
    const node *x = input_of(w->s->graph, node_in(w, g, 0), i);
    const group prologue = prologue_of(w->s, g, i);
    loader l = {piece_width(c.samples), i ? INT64_MAX : elements_met(&c),
                prologue.count && x->op == &op_max_pool_gradient, .code = ""};
    const char *value = l.is_pooled      ? unpooled(w, &l, x)
                        : prologue.count ? computed(w, &l, &prologue)
                                         : text(w, "%s[e]", load_piece(w, &l, x));
    EMIT(w, "#define %s { %sEACH(WIDTH) to[e] = %s; }\n", name, l.code, value);
}
