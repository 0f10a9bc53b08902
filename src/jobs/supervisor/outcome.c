/* Decides what the end of an attempt means: done, failed, or another try. */
#include "jobs/supervisor/state.h"

#include <inttypes.h>
#include <sys/wait.h>
#include <unistd.h>

static void describe_failure(text *message, const supervisor *s, const attempt *a,
                             const exit_report *r)
{
    if (a->stopped == TIMED_OUT && r->was_stopped)
        text_format(message, "timed out after %s", format_duration(s->options.timeout).string);
    else if (a->outcome.kind == RAISED)
        text_add_string(message, text_string(&a->outcome.message));
    else if (r->internal_error)
        text_add_string(message, r->internal_error);
    else if (WIFSIGNALED(r->status))
        text_format(message, "killed by signal %d (%s)", WTERMSIG(r->status),
                    signal_name(WTERMSIG(r->status)));
    else if (r->was_stopped)
        text_add_string(message, "was told to stop by another program");
    else
        text_format(message, "exited with status %d%s", WEXITSTATUS(r->status),
                    s->runs_python ? " and no result" : "");
}

static bool has_succeeded(const supervisor *s, const attempt *a, const exit_report *r)
{
    /* A saved result stands, however the process then ends. But a job that catches SIGTERM may
     * return with its work half done. */
    return s->runs_python
               ? a->outcome.kind == RETURNED && !(a->outcome.follows_stop && r->was_stopped)
               : !r->internal_error && !r->was_stopped && r->status == 0;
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

static bool was_stopped_by_policy(const supervisor *s, const attempt *a, const exit_report *r)
{
    if (a->was_told_to_stop && a->outcome.kind == RETURNED)
        return true;
    if (a->outcome.kind == COULD_NOT_SAVE || a->stopped == INTERRUPTED || a->stopped == CANCELLED)
        return false;
    return a->was_told_to_stop || (a->is_outdone && a->stopped && !has_succeeded(s, a, r));
}

static void end_as_stopped(job_end *end, text *message, supervisor *s, const attempt *a)
{
    int64_t id = job_of(s, a)->id;
    end->state = "stopped";
    text_set(message, "stopped at step %" PRId64, a->steps);
    stop_member(s, a);
    if (a->outcome.kind == RETURNED)
        end->result_bytes = a->outcome.result_bytes;
    else if (s->runs_python)
        unlink(folder_job_path(s->folder, JOB_RESULT, id).string);
    if (a->outcome.kind == RAISED)
        tell_owner(s, "job %" PRId64 " was stopped by the policy, and then raised %.200s", id,
                   text_string(&a->outcome.message));
    else if (!a->was_told_to_stop && !a->stopped)
        tell_owner(s, "job %" PRId64 " was stopped by the policy, and then failed", id);
}

void handle_outcome(supervisor *s, attempt *a, const exit_report *r)
{
    SCOPED text message = {0};
    job_end end = BARE_END("failed", "");
    if (!r->internal_error && WIFSIGNALED(r->status))
        end.signal = WTERMSIG(r->status);
    else if (!r->internal_error)
        end.exit_code = WEXITSTATUS(r->status);
    if (a->has_paused) {
        end_as_paused(&end, &message, s, a);
    } else if (was_stopped_by_policy(s, a, r)) {
        end_as_stopped(&end, &message, s, a);
    } else if (has_succeeded(s, a, r)) {
        end.state = "done";
        end.result_bytes = s->runs_python ? a->outcome.result_bytes : UNKNOWN;
        end.summary = text_string(&a->outcome.summary);
        if (r->left_processes)
            note_leftovers(s, a, &message);
        count_gpu_faults(s, a);
        learn_gpu_need(s, a, true);
    } else if (a->stopped == CANCELLED) {
        end.state = "cancelled";
        text_add_string(&message, end.state);
    } else if (a->outcome.kind == COULD_NOT_SAVE || (a->stopped == INTERRUPTED && r->was_stopped)) {
        end.state = "interrupted";
        text_add_string(&message, end.state);
    } else {
        describe_failure(&message, s, a, r);
        if (!s->is_stopping && should_retry(s, a, r, &message))
            end.state = "queued";
        else if (!s->is_stopping && a->is_outdone && !r->lost_node)
            end_as_stopped(&end, &message, s, a); /* as a job that has diverged may fail */
    }
    end.message = text_string(&message);
    bool has_finished = equal(end.state, "done") || equal(end.state, "stopped");
    end_member(s, a, has_finished);
    if (equal(end.state, "queued"))
        requeue_job(s, a->index, &end);
    else
        finish_job(s, a->index, &end, has_finished ? NO_BYTES : r->tail,
                   field_of(&a->outcome.details));
    if (a->outcome.kind == COULD_NOT_SAVE)
        halt(s, COVEY_SYSTEM, "%s", text_string(&a->outcome.message));
}
