/* A simulated machine with GPUs, shared by the doubles of libnvidia-ml and libcuda in any number of
 * processes. It is a folder, named by FAKE_GPUS, which tests/jobs/fake_gpus.py writes:
 *
 *   cards    "RELEASE_SECONDS NVML_INIT_STATUS", then "UUID BYTES PARENT TRAITS NAME" for each card
 *   memory/  a file for each allocation, locked for as long as its process lives
 *   meeting  "FIRST LAST": these arrivals of gpu_job, which `arrivals` counts, wait for each other
 *   readings if it is there, grows by a byte whenever NVML reads a card's memory
 *   pause    if it is there, NVML renames it to `paused` before it next lists a card's processes,
 *            and waits until that is gone
 *
 * PARENT is the position of a MIG instance's GPU, or -1. */
#pragma once

#include <stdbool.h>
#include <string.h>

enum {
    MOST_CARDS = 16,
    MOST_USERS = 256,
    LOST = 'L',
    UNIFIED = 'U',
    UNREADABLE = 'X',   /* its memory */
    UNLISTED = 'N',     /* its processes */
    FOREIGN_PIDS = 'C', /* as seen from a container */
    ONE_PROCESS = 'E',
    PROHIBITED = 'P',
    HIDDEN = 'H',      /* by a cgroup */
    BROKEN = 'B',      /* for CUDA, while NVML sees nothing wrong */
    MPS = 'M',         /* a daemon serves it */
    KEEPS_PAGES = 'K', /* those of the dead stay counted, though they can be had */
    NUMA_NODE = 'G',
    DRAWN_ON = 'D', /* its processes are graphics programs */
};

typedef struct fake_card {
    char uuid[96], traits[16], name[96];
    long long total;
    int parent;
} fake_card;

typedef struct fake_machine {
    double release_seconds;
    int nvml_status, count;
    fake_card cards[MOST_CARDS];
} fake_machine;

typedef struct fake_use {
    long long bytes; /* with what the dead have yet to give back */
    long long late_bytes;
    int count;
    struct {
        int pid;
        long long bytes;
    } users[MOST_USERS];
} fake_use;

fake_machine read_machine(void);
fake_use read_use(const fake_machine *machine, int card);
void count_reading(void);
void pause_if_asked(void);
/* For a card that takes one process. False if another has it. */
bool take_card(const fake_machine *machine, int card);
/* False if it does not fit. */
bool take_memory(const fake_machine *machine, int card, long long bytes);

static inline bool is(const fake_card *card, int trait)
{
    return strchr(card->traits, trait) != NULL;
}
