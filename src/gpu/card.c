#include "gpu/card.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { KEPT_MODULES = 64, PLAIN_SHARED_BYTES = 48 << 10 };

static covey_status identify(gpu_card *card, int ordinal)
{
    *card = (gpu_card){0};
    TRY(driver_open(&card->cuda));
    TRY(device_read(&card->device, &card->cuda, ordinal));
    if (card->device.shared_limit < MOST_SHARED_BYTES)
        return FAIL(COVEY_SYSTEM, "%s is too old: it gives a block under %d KB of shared memory",
                    card->device.name, MOST_SHARED_BYTES >> 10);
    return compiler_open(&card->compiler, card->device.architecture);
}

covey_status covey_gpu_describe(covey_gpu_info *info, int gpu)
{
    gpu_card card;
    covey_status status = identify(&card, gpu);
    *info = (covey_gpu_info){.multiprocessors = card.device.multiprocessors,
                             .memory = (int64_t)card.device.memory,
                             .is_verified = status == COVEY_OK && card_is_verified(&card)};
    memcpy(info->name, card.device.name, sizeof info->name);
    return status;
}

covey_status card_open(gpu_card *card, int ordinal)
{
    TRY(identify(card, ordinal));
    cuda_context context = NULL;
    TRY(CUDA(&card->cuda, cuDevicePrimaryCtxRetain, &context, card->device.handle));
    card->context = context;
    TRY(card_enter(card));
    covey_status status = COVEY_OK;
    for (int i = 0; i < LANES && status == COVEY_OK; i++)
        status = CUDA(&card->cuda, cuStreamCreate, &card->lanes[i], CUDA_NON_BLOCKING);
    card_leave(card);
    return status;
}

covey_status covey_gpu_free_memory(int64_t *bytes, int gpu)
{
    gpu_card card;
    size_t free_bytes = 0, total;
    covey_status status = card_open(&card, gpu);
    if (status == COVEY_OK && (status = card_enter(&card)) == COVEY_OK) {
        status = CUDA(&card.cuda, cuMemGetInfo_v2, &free_bytes, &total);
        card_leave(&card);
    }
    card_close(&card);
    *bytes = (int64_t)free_bytes;
    return status;
}

covey_status card_enter(gpu_card *card)
{
    return CUDA(&card->cuda, cuCtxPushCurrent_v2, card->context);
}

void card_leave(gpu_card *card)
{
    card->cuda.cuCtxPopCurrent_v2(&(cuda_context){NULL});
}

static void release(gpu_card *card, allocation *memory)
{
    if (memory->bytes)
        card->cuda.cuMemFree_v2(memory->address);
    *memory = (allocation){0};
}

static void drop_modules(gpu_card *card, module **first)
{
    for (module *m; (m = *first); free(m)) {
        *first = m->next;
        if (m->step)
            card->cuda.cuGraphExecDestroy(m->step);
        if (m->handle)
            card->cuda.cuModuleUnload(m->handle);
    }
}

static void drop_replicas(gpu_card *card, bool versioned_too)
{
    for (replica **link = &card->replicas, *r; (r = *link);) {
        if (r->is_in_use || (r->version && !versioned_too)) {
            link = &r->next;
            continue;
        }
        *link = r->next;
        release(card, &r->memory);
        free(r);
    }
}

void card_tidy(gpu_card *card, bool all)
{
    for (replica *r = card->replicas; r; r = r->next)
        r->is_in_use = false;
    drop_replicas(card, all);
    module **rest = &card->modules;
    for (int i = 0; i < KEPT_MODULES && *rest; i++)
        rest = &(*rest)->next;
    drop_modules(card, rest);
    if (all)
        release(card, &card->workspace);
}

void card_close(gpu_card *card)
{
    if (!card->context)
        return;
    /* Without the context the driver refuses each call, and the host's part is still freed. */
    bool has_entered = !card->cuda.cuCtxPushCurrent_v2(card->context);
    /* A garbage collector may call this in the middle of its host's capture, which freeing memory
     * would otherwise spoil. */
    unsigned capture_mode = CUDA_RELAXED_CAPTURE;
    bool is_relaxed = !card->cuda.cuThreadExchangeStreamCaptureMode(&capture_mode);
    card_tidy(card, true);
    drop_modules(card, &card->modules);
    for (int i = 0; i < LANES && card->lanes[i]; i++)
        card->cuda.cuStreamDestroy_v2(card->lanes[i]);
    if (is_relaxed)
        card->cuda.cuThreadExchangeStreamCaptureMode(&capture_mode);
    if (has_entered)
        card_leave(card);
    card->cuda.cuDevicePrimaryCtxRelease_v2(card->device.handle);
    card->context = NULL;
}

static covey_status load_module(module *m, gpu_card *card, const gpu_program *program)
{
    void *cubin;
    TRY(compiler_cubin(&cubin, &card->compiler, program->source));
    covey_status status = CUDA(&card->cuda, cuModuleLoadData, &m->handle, cubin);
    free(cubin);
    TRY(status);
    for (int i = 0; i < program->kernel_count; i++) {
        char name[32];
        snprintf(name, sizeof name, "kernel_%d", i);
        TRY(CUDA(&card->cuda, cuModuleGetFunction, &m->kernels[i], m->handle, name));
        if (program->shared_bytes[i] > PLAIN_SHARED_BYTES)
            TRY(CUDA(&card->cuda, cuFuncSetAttribute, m->kernels[i], CUDA_DYNAMIC_SHARED,
                     program->shared_bytes[i]));
    }
    return COVEY_OK;
}

covey_status card_module(module **found, gpu_card *card, const gpu_program *program)
{
    module **link = &card->modules;
    while (*link && (*link)->serial != program->serial)
        link = &(*link)->next;
    module *m = *link;
    if (m) {
        *link = m->next;
    } else {
        m = calloc(1, sizeof *m + (size_t)program->kernel_count * sizeof(cuda_function));
        if (!m)
            return FAIL(COVEY_NO_MEMORY, "out of memory for the kernels");
        m->serial = program->serial;
        covey_status status = load_module(m, card, program);
        if (status != COVEY_OK) {
            drop_modules(card, &m);
            return status;
        }
    }
    m->next = card->modules;
    *found = card->modules = m;
    return COVEY_OK;
}

static covey_status allocate(allocation *memory, gpu_card *card, int64_t bytes)
{
    covey_status status = CUDA(&card->cuda, cuMemAlloc_v2, &memory->address, (size_t)bytes);
    if (status == COVEY_NO_MEMORY) {
        drop_replicas(card, true);
        status = CUDA(&card->cuda, cuMemAlloc_v2, &memory->address, (size_t)bytes);
    }
    memory->bytes = status == COVEY_OK ? bytes : 0;
    if (status == COVEY_NO_MEMORY)
        error_set("out of memory: %.3g GB more are needed, of the card's %.3g GB",
                  (double)bytes / 1e9, (double)card->device.memory / 1e9);
    return status;
}

covey_status card_reserve(gpu_card *card, int64_t bytes)
{
    if (bytes <= card->workspace.bytes)
        return COVEY_OK;
    release(card, &card->workspace);
    return allocate(&card->workspace, card, bytes);
}

covey_status card_owns(bool *owns, gpu_card *card, const void *pointer)
{
    unsigned type = 0, wanted[] = {CUDA_MEMORY_TYPE, CUDA_OWNER};
    int owner = -1;
    void *values[] = {&type, &owner};
    TRY(CUDA(&card->cuda, cuPointerGetAttributes, 2, wanted, values, (uintptr_t)pointer));
    *owns = type == CUDA_DEVICE_MEMORY;
    if (*owns && owner != card->device.ordinal)
        return FAIL(COVEY_INVALID, "a tensor lies on GPU %d", owner);
    return COVEY_OK;
}

static covey_status add_replica(gpu_card *card, const char *start, int64_t bytes, uint64_t version)
{
    replica *r = calloc(1, sizeof *r);
    if (!r)
        return FAIL(COVEY_NO_MEMORY, "out of memory for a column");
    covey_status status = allocate(&r->memory, card, bytes);
    if (status == COVEY_OK)
        status = CUDA(&card->cuda, cuMemcpyHtoDAsync_v2, r->memory.address, start, (size_t)bytes,
                      card->lanes[0]);
    if (status != COVEY_OK) {
        release(card, &r->memory);
        free(r);
        return status;
    }
    *r = (replica){card->replicas, (uintptr_t)start, version, r->memory, false};
    card->replicas = r;
    return COVEY_OK;
}

/* And as well aligned as on the host, since one buffer may hold columns of several types. */
static bool contains(const replica *r, uintptr_t start, int64_t bytes, int64_t unit)
{
    return r->start <= start && (int64_t)(start - r->start) + bytes <= r->memory.bytes &&
           (int64_t)(start - r->start) % unit == 0;
}

covey_status card_replicate(uint64_t *address, gpu_card *card, const char *start, int64_t count,
                            int64_t unit, uint64_t version)
{
    replica *r = card->replicas;
    while (r && !(r->version == version && contains(r, (uintptr_t)start, count * unit, unit)))
        r = r->next;
    if (!r)
        TRY(add_replica(card, start, count * unit, version));
    r = r ? r : card->replicas;
    r->is_in_use = true;
    *address = r->memory.address + ((uintptr_t)start - r->start);
    return COVEY_OK;
}
