#include "base/region.h"

#include <stdint.h>
#include <stdlib.h>

struct region_block {
    struct region_block *older;
    max_align_t contents[];
};

void *region_allocate(region *r, size_t count, size_t size)
{
    if (size && count > SIZE_MAX / 2 / size)
        return NULL;
    struct region_block *block = calloc(1, sizeof *block + count * size);
    if (!block)
        return NULL;
    block->older = r->newest;
    r->newest = block;
    return block->contents;
}

void region_free(region *r)
{
    while (r->newest) {
        struct region_block *block = r->newest;
        r->newest = block->older;
        free(block);
    }
}
