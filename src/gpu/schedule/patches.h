/* Both gradients of a narrow convolution in one pass. Such a layer waits for memory, and apart
 * each would load the same two images. The kernel is gpu/kernels/conv_patches.h. */
#pragma once

#include "gpu/schedule/convolutions.h"

/* In an input gradient's group: each block's share of the weight gradient. Its operand is the
 * forward convolution's source, which it reads as an epilogue would. */
extern const op op_weight_splits;
/* What is left of that weight gradient. */
extern const op op_add_splits;

/* A patch is some pixels of the input gradient, for four quads. */
typedef struct patch_tiling {
    int64_t size[2], staged[2]; /* rows and columns: its own, and those of the source it meets */
    int64_t counts[2], patches;
    int64_t steps;         /* eights of the source's channels */
    int64_t turns, blocks; /* a block takes so many patches. No blocks, if the kernel is unfit */
    int64_t shared_floats;
} patch_tiling;

patch_tiling tile_patches(const convolution *c, const gpu_target *gpu);
/* Has input gradients take the products of their weight gradients, where they can. It comes after
 * their epilogues and before their prologues. */
void pair_gradients(schedule *s);
