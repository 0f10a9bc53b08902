/* Decides where a job may start. It reads no clock, file or device, so tests can replay any
 * history through it. Sizes are bytes, or UNKNOWN. */
#pragma once

#include "base/error.h"

enum { MAX_CARDS = 64 };
typedef uint64_t card_set;

static inline card_set only_card(int card)
{
    return (card_set)1 << card;
}

static inline bool has_card(card_set set, int card)
{
    return (set & only_card(card)) != 0;
}

typedef struct card_state {
    int64_t total, free;
    int64_t callers; /* used by the run's owner, which waits for the jobs and so will not let go */
    bool is_usable, takes_one_process;
    bool is_partition; /* of MIG: a process can use only one */
    bool is_unified;   /* its memory is the host's */
} card_state;

/* What a job takes of each of its cards. At least one of the two is set. */
typedef struct portion {
    int64_t memory; /* or 0; with the card to itself, the least room that will do */
    int per_gpu;    /* at most this many such jobs, or 0; 1 is the whole card */
} portion;

typedef struct request {
    int gpus;
    portion portion;
    int cores;           /* 0 reserves none */
    int64_t host_memory; /* that it is expected to use */
} request;

/* A job of any run, on one card. */
typedef struct holding {
    int card;
    portion portion;
    int64_t used;   /* by the job now */
    int64_t others; /* what was not covey's when it started */
    int64_t since;
    bool is_ours;
} holding;

typedef struct machine_view {
    card_state cards[MAX_CARDS];
    int card_count;
    const holding *holdings;
    int holding_count;
    card_set claimed; /* kept for jobs that have waited longer */
    int cores, cores_ours, cores_others;
    int64_t host_free; /* after what running jobs are still expected to take */
    int running;       /* of this run */
} machine_view;

typedef struct decision {
    enum { PLACE_START, PLACE_WAIT, PLACE_NEVER } verdict;
    /* To start on; or, while waiting, to keep from younger jobs so that this one is not starved. */
    card_set cards;
    bool blocks_all;        /* it waits for cores or host memory, which every job needs */
    bool depends_on_others; /* so the wait can end without any event in this run */
    char reason[MESSAGE_SIZE];
} decision;

/* `claim` is the cards of this job's previous wait. */
decision place(const machine_view *view, const request *wanted, card_set claim);

int64_t reserved_bytes(portion p, const card_state *card);
/* Memory on a card that belongs to no holding. */
int64_t others_memory(const machine_view *view, int card);
/* The most that one job could get of a card, once covey's jobs have left it. */
int64_t room_when_alone(const machine_view *view, int card);
/* Whether the memory of the job that ended in `ended` is back. `view` no longer lists it. */
bool memory_is_back(const machine_view *view, const holding *ended);

/* After a job ran out of memory with `had`, where `room` was the most its cards offered: gives it
 * more, or is false when it has had the best there is. */
bool more_room(portion *had, const machine_view *view, int gpus, int64_t room);
/* For gpu_memory="auto": the portion for jobs like one that used `peak`. */
portion measured_portion(const machine_view *view, int64_t peak, int per_gpu);

/* What CUDA's context and libraries take outside PyTorch's allocator. */
#define CONTEXT_MEMORY ((int64_t)512 << 20)
/* The share of a card to which a job's allocator is capped; 0 for no cap. */
double allocator_fraction(portion p, const card_state *card);
/* How many such jobs the machine would run at once if it were idle; INT32_MAX without GPUs. */
int gpu_concurrency(const machine_view *view, const request *wanted);
