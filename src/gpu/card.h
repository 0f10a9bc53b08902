/* What a fleet keeps on one GPU from run to run. All but card_open and card_close need its context
 * to be current. */
#pragma once

#include "gpu/compiler.h"
#include "gpu/driver.h"
#include "gpu/program.h"

enum { LANES = 8 }; /* streams, as many as the driver has work queues */

typedef struct allocation {
    cuda_address address;
    int64_t bytes;
} allocation;

/* What a graph has captured, besides its program. */
typedef struct launching {
    uint64_t members, slots, arenas, constants;
    int32_t count, clips;
} launching;

typedef struct module {
    struct module *next; /* which was used less recently */
    uint64_t serial;
    cuda_module handle;
    cuda_executable step;
    launching captured;
    cuda_function kernels[];
} module;

/* The card's copy of some of the host's data. */
typedef struct replica {
    struct replica *next;
    uintptr_t start;
    uint64_t version;
    allocation memory;
    bool is_in_use;
} replica;

typedef struct gpu_card {
    driver cuda;
    device device;
    compiler compiler;
    cuda_context context;
    cuda_stream lanes[LANES];
    module *modules;
    replica *replicas;
    allocation workspace;
} gpu_card;

/* After a failure it still needs closing. */
covey_status card_open(gpu_card *card, int ordinal);
void card_close(gpu_card *card);
covey_status card_enter(gpu_card *card);
void card_leave(gpu_card *card);

covey_status card_module(module **found, gpu_card *card, const gpu_program *program);
/* Makes the workspace at least so large, without keeping its contents. */
covey_status card_reserve(gpu_card *card, int64_t bytes);
/* False for the host's memory, and an error for another GPU's. */
covey_status card_owns(bool *owns, gpu_card *card, const void *pointer);
/* Where the card has these elements, of `unit` bytes each, of the host's, once the first lane has
 * done its work. */
covey_status card_replicate(uint64_t *address, gpu_card *card, const char *start, int64_t count,
                            int64_t unit, uint64_t version);

/* Once nothing is running: frees what no later run can use; or with `all`, all memory. */
void card_tidy(gpu_card *card, bool all);

/* The verdict of `covey doctor`, for this card with this driver, compiler and library. */
bool card_is_verified(const gpu_card *card);
covey_status card_set_verified(const gpu_card *card, bool is_verified);
