/* A prologue is the nodes that make an image operand of a convolution as it is loaded. */
#pragma once

#include "gpu/schedule/convolutions.h"

enum {
    MAX_PROLOGUE = 6,
    /* This leaves room in a group for its moments, winners or splits, and for two prologues. */
    MAX_EPILOGUE = MAX_GROUP - 3 - 2 * MAX_PROLOGUE,
};

/* That of operand i of the group's convolution, in order. It may be empty. */
group prologue_of(const schedule *s, const group *g, int i);
group without_prologues(const schedule *s, const group *g);
/* Whether an operand of a prologue is the same for all samples and pixels. */
bool is_per_channel(const node *x, const covey_shape *image);
/* For an operand that is 1 for the first samples and 0 for the rest, as a padded batch's mask is:
 * how many those are. 0 for any other, which is an image unless it is per channel. */
int64_t samples_kept_by(const node *x, const covey_shape *image);
/* A group's convolution, with what its pool and prologues change. */
convolution fused_convolution(const schedule *s, const group *g);

/* A member with smaller images may stay on the chip, where fused convolutions cannot run. */
bool is_large_image(const schedule *s, const node *n);
/* Whether a convolution's kernel reads the value, and as an image. Gives the operand, or -1. */
int image_operand(const schedule *s, const node *n, covey_value storage);
/* Whether g reads the value in element-wise nodes, and only at the element that they compute. */
bool reads_in_step(const schedule *s, const group *g, const node *value);
/* Has the readers of a loop or an unpooling compute its results, where that costs less than to
 * move them. Such are batch norm's result with its activation, and its gradient. */
void copy_to_readers(schedule *s, group *g);
