/* Allocations that are freed together, so that a failure half-way has nothing to undo. */
#pragma once

#include <stddef.h>

typedef struct region {
    struct region_block *newest;
} region;

/* Zeroed, or NULL. */
void *region_allocate(region *r, size_t count, size_t size);
void region_free(region *r);
