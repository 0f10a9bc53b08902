#include "gpu/runtime/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* Earlier drivers cannot capture a launch that starts before the one before it has ended. */
    EARLY_LAUNCH_DRIVER = 12030,
    /* The GPU pauses between two graphs, so a long run has several steps in each. */
    LAUNCHES_IN_A_GRAPH = 128,
    MOST_STEPS_IN_A_GRAPH = 8,
    LONG_RUN = 64,         /* steps */
    BRIEF_FLOPS = 2000000, /* of a block */
};

/* Where a group's work goes. */
typedef struct queue {
    launch_group *group;
    gpu_device *device;
    cuda_stream stream;
    const cuda_event *marks; /* for a profile: one before the first launch, and one after each */
} queue;

static int launches_in_a_step(const launch_group *g)
{
    return g->parameters.clips ? g->program->launch_count : g->parts->task.plan->info.passes;
}

/* Blocks that start early go where there is room at that moment, so two may share a multiprocessor
 * while another is about to be idle. That does not matter to brief ones. */
static bool precedes_brief_blocks(const launch_group *g, const gpu_launch *l)
{
    const gpu_launch *first = g->program->launches;
    const gpu_launch *next = first + (l - first + 1) % launches_in_a_step(g);
    return next->flops <= (int64_t)next->blocks * BRIEF_FLOPS;
}

/* For no steps, it only loads the batch of the step that comes next. */
static covey_status launch_kernel(const queue *q, const gpu_launch *l, int64_t steps, bool is_early)
{
    const launch_group *g = q->group;
    const launch_parameters *at = &g->parameters;
    const covey_plan *plan = g->parts->task.plan;
    const int64_t members = steps ? at->count : 0, rows = max64(members, 1);
    const int64_t blocks = ceil_div(members * l->blocks + at->feeds * l->feed_blocks, rows);
    gpu_arguments arguments = {at->members,
                               at->progress,
                               at->slots,
                               at->arenas,
                               at->constants,
                               .steps = (int32_t)steps,
                               .blocks = (int32_t)blocks,
                               .member_count = (int32_t)members,
                               .feed_count = (int32_t)at->feeds,
                               .lets_next_start = precedes_brief_blocks(g, l),
                               .state_count = plan->graph->state_count,
                               .arena_size = (int32_t)g->program->arena_size,
                               .batch_size = (int32_t)plan->batch_size,
                               .real_rows = (int32_t)plan->schedule.real_rows};
    memcpy(arguments.numbers, l->numbers, sizeof arguments.numbers);
    cuda_launch_attribute options[2];
    cuda_launch_config config = {{(unsigned)blocks, (unsigned)rows, 1},
                                 {THREADS, 1, 1},
                                 (unsigned)g->program->kernels[l->kernel].shared_bytes,
                                 q->stream,
                                 .attributes = options};
    if (l->cluster_blocks > 1)
        options[config.attribute_count++] =
            (cuda_launch_attribute){CUDA_CLUSTER, {(unsigned)l->cluster_blocks, 1, 1}};
    if (is_early)
        options[config.attribute_count++] = (cuda_launch_attribute){CUDA_EARLY, {1}};
    return CUDA(&q->device->cuda, cuLaunchKernelEx, (const struct CUlaunchConfig_st *)&config,
                g->module->kernels[l->kernel]->function, (void *[]){&arguments}, NULL);
}

static covey_status mark(const queue *q, int number)
{
    return q->marks ? CUDA(&q->device->cuda, cuEventRecordWithFlags, q->marks[number], q->stream,
                           CUDA_EVENT_IN_GRAPH)
                    : COVEY_OK;
}

static covey_status launch_kernels(const queue *q, int64_t steps)
{
    const gpu_program *p = q->group->program;
    const int count = launches_in_a_step(q->group);
    const bool overlaps = p->target->architecture >= 90 && !q->marks &&
                          q->device->info.driver_version >= EARLY_LAUNCH_DRIVER;
    TRY(mark(q, 0));
    for (int64_t step = 0; step < (p->is_resident ? 1 : steps); step++)
        for (int i = 0; i < count; i++) {
            TRY(launch_kernel(q, &p->launches[i], p->is_resident ? steps : 1,
                              overlaps && (step || i)));
            TRY(mark(q, i + 1));
        }
    return COVEY_OK;
}

/* It leaves NULL after a failure. */
static covey_status record(cuda_executable *into, const queue *q, int64_t steps)
{
    const driver *d = &q->device->cuda;
    *into = NULL;
    /* Not global, which would bar the host's other threads from allocating meanwhile. */
    TRY(CUDA(d, cuStreamBeginCapture_v2, q->stream, CUDA_THREAD_LOCAL_CAPTURE));
    covey_status status = launch_kernels(q, steps);
    cuda_graph graph = NULL;
    unsigned ending = d->cuStreamEndCapture(q->stream, &graph);
    if (status == COVEY_OK)
        status = driver_check(d, "cuStreamEndCapture", ending);
    cuda_executable made = NULL;
    if (status == COVEY_OK)
        status = CUDA(d, cuGraphInstantiateWithFlags, &made, graph, 0);
    if (graph)
        d->cuGraphDestroy(graph);
    *into = status == COVEY_OK ? made : NULL;
    return status;
}

static bool serves(const capture *c, const launch_group *g, int steps)
{
    return c->steps == steps && !memcmp(&c->parameters, &g->parameters, sizeof g->parameters);
}

/* Puts the group's graph of so many steps first among its module's. */
static covey_status find_capture(const queue *q, int steps)
{
    capture *all = q->group->module->captures;
    size_t at = 0;
    while (at < KEPT_CAPTURES - 1 && !serves(&all[at], q->group, steps))
        at++;
    const capture found = all[at];
    memmove(all + 1, all, at * sizeof *all);
    *all = found;
    if (all->graph && serves(all, q->group, steps))
        return COVEY_OK;
    if (all->graph)
        q->device->cuda.cuGraphExecDestroy(all->graph);
    *all = (capture){NULL, q->group->parameters, steps};
    return record(&all->graph, q, steps);
}

/* Replays a graph of `together` steps for as long as they end by step `end`. */
static covey_status replay(const queue *q, int together, int64_t end)
{
    launch_group *g = q->group;
    if (g->launched + together <= end)
        TRY(find_capture(q, together));
    for (; g->launched + together <= end; g->launched += together)
        TRY(CUDA(&q->device->cuda, cuGraphLaunch, g->module->captures->graph, q->stream));
    return COVEY_OK;
}

void open_launch_profile(const covey_task *task)
{
    const gpu_program *p = gpu_program_of(task->plan);
    for (int i = 0; task->profile && i < task->plan->info.passes + 2; i++) {
        covey_profile_entry *entry = &task->profile[i];
        *entry = (covey_profile_entry){0};
        if (i < p->launch_count) {
            entry->flops = p->launches[i].flops;
            if (snprintf(entry->name, sizeof entry->name, "%s", p->launches[i].label) >=
                (int)sizeof entry->name)
                memcpy(entry->name + sizeof entry->name - sizeof "...", "...", sizeof "...");
        }
    }
}

/* Each member that is still taking steps gets the time that a launch took for all. */
static covey_status read_marks(const queue *q)
{
    const launch_group *g = q->group;
    const driver *d = &q->device->cuda;
    const int count = (int)min64(launches_in_a_step(g), g->parts->task.plan->info.passes + 2);
    TRY(CUDA(d, cuStreamSynchronize, q->stream));
    for (int i = 0; i < count; i++) {
        float milliseconds = 0;
        TRY(CUDA(d, milliseconds_between, &milliseconds, q->marks[i], q->marks[i + 1]));
        for (const task_part *part = g->parts; part < g->parts + g->count; part++)
            if (part->task.profile && g->launched <= part->task.steps)
                part->task.profile[i].seconds += milliseconds / 1e3;
    }
    return COVEY_OK;
}

/* In a graph, so that the GPU never waits for the host between two marks. */
static covey_status time_steps(const queue *q, int64_t end)
{
    launch_group *g = q->group;
    const int64_t together = g->program->is_resident ? end - g->launched : 1;
    cuda_executable graph;
    covey_status status = record(&graph, q, together);
    while (status == COVEY_OK && g->launched < end &&
           (status = CUDA(&q->device->cuda, cuGraphLaunch, graph, q->stream)) == COVEY_OK) {
        g->launched += together;
        status = read_marks(q);
    }
    if (graph)
        q->device->cuda.cuGraphExecDestroy(graph);
    return status;
}

static covey_status profile_steps(queue q, int64_t end)
{
    const int count = launches_in_a_step(q.group) + 1;
    cuda_event *marks = calloc((size_t)count, sizeof(cuda_event));
    if (!marks)
        return FAIL(COVEY_NO_MEMORY, "the host has no memory for a profile");
    int made = 0;
    covey_status status = COVEY_OK;
    while (made < count &&
           (status = CUDA(&q.device->cuda, cuEventCreate, &marks[made], 0)) == COVEY_OK)
        made++;
    q.marks = marks;
    if (status == COVEY_OK)
        status = time_steps(&q, end);
    while (made)
        q.device->cuda.cuEventDestroy_v2(marks[--made]);
    free((void *)marks);
    return status;
}

covey_status launch_steps(launch_group *g, gpu_device *device, cuda_stream stream, int64_t steps)
{
    const gpu_program *p = g->program;
    const queue q = {g, device, stream, NULL};
    int64_t most = 0;
    int needed = 0;
    bool is_profiled = false;
    for (int i = 0; i < g->count; i++) {
        most = max64(most, g->parts[i].task.steps);
        needed = g->parts[i].task.steps > g->launched ? i + 1 : needed;
        is_profiled |= g->parts[i].task.profile != NULL;
    }
    const int64_t end = min64(g->launched + steps, most);
    if (end <= g->launched)
        return COVEY_OK;
    /* Finished members stay in the grid until half have finished, since a new size needs a new
     * capture. */
    if (!g->parameters.count || 2L * needed <= g->parameters.count)
        g->parameters.count = needed;
    for (int i = 0; i < p->launch_count && !g->launched; i++)
        if (p->launches[i].feed_blocks)
            TRY(launch_kernel(&q, &p->launches[i], 0, false));
    if (is_profiled)
        return profile_steps(q, end);
    if (p->is_resident) {
        TRY(launch_kernels(&q, end - g->launched));
        g->launched = end;
        return COVEY_OK;
    }
    if (most >= LONG_RUN)
        TRY(replay(
            &q, (int)clamp64(LAUNCHES_IN_A_GRAPH / launches_in_a_step(g), 1, MOST_STEPS_IN_A_GRAPH),
            end));
    return replay(&q, 1, end);
}
