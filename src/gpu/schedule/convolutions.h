/* How a convolution, or a gradient of one, is divided among warps on tensor cores. The kernels'
 * words are defined in gpu/kernels/images.h. */
#pragma once

#include "gpu/target.h"

/* How an image operand is loaded. */
typedef struct conv_operand {
    int64_t images;   /* that it is made from */
    bool is_computed; /* from those and from numbers for each channel */
} conv_operand;

/* A source image, and a result whose pixels the slots cover. For a weight gradient, these are the
 * forward convolution's. Pairs are rows and columns. */
typedef struct convolution {
    const covey_conv *options;
    terms terms;
    bool is_backwards; /* an input gradient */
    bool is_pooled;    /* the forward convolution's result is, in the same kernel */
    conv_operand operands[2];
    int64_t spare_registers; /* that a tile must leave */
    int64_t samples, groups;
    int64_t channels, outputs; /* of one group's source and result */
    int64_t taps[2], source[2], result[2];
} convolution;

/* What both kinds of kernel choose. */
typedef struct conv_tiling {
    int64_t pixels, fragments; /* of a warp: a strip's columns, and eights of outputs */
    int64_t strips, slots, group_tiles, tiles;
    int64_t strip_step, first_column, end_column; /* in the source, from a strip's own place */
    int64_t batch; /* of those columns, whose loads may all be under way at once */
    int64_t blocks;
    int64_t products; /* mma instructions for a member, if no step is passed over */
    bool needs_all_registers;
    double cycles; /* a rough estimate, by which tilings are compared */
} conv_tiling;

typedef struct image_tiling {
    conv_tiling base;
    int64_t tile_warps; /* a block's other warps take other slots */
    int64_t steps, parts;
    int64_t held; /* a lane's floats of the weights, for one tap column and step */
} image_tiling;

typedef struct weight_tiling {
    conv_tiling base;
    int64_t row_fragments, row_tiles, row_warps, depth_warps;
    int64_t splits, split_steps;
} weight_tiling;

/* Whether n is a convolution or a gradient of one that these kernels compute. The general
 * contraction has the rest. Layouts do not matter. */
bool has_conv_kernel(const schedule *s, const node *n);
convolution convolution_of(const schedule *s, const node *n, bool is_pooled);
image_tiling tile_image(const convolution *c);
weight_tiling tile_weight_gradient(const convolution *c);

static inline int64_t quads_in(int64_t samples)
{
    return (samples + 3) / 4;
}

/* The samples that move in one access. */
static inline int piece_width(int64_t samples)
{
    return samples % 4 == 0 ? 4 : samples % 2 == 0 ? 2 : 1;
}
