/* How jobs leave the queue for good, or return to it. */
#include "jobs/run/folder.h"
#include "jobs/supervisor/state.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void finish_job(supervisor *s, int index, const job_end *end, field tail, field details)
{
    job *j = &s->jobs.items[index];
    store_ended(&s->store, j->id, end);
    SEND(&s->owner, STRING("ended"), NUMBER(index), NUMBER(j->id), STRING(end->state),
         STRING(end->message), BYTES(tail), BYTES(details), NUMBER(end->exit_code),
         NUMBER(end->signal), NUMBER(end->result_bytes), STRING(end->summary));
    free(j->payload);
    free(j->setback);
    *j = (job){.state = JOB_OVER,
               .id = j->id,
               .latest_state = j->latest_state,
               .best_state = j->best_state};
    s->unfinished--;
    schedule_now(s);
}

void requeue_job(supervisor *s, int index, const job_end *end)
{
    job *j = &s->jobs.items[index];
    j->state = JOB_QUEUED;
    free(j->setback);
    j->setback = copy_string(end->message);
    store_ended(&s->store, j->id, end);
    SEND(&s->owner, STRING("requeued"), NUMBER(index), STRING(end->message));
    LIST_ADD(s->again, index);
    for (int i = s->again.count - 1; i > 0 && s->again.items[i - 1] > index; i--) {
        s->again.items[i] = s->again.items[i - 1];
        s->again.items[i - 1] = index;
    }
    schedule_now(s);
}

void cancel_job(supervisor *s, int index)
{
    job_end end = bare_end("cancelled", "cancelled");
    if (s->jobs.items[index].state == JOB_QUEUED)
        finish_job(s, index, &end, NO_BYTES, NO_BYTES);
    for (int i = 0; s->jobs.items[index].state == JOB_ACTIVE && i < s->attempts.count; i++)
        if (s->attempts.items[i]->index == index)
            stop_attempt(s, s->attempts.items[i], CANCELLED, STOP_GRACE);
}

void stop_run(supervisor *s, double grace)
{
    if (s->role == BRANCH && !s->is_stopping)
        SEND(&s->owner, STRING("leaving"));
    s->is_stopping = true;
    for (int i = 0; i < s->attempts.count; i++)
        stop_attempt(s, s->attempts.items[i], INTERRUPTED, grace);
}

void halt(supervisor *s, covey_status status, const char *format, ...)
{
    if (s->halt_status)
        return;
    s->halt_status = status;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(s->halt, sizeof s->halt, format, arguments);
    va_end(arguments);
    stop_run(s, STOP_GRACE);
}

bool check_folder(supervisor *s)
{
    bool is_intact = folder_is_intact(s->folder, s->lock);
    if (!is_intact)
        halt(s, COVEY_SYSTEM, "%.200s was deleted or moved during the run", s->folder);
    return is_intact;
}
