/* A fleet's life: starting, awaiting and cancelling runs. Threads last for one run, so an idle
 * fleet uses no processor time and survives a fork. */
#include "fleet/fleet.h"

#include "gpu/runner.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { STACK_BYTES = 2 << 20, COMPILER_STACK_BYTES = 64 << 20, NANOSECONDS = 1000000000 };

#define LONGEST_WAIT 1e9 /* seconds; beyond it, a deadline could overflow */

covey_status covey_fleet_create(covey_fleet **fleet, int threads)
{
    *fleet = NULL;
    if (threads < 0)
        return FAIL(COVEY_INVALID, "a fleet cannot have %d threads", threads);
    int cores = covey_available_cores();
    return fleet_create(fleet, threads && threads < cores ? threads : cores);
}

covey_status fleet_create(covey_fleet **fleet, int threads)
{
    covey_fleet *f = calloc(1, sizeof *f);
    worker *workers = calloc((size_t)threads, sizeof *workers);
    offer *offers = aligned_alloc(_Alignof(offer), (size_t)threads * sizeof *offers);
    if (!f || !workers || !offers) {
        free(f);
        free(workers);
        free(offers);
        return FAIL(COVEY_NO_MEMORY, "out of memory for a fleet");
    }
    f->thread_limit = f->team.size = threads;
    f->workers = workers;
    f->team.offers = memset(offers, 0, (size_t)threads * sizeof *offers);
    for (int i = 0; i < threads; i++)
        workers[i] =
            (worker){.fleet = f,
                     .bench = {.team = &f->team, .offer = &offers[i], .cancelled = &f->cancelled}};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&f->ended, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&f->lock, NULL);
    *fleet = f;
    return COVEY_OK;
}

void covey_fleet_destroy(covey_fleet *fleet)
{
    if (!fleet)
        return;
    if (fleet->running) {
        covey_fleet_cancel(fleet);
        covey_fleet_wait(fleet, -1);
    }
    for (worker *w = fleet->workers; w < fleet->workers + fleet->thread_limit; w++) {
        free(w->arena.memory);
        free(w->frame.memory);
        free(w->staged.memory);
    }
    close_runners(fleet);
    pthread_cond_destroy(&fleet->ended);
    pthread_mutex_destroy(&fleet->lock);
    free(fleet->member_memory.memory);
    free(fleet->team.offers);
    free(fleet->workers);
    free(fleet);
}

/* Returns the error that kept the next thread from starting, or 0. */
static int start_threads(covey_fleet *fleet, int count)
{
    /* Threads inherit the mask; the host's signal handlers should run on its own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attr;
    pthread_attr_init(&attr);
    pthread_attr_setstacksize(&attr, STACK_BYTES);
    int error = 0;
    for (fleet->started_threads = 0; fleet->started_threads < count; fleet->started_threads++) {
        worker *w = &fleet->workers[fleet->started_threads];
        error = pthread_create(&w->thread, &attr, run_worker, w);
        if (error)
            break;
    }
    pthread_attr_setstacksize(&attr, COMPILER_STACK_BYTES);
    if (fleet->started_threads || !count)
        start_runners(fleet, &attr);
    pthread_attr_destroy(&attr);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

covey_status covey_fleet_start(covey_fleet *fleet, covey_task *tasks, int count)
{
    if (fleet->running)
        return FAIL(COVEY_INVALID, "the fleet is already running");
    atomic_store(&fleet->cancelled, false);
    covey_status status = prepare_run(fleet, tasks, count);
    if (status != COVEY_OK)
        return status;
    atomic_store(&fleet->team.helpers, 0);
    int equipped = atomic_load(&fleet->busy_threads);
    int error = start_threads(fleet, fleet->divisible ? fleet->thread_limit : equipped);
    if (fleet->started_threads == 0 && equipped)
        return FAIL(COVEY_SYSTEM, "no thread could be started: %s", strerror(error));
    /* Fewer threads than hoped still do all the work. */
    if (fleet->started_threads < equipped)
        atomic_fetch_sub(&fleet->busy_threads, equipped - fleet->started_threads);
    fleet->tasks = tasks;
    fleet->running = true;
    return COVEY_OK;
}

static struct timespec deadline_after(double seconds)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t nanoseconds = now.tv_nsec + (int64_t)(seconds * NANOSECONDS);
    return (struct timespec){now.tv_sec + nanoseconds / NANOSECONDS, nanoseconds % NANOSECONDS};
}

/* These two with the lock held. */
static bool is_busy(covey_fleet *fleet)
{
    return atomic_load(&fleet->busy_threads) > 0 || fleet->busy_runners > 0;
}

static void report_progress(const covey_fleet *fleet)
{
    for (const member *m = fleet->members; m < fleet->members + fleet->member_count; m++) {
        m->task->status = m->status;
        m->task->steps_done = m->steps_done;
        m->task->loss_sum = m->loss_sum;
    }
}

static covey_status outcome(const covey_fleet *fleet)
{
    bool complete = true;
    for (int i = 0; i < fleet->member_count; i++) {
        if (fleet->tasks[i].status != COVEY_OK)
            return FAIL(fleet->tasks[i].status, "task %d: %s", i, fleet->failure);
        complete &= fleet->tasks[i].steps_done == fleet->tasks[i].steps;
    }
    return complete ? COVEY_OK : FAIL(COVEY_CANCELLED, "the run was cancelled");
}

covey_status covey_fleet_wait(covey_fleet *fleet, double seconds)
{
    if (!fleet->running)
        return FAIL(COVEY_INVALID, "the fleet is not running");
    struct timespec deadline =
        deadline_after(seconds >= 0 && seconds < LONGEST_WAIT ? seconds : LONGEST_WAIT);
    pthread_mutex_lock(&fleet->lock);
    for (int error = 0; is_busy(fleet) && error != ETIMEDOUT;)
        error = pthread_cond_timedwait(&fleet->ended, &fleet->lock, &deadline);
    bool ended = !is_busy(fleet);
    report_progress(fleet);
    pthread_mutex_unlock(&fleet->lock);
    if (!ended)
        return COVEY_RUNNING;
    for (int i = 0; i < fleet->started_threads; i++)
        pthread_join(fleet->workers[i].thread, NULL);
    join_runners(fleet);
    fleet->running = false;
    return outcome(fleet);
}

void covey_fleet_cancel(covey_fleet *fleet)
{
    atomic_store(&fleet->cancelled, true);
}
