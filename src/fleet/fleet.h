/* A run: members wait in a queue, and each thread takes one for a turn of some steps.
 *
 * A turn keeps one member's weights and activations in one core's cache. A thread keeps the
 * batches of its last turn, which its next member most often needs too. Taking turns also evens
 * out members that do not divide among the threads; a thread left without one helps the others. */
#pragma once

#include "fleet/task.h"

#include <pthread.h>

/* A task's progress. */
typedef struct member {
    covey_task *task;
    struct member *next; /* in the queue */
    int64_t turn;        /* steps in one */
    bool shares_batches;
    covey_status status;
    int64_t steps_done;
    double loss_sum;
} member;

/* Kept from run to run, and only ever grown. */
typedef struct buffer {
    void *memory;
    int64_t bytes;
} buffer;

typedef struct worker {
    covey_fleet *fleet;
    pthread_t thread;
    bool takes_members;
    buffer arena, frame, staged;
    bench bench;
} worker;

struct covey_fleet {
    int thread_limit;
    team team;
    worker *workers;
    buffer member_memory;
    struct runner *runners; /* one for each GPU that it has used */

    bool running, divisible;
    atomic_bool cancelled;
    covey_task *tasks;
    member *members;
    int member_count, cpu_member_count; /* the CPU's come first */
    int started_threads;
    atomic_int busy_threads; /* those that may still take a turn */

    pthread_mutex_t lock; /* for what follows, and for members' progress */
    pthread_cond_t ended;
    member *head, *tail;
    int busy_runners;
    char failure[MESSAGE_SIZE];
};

/* With exactly that many threads, whatever the cores. */
covey_status fleet_create(covey_fleet **fleet, int threads);

/* Sizes the turns, queues the members, and gives the workers their memory. */
covey_status prepare_run(covey_fleet *fleet, covey_task *tasks, int count);
void *run_worker(void *argument);
