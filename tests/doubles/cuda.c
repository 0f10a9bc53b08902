/* A double of libcuda.so.1: it numbers cards as CUDA does, counts memory, and refuses a process
 * that was forked after cuInit. It shares no code with covey's reading of CUDA_VISIBLE_DEVICES. */
#include <cuda.h>

#include "machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static pid_t started_in;
static int visible[MOST_CARDS], visible_count, current;

/* The largest card counts as the fastest. */
static int list_gpus(int gpus[MOST_CARDS], const fake_machine *m)
{
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool is_by_speed = !order || strcmp(order, "PCI_BUS_ID") != 0;
    int count = 0;
    for (int i = 0; i < m->count; i++) {
        if (m->cards[i].parent >= 0 || is(&m->cards[i], HIDDEN) || is(&m->cards[i], LOST))
            continue;
        int at = count++;
        for (; is_by_speed && at && m->cards[gpus[at - 1]].total < m->cards[i].total; at--)
            gpus[at] = gpus[at - 1];
        gpus[at] = i;
    }
    return count;
}

static int resolve(const char *entry, const fake_machine *m, const int *gpus, int count)
{
    char *end;
    long ordinal = strtol(entry, &end, 10);
    if (end != entry)
        return ordinal >= 0 && ordinal < count ? gpus[ordinal] : -1;
    for (int i = 0; strlen(entry) > 4 && i < m->count; i++)
        if (strncmp(m->cards[i].uuid, entry, strlen(entry)) == 0 && !is(&m->cards[i], LOST))
            return i;
    return -1;
}

CUresult cuInit(unsigned Flags)
{
    if (started_in || Flags)
        return started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
    fake_machine m = read_machine();
    int gpus[MOST_CARDS] = {0}, count = list_gpus(gpus, &m);
    const char *value = getenv("CUDA_VISIBLE_DEVICES");
    char entries[1024], *rest = entries;
    snprintf(entries, sizeof entries, "%s", value ? value : "0,1,2,3,4,5,6,7");
    visible_count = 0;
    for (int card; rest && (card = resolve(strsep(&rest, ","), &m, gpus, count)) >= 0;)
        visible[visible_count++] = card;
    started_in = visible_count ? getpid() : 0;
    return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count)
{
    *count = visible_count;
    return started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return ordinal < visible_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev)
{
    fake_machine m = read_machine();
    const char *at = m.cards[visible[dev]].uuid + 3;
    for (size_t i = 0; i < sizeof uuid->bytes; i++, at += 2) {
        at += *at == '-';
        uuid->bytes[i] = (char)strtol((char[]){at[0], at[1], '\0'}, NULL, 16);
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    fake_machine m = read_machine();
    snprintf(name, (size_t)len, "%s", m.cards[visible[dev]].name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice dev)
{
    *bytes = (size_t)read_machine().cards[visible[dev]].total;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    fake_machine m = read_machine();
    const fake_card *card = &m.cards[visible[dev]];
    *pctx = (CUcontext)&visible[dev];
    if (is(card, ONE_PROCESS) && !is(card, MPS) && !take_card(&m, visible[dev]))
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    return is(card, BROKEN) ? CUDA_ERROR_ECC_UNCORRECTABLE : CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    current = *(int *)ctx;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *dptr, size_t bytesize)
{
    fake_machine m = read_machine();
    *dptr = 1;
    if (is(&m.cards[current], LOST))
        return CUDA_ERROR_UNKNOWN;
    return take_memory(&m, current, (long long)bytesize) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
