/* How jobs leave the queue for good, or return to it. */
#include "jobs/supervisor/state.h"

#include <stdlib.h>

static void pack_end(text *to, const supervisor *s, int index, const job_end *end, field tail,
                     field details)
{
    PACK_MESSAGE(to, STRING("ended"), NUMBER(index), NUMBER(s->jobs.items[index].id),
                 STRING(end->state), STRING(end->message), BYTES(tail), BYTES(details),
                 NUMBER(end->exit_code), NUMBER(end->signal), NUMBER(end->result_bytes),
                 STRING(end->summary));
}

void announce_ends(supervisor *s, bool are_recorded)
{
    if (are_recorded)
        text_add(&s->owner.out, text_string(&s->unrecorded), s->unrecorded.length);
    job_end undone = BARE_END("interrupted", "its end could not be recorded");
    for (field rest = field_of(&s->unrecorded); !are_recorded && rest.length;) {
        field message = take_field(&rest);
        take_field(&message);
        pack_end(&s->owner.out, s, (int)take_number(&message), &undone, NO_BYTES, NO_BYTES);
    }
    text_cut(&s->unrecorded, 0);
}

void finish_job(supervisor *s, int index, const job_end *end, field tail, field details)
{
    job *j = &s->jobs.items[index];
    store_ended(&s->store, j->id, end);
    bool must_last = can_resume(s) && (equal(end->state, "done") || equal(end->state, "stopped"));
    if (must_last)
        store_seal_result(&s->store, j->id, end->result_bytes);
    pack_end(must_last ? &s->unrecorded : &s->owner.out, s, index, end, tail, details);
    free(j->payload);
    free(j->mapped.items);
    free(j->retry_reason);
    *j = (job){.state = JOB_OVER,
               .id = j->id,
               .latest_state = j->latest_state,
               .best_state = j->best_state};
    s->unfinished--;
    schedule_now(s);
}

void note_setback(job *j, const char *reason)
{
    free(j->retry_reason);
    j->retry_reason = copy_string(reason);
}

void enqueue_job(supervisor *s, int index)
{
    s->jobs.items[index].state = JOB_QUEUED;
    LIST_ADD(s->retry_queue, index);
    for (int i = s->retry_queue.count - 1; i > 0 && s->retry_queue.items[i - 1] > index; i--) {
        s->retry_queue.items[i] = s->retry_queue.items[i - 1];
        s->retry_queue.items[i - 1] = index;
    }
}

void requeue_job(supervisor *s, int index, const job_end *end)
{
    job *j = &s->jobs.items[index];
    note_setback(j, end->message);
    store_ended(&s->store, j->id, end);
    if (follows_pause(j))
        SEND(&s->owner, STRING("paused"), NUMBER(index));
    else
        SEND(&s->owner, STRING("requeued"), NUMBER(index), STRING(end->message));
    enqueue_job(s, index);
    schedule_now(s);
}

void cancel_job(supervisor *s, int index)
{
    if (s->jobs.items[index].state == JOB_QUEUED || s->jobs.items[index].state == JOB_HELD_BACK)
        finish_job(s, index, &BARE_END("cancelled", "cancelled"), NO_BYTES, NO_BYTES);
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
    TEXT_FORMAT_ARGUMENTS(&s->halt, format);
    text_cut(&s->halt, MESSAGE_SIZE - 1);
    stop_run(s, STOP_GRACE);
}

bool check_folder(supervisor *s)
{
    bool is_intact = folder_is_intact(s->folder, s->lock);
    if (!is_intact)
        halt(s, COVEY_SYSTEM, "%.200s was deleted or moved during the run", s->folder);
    return is_intact;
}
