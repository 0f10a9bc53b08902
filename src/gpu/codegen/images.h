/* The writers of convolutions and pooling, and what they share. */
#pragma once

#include "gpu/codegen/elements.h"
#include "gpu/schedule/convolutions.h"

/* For a convolution or either gradient. */
void write_convolution(writer *w, group *g);
void write_weight_gradient(writer *w, group *g);
void write_added_splits(writer *w, group *g);
void write_pool(writer *w, group *g);

typedef struct named_number {
    const char *name;
    int64_t value;
} named_number;

void define_numbers(writer *w, const named_number *numbers, size_t count);
#define DEFINE_NUMBERS(w, ...)                                                                     \
    define_numbers(w, (const named_number[]){__VA_ARGS__},                                         \
                   sizeof((const named_number[]){__VA_ARGS__}) / sizeof(named_number))

/* Within a pass: the libraries and constants of any convolution's kernel. */
void define_convolution(writer *w, const convolution *c);
void define_tiling(writer *w, const conv_tiling *t);
/* The element of an image at the kernel's `sample` and `channel`, and this pixel. */
position image_position(writer *w, const covey_shape *shape, const char *row, const char *column);
/* Defines a macro that loads a piece of the convolution's operand i, or computes it. */
void define_loader(writer *w, const char *name, const group *g, int i);
