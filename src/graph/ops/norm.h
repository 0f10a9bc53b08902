/* Batch norm's statistics, for a back end that has a kernel for them. */
#pragma once

#include "graph/graph.h"

/* For each channel of its operand: the mean, and the sum of the squared deviations from it.
 * In a padded batch, attr.index is the number of real samples. Otherwise it is 0. */
enum { MOMENTS_MEAN, MOMENTS_SQUARES, MOMENTS_RESULTS };
extern const op op_channel_moments;
