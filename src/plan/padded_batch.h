/* Pads a short batch to the shapes of a full one, so that both run the same kernels. */
#pragma once

#include "plan/schedule.h"

/* Before values are merged, while batch norm's moments are still one op. If the graph allows no
 * padding, this changes nothing but s->padded_rows, to 0. Otherwise nodes get new ids. */
void pad_batch(schedule *s, const bool *needed);
