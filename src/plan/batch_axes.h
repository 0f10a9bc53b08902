/* Where the batch's rows lie in each value of a graph, and which nodes sum over them. */
#pragma once

#include "graph/graph.h"

/* Along `axis`, entry i belongs to row i / inner % rows. A value without rows has an inner of 0. */
typedef struct batch_axis {
    int axis;
    int64_t inner;
} batch_axis;

/* Fills `found`, by node, for those that are needed. The inputs of `rows` rows are the batch. False
 * if rows meet otherwise than in a reduction, a product or batch norm. */
bool find_batch_axes(batch_axis *found, const covey_graph *graph, const bool *needed, int64_t rows);

static inline bool has_rows(const batch_axis *axes, covey_value value)
{
    return axes[value].inner > 0;
}

/* Whether the rows follow each other in row-major order, each in one piece. */
static inline bool is_outermost(batch_axis at, const covey_shape *shape, int64_t rows)
{
    int64_t size = 1;
    for (int axis = 0; axis <= at.axis; axis++)
        size *= shape->dims[axis];
    return size == rows * at.inner;
}

/* Whether n picks among the rows of its table. Spare rows come last, so no index means one. */
bool picks_rows(const batch_axis *axes, const node *n);

/* Whether it is a scan's tape, whose rows are rounded up to whole tiles. */
bool is_tape(const covey_graph *graph, const node *n);
