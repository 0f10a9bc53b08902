/* Decides, before a run starts, how its members will share threads, batches and memory. */
#include "fleet/batch.h"
#include "fleet/fleet.h"
#include "fleet/profile.h"
#include "gpu/runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    MAX_TURN = 64,         /* steps; by then, moving a member into cache costs nothing */
    TURN_FLOATS = 1 << 19, /* the batches of a turn, kept by each thread */
    TURNS_PER_THREAD = 16, /* at least, so that threads end together */
    HUGE_PAGE = 2 << 20,
    SURELY_FITS = 64 << 20, /* bytes; asking the kernel costs more than a small run */
};

#define TURN_WORK 4e9 /* a fraction of a second, so that progress is reported often */

typedef struct needs {
    int64_t arena, frame, staged; /* bytes */
    int largest;                  /* the task that needs most */
} needs;

static bool grow(buffer *b, int64_t bytes)
{
    if (b->memory && bytes <= b->bytes)
        return true;
    free(b->memory);
    int64_t alignment = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : 64;
    bytes = round_up(max64(bytes, 1), alignment);
    b->memory = aligned_alloc((size_t)alignment, (size_t)bytes);
    b->bytes = b->memory ? bytes : 0;
    if (b->memory && alignment == HUGE_PAGE)
        madvise(b->memory, (size_t)bytes, MADV_HUGEPAGE); /* advice; a refusal is harmless */
    return b->memory != NULL;
}

static int compare(uintptr_t a, uintptr_t b)
{
    return (a > b) - (a < b);
}

static int compare_batches(const covey_task *a, const covey_task *b)
{
    int order = compare((uintptr_t)a->plan, (uintptr_t)b->plan);
    return order ? order : compare((uintptr_t)a->feed, (uintptr_t)b->feed);
}

/* The costliest go first, and those that share batches go together. */
static int compare_members(const void *left, const void *right)
{
    const covey_task *a = ((const member *)left)->task, *b = ((const member *)right)->task;
    if (a->plan->gpu || b->plan->gpu)
        return !a->plan->gpu ? -1 : !b->plan->gpu ? 1 : compare_gpu_members(a, b);
    if (a->plan->work != b->plan->work)
        return a->plan->work > b->plan->work ? -1 : 1;
    int order = compare_batches(a, b);
    return order ? order : compare((uintptr_t)a, (uintptr_t)b);
}

static void size_turns(covey_fleet *fleet, int threads)
{
    member *members = fleet->members;
    int count = fleet->cpu_member_count;
    for (int first = 0, end = 0; first < count; first = end) {
        int64_t steps = 0;
        for (; end < count && !compare_batches(members[first].task, members[end].task); end++)
            steps = max64(steps, members[end].task->steps);
        bool shares = end - first > threads;
        int64_t turn =
            min64(MAX_TURN, steps / ceil_div((int64_t)TURNS_PER_THREAD * threads, count));
        turn = min64(turn, (int64_t)(TURN_WORK / (1 + members[first].task->plan->work)));
        if (shares)
            turn = min64(turn, TURN_FLOATS / max64(1, members[first].task->plan->batch_size));
        for (int i = first; i < end; i++) {
            members[i].turn = max64(1, turn);
            members[i].shares_batches = shares;
        }
    }
}

static needs measure(const covey_fleet *fleet, const covey_task *tasks)
{
    needs most = {0};
    int64_t largest = 0;
    for (const member *m = fleet->members; m < fleet->members + fleet->cpu_member_count; m++) {
        const covey_plan *plan = m->task->plan;
        int64_t staged = plan->batch_size * (m->shares_batches ? m->turn : 1);
        most.arena = max64(most.arena, plan->arena_size * (int64_t)sizeof(float));
        most.staged = max64(most.staged, staged * (int64_t)sizeof(float));
        most.frame = max64(most.frame, plan->graph->count * (int64_t)sizeof(float *));
        if (plan->arena_size + staged > largest) {
            largest = plan->arena_size + staged;
            most.largest = (int)(m->task - tasks);
        }
    }
    return most;
}

/* Gives memory to as many of `wanted` workers as it suffices for; the rest can still help. */
static covey_status equip_workers(covey_fleet *fleet, covey_task *tasks, int wanted)
{
    needs n = measure(fleet, tasks);
    int64_t bytes = n.arena + n.staged, room = INT64_MAX, free_bytes = 0;
    if (bytes > SURELY_FITS / wanted)
        room = free_bytes = covey_available_memory();
    int equipped = 0;
    for (; equipped < wanted; equipped++) {
        worker *w = &fleet->workers[equipped];
        room -= max64(0, n.arena - w->arena.bytes) + max64(0, n.staged - w->staged.bytes);
        if (room < 0 || !grow(&w->arena, n.arena) || !grow(&w->staged, n.staged) ||
            !grow(&w->frame, n.frame))
            break;
    }
    for (int i = 0; i < fleet->thread_limit; i++)
        fleet->workers[i].takes_members = i < equipped;
    atomic_store(&fleet->busy_threads, equipped);
    if (equipped > 0)
        return COVEY_OK;
    tasks[n.largest].status = COVEY_NO_MEMORY;
    if (room >= 0)
        return FAIL(COVEY_NO_MEMORY, "task %d: %.3g GB of memory for its plan could not be had",
                    n.largest, (double)bytes / 1e9);
    return FAIL(COVEY_NO_MEMORY, "task %d: its plan needs %.3g GB of memory, and %.3g GB is free",
                n.largest, (double)bytes / 1e9, (double)free_bytes / 1e9);
}

static covey_status check_tasks(covey_task *tasks, int count)
{
    for (int i = 0; i < count; i++) {
        tasks[i].status = COVEY_OK;
        tasks[i].steps_done = 0;
        tasks[i].loss_sum = 0;
    }
    for (int i = 0; i < count; i++) {
        tasks[i].status = check_task(&tasks[i]);
        if (tasks[i].status == COVEY_OK)
            tasks[i].status = check_rows(tasks[i].feed, i ? tasks[i - 1].feed : NULL);
        if (tasks[i].status != COVEY_OK) {
            char reason[MESSAGE_SIZE];
            snprintf(reason, sizeof reason, "%s", covey_last_error());
            return FAIL(tasks[i].status, "task %d: %s", i, reason);
        }
    }
    return COVEY_OK;
}

covey_status prepare_run(covey_fleet *fleet, covey_task *tasks, int count)
{
    if (count < 1 || !tasks)
        return FAIL(COVEY_INVALID, "a run needs at least one task");
    covey_status status = check_tasks(tasks, count);
    if (status != COVEY_OK)
        return status;
    if (!grow(&fleet->member_memory, count * (int64_t)sizeof(member)))
        return FAIL(COVEY_NO_MEMORY, "out of memory for %d tasks", count);
    member *members = fleet->members = fleet->member_memory.memory;
    fleet->member_count = count;
    fleet->divisible = false;
    int on_cpu = 0;
    for (int i = 0; i < count; i++) {
        members[i] = (member){.task = &tasks[i]};
        open_profile(&tasks[i]);
        fleet->divisible |= tasks[i].plan->divisible;
        on_cpu += !tasks[i].plan->gpu;
    }
    qsort(members, (size_t)count, sizeof *members, compare_members);
    fleet->cpu_member_count = on_cpu;
    fleet->failure[0] = '\0';
    atomic_store(&fleet->busy_threads, 0);
    TRY(prepare_runners(fleet, members + on_cpu, count - on_cpu));
    if (!on_cpu)
        return COVEY_OK;

    for (int i = 0; i + 1 < on_cpu; i++)
        members[i].next = &members[i + 1];
    fleet->head = members;
    fleet->tail = &members[on_cpu - 1];
    int threads = (int)min64(fleet->thread_limit, on_cpu);
    size_turns(fleet, threads);
    return equip_workers(fleet, tasks, threads);
}
