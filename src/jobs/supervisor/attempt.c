/* An attempt's life, from its launch until its last process has gone. */
#include "base/arithmetic.h"
#include "jobs/supervisor/state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* A process that is stuck in a driver outlasts SIGKILL, and must not hold the run for ever. */
static const double KILL_TIMEOUT = 10;

attempt *add_attempt(supervisor *s, int index)
{
    attempt *a = allocate(1, sizeof *a);
    *a = (attempt){.index = index, .token = ++s->tokens, .deadline = NEVER};
    LIST_ADD(s->attempts, a);
    job_of(s, a)->state = JOB_ACTIVE;
    return a;
}

void free_attempt(attempt *a)
{
    text_free(&a->ending);
    text_free(&a->outcome.summary);
    text_free(&a->outcome.message);
    text_free(&a->outcome.trace);
    text_free(&a->outcome.details);
    free(a->gpu_slots.items);
    free(a);
}

void end_attempt(supervisor *s, attempt *a, const exit_report *r)
{
    if (!a->keeps_folder && !s->runs_python)
        rmdir(folder_job_path(s->folder, JOB_FOLDER, job_of(s, a)->id).string);
    settle_mentions(&s->history.catalog, &a->mentions);
    a->phase = DRAINING;
    a->node = NULL;
    a->deadline = now() + DRAIN_TIMEOUT;
    handle_outcome(s, a, r);
    s->recent_peaks[s->ended++ % RECENT_JOBS] = a->host_peak;
}

static void abandon(supervisor *s, attempt *a, const char *internal_error)
{
    if (a->keeper)
        close_keeper(a->keeper);
    a->keeper = NULL;
    end_attempt(
        s, a,
        &(exit_report){.internal_error = internal_error, .was_stopped = true, .tail = NO_BYTES});
}

/* A killed keeper's descendants become children of this process, or of the Python server. */
static void end_orphans(const supervisor *s)
{
    SCOPED pids spared = {0};
    for (int i = 0; i < s->idle_keepers.count; i++)
        LIST_ADD(spared, s->idle_keepers.items[i]->pid);
    for (int i = 0; i < s->attempts.count; i++)
        if (s->attempts.items[i]->keeper)
            LIST_ADD(spared, s->attempts.items[i]->keeper->pid);
    end_descendants(&spared);
}

void stop_attempt(supervisor *s, attempt *a, stop_cause cause, double grace)
{
    if (a->phase == DRAINING)
        return;
    bool is_first = !a->stopped;
    if (is_first || (cause == CANCELLED && a->stopped != INTERRUPTED))
        a->stopped = cause;
    if (a->node) {
        stop_on_node(s, a);
    } else if (!a->keeper || (s->runs_python && !a->keeper->is_ready)) {
        /* A Python server that is still importing would keep the run waiting for seconds. */
        abandon(s, a, "never started");
    } else if (is_first || now() + grace + KILL_TIMEOUT < a->deadline) {
        a->deadline = now() + grace + KILL_TIMEOUT;
        SEND(&a->keeper->channel, STRING("stop"), NUMBER(grace * 1e3));
    }
}

void handle_deadline(supervisor *s, attempt *a)
{
    a->deadline = NEVER;
    if (a->phase == DRAINING) {
        a->gpu_slots.count = 0;
        schedule_now(s);
    } else if (a->phase == UNCONFIRMED) {
        confirm_end(s, a);
    } else if (a->stopped) {
        abandon(s, a, "could not be killed");
    } else {
        bool should_have_ended = a->outcome.kind || a->was_told_to_stop;
        stop_attempt(s, a, should_have_ended ? SLOW_TO_EXIT : TIMED_OUT, STOP_GRACE);
    }
}

void take_outcome(supervisor *s, attempt *a, field message)
{
    outcome *o = &a->outcome;
    const char *kind = take_string(&message);
    if (o->kind)
        return;
    o->kind = equal(kind, "returned") ? RETURNED
              : equal(kind, "raised") ? RAISED
              : equal(kind, "stale")  ? NEEDS_COLD_START
                                      : COULD_NOT_SAVE;
    o->result_bytes = take_number(&message);
    int64_t allocated = take_number(&message);
    text *parts[] = {&o->message, &o->trace, &o->details, &o->summary, NULL};
    for (int i = 0; parts[i]; i++) {
        field part = take_field(&message);
        text_add(parts[i], part.data, part.length);
    }
    bool ignores_sigterm = take_number(&message);
    o->follows_stop = a->stopped && !ignores_sigterm;
    /* The last chance to read what the job holds. */
    if (s->options.measures_memory)
        read_machine_state(s);
    if (allocated > 0)
        note_gpu_use(a, allocated + CONTEXT_MEMORY);
    if (!a->stopped)
        a->deadline = now() + STOP_GRACE;
}

static void take_gone(supervisor *s, attempt *a, field message)
{
    int start_error = (int)take_number(&message);
    exit_report r = {.status = (int)take_number(&message)};
    r.was_stopped = take_number(&message);
    r.peak_memory = take_number(&message);
    r.left_processes = take_number(&message);
    r.tail = take_field(&message);
    SCOPED text internal_error = {0};
    if (start_error)
        text_format(&internal_error, "could not be started: %s", strerror(start_error));
    r.internal_error = internal_error.data;
    check_folder(s);
    /* A command's output may be its result. */
    r.was_stopped |= a->lost_output;
    end_attempt(s, a, &r);
    if (a->keeper->serves_once)
        close_keeper(a->keeper);
    else
        LIST_ADD(s->idle_keepers, a->keeper);
    a->keeper = NULL;
}

static void take_ready(supervisor *s, attempt *a, field message)
{
    a->keeper->pid = (pid_t)take_number(&message);
    a->keeper->serves_once = take_number(&message);
    a->keeper->is_ready = true;
    if (s->options.timeout > 0 && !a->outcome.kind && !a->stopped)
        a->deadline = now() + s->options.timeout;
    if (a->gpus)
        schedule_now(s); /* for the ledger to name the keeper */
}

void read_from_keeper(supervisor *s, attempt *a)
{
    for (field message; a->keeper && channel_next(&a->keeper->channel, &message);) {
        const char *verb = take_string(&message);
        if (equal(verb, "ready")) {
            take_ready(s, a, message);
        } else if (equal(verb, "report")) {
            take_printed_report(s, a, message);
        } else if (equal(verb, "memory")) {
            a->host_use = take_number(&message);
            a->host_peak = max64(a->host_peak, a->host_use);
        } else if (equal(verb, "unlogged")) {
            a->lost_output = true;
            halt(s, COVEY_SYSTEM, "cannot write the log of job %" PRId64 " in %.150s: %s",
                 job_of(s, a)->id, s->folder, strerror((int)take_number(&message)));
        } else if (equal(verb, "gone")) {
            take_gone(s, a, message);
        }
    }
    if (a->keeper && a->keeper->channel.ended && !a->keeper->is_ready)
        halt(s, COVEY_SYSTEM, "the process that starts jobs has ended");
    if (a->keeper && a->keeper->channel.ended) {
        abandon(s, a, "lost the covey process that watched it, which was killed");
        end_orphans(s);
    }
}
