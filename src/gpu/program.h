/* A plan's form for GPUs: the source of its kernels, and the launches of one step. It depends on
 * neither the card nor the number of members, so results do not either. */
#pragma once

#include "fleet/plan.h"
#include "gpu/device/records.h"

enum { MOST_SHARED_BYTES = 64 << 10 }; /* for a block, on the smallest card that is supported */

typedef struct gpu_launch {
    int kernel;
    int blocks[2]; /* per member, without and with clipping in the group; 0 leaves it out */
    int32_t numbers[MOST_NUMBERS];
} gpu_launch;

typedef struct gpu_program {
    uint64_t serial; /* no other program of this process has it */
    const char *source;
    bool is_resident; /* one launch takes many steps, with the member in shared memory */
    gpu_launch *launches;
    int *shared_bytes; /* by kernel, whose name is "kernel_" and its number */
    int launch_count, kernel_count;
    void *constants; /* the table of chunks, then the graph's constants */
    int64_t constant_bytes, arena_size;
    const bounds **checks;
    int64_t flops, moved_bytes;
} gpu_program;

/* After the memory plan, which it may make again. NULL leaves the failure in the graph's status. */
const gpu_program *gpu_compile(const covey_plan *plan, schedule *s, bool may_reside);
