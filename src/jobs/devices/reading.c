/* What is on each GPU now. A reading that fails is UNKNOWN, never zero. */
#include "base/arithmetic.h"
#include "jobs/devices/gpus.h"
#include "support/clock.h"
#include "support/units.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

/* No process that uses CUDA takes less. */
#define LEAST_CONTEXT (128 * MEBIBYTE)

enum { MOST_READINGS = 4 };

static int read_memory(gpu_info *gpu, const nvml *library)
{
    nvml_memory_v2 exact = {.version = NVML_MEMORY_VERSION};
    nvml_memory memory = {0};
    int status = NVML_OK;
    if (library->memory_v2 && library->memory_v2(gpu->handle, &exact) == NVML_OK)
        memory = (nvml_memory){.total = exact.total - exact.reserved, .free = exact.free};
    else
        status = library->memory(gpu->handle, &memory);
    gpu->state.is_unified = status == NVML_UNSUPPORTED || (status == NVML_OK && !memory.total);
    if (gpu->state.is_unified) {
        gpu->state.total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
        gpu->state.free = min64(covey_available_memory(), gpu->state.total);
    } else if (status == NVML_OK && memory.total <= INT64_MAX / 4 && memory.free <= memory.total) {
        gpu->state.total = (int64_t)memory.total;
        gpu->state.free = (int64_t)memory.free;
    }
    return status;
}

/* A process may be on several lists. */
static void add_user(gpu_info *gpu, const nvml_process *found, bool only_draws)
{
    for (int i = 0; i < gpu->users.count; i++)
        if (gpu->users.items[i].pid == (pid_t)found->pid)
            return;
    gpu->knows_users &= found->memory != ULLONG_MAX;
    LIST_ADD(gpu->users, (gpu_user){(pid_t)found->pid, (int64_t)found->memory, only_draws});
}

static bool add_users(gpu_info *gpu, nvml_lister *list, bool only_draws)
{
    int status = list ? NVML_TOO_SMALL : NVML_UNSUPPORTED;
    for (unsigned capacity = 64; status == NVML_TOO_SMALL && capacity <= 1 << 16; capacity *= 4) {
        SCOPED nvml_process *found = allocate(capacity, sizeof *found);
        unsigned count = capacity;
        status = list(gpu->handle, &count, found);
        for (unsigned i = 0; status == NVML_OK && i < count && i < capacity; i++)
            add_user(gpu, &found[i], only_draws);
    }
    return status == NVML_OK;
}

static void read_users(gpu_info *gpu, const nvml *library)
{
    gpu->knows_users = true;
    gpu->users.count = 0;
    bool lists_programs = add_users(gpu, library->processes, false);
    int programs = gpu->users.count;
    bool lists_clients = add_users(gpu, library->mps_processes, false);
    /* Otherwise the MPS server, which outlives its clients, would seem to hold an exclusive GPU for
     * ever. */
    gpu->state.has_mps |= gpu->expects_mps && gpu->users.count > programs;
    add_users(gpu, library->graphics_processes, true);
    gpu->knows_users &= lists_programs && (lists_clients || !gpu->state.has_mps);
}

/* The memory and the processes come from two calls. What a job takes or frees between them would
 * be set against other programs' memory, and hide it. So the memory is read on both sides, until it
 * stands still. If it never does, the fuller of the last two readings counts. */
static void read_users_with_memory(gpu_info *gpu, const nvml *library)
{
    gpu_state *state = &gpu->state;
    for (int readings = 1;; readings++) {
        int64_t before = state->free;
        read_users(gpu, library);
        if (before == UNKNOWN || state->is_unified)
            return;
        read_memory(gpu, library);
        if (llabs(state->free - before) <= READING_NOISE || readings == MOST_READINGS) {
            state->free = min64(state->free, before);
            return;
        }
    }
}

/* Memory that no process owns is usually about to be freed, so wait before counting it as
 * leaked. */
static void follow_unlisted(gpu_info *gpu, int64_t unlisted)
{
    if (unlisted > gpu->unlisted + READING_NOISE)
        gpu->unlisted_grew_at = now();
    if (unlisted > gpu->unlisted + READING_NOISE || unlisted < gpu->unlisted)
        gpu->unlisted = unlisted;
    /* A GPU that has kept this much is known to keep it. */
    bool has_stayed =
        now() - gpu->unlisted_grew_at >= DRAIN_TIMEOUT || gpu->state.unowned > GIBIBYTE;
    gpu->state.unowned = has_stayed ? unlisted : min64(gpu->state.unowned, unlisted);
}

static void read_use(gpu_info *gpu, const visible_gpus *all)
{
    gpu_state *state = &gpu->state;
    read_users_with_memory(gpu, &all->library);
    int64_t listed = 0;
    state->is_held = false;
    for (int i = 0; i < gpu->users.count; i++) {
        listed += gpu->knows_users ? gpu->users.items[i].bytes : 0;
        state->is_held |= !gpu->users.items[i].only_draws;
    }
    if (gpu->is_numa_node && state->free != UNKNOWN && !state->is_unified)
        state->free = gpu->knows_users ? max64(0, state->total - listed) : UNKNOWN;
    bool is_readable = state->free != UNKNOWN && !state->is_unified;
    int64_t unlisted = is_readable ? max64(0, state->total - state->free - listed) : 0;
    bool is_list_whole = gpu->knows_users && all->sees_everyone;
    state->is_held |= !is_list_whole && unlisted > LEAST_CONTEXT;
    follow_unlisted(gpu, is_list_whole ? unlisted : 0);
}

void gpus_read(visible_gpus *gpus)
{
    for (int i = 0; i < gpus->list.count; i++) {
        gpu_info *read = &gpus->list.items[i];
        read->state.free = UNKNOWN;
        read->knows_users = false;
        read->users.count = 0;
        if (read->handle && !read->is_lost)
            read->is_lost = nvml_is_lost(read_memory(read, &gpus->library));
        if (read->is_lost) {
            read->problem = "the driver has lost it";
            gpus->needs_uuids = true; /* CUDA may renumber the rest */
        } else if (read->handle) {
            read_use(read, gpus);
        }
        read->state.takes_one_process = read->is_exclusive && !read->state.has_mps;
        read->state.is_usable = !read->problem;
    }
}
