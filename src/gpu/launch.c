/* Queues a squad's steps: one launch for many of a resident plan's, or else a graph for each. */
#include "gpu/wave.h"

#include <string.h>

static covey_status launch_kernels(const squad *s, gpu_card *card, cuda_stream stream,
                                   int64_t steps)
{
    const gpu_program *program = s->members->task->plan->gpu;
    const launching *at = &s->place;
    for (const gpu_launch *l = program->launches; l < program->launches + program->launch_count;
         l++) {
        gpu_arguments given = {at->members, at->slots, at->arenas, at->constants,
                               .steps = (int32_t)steps};
        memcpy(given.numbers, l->numbers, sizeof given.numbers);
        if (l->blocks[at->clips])
            TRY(CUDA(&card->cuda, cuLaunchKernel, s->module->kernels[l->kernel],
                     (unsigned)l->blocks[at->clips], (unsigned)at->count, 1, THREADS, 1, 1,
                     (unsigned)program->shared_bytes[l->kernel], stream, (void *[]){&given}, NULL));
    }
    return COVEY_OK;
}

static covey_status capture(squad *s, gpu_card *card, cuda_stream stream)
{
    const driver *d = &card->cuda;
    module *m = s->module;
    if (m->step)
        d->cuGraphExecDestroy(m->step);
    m->step = NULL;
    /* Not global, which would bar the host's other threads from allocating meanwhile. */
    TRY(CUDA(d, cuStreamBeginCapture_v2, stream, CUDA_THREAD_LOCAL_CAPTURE));
    covey_status status = launch_kernels(s, card, stream, 1);
    cuda_graph graph = NULL;
    unsigned ending = d->cuStreamEndCapture(stream, &graph);
    if (status == COVEY_OK)
        status = driver_check(d, "cuStreamEndCapture", ending);
    cuda_executable step = NULL;
    if (status == COVEY_OK)
        status = CUDA(d, cuGraphInstantiateWithFlags, &step, graph, 0);
    if (graph)
        d->cuGraphDestroy(graph);
    m->step = status == COVEY_OK ? step : NULL;
    m->captured = s->place;
    return status;
}

covey_status squad_launch(squad *s, gpu_card *card, cuda_stream stream, int64_t steps)
{
    int64_t most = 0;
    int needed = 0;
    for (int i = 0; i < s->count; i++) {
        most = max64(most, s->members[i].task->steps);
        needed = s->members[i].task->steps > s->launched ? i + 1 : needed;
    }
    steps = min64(steps, most - s->launched);
    if (steps <= 0)
        return COVEY_OK;
    /* Members that have finished are carried along until half have. */
    if (!s->place.count || 2 * needed <= s->place.count)
        s->place.count = needed;
    if (s->members->task->plan->gpu->is_resident) {
        TRY(launch_kernels(s, card, stream, steps));
        s->launched += steps;
        return COVEY_OK;
    }
    if (!s->module->step || memcmp(&s->module->captured, &s->place, sizeof s->place) != 0)
        TRY(capture(s, card, stream));
    for (; steps > 0; steps--, s->launched++)
        TRY(CUDA(&card->cuda, cuGraphLaunch, s->module->step, stream));
    return COVEY_OK;
}
