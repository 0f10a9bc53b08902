/* What a fleet's threads do. */
#include "fleet/batch.h"
#include "fleet/fleet.h"
#include "fleet/profile.h"

#include <string.h>

/* The batches that a worker holds: steps [first, first + count) of a feed, laid out for a plan. */
typedef struct held_batches {
    const covey_plan *plan;
    const covey_feed *feed;
    int64_t first, count;
} held_batches;

typedef struct turn {
    covey_status status;
    int64_t steps_done;
    double loss_sum;
} turn;

static float *batch_for(worker *w, held_batches *held, const member *m, int64_t step)
{
    const covey_task *task = m->task;
    int64_t first = m->shares_batches ? m->steps_done : step;
    if (!held->count || held->plan != task->plan || held->feed != task->feed ||
        held->first != first)
        *held = (held_batches){task->plan, task->feed, first, 0};
    float *staged = (float *)w->staged.memory + (step - first) * task->plan->batch_size;
    if (step - first == held->count) {
        double since = start_timing(task);
        stage_batch(staged, task->plan, task->feed, step);
        charge(task, BATCH_ENTRY, &since);
        held->count++;
    }
    return staged;
}

static turn take_turn(worker *w, held_batches *held, const member *m)
{
    turn t = {COVEY_OK, m->steps_done, m->loss_sum};
    int64_t end = min64(m->task->steps, m->steps_done + m->turn);
    bind_task(&w->bench, m->task);
    while (t.steps_done < end && t.status == COVEY_OK) {
        t.status = take_step(&t.loss_sum, &w->bench, m->task, t.steps_done,
                             batch_for(w, held, m, t.steps_done));
        t.steps_done += t.status == COVEY_OK;
    }
    return t;
}

/* With the lock held. */
static void end_turn(worker *w, member *m, const turn *t)
{
    covey_fleet *fleet = w->fleet;
    m->steps_done = t->steps_done;
    m->loss_sum = t->loss_sum;
    if (t->status == COVEY_INVALID && !fleet->failure[0]) {
        m->status = COVEY_INVALID;
        memcpy(fleet->failure, w->bench.fault, sizeof fleet->failure);
        covey_fleet_cancel(fleet);
    }
    if (m->steps_done < m->task->steps) {
        m->next = NULL;
        *(fleet->head ? &fleet->tail->next : &fleet->head) = m;
        fleet->tail = m;
    }
}

/* A worker queues a member only to take one, so a queue found empty stays empty. */
static void take_turns(worker *w)
{
    covey_fleet *fleet = w->fleet;
    held_batches held = {0};
    pthread_mutex_lock(&fleet->lock);
    while (fleet->head && !atomic_load(&fleet->cancelled)) {
        member *m = fleet->head;
        fleet->head = m->next;
        pthread_mutex_unlock(&fleet->lock);
        turn t = take_turn(w, &held, m);
        pthread_mutex_lock(&fleet->lock);
        end_turn(w, m, &t);
    }
    if (atomic_fetch_sub(&fleet->busy_threads, 1) == 1)
        pthread_cond_signal(&fleet->ended);
    pthread_mutex_unlock(&fleet->lock);
}

void *run_worker(void *argument)
{
    worker *w = argument;
    covey_fleet *fleet = w->fleet;
    flush_denormals();
    if (w->takes_members) {
        w->bench.arena = w->arena.memory;
        w->bench.frame = w->frame.memory;
        take_turns(w);
    }
    if (fleet->divisible)
        team_help(&fleet->team, &fleet->busy_threads);
    return NULL;
}
