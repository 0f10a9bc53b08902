/* Keeps a padded batch's spare rows out of all sums over the batch.
 *
 * A spare row repeats a real one, so it is as finite and as valid as that. It is masked where a
 * gradient begins. Backpropagation is linear, so its gradients then stay zero, and the products
 * that give the weights' gradients need no mask of their own. Other sums mask their operands. */
#pragma once

#include "plan/batch_axes.h"

typedef struct padded_graph {
    covey_graph *graph;
    const batch_axis *axes; /* of the first `count` nodes */
    const bool *needed;
    bool *is_fatal; /* by node: whether an infinity there makes a weight infinite or NaN */
    int count;
    int64_t rows, padded_rows;
} padded_graph;

/* Spreads is_fatal from the weights' gradients and new values, which the caller has marked. */
void find_fatal_values(const padded_graph *p);

/* Where the last row makes a gradient infinite, its copies add 0 times infinity, which is NaN. That
 * is no matter if the gradient ruins a weight either way. Whether a product gives one that may not,
 * since it is clipped by value, say, or left for other code. Exact masks would slow all batches. */
bool may_recover_from_infinity(const padded_graph *p);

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
