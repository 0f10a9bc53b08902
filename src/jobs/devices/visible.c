/* CUDA_VISIBLE_DEVICES. Where NVIDIA documents nothing, this follows PyTorch. */
#include "jobs/devices/cards.h"

#include <stdlib.h>

enum { NO_CARD = -1 };

/* Under MIG, a whole GPU stands for its first instance. */
static int by_ordinal(const char *entry, const card_list *all)
{
    char *end;
    long ordinal = strtol(entry, &end, 10);
    for (int i = 0; end != entry && i < all->count; i++)
        if (all->items[i].ordinal == ordinal)
            return i;
    return NO_CARD;
}

static int by_name(const char *entry, const card_list *all)
{
    int found = NO_CARD;
    bool is_mig = starts_with(entry, "MIG-");
    for (int i = 0; i < all->count; i++) {
        const card *c = &all->items[i];
        if (is_mig && equal(c->old_mig_name, entry))
            return i;
        if (!starts_with(is_mig ? c->uuid : c->gpu_uuid, entry))
            continue;
        if (found == NO_CARD)
            found = i;
        else if (is_mig || all->items[found].ordinal != c->ordinal)
            return NO_CARD;
    }
    return found;
}

static bool is_name(const char *entry)
{
    return starts_with(entry, "GPU-") || starts_with(entry, "MIG-");
}

int parse_visible(int chosen[MAX_CARDS], const char **rejected, const char *value,
                  const card_list *all)
{
    int count = 0;
    *rejected = NULL;
    for (; !value && count < all->count && count < MAX_CARDS; count++)
        chosen[count] = count;
    for (const char *at = value; at && *at && count < MAX_CARDS; at += *at == ',') {
        size_t length = strcspn(at, ",");
        char *entry = copy_bytes(at, length);
        int found = !is_name(value)  ? by_ordinal(entry, all)
                    : is_name(entry) ? by_name(entry, all)
                                     : NO_CARD;
        free(entry);
        bool is_repeat = false;
        for (int i = 0; i < count; i++)
            is_repeat |= chosen[i] == found;
        if (found == NO_CARD || is_repeat) {
            *rejected = at;
            return is_repeat ? 0 : count;
        }
        chosen[count++] = found;
        at += length;
    }
    return count;
}
