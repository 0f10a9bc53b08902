/* A double of libnvidia-ml.so.1. It is compiled against NVIDIA's header, so the tests that load it
 * also check covey's own declarations. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include "machine.h"

#include <stdio.h>

enum { DRIVER_RESERVE = 300 << 20, FOREIGN_PID_OFFSET = 5 << 20 };

static char handles[MOST_CARDS];

static int position(nvmlDevice_t device)
{
    return (int)((char *)device - handles);
}

static nvmlReturn_t look_up(fake_card *card, nvmlDevice_t device)
{
    *card = read_machine().cards[position(device)];
    return is(card, LOST) ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

static int count_with_parent(const fake_machine *m, int parent)
{
    int count = 0;
    for (int i = 0; i < m->count; i++)
        count += m->cards[i].parent == parent;
    return count;
}

static nvmlReturn_t find(nvmlDevice_t *device, int parent, unsigned index)
{
    fake_machine m = read_machine();
    for (int i = 0; i < m.count; i++) {
        if (m.cards[i].parent != parent || index--)
            continue;
        *device = (nvmlDevice_t)&handles[i];
        return is(&m.cards[i], HIDDEN) ? NVML_ERROR_NO_PERMISSION
               : is(&m.cards[i], LOST) ? NVML_ERROR_GPU_IS_LOST
                                       : NVML_SUCCESS;
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlInit_v2(void)
{
    return (nvmlReturn_t)read_machine().nvml_status;
}

/* PyTorch calls this one. */
nvmlReturn_t nvmlInit(void)
{
    return nvmlInit_v2();
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *deviceCount)
{
    fake_machine m = read_machine();
    *deviceCount = (unsigned)count_with_parent(&m, -1);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device)
{
    return find(device, -1, index);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned length)
{
    fake_card card;
    nvmlReturn_t status = look_up(&card, device);
    snprintf(uuid, length, "%s", card.uuid);
    return status;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned length)
{
    fake_card card;
    nvmlReturn_t status = look_up(&card, device);
    snprintf(name, length, "%s", card.name);
    return status;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
    fake_machine m = read_machine();
    const fake_card *card = &m.cards[position(device)];
    if (is(card, LOST) || is(card, UNIFIED) || is(card, UNREADABLE))
        return is(card, LOST)      ? NVML_ERROR_GPU_IS_LOST
               : is(card, UNIFIED) ? NVML_ERROR_NOT_SUPPORTED
                                   : NVML_ERROR_NO_PERMISSION;
    memory->total = (unsigned long long)card->total + DRIVER_RESERVE;
    memory->used = (unsigned long long)read_use(&m, position(device)).bytes + DRIVER_RESERVE;
    memory->free = memory->total - memory->used;
    count_reading();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlMemory_t plain = {0};
    nvmlReturn_t status = nvmlDeviceGetMemoryInfo(device, &plain);
    *memory = (nvmlMemory_v2_t){.version = nvmlMemory_v2,
                                .total = plain.total,
                                .reserved = DRIVER_RESERVE,
                                .free = plain.free,
                                .used = plain.used - DRIVER_RESERVE};
    return status;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode)
{
    fake_card card;
    nvmlReturn_t status = look_up(&card, device);
    *mode = is(&card, ONE_PROCESS)  ? NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
            : is(&card, PROHIBITED) ? NVML_COMPUTEMODE_PROHIBITED
                                    : NVML_COMPUTEMODE_DEFAULT;
    return status;
}

/* `trait` is that of the cards whose processes this list has; 0 for the usual ones. */
static nvmlReturn_t list_processes(nvmlDevice_t device, unsigned *infoCount,
                                   nvmlProcessInfo_v2_t *infos, int trait)
{
    fake_machine m = read_machine();
    const fake_card *card = &m.cards[position(device)];
    if (is(card, UNLISTED))
        return NVML_ERROR_NOT_SUPPORTED;
    pause_if_asked();
    fake_use use = read_use(&m, position(device));
    if (trait != (is(card, MPS) ? MPS : is(card, DRAWN_ON) ? DRAWN_ON : 0))
        use.count = 0;
    unsigned capacity = *infoCount;
    *infoCount = (unsigned)use.count;
    if (*infoCount > capacity)
        return NVML_ERROR_INSUFFICIENT_SIZE;
    for (int i = 0; i < use.count; i++)
        infos[i] = (nvmlProcessInfo_v2_t){
            .pid = (unsigned)(use.users[i].pid + (is(card, FOREIGN_PIDS) ? FOREIGN_PID_OFFSET : 0)),
            .usedGpuMemory = (unsigned long long)use.users[i].bytes};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *infoCount,
                                                     nvmlProcessInfo_v2_t *infos)
{
    return list_processes(device, infoCount, infos, 0);
}

nvmlReturn_t nvmlDeviceGetMPSComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *infoCount,
                                                        nvmlProcessInfo_v2_t *infos)
{
    return list_processes(device, infoCount, infos, MPS);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v2(nvmlDevice_t device, unsigned *infoCount,
                                                      nvmlProcessInfo_v2_t *infos)
{
    return list_processes(device, infoCount, infos, DRAWN_ON);
}

nvmlReturn_t nvmlDeviceGetNumaNodeId(nvmlDevice_t device, unsigned *node)
{
    fake_card card;
    nvmlReturn_t status = look_up(&card, device);
    *node = 1;
    return status || is(&card, NUMA_NODE) ? status : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *currentMode, unsigned *pendingMode)
{
    fake_machine m = read_machine();
    *currentMode = *pendingMode = NVML_DEVICE_MIG_ENABLE;
    return count_with_parent(&m, position(device)) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count)
{
    (void)device;
    *count = 7;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *migDevice)
{
    /* Every other slot is empty. */
    return index % 2 ? NVML_ERROR_NOT_FOUND : find(migDevice, position(device), index / 2);
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id)
{
    *id = (unsigned)position(device);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id)
{
    (void)device;
    *id = 0;
    return NVML_SUCCESS;
}
