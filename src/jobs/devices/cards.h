/* The GPUs that this process may use. A MIG instance is a card of its own. */
#pragma once

#include "base/error.h"
#include "jobs/common/memory.h"
#include "jobs/common/text.h"
#include "jobs/devices/nvml.h"
#include "jobs/placement.h"

#include <sys/types.h>

typedef struct card_user {
    pid_t pid; /* the host's, even in a container */
    int64_t bytes;
} card_user;

typedef struct card {
    char uuid[NVML_TEXT_SIZE], name[NVML_TEXT_SIZE];
    char old_mig_name[2 * NVML_TEXT_SIZE]; /* MIG-GPU-<uuid>/<gi>/<ci> */
    char gpu_uuid[NVML_TEXT_SIZE];         /* of the whole GPU */
    int ordinal;                           /* of the whole GPU, in PCI order */
    char entry[NVML_TEXT_SIZE];            /* selects it in a job's CUDA_VISIBLE_DEVICES */
    nvml_device handle;                    /* NULL where only CUDA knows the card */
    const char *trouble;                   /* why it is set aside, or NULL */
    bool is_lost;
    card_state state;
    bool knows_users;
    LIST(card_user) users;
} card;

typedef LIST(card) card_list;

typedef struct cards {
    nvml library;
    card_list list;            /* numbered as the caller's CUDA numbers them */
    bool in_pci_order;         /* entries need CUDA_DEVICE_ORDER=PCI_BUS_ID */
    bool needs_uuids;          /* since ordinals cannot be trusted */
    char notice[MESSAGE_SIZE]; /* why GPUs that the user may expect are missing, or "" */
} cards;

covey_status cards_discover(cards *c);
/* Reads every card's memory and users anew. */
void cards_read(cards *c);
/* The value of CUDA_VISIBLE_DEVICES that shows exactly `set`. */
void cards_select(text *value, const cards *c, card_set set);
void cards_close(cards *c);

/* Resolves a value of CUDA_VISIBLE_DEVICES, or NULL, to positions in `all`, and gives their count.
 * `rejected` gets the entry that ended the list early, or NULL. */
int parse_visible(int chosen[MAX_CARDS], const char **rejected, const char *value,
                  const card_list *all);

/* Asks CUDA which cards it sees, in a process of its own, since cuInit cannot be undone. Gives
 * CUDA's status, or UNKNOWN without the library. */
int probe_cuda(card_list *seen);
int probe_main(void);
