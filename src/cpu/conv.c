/* Convolution and its input gradient. Each result pixel is one small matrix product,
 * [channels out] x [taps, channels in] x [batch], read from the images as they lie. Taps that fall
 * in the padding are left out, so nothing is unfolded, padded or multiplied by zero. */
#include "cpu/image.h"
#include "cpu/lower.h"

enum { MAX_SEGMENTS = 128 };

typedef struct convolution {
    const cpu_kernels *kernels;
    covey_conv options;
    bool backward, relu;
    image from, to;
    const node *weight, *bias, *gate;
    int64_t kernel[2];
    int64_t depth, rows; /* channels read and written, per group */
    int64_t tap_stride;  /* in the weight */
    int64_t weight_row, weight_group;
    int parts;
} convolution;

/* The pixel of `from` that `tap` reads for pixel `position` of the result, or -1. */
static int64_t source_of(const convolution *v, int axis, int64_t position, int64_t tap)
{
    const covey_conv *o = &v->options;
    int64_t source;
    if (v->backward) {
        int64_t unflipped = axis ? v->kernel[1] - 1 - tap : tap;
        source = position + o->padding[axis] - unflipped * o->dilation[axis];
        if (o->stride[axis] > 1)
            source = source % o->stride[axis] ? -1 : source / o->stride[axis];
    } else {
        source = conv_source(o, axis, position, tap);
    }
    return source >= 0 && source < (axis ? v->from.width : v->from.height) ? source : -1;
}

static void multiply_groups(const convolution *v, const call *c, product p, int64_t offset,
                            bool finishes)
{
    p.a = address(c, &v->weight->place);
    p.b = address(c, v->from.place);
    for (int64_t number = 0; number < v->options.groups; number++) {
        p.c = address(c, v->to.place) + offset;
        if (finishes) {
            p.relu = v->relu;
            p.row_bias = v->bias ? address(c, &v->bias->place) + number * v->rows : NULL;
            p.gate = v->gate ? address(c, &v->gate->place) + offset : NULL;
        }
        v->kernels->multiply(&p);
        p.a += v->weight_group;
        p.b += v->depth * v->from.batch;
        offset += v->rows * v->to.batch;
    }
}

static void run_pixel(const convolution *v, const call *c, int64_t row, int64_t column)
{
    segment segments[MAX_SEGMENTS];
    int64_t batch = v->to.batch, offset = pixel_offset(&v->to, row, column);
    product p = {.rows = v->rows,
                 .columns = batch,
                 .a_row = v->weight_row,
                 .a_step = 1,
                 .b_step = batch,
                 .c_row = batch,
                 .segments = segments};
    for (int64_t down = 0; down < v->kernel[0]; down++) {
        int64_t source_row = source_of(v, 0, row, down);
        for (int64_t across = 0; source_row >= 0 && across < v->kernel[1]; across++) {
            int64_t source_column = source_of(v, 1, column, across);
            if (source_column < 0)
                continue;
            segment next = {(down * v->kernel[1] + across) * v->tap_stride,
                            pixel_offset(&v->from, source_row, source_column), v->depth};
            segment *last = p.segment_count ? &segments[p.segment_count - 1] : NULL;
            if (last && next.a == last->a + last->depth &&
                next.b == last->b + last->depth * batch) {
                last->depth += next.depth;
                continue;
            }
            if (p.segment_count == MAX_SEGMENTS) {
                multiply_groups(v, c, p, offset, false);
                p.accumulate = true;
                p.segment_count = 0;
            }
            segments[p.segment_count++] = next;
        }
    }
    multiply_groups(v, c, p, offset, true);
}

static void run_convolution(const void *arguments, const call *c, int first, int end)
{
    const convolution *v = arguments;
    int64_t pixels = v->to.height * v->to.width;
    int64_t start = part_start(pixels, v->parts, first);
    int64_t row = start / v->to.width, column = start % v->to.width;
    for (int64_t left = part_start(pixels, v->parts, end) - start; left > 0 && !is_cancelled(c);
         left--) {
        run_pixel(v, c, row, column);
        if (++column == v->to.width) {
            column = 0;
            row++;
        }
    }
}

void lower_conv(lowering *l, group *g)
{
    const covey_graph *graph = l->s->graph;
    const node *n = node_of(graph, g->nodes[0]), *weight = input_of(graph, n, 1);
    epilogue end = epilogue_of(l, g);
    convolution v = {.kernels = l->kernels,
                     .options = n->attr.conv,
                     .backward = n->op == &op_conv_input_gradient,
                     .relu = end.relu,
                     .from = image_of(input_of(graph, n, 0)),
                     .to = image_of(end.result),
                     .weight = weight,
                     .bias = n->input_count == 3 ? input_of(graph, n, 2) : NULL,
                     .gate = end.gate,
                     .kernel = {weight->shape.dims[2], weight->shape.dims[3]}};
    v.depth = v.from.channels / v.options.groups;
    v.rows = v.to.channels / v.options.groups;
    /* The weight is [O][KH][KW][C / groups] going forward, and [C / groups][KH][KW][O] back. */
    v.tap_stride = v.backward ? v.from.channels : v.depth;
    v.weight_row = v.kernel[0] * v.kernel[1] * v.tap_stride;
    v.weight_group = v.backward ? v.depth : v.rows * v.weight_row;

    const image *output = v.backward ? &v.from : &v.to;
    double work =
        (double)shape_size(&weight->shape) * (double)(output->height * output->width * v.to.batch);
    v.parts = parts_for(work, v.to.height * v.to.width);
    convolution *arguments = add_pass(l, run_convolution, sizeof v, v.parts, work);
    if (arguments)
        *arguments = v;
}
