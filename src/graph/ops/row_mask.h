/* What a padded batch needs: masks, and counts. Both are data, so that batches of any number of
 * rows can run the same code. */
#pragma once

#include "graph/graph.h"

/* Along `axis`, entry i belongs to row i / inner % padded_rows. The first `rows` are real. */
typedef struct real_rows {
    int axis;
    int64_t inner, rows, padded_rows;
} real_rows;

/* x, with `filling` in its other rows. */
covey_value keep_rows(covey_graph *graph, covey_value x, real_rows kept, float filling);

/* A constant that a back end reads from memory, and never writes into code. */
extern const op op_data;
/* One with the value of that constant. */
covey_value as_data(covey_graph *graph, covey_value constant);

static inline bool may_be_code(const node *n)
{
    return n->op->kind == KIND_CONSTANT && n->op != &op_data;
}
