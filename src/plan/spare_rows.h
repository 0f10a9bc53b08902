/* Keeps a padded batch's spare rows out of all sums over the batch.
 *
 * A spare row repeats a real one, so it is as finite and as valid as that. It is masked where a
 * gradient begins. Backpropagation is linear, so its gradients then stay zero, and the products
 * that give the weights' gradients need no mask of their own. */
#pragma once

#include "plan/batch_axes.h"

typedef struct padded_graph {
    covey_graph *graph;
    const batch_axis *axes; /* of the first `count` nodes */
    const bool *needed;
    int count;
    int64_t rows, padded_rows;
} padded_graph;

/* A spare row has draws of its own. A statistic of the real rows need not cover it then, so that
 * x - min(x) may be negative there, and batch norm huge. Whether a row may read such a one. */
bool rows_read_drawn_statistics(const padded_graph *p);

/* The shapes are the padded ones. Adds its nodes last, out of order. */
void mask_spare_rows(const padded_graph *p);

/* Whether n reads rows and gives none. */
static inline bool sums_rows(const padded_graph *p, const node *n)
{
    bool reads_rows = false;
    for (int i = 0; i < n->input_count; i++)
        reads_rows |= has_rows(p->axes, n->inputs[i]);
    return reads_rows && !has_rows(p->axes, n->id);
}
