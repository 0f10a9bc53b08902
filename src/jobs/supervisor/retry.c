/* Decides whether a failed attempt is followed by another, and with how much more memory. */
#include "base/arithmetic.h"
#include "jobs/supervisor/state.h"
#include "support/shortage.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SOLO_FAILURE_LIMIT = 3, FAULT_LIMIT = 2, SHELL_SIGNAL_BASE = 128 };

/* What PyTorch says when a DataLoader's worker or a rank is the kernel's victim. */
static const char *const KILLED_CHILDREN[] = {"signal: Killed", "signal SIGKILL", NULL};
static const char *const GPU_FAULTS[] = {"uncorrectable ECC error",
                                         "uncorrectable NVLink error",
                                         "are busy or unavailable",
                                         "No CUDA GPUs are available",
                                         "CUDA unknown error",
                                         "CUDA error: unknown error",
                                         "GPU is lost",
                                         "fallen off the bus",
                                         NULL};

static const char *const BUSY_GPU[] = {"busy or unavailable", "CUDA_ERROR_DEVICE_UNAVAILABLE",
                                       "cudaErrorDevicesUnavailable", "CUDA error 46:", NULL};
/* Under MPS these reach every client on the GPU, whichever is at fault. */
static const char *const SHARED_FAULTS[] = {"illegal memory access",
                                            "illegal instruction",
                                            "misaligned address",
                                            "unspecified launch failure",
                                            "device-side assert",
                                            "MPS server",
                                            "MPS client",
                                            NULL};

/* An error that a job caught and logged earlier is not why it ended, unless its last traceback is
 * chained to that error. */
static field last_error_in(field log)
{
    static const char start[] = "Traceback (most recent call last)";
    static const char *const passed_on[] = {"above exception", "ChildFailedError",
                                            "CalledProcessError", "ProcessExitedException", NULL};
    enum { LINK_LENGTH = 100 };
    const char *end = log.data + log.length, *last = log.data;
    for (const char *at = log.data; (at = memmem(at, (size_t)(end - at), start, strlen(start)));
         at++)
        last = at;
    const char *link = last - min64(last - log.data, LINK_LENGTH);
    return contains_any(link, (size_t)(end - link), passed_on)
               ? log
               : (field){last, (size_t)(end - last)};
}

static bool ran_on_lost_gpu(const supervisor *s, const attempt *a, text *message)
{
    for (int i = 0; i < a->gpu_slots.count; i++)
        if (s->gpus.list.items[a->gpu_slots.items[i].gpu].is_lost) {
            text_set(message, "GPU %d was lost", a->gpu_slots.items[i].gpu);
            return true;
        }
    return false;
}

/* The same error can come from a bad GPU or from a bad job. So only this job avoids the GPU, until
 * it has failed on every GPU, or its success elsewhere shows that the GPU was at fault. */
static bool try_other_gpus(supervisor *s, const attempt *a)
{
    job *j = job_of(s, a);
    j->avoided_gpus |= a->gpus;
    machine_view rest = view_for(s, j);
    if (place(&rest, &s->default_request, 0).verdict != PLACE_NEVER)
        return true;
    j->avoided_gpus = 0;
    return false;
}

/* Another program took an exclusive GPU between the job's start and its first use of CUDA; or MPS
 * does not serve that GPU after all. A job may also bar itself, with two processes. */
static bool was_locked_out(supervisor *s, const attempt *a, text *message)
{
    for (int i = 0; i < a->gpu_slots.count; i++) {
        int which = a->gpu_slots.items[i].gpu;
        gpu_info *gpu = &s->gpus.list.items[which];
        if (!gpu->is_exclusive)
            continue;
        gpu->state.has_mps = false;
        bool is_taken = gpu->state.is_held && s->machine_state.foreign_memory[which];
        if (!is_taken && ++job_of(s, a)->solo_failures >= SOLO_FAILURE_LIMIT)
            return false;
        text_set(message, "GPU %d takes one process, and another had it", which);
        return true;
    }
    return false;
}

static bool retry_alone(supervisor *s, const attempt *a, text *message)
{
    if (!s->gpus.list.items[a->gpu_slots.items[0].gpu].state.has_mps || a->portion.per_gpu == 1)
        return false;
    job_of(s, a)->portion = (portion){a->portion.memory, 1};
    text_set(message, "met a fault that MPS may have passed on; next it gets a GPU to itself");
    return true;
}

void count_gpu_faults(supervisor *s, const attempt *a)
{
    for (int i = 0; i < s->gpus.list.count; i++) {
        gpu_info *gpu = &s->gpus.list.items[i];
        s->fault_counts[i] =
            has_gpu(a->gpus, i) ? 0 : s->fault_counts[i] + has_gpu(job_of(s, a)->avoided_gpus, i);
        if (s->fault_counts[i] < FAULT_LIMIT || gpu->problem)
            continue;
        gpu->problem = "jobs that failed on it ran well on other cards";
        tell_owner(s, "GPU %d is set aside: %s", i, gpu->problem);
    }
}

static bool give_more_gpu_memory(supervisor *s, const attempt *a, text *message)
{
    job *j = job_of(s, a);
    int64_t room = INT64_MAX;
    bool was_crowded_out = false;
    for (int i = 0; i < a->gpu_slots.count; i++) {
        const gpu_slot *slot = &a->gpu_slots.items[i];
        room = min64(room, slot->room);
        was_crowded_out |=
            s->machine_state.foreign_memory[slot->gpu] > slot->foreign_memory + CONTEXT_MEMORY;
    }
    j->portion = a->portion;
    bool has_more = more_room(&j->portion, &s->machine_state.view, s->default_request.gpus, room);
    if (!has_more && !(was_crowded_out && ++j->solo_failures < SOLO_FAILURE_LIMIT)) {
        text_format(message, " (out of GPU memory with a GPU to itself; free there: %s)",
                    format_size(room).string);
        return false;
    }
    text_set(message, "ran out of GPU memory; next it gets ");
    if (j->portion.per_gpu == 1)
        text_format(message, "a %sGPU to itself",
                    a->portion.per_gpu == 1 && has_more ? "roomier " : "");
    else if (j->portion.memory)
        text_add_string(message, format_size(j->portion.memory).string);
    else
        text_format(message, "1/%d of a GPU", j->portion.per_gpu);
    return true;
}

static bool give_more_host_memory(supervisor *s, const attempt *a, const exit_report *r,
                                  text *message)
{
    job *j = job_of(s, a);
    int64_t all = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    if (!a->shared_machine || j->host_memory == all) {
        text_add_string(message, " (out of host memory, with no other job running)");
        return false;
    }
    j->host_memory =
        j->host_memory ? all : clamp64(2 * max64(r->peak_memory, a->host_peak), 1, all);
    text_set(message, "ran out of host memory; next it runs beside fewer jobs");
    return true;
}

static bool was_killed_for_memory(const attempt *a, const exit_report *r, field evidence)
{
    bool was_killed = WIFSIGNALED(r->status)
                          ? WTERMSIG(r->status) == SIGKILL
                          : WEXITSTATUS(r->status) == SHELL_SIGNAL_BASE + SIGKILL;
    if (a->stopped == SHORT_OF_MEMORY)
        return true;
    return (was_killed || contains_any(evidence.data, evidence.length, KILLED_CHILDREN)) &&
           !r->was_stopped && kernel_memory_kills() > a->memory_kills;
}

bool should_retry(supervisor *s, attempt *a, const exit_report *r, text *message)
{
    if (a->outcome.kind == NEEDS_COLD_START && !job_of(s, a)->starts_cold) {
        job_of(s, a)->starts_cold = true;
        text_set(message, "%s", text_string(&a->outcome.message));
        return true;
    }
    field evidence = a->stopped == SHORT_OF_MEMORY ? NO_BYTES
                     : a->outcome.kind == RAISED   ? field_of(&a->outcome.trace)
                                                   : last_error_in(r->tail);
    if (a->gpus)
        read_machine_state(s);
    if (ran_on_lost_gpu(s, a, message))
        return true;

    covey_shortage shortage = covey_shortage_in(evidence.data, evidence.length);
    bool is_free_retry = false;
    if (s->role == HEAD) /* the node has already tried whatever more memory could mend */
        is_free_retry = r->lost_node && retry_after_node_loss(s, a, message);
    else if (a->stopped == TIMED_OUT)
        is_free_retry = false;
    else if (a->gpus && contains_any(evidence.data, evidence.length, BUSY_GPU) &&
             was_locked_out(s, a, message))
        is_free_retry = true;
    else if (a->gpus && contains_any(evidence.data, evidence.length, GPU_FAULTS))
        is_free_retry = try_other_gpus(s, a);
    else if (a->gpus && shortage == COVEY_OF_GPU)
        is_free_retry = give_more_gpu_memory(s, a, message);
    else if (a->gpus && contains_any(evidence.data, evidence.length, SHARED_FAULTS))
        is_free_retry = retry_alone(s, a, message);
    else if (was_killed_for_memory(a, r, evidence) || shortage == COVEY_OF_HOST)
        is_free_retry = give_more_host_memory(s, a, r, message);
    return is_free_retry || job_of(s, a)->failures++ < s->options.retries;
}
