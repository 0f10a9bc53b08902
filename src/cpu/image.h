/* A tensor laid out [H][W][C][N], as the layout pass arranges for convolution and pooling. */
#pragma once

#include "graph/graph.h"

typedef struct image {
    const placement *place;
    int64_t batch, channels, height, width;
    int64_t pixel, row; /* strides */
} image;

static inline image image_of(const node *n)
{
    const int64_t *dims = n->shape.dims;
    int64_t pixel = dims[0] * dims[1];
    return (image){&n->place, dims[0], dims[1], dims[2], dims[3], pixel, pixel * dims[3]};
}

static inline int64_t pixel_offset(const image *i, int64_t row, int64_t column)
{
    return row * i->row + column * i->pixel;
}
