/* What is on each card now. A reading that fails is UNKNOWN, never zero. */
#include "base/arithmetic.h"
#include "jobs/common/units.h"
#include "jobs/devices/cards.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

static int read_memory(card *c, const nvml *library)
{
    nvml_memory_v2 exact = {.version = NVML_MEMORY_VERSION};
    nvml_memory memory = {0};
    int status = NVML_OK;
    if (library->memory_v2 && library->memory_v2(c->handle, &exact) == NVML_OK)
        memory = (nvml_memory){.total = exact.total - exact.reserved, .free = exact.free};
    else
        status = library->memory(c->handle, &memory);
    c->state.is_unified = status == NVML_UNSUPPORTED || (status == NVML_OK && !memory.total);
    if (c->state.is_unified) {
        c->state.total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
        c->state.free = min64(covey_available_memory(), c->state.total);
    } else if (status == NVML_OK && memory.total <= INT64_MAX / 4 && memory.free <= memory.total) {
        c->state.total = (int64_t)memory.total;
        c->state.free = (int64_t)memory.free;
    }
    return status;
}

static void read_users(card *c, const nvml *library)
{
    int status = library->processes ? NVML_TOO_SMALL : NVML_UNSUPPORTED;
    for (unsigned capacity = 64; status == NVML_TOO_SMALL && capacity <= 1 << 16; capacity *= 4) {
        nvml_process *found = allocate(capacity, sizeof *found);
        unsigned count = capacity;
        status = library->processes(c->handle, &count, found);
        c->knows_users = status == NVML_OK;
        for (unsigned i = 0; status == NVML_OK && i < count && i < capacity; i++) {
            c->knows_users &= found[i].memory != ULLONG_MAX;
            LIST_ADD(c->users, (card_user){(pid_t)found[i].pid, (int64_t)found[i].memory});
        }
        free(found);
    }
}

void cards_read(cards *c)
{
    for (int i = 0; i < c->list.count; i++) {
        card *read = &c->list.items[i];
        read->state.free = UNKNOWN;
        read->knows_users = false;
        read->users.count = 0;
        if (read->handle && !read->is_lost)
            read->is_lost = nvml_is_lost(read_memory(read, &c->library));
        if (read->is_lost) {
            read->trouble = "the driver has lost it";
            c->needs_uuids = true; /* CUDA may renumber the rest */
        } else if (read->handle) {
            read_users(read, &c->library);
        }
        read->state.is_usable = !read->trouble;
    }
}
