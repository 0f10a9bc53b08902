/* Finds the cards that the inherited environment allows, and how a job is to name each. */
#include "jobs/common/units.h"
#include "jobs/devices/cards.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { CUDA_STUB = 34, CUDA_NO_DEVICE = 100, CUDA_BAD_DEVICE = 101 };

static card describe(const nvml *library, nvml_device handle, int ordinal)
{
    card c = {.handle = handle, .ordinal = ordinal, .state = {.total = UNKNOWN, .free = UNKNOWN}};
    c.is_lost = !handle || nvml_is_lost(library->uuid(handle, c.uuid, sizeof c.uuid));
    if (!c.is_lost && library->name)
        library->name(handle, c.name, sizeof c.name);
    int mode = 0;
    if (!c.is_lost && library->compute_mode)
        library->compute_mode(handle, &mode);
    c.state.takes_one_process = mode == NVML_MODE_ONE_PROCESS;
    if (mode == NVML_MODE_PROHIBITED)
        c.trouble = "its compute mode is prohibited";
    if (!*c.uuid)
        snprintf(c.uuid, sizeof c.uuid, "unnamed-%d", ordinal);
    memcpy(c.gpu_uuid, c.uuid, sizeof c.uuid);
    return c;
}

static bool has_mig_on(const nvml *library, nvml_device handle)
{
    unsigned current, pending;
    return library->mig_mode && library->mig_count && library->mig_device &&
           library->mig_mode(handle, &current, &pending) == NVML_OK && current;
}

static void add_instances(card_list *all, const nvml *library, const card *whole)
{
    unsigned slots = 0;
    library->mig_count(whole->handle, &slots);
    for (unsigned slot = 0; slot < slots; slot++) {
        nvml_device handle;
        if (library->mig_device(whole->handle, slot, &handle) != NVML_OK)
            continue;
        card c = describe(library, handle, whole->ordinal);
        c.state.is_partition = true;
        memcpy(c.gpu_uuid, whole->uuid, sizeof c.gpu_uuid);
        unsigned gpu, compute;
        if (library->gpu_instance && library->gpu_instance(handle, &gpu) == NVML_OK &&
            library->compute_instance && library->compute_instance(handle, &compute) == NVML_OK)
            snprintf(c.old_mig_name, sizeof c.old_mig_name, "MIG-%s/%u/%u", whole->uuid, gpu,
                     compute);
        LIST_ADD(*all, c);
    }
}

static int list_all(card_list *all, cards *c)
{
    unsigned count = 0;
    int status = nvml_open(&c->library);
    if (status || (status = c->library.count(&count)))
        return status;
    for (unsigned index = 0, ordinal = 0; index < count; index++) {
        nvml_device handle;
        status = c->library.device(index, &handle);
        /* CUDA does not number a card that a cgroup hides. */
        if (status && !nvml_is_lost(status))
            continue;
        card whole = describe(&c->library, status ? NULL : handle, (int)ordinal++);
        bool is_split = !whole.is_lost && has_mig_on(&c->library, handle);
        c->needs_uuids |= whole.is_lost || is_split;
        if (is_split)
            add_instances(all, &c->library, &whole);
        else
            LIST_ADD(*all, whole);
    }
    return NVML_OK;
}

static bool names_ordinals(const char *visible)
{
    return visible && isdigit((unsigned char)visible[strspn(visible, " +")]);
}

/* By default CUDA puts the fastest card first, and does not say how it judges. */
static bool may_be_reordered(const card_list *all)
{
    const char *order = getenv("CUDA_DEVICE_ORDER");
    bool is_pci = order && equal(order, "PCI_BUS_ID");
    for (int i = 0; i < all->count; i++) {
        const card *c = &all->items[i];
        if (c->is_lost || (!is_pci && !equal(c->name, all->items[0].name)))
            return true;
    }
    return false;
}

static bool uses_mps(void)
{
    return getenv("CUDA_MPS_PIPE_DIRECTORY") || access("/tmp/nvidia-mps/control", F_OK) == 0;
}

static bool is_deliberately_none(const char *visible)
{
    return visible && (!*visible || starts_with(visible, "-1") || equal(visible, "NoDevFiles"));
}

/* Without NVML, a job gets the inherited entry that CUDA resolved, in the inherited order. */
static void take_from_cuda(cards *c, const char *visible, int nvml_status)
{
    int status = probe_cuda(&c->list);
    if (c->list.count > MAX_CARDS)
        c->list.count = MAX_CARDS;
    for (int i = 0; i < c->list.count; i++) {
        card *seen = &c->list.items[i];
        size_t length = visible ? strcspn(visible, ",") : 0;
        if (visible) {
            snprintf(seen->entry, sizeof seen->entry, "%.*s", (int)length, visible);
            visible += length + (visible[length] == ',');
        } else {
            snprintf(seen->entry, sizeof seen->entry, "%d", i);
        }
        seen->state.is_partition = starts_with(seen->entry, "MIG-");
    }
    bool has_no_gpu = status == UNKNOWN || status == CUDA_STUB || status == CUDA_NO_DEVICE;
    if (nvml_status == NVML_MISMATCH && !c->list.count)
        snprintf(c->notice, sizeof c->notice,
                 "NVIDIA's libraries do not match the loaded driver; a reboot usually mends that");
    else if (status && !has_no_gpu)
        snprintf(c->notice, sizeof c->notice, "CUDA failed to start, with error %d", status);
}

/* Replaces a guess at what the inherited ordinals mean by CUDA's own answer. */
static covey_status ask_cuda(int chosen[MAX_CARDS], int *count, const card_list *all)
{
    card_list seen = {0};
    int status = probe_cuda(&seen);
    bool is_empty = status == CUDA_NO_DEVICE || status == CUDA_BAD_DEVICE;
    if (status == 0 || is_empty)
        *count = 0;
    for (int i = 0; i < seen.count; i++)
        for (int j = 0; j < all->count && *count < MAX_CARDS; j++)
            /* After the prefix, which CUDA does not give. */
            if (equal(seen.items[i].uuid + 4, all->items[j].uuid + 4))
                chosen[(*count)++] = j;
    free(seen.items);
    if (status == 0 || is_empty || status == UNKNOWN)
        return COVEY_OK;
    return FAIL(COVEY_SYSTEM,
                "cannot tell which GPUs CUDA_VISIBLE_DEVICES means: the cards differ, and CUDA "
                "failed to start, with error %d; name them by UUID",
                status);
}

static covey_status take_from_nvml(cards *c, const char *visible, const card_list *all)
{
    int chosen[MAX_CARDS];
    const char *rejected;
    int count = parse_visible(chosen, &rejected, visible, all);
    if (rejected && !starts_with(rejected, "-1"))
        snprintf(c->notice, sizeof c->notice,
                 "CUDA_VISIBLE_DEVICES=%.100s leaves %d GPU%s: \"%.*s\" is repeated or names none",
                 visible, count, plural(count), (int)strcspn(rejected, ",") % 100, rejected);
    if (names_ordinals(visible) && may_be_reordered(all) && ask_cuda(chosen, &count, all))
        return COVEY_SYSTEM;
    c->in_pci_order = true;
    c->needs_uuids |= uses_mps();
    for (int i = 0; all->count && i < count; i++) {
        card picked = all->items[chosen[i]];
        snprintf(picked.entry, sizeof picked.entry, "%d", picked.ordinal);
        LIST_ADD(c->list, picked);
    }
    return COVEY_OK;
}

covey_status cards_discover(cards *c)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (is_deliberately_none(visible))
        return COVEY_OK;
    card_list all = {0};
    covey_status status = COVEY_OK;
    int nvml_status = list_all(&all, c);
    if (nvml_status)
        take_from_cuda(c, visible, nvml_status);
    else
        status = take_from_nvml(c, visible, &all);
    free(all.items);
    cards_read(c);
    return status;
}

void cards_select(text *value, const cards *c, card_set set)
{
    for (int i = 0; i < c->list.count; i++) {
        const card *chosen = &c->list.items[i];
        /* Ordinals where they are safe, since some libraries fail on a UUID. */
        bool by_uuid = c->needs_uuids && chosen->handle;
        if (has_card(set, i))
            text_format(value, "%s%s", value->length ? "," : "",
                        by_uuid ? chosen->uuid : chosen->entry);
    }
}

void cards_close(cards *c)
{
    for (int i = 0; i < c->list.count; i++)
        free(c->list.items[i].users.items);
    free(c->list.items);
    c->list = (card_list){0};
}
