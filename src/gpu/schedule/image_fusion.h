/* What shares a pass with a convolution. Its group holds, after the convolution itself:
 *
 * - element-wise nodes, their sums for each channel, and batch norm's moments of the convolution;
 * - or a 2 x 2 max pool, element-wise nodes on that, and the pool's winners;
 * - perhaps, after an input gradient's epilogue, the weight's splits (see patches.h);
 * - and last, the unstored nodes that make its operands: element-wise ones, or an unpooling. */
#pragma once

#include "plan/schedule.h"

/* For each quad of a pooled image, which pixels of the windows had the maxima. The gradient of a
 * fused pool reads this in place of the unpooled image. */
extern const op op_pool_winners;

/* Its operand's pixels, a stride apart, among zeros. Only an epilogue computes it. */
extern const op op_spaced;

/* Whether op_channel_moments n will join the convolution that it reads. */
bool joins_convolution(const schedule *s, const node *n);
void fuse_images(schedule *s);
