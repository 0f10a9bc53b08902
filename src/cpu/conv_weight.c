/* A convolution's weight gradient, [KH][KW][C / groups][O], summed over pixels and the batch.
 *
 * With enough output channels to fill vectors, a few pixels of the output's gradient are
 * transposed into a panel, which then meets every tap. With fewer, as in a first or a depthwise
 * layer, vectors run along the batch and each weight is a dot product. */
#include "cpu/image.h"
#include "cpu/lower.h"

#include <string.h>

enum {
    PANEL_DEPTH = 256,
    PANEL_WIDTH = 16,
    FEW_OUTPUTS = 8,
    WANTED_PARTS = 8,     /* more would spend too long adding up partial results */
    DOT_FLOATS = 1 << 12, /* of one row of each image, to stay in the first-level cache */
};

typedef struct weight_gradient {
    const cpu_kernels *kernels;
    covey_conv options;
    image x, dy;
    int64_t kernel[2], inputs, outputs; /* channels per group */
    int64_t size;
    placement partials; /* one result per band of rows */
    /* A part is a band of rows and a share of the strips, each some outputs of one group. */
    int64_t bands, shares, strips, strips_per_group;
    int64_t block_pixels;
} weight_gradient;

/* Pixels [first, end) of one output row, for one strip and rows [sample, sample + samples) of the
 * batch. */
typedef struct block {
    int64_t row, first, end;
    int64_t group, output, output_count;
    int64_t sample, samples;
    const float *x, *dy, *panel;
    float *result;
} block;

/* Narrows [first, end) to the output pixels at which a tap reads a real one. */
static void clip_to_input(int64_t *first, int64_t *end, const weight_gradient *v, int64_t across)
{
    while (*first < *end && conv_source(&v->options, 1, *first, across) < 0)
        ++*first;
    while (*first < *end && conv_source(&v->options, 1, *end - 1, across) >= v->x.width)
        --*end;
}

/* Adds to `taps` neighbouring taps from (down, across), over output pixels [first, end). */
static void add_taps(const weight_gradient *v, const block *b, int64_t down, int64_t across,
                     int64_t taps, int64_t first, int64_t end)
{
    int64_t batch = v->x.batch, x_step = v->options.stride[1] * v->x.pixel;
    const float *x = b->x + b->group * v->inputs * batch + b->sample +
                     pixel_offset(&v->x, conv_source(&v->options, 0, b->row, down),
                                  conv_source(&v->options, 1, first, across));
    float *c = b->result + (down * v->kernel[1] + across) * v->inputs * v->dy.channels + b->output;
    if (!b->panel) {
        v->kernels->dot(&(dot_products){
            .a_rows = b->output_count,
            .b_rows = taps * v->inputs,
            .length = batch,
            .runs = end - first,
            .a_run = v->dy.pixel,
            .b_run = x_step,
            .a = b->dy + pixel_offset(&v->dy, b->row, first) + b->output * batch,
            .b = x,
            .c = c,
            .c_a = 1,
            .c_b = v->dy.channels,
        });
        return;
    }
    segment segments[PANEL_DEPTH];
    for (int64_t i = 0; i < end - first; i++)
        segments[i] =
            (segment){i * x_step, (first - b->first + i) * b->samples * PANEL_WIDTH, b->samples};
    v->kernels->multiply(&(product){.rows = taps * v->inputs,
                                    .columns = b->output_count,
                                    .a = x,
                                    .b = b->panel,
                                    .c = c,
                                    .a_row = batch,
                                    .a_step = 1,
                                    .b_step = PANEL_WIDTH,
                                    .c_row = v->dy.channels,
                                    .segments = segments,
                                    .segment_count = end - first,
                                    .accumulate = true});
}

static void add_block(const weight_gradient *v, const block *b)
{
    bool taps_adjoin = v->options.groups == 1 && v->options.dilation[1] == 1;
    for (int64_t across = 0, taps; across < v->kernel[1]; across += taps) {
        int64_t first = b->first, end = b->end;
        clip_to_input(&first, &end, v, across);
        for (taps = 1; taps_adjoin && across + taps < v->kernel[1]; taps++) {
            int64_t next_first = b->first, next_end = b->end;
            clip_to_input(&next_first, &next_end, v, across + taps);
            if (next_first != first || next_end != end)
                break;
        }
        for (int64_t down = 0; first < end && down < v->kernel[0]; down++) {
            int64_t source = conv_source(&v->options, 0, b->row, down);
            if (source >= 0 && source < v->x.height)
                add_taps(v, b, down, across, taps, first, end);
        }
    }
}

static void add_through_panel(const weight_gradient *v, block b)
{
    _Alignas(64) float panel[PANEL_DEPTH * PANEL_WIDTH];
    int64_t batch = v->dy.batch;
    b.panel = panel;
    for (b.sample = 0; b.sample < batch; b.sample += PANEL_DEPTH) {
        b.samples = min64(PANEL_DEPTH, batch - b.sample);
        for (int64_t pixel = b.first; pixel < b.end; pixel++)
            v->kernels->gather(panel + (pixel - b.first) * b.samples * PANEL_WIDTH, PANEL_WIDTH,
                               b.dy + pixel_offset(&v->dy, b.row, pixel) + b.output * batch +
                                   b.sample,
                               1, batch, b.samples, b.output_count);
        add_block(v, &b);
    }
}

static void select_strip(block *b, const weight_gradient *v, int64_t strip)
{
    int64_t within = strip % v->strips_per_group * PANEL_WIDTH;
    b->group = strip / v->strips_per_group;
    b->output = b->group * v->outputs + within;
    b->output_count = min64(PANEL_WIDTH, v->outputs - within);
}

static void run_part(const weight_gradient *v, const call *c, int64_t band, int64_t share)
{
    block b = {.x = address(c, v->x.place),
               .dy = address(c, v->dy.place),
               .result = address(c, &v->partials) + band * v->size};
    int64_t first_strip = part_start(v->strips, v->shares, share);
    int64_t end_strip = part_start(v->strips, v->shares, share + 1);
    select_strip(&b, v, end_strip);
    int64_t end_output = b.output;
    select_strip(&b, v, first_strip);
    for (int64_t at = 0; at < v->size; at += v->dy.channels)
        memset(b.result + at + b.output, 0, sizeof(float) * (size_t)(end_output - b.output));

    int64_t end_row = part_start(v->dy.height, v->bands, band + 1);
    for (b.row = part_start(v->dy.height, v->bands, band); b.row < end_row; b.row++)
        for (b.first = 0; b.first < v->dy.width && !is_cancelled(c); b.first = b.end) {
            b.end = min64(v->dy.width, b.first + v->block_pixels);
            for (int64_t strip = first_strip; strip < end_strip; strip++) {
                select_strip(&b, v, strip);
                if (v->outputs < FEW_OUTPUTS)
                    add_block(v, &b);
                else
                    add_through_panel(v, b);
            }
        }
}

static void run_weight_gradient(const void *arguments, const call *c, int first, int end)
{
    const weight_gradient *v = arguments;
    for (int part = first; part < end; part++)
        run_part(v, c, part / v->shares, part % v->shares);
}

void lower_conv_weight_gradient(lowering *l, group *g)
{
    const covey_graph *graph = l->s->graph;
    const node *n = node_of(graph, g->nodes[0]);
    weight_gradient v = {.kernels = l->kernels,
                         .options = n->attr.conv,
                         .x = image_of(input_of(graph, n, 0)),
                         .dy = image_of(input_of(graph, n, 1)),
                         .kernel = {n->shape.dims[2], n->shape.dims[3]},
                         .inputs = n->shape.dims[1],
                         .outputs = n->shape.dims[0] / n->attr.conv.groups,
                         .size = shape_size(&n->shape),
                         .partials = n->place};
    v.strips_per_group = ceil_div(v.outputs, PANEL_WIDTH);
    v.strips = v.strips_per_group * v.options.groups;
    int64_t pixels =
        v.outputs < FEW_OUTPUTS ? DOT_FLOATS / (v.dy.batch * v.outputs) : PANEL_DEPTH / v.dy.batch;
    v.block_pixels = ceil_div(v.dy.width, ceil_div(v.dy.width, max64(1, pixels)));

    double work = (double)v.size * (double)(v.dy.height * v.dy.width * v.dy.batch);
    int64_t wanted = parts_for(work, work > (double)(1U << 30) ? MAX_PARTS : WANTED_PARTS);
    v.shares = min64(wanted, v.strips);
    v.bands = min64(wanted / v.shares, v.dy.height);
    if (v.bands > 1)
        v.partials = (placement){.storage = add_workspace(l->s, g, v.bands * v.size)};
    weight_gradient *arguments =
        add_pass(l, run_weight_gradient, sizeof v, v.bands * v.shares, work);
    if (arguments)
        *arguments = v;
    if (v.bands > 1)
        add_combining_pass(l, COVEY_ADD, &n->place, &v.partials, v.size, v.bands);
}
