/* Lists a graph's nodes anew, for a pass that puts others between them. Nodes get new ids. */
#pragma once

#include "graph/graph.h"

typedef struct relisting {
    node *const *old;
    int old_count;
    covey_value *new_ids; /* by old id */
} relisting;

/* Empties the graph's list, for graph_append to fill. False after a failure. */
bool begin_relisting(relisting *r, covey_graph *graph);
void rename_operands(const relisting *r, node *n);
/* Renames these values, and those that nodes name otherwise than as operands. */
void end_relisting(const relisting *r, covey_value *values, int count);

/* Moves each node that was added after its readers to just before the first of them. */
void restore_order(covey_graph *graph, covey_value *values, int count);
