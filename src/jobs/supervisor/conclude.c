/* Decides what the end of an attempt means: done, failed, or another try. */
#include "base/arithmetic.h"
#include "jobs/run/folder.h"
#include "jobs/supervisor/state.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LONE_SHORTAGE_LIMIT = 3, STRIKE_LIMIT = 2, SHELL_SIGNAL_BASE = 128 };

static const char *const GPU_SHORTAGES[] = {"CUDA out of memory",
                                            "CUDA error: out of memory",
                                            "CUDA_ERROR_OUT_OF_MEMORY",
                                            "cudaErrorMemoryAllocation",
                                            "CUBLAS_STATUS_ALLOC_FAILED",
                                            "CUBLAS_STATUS_NOT_INITIALIZED",
                                            "CUDNN_STATUS_ALLOC_FAILED",
                                            "RESOURCE_EXHAUSTED: Out of memory",
                                            "OOM when allocating tensor",
                                            "torch.OutOfMemoryError",
                                            NULL};
static const char *const HOST_SHORTAGES[] = {"DefaultCPUAllocator: can't allocate memory",
                                             "MemoryError: Unable to allocate", "\nMemoryError",
                                             "std::bad_alloc", NULL};
/* What PyTorch says when a DataLoader's worker or a rank is the kernel's victim. */
static const char *const KILLED_CHILDREN[] = {"signal: Killed", "signal SIGKILL", NULL};
static const char *const CARD_FAULTS[] = {"uncorrectable ECC error",
                                          "uncorrectable NVLink error",
                                          "are busy or unavailable",
                                          "No CUDA GPUs are available",
                                          "CUDA unknown error",
                                          "CUDA error: unknown error",
                                          "GPU is lost",
                                          "fallen off the bus",
                                          NULL};

static bool mentions(field evidence, const char *const *phrases)
{
    for (; *phrases; phrases++)
        if (memmem(evidence.data, evidence.length, *phrases, strlen(*phrases)))
            return true;
    return false;
}

/* What a job caught and logged earlier is not why it ended, unless its last error passes that on.
 */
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
    return mentions((field){link, (size_t)(end - link)}, passed_on)
               ? log
               : (field){last, (size_t)(end - last)};
}

static void describe_failure(text *message, const supervisor *s, const attempt *a, const remains *r)
{
    if (a->stopped == TIMED_OUT && r->was_stopped)
        text_format(message, "timed out after %s", duration_words(s->options.timeout).string);
    else if (a->outcome.kind == RAISED)
        text_add_string(message, text_string(&a->outcome.message));
    else if (r->mishap)
        text_add_string(message, r->mishap);
    else if (WIFSIGNALED(r->status))
        text_format(message, "killed by signal %d (%s)", WTERMSIG(r->status),
                    signal_name(WTERMSIG(r->status)));
    else if (r->was_stopped)
        text_add_string(message, "was told to stop by another program");
    else
        text_format(message, "exited with status %d%s", WEXITSTATUS(r->status),
                    s->runs_python ? " and no result" : "");
}

static bool met_lost_card(const supervisor *s, const attempt *a, text *message)
{
    for (int i = 0; i < a->seats.count; i++)
        if (s->cards.list.items[a->seats.items[i].card].is_lost) {
            text_cut(message, 0);
            text_format(message, "GPU %d was lost", a->seats.items[i].card);
            return true;
        }
    return false;
}

/* The same words can come from a bad card or from a bad job. So only this job keeps off the card,
 * until it has failed on them all, or has shown by its success elsewhere that the card was at
 * fault. */
static bool try_other_cards(supervisor *s, const attempt *a)
{
    job *j = job_of(s, a);
    j->shunned |= a->cards;
    machine_view rest = view_for(s, j);
    if (place(&rest, &s->usual, 0).verdict != PLACE_NEVER)
        return true;
    j->shunned = 0;
    return false;
}

static void judge_cards(supervisor *s, const attempt *a)
{
    for (int i = 0; i < s->cards.list.count; i++) {
        card *c = &s->cards.list.items[i];
        s->strikes[i] =
            has_card(a->cards, i) ? 0 : s->strikes[i] + has_card(job_of(s, a)->shunned, i);
        if (s->strikes[i] < STRIKE_LIMIT || c->trouble)
            continue;
        c->trouble = "jobs that failed on it ran well on other cards";
        tell_owner(s, "GPU %d is set aside: %s", i, c->trouble);
    }
}

static bool give_more_gpu_memory(supervisor *s, const attempt *a, text *message)
{
    job *j = job_of(s, a);
    int64_t room = INT64_MAX;
    bool was_crowded_out = false;
    for (int i = 0; i < a->seats.count; i++) {
        const seat *on = &a->seats.items[i];
        room = min64(room, on->room);
        was_crowded_out |= s->survey.strangers[on->card] > on->strangers + CONTEXT_MEMORY;
    }
    j->portion = a->portion;
    bool has_more = more_room(&j->portion, &s->survey.view, s->usual.gpus, room);
    if (!has_more && !(was_crowded_out && ++j->lone_shortages < LONE_SHORTAGE_LIMIT)) {
        text_format(message, " (out of GPU memory with a GPU to itself; free there: %s)",
                    size_words(room).string);
        return false;
    }
    text_cut(message, 0);
    text_add_string(message, "ran out of GPU memory; next it gets ");
    if (j->portion.per_gpu == 1)
        text_format(message, "a %sGPU to itself",
                    a->portion.per_gpu == 1 && has_more ? "roomier " : "");
    else if (j->portion.memory)
        text_add_string(message, size_words(j->portion.memory).string);
    else
        text_format(message, "1/%d of a GPU", j->portion.per_gpu);
    return true;
}

static bool give_more_host_memory(supervisor *s, const attempt *a, const remains *r, text *message)
{
    job *j = job_of(s, a);
    int64_t all = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    if (!a->had_company || j->host_memory == all) {
        text_add_string(message, " (out of host memory, with no other job running)");
        return false;
    }
    j->host_memory =
        j->host_memory ? all : clamp64(2 * max64(r->peak_memory, a->host_peak), 1, all);
    text_cut(message, 0);
    text_add_string(message, "ran out of host memory; next it runs beside fewer jobs");
    return true;
}

static bool was_killed_for_memory(const attempt *a, const remains *r, field evidence)
{
    bool was_killed = WIFSIGNALED(r->status)
                          ? WTERMSIG(r->status) == SIGKILL
                          : WEXITSTATUS(r->status) == SHELL_SIGNAL_BASE + SIGKILL;
    return (was_killed || mentions(evidence, KILLED_CHILDREN)) && !r->was_stopped &&
           kernel_memory_kills() > a->memory_kills;
}

/* Whether a failed attempt is followed by another. Only the job's own failures use up retries. */
static bool deserves_another(supervisor *s, attempt *a, const remains *r, text *message)
{
    field evidence =
        a->outcome.kind == RAISED ? field_of(&a->outcome.trace) : last_error_in(r->tail);
    if (a->cards)
        survey_machine(s);
    if (met_lost_card(s, a, message))
        return true;

    bool is_excused = false;
    if (s->role == HEAD) /* the node has already tried whatever more memory could mend */
        is_excused = r->lost_node && excuse_loss(s, a, message);
    else if (a->stopped == TIMED_OUT)
        is_excused = false;
    else if (a->cards && mentions(evidence, CARD_FAULTS))
        is_excused = try_other_cards(s, a);
    else if (a->cards && mentions(evidence, GPU_SHORTAGES))
        is_excused = give_more_gpu_memory(s, a, message);
    else if (was_killed_for_memory(a, r, evidence) || mentions(evidence, HOST_SHORTAGES))
        is_excused = give_more_host_memory(s, a, r, message);
    return is_excused || job_of(s, a)->failures++ < s->options.retries;
}

static bool has_succeeded(const supervisor *s, const attempt *a, const remains *r)
{
    /* A saved result stands, however the process then ends. But a job that catches SIGTERM may
     * return with its work half done. */
    return s->runs_python
               ? a->outcome.kind == RETURNED && !(a->outcome.follows_stop && r->was_stopped)
               : !r->mishap && !r->was_stopped && r->status == 0;
}

static void note_leftovers(supervisor *s, const attempt *a, text *message)
{
    text_add_string(message, "what it left running was ended");
    if (!s->warned_of_leftovers)
        tell_owner(s,
                   "job %" PRId64
                   " left processes running, which were ended; a job must wait for its own work",
                   job_of(s, a)->id);
    s->warned_of_leftovers = true;
}

static bool was_stopped_by_policy(const attempt *a, const remains *r)
{
    if (!a->was_told_to_stop) /* a command may have ended before its lines were read */
        return a->stopped == OUTDONE && r->was_stopped;
    return a->outcome.kind == RETURNED || (a->outcome.kind != COULD_NOT_SAVE &&
                                           a->stopped != INTERRUPTED && a->stopped != CANCELLED);
}

static void end_as_stopped(job_end *end, text *message, supervisor *s, const attempt *a)
{
    int64_t id = job_of(s, a)->id;
    end->state = "stopped";
    text_format(message, "stopped at step %" PRId64, a->steps);
    text path = {0};
    if (a->outcome.kind == RETURNED)
        end->result_bytes = a->outcome.result_bytes;
    else if (s->runs_python)
        unlink(folder_job_path(&path, s->folder, JOB_RESULT, id));
    if (a->outcome.kind == RAISED)
        tell_owner(s, "job %" PRId64 " was stopped by the policy, and then raised %.200s", id,
                   text_string(&a->outcome.message));
    text_free(&path);
}

void conclude(supervisor *s, attempt *a, const remains *r)
{
    text message = {0};
    job_end end = bare_end("failed", "");
    if (!r->mishap && WIFSIGNALED(r->status))
        end.signal = WTERMSIG(r->status);
    else if (!r->mishap)
        end.exit_code = WEXITSTATUS(r->status);
    field tail = r->tail;
    if (was_stopped_by_policy(a, r)) {
        end_as_stopped(&end, &message, s, a);
        tail = NO_BYTES;
    } else if (has_succeeded(s, a, r)) {
        end.state = "done";
        end.result_bytes = s->runs_python ? a->outcome.result_bytes : UNKNOWN;
        end.summary = text_string(&a->outcome.summary);
        tail = NO_BYTES;
        if (r->left_processes)
            note_leftovers(s, a, &message);
        judge_cards(s, a);
        learn_gpu_need(s, a, true);
    } else if (a->stopped == CANCELLED) {
        end.state = "cancelled";
        text_add_string(&message, end.state);
    } else if (a->outcome.kind == COULD_NOT_SAVE || (a->stopped == INTERRUPTED && r->was_stopped)) {
        end.state = "interrupted";
        text_add_string(&message, end.state);
    } else {
        describe_failure(&message, s, a, r);
        if (!s->is_stopping && deserves_another(s, a, r, &message))
            end.state = "queued";
    }
    end.message = text_string(&message);
    end_member(s, a, equal(end.state, "done") || equal(end.state, "stopped"));
    if (equal(end.state, "queued"))
        requeue_job(s, a->index, &end);
    else
        finish_job(s, a->index, &end, tail, field_of(&a->outcome.details));
    if (a->outcome.kind == COULD_NOT_SAVE)
        halt(s, COVEY_SYSTEM, "%s", text_string(&a->outcome.message));
    text_free(&message);
}
