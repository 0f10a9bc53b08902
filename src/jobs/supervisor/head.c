/* The head is the supervisor beside the caller of a run on a cluster. It places nothing. It keeps
 * the queue, the record and the population, and owns a branch on each node. */
#include "base/arithmetic.h"
#include "jobs/supervisor/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

/* A time limit or a shutdown signals every process, and a job may die of it, or return early,
 * before its branch has heard. So an end counts only if the node outlives it by this many seconds.
 */
static const double CONFIRM_DELAY = 1;
static const double STOP_TIMEOUT = STOP_GRACE + 25;
/* A file that has changed may be a checkpoint, or only a log. */
enum { NO_PROGRESS_LOSS_LIMIT = 3, STATELESS_LOSS_LIMIT = 10, LOSS_LIMIT = 100 };

void add_node(supervisor *s, channel *link, const char *name)
{
    node *n = allocate(1, sizeof *n);
    *n = (node){.channel = *link, .name = copy_string(name)};
    *link = (channel){.fd = -1, .ended = true};
    LIST_ADD(s->nodes, n);
    schedule_now(s);
}

void close_node(node *n)
{
    channel_flush(&n->channel);
    channel_close(&n->channel);
    free(n->name);
    free(n);
}

static int attempts_on(const supervisor *s, const node *n)
{
    int count = 0;
    for (int i = 0; i < s->attempts.count; i++)
        count += s->attempts.items[i]->node && (!n || s->attempts.items[i]->node == n);
    return count;
}

static int most_at_once(const supervisor *s)
{
    return (int)min64(s->unfinished, s->options.max_jobs ? s->options.max_jobs : JOB_LIMIT);
}

static int demand(const supervisor *s)
{
    int runnable = (int)min64(most_at_once(s), s->unfinished - s->population.held_back);
    return s->is_stopping ? 0 : (int)max64(0, runnable - attempts_on(s, NULL));
}

/* The queue must hold a job. */
static int take_queued(supervisor *s)
{
    for (;;) {
        int index = s->retry_queue.count ? s->retry_queue.items[0] : s->next_new_job++;
        if (s->retry_queue.count)
            LIST_REMOVE(s->retry_queue, 0);
        if (s->jobs.items[index].state == JOB_QUEUED)
            return index;
    }
}

static void fill_place(supervisor *s, node *n, int64_t place)
{
    advance_generation(s); /* since jobs may have ended after the last pass */
    if (n->is_leaving || !demand(s)) {
        SEND(&n->channel, STRING("cancel"), NUMBER(place));
        return;
    }
    attempt *a = add_attempt(s, take_queued(s));
    a->node = n;
    a->place = place;
    const job *j = job_of(s, a);
    SEND(&n->channel, STRING("confirm"), NUMBER(place), NUMBER(j->id), NUMBER(j->position),
         NUMBER(j->seed), NUMBER(j->attempts), STRING(j->retry_reason ? j->retry_reason : ""),
         BYTES(((field){j->payload, j->payload_length})));
    schedule_now(s);
}

static void take_start(supervisor *s, attempt *a, field message)
{
    take_field(&message);
    a->phase = RUNNING;
    start_member(s, a);
    job_of(s, a)->attempts += !follows_pause(job_of(s, a));
    begin_inputs(s, a, NO_BYTES);
    announce_start(s, a, take_string(&message));
}

/* The node retries the job by itself, such as with more memory, and may be writing its states
 * already. */
static void take_requeue(supervisor *s, attempt *a, const char *reason)
{
    if (a->stopped || a->was_told_to_stop || a->has_paused) {
        stop_attempt(s, a, SLOW_TO_EXIT, 0);
        return;
    }
    note_setback(job_of(s, a), reason);
    store_ended(&s->store, job_of(s, a)->id, &BARE_END("queued", reason));
    SEND(&s->owner, STRING("requeued"), NUMBER(a->index), STRING(reason));
    *a = (attempt){.index = a->index, .node = a->node, .place = a->place, .deadline = NEVER};
}

void confirm_end(supervisor *s, attempt *a)
{
    outcome *o = &a->outcome;
    field message = field_of(&a->ending);
    bool is_done = equal(take_string(&message), "done");
    const char *cause = take_string(&message);
    exit_report r = {.tail = take_field(&message)};
    field details = take_field(&message);
    int exit_code = (int)take_number(&message), signal = (int)take_number(&message);
    r.status = signal ? signal : W_EXITCODE(exit_code & 0xFF, 0);
    r.internal_error = !signal && exit_code == UNKNOWN ? cause : NULL;
    o->kind = is_done ? RETURNED : RAISED;
    o->result_bytes = take_number(&message);
    text_add_string(&o->summary, take_string(&message));
    text_add_string(&o->message, cause);
    text_add(&o->details, details.data, details.length);
    end_attempt(s, a, &r);
}

static void lose_attempt(supervisor *s, attempt *a)
{
    SCOPED text cause = text_of("lost its place on %s", a->node->name);
    exit_report r = {text_string(&cause), .was_stopped = true, .lost_node = true, .tail = NO_BYTES};
    if (a->phase == PLACED && !a->stopped) {
        *a = (attempt){DRAINING, a->index, .deadline = NEVER};
        requeue_job(s, a->index, &BARE_END("queued", r.internal_error));
    } else {
        end_attempt(s, a, &r);
    }
}

bool retry_after_node_loss(supervisor *s, const attempt *a, text *message)
{
    job *j = job_of(s, a);
    int64_t saved = j->latest_state ? a->steps : 0, changed = folder_last_change(s->folder, j->id);
    bool has_advanced = saved > j->most_saved_steps || changed > j->folder_changed;
    j->stateless_losses = saved > j->most_saved_steps ? 0 : j->stateless_losses + 1;
    j->most_saved_steps = max64(j->most_saved_steps, saved);
    j->folder_changed = max64(j->folder_changed, changed);
    j->losses_without_progress = has_advanced ? 0 : j->losses_without_progress + 1;
    if (++j->losses >= LOSS_LIMIT)
        text_format(message, ", and %d others before", j->losses - 1);
    else if (j->losses_without_progress >= NO_PROGRESS_LOSS_LIMIT)
        text_format(message,
                    ", %d times in a row with nothing saved; give it more time, or use "
                    "job.report(state=...) and job.resume",
                    j->losses_without_progress);
    else if (j->stateless_losses >= STATELESS_LOSS_LIMIT)
        text_format(message, ", %d times in a row with no new job.report(state=...)",
                    j->stateless_losses);
    else
        return true;
    return false;
}

static void handle_job_end(supervisor *s, attempt *a, field message)
{
    take_field(&message);
    const char *state = take_string(&(field){message.data, message.length});
    if (!equal(state, "done") && !equal(state, "failed")) {
        lose_attempt(s, a);
    } else {
        text_add(&a->ending, message.data, message.length);
        a->phase = UNCONFIRMED;
        bool is_expected = a->stopped || a->was_told_to_stop || a->has_paused;
        a->deadline = now() + (is_expected ? 0 : CONFIRM_DELAY);
    }
}

void stop_on_node(supervisor *s, attempt *a)
{
    if (a->phase == UNCONFIRMED) {
        confirm_end(s, a);
        return;
    }
    a->deadline = now() + STOP_TIMEOUT;
    SEND(&a->node->channel, STRING("cancel"), NUMBER(a->place));
}

static void answer(supervisor *s, node *n, attempt *a, int64_t place, field message)
{
    int64_t ticket = take_number(&message);
    SCOPED text reply = {0};
    bool is_answered =
        answer_job(&reply, s, a && a->phase == RUNNING ? a : NULL, take_field(&message));
    if (a && !is_answered)
        a->ticket = ticket;
    else if (ticket)
        SEND(&n->channel, STRING("answer"), NUMBER(place), NUMBER(ticket), BYTES(field_of(&reply)));
}

static void handle_place_message(supervisor *s, node *n, const char *verb, field message)
{
    int64_t place = take_number(&message);
    attempt *a = NULL;
    for (int i = 0; i < s->attempts.count && !a; i++)
        if (s->attempts.items[i]->node == n && s->attempts.items[i]->place == place)
            a = s->attempts.items[i];
    if (equal(verb, "placed"))
        fill_place(s, n, place);
    else if (equal(verb, "ask"))
        answer(s, n, a, place, message);
    else if (a && a->phase == PLACED && equal(verb, "started"))
        take_start(s, a, message);
    else if (a && equal(verb, "requeued"))
        take_requeue(s, a, take_string(&message));
    else if (a && equal(verb, "ended"))
        handle_job_end(s, a, message);
}

static void read_from_node(supervisor *s, node *n)
{
    for (field message; channel_next(&n->channel, &message);) {
        const char *verb = take_string(&message);
        if (equal(verb, "note")) {
            SCOPED text note = text_of("on %s, %s", n->name, take_string(&message));
            notice_once(s, text_string(&note));
        } else if (equal(verb, "waiting")) {
            const char *reason = take_string(&message);
            snprintf(n->wait_reason, sizeof n->wait_reason, "%s",
                     take_number(&message) ? reason : "");
            schedule_now(s);
        } else if (equal(verb, "leaving")) {
            n->is_leaving = true;
        } else {
            handle_place_message(s, n, verb, message);
        }
    }
}

void read_from_nodes(supervisor *s)
{
    for (int i = s->nodes.count - 1; i >= 0; i--) {
        node *n = s->nodes.items[i];
        read_from_node(s, n);
        bool is_gone = n->channel.ended || s->owner.ended;
        for (int j = 0; j < s->attempts.count; j++) {
            attempt *a = s->attempts.items[j];
            if (a->node == n && (is_gone || (n->is_leaving && a->phase == UNCONFIRMED)))
                lose_attempt(s, a);
        }
        if (is_gone) {
            close_node(n);
            LIST_REMOVE(s->nodes, i);
            schedule_now(s);
        }
    }
}

static void explain_wait(supervisor *s)
{
    int running = attempts_on(s, NULL);
    const node *blocked = NULL;
    for (int i = 0; i < s->nodes.count && !blocked; i++)
        blocked = *s->nodes.items[i]->wait_reason ? s->nodes.items[i] : NULL;
    SCOPED text reason = {0};
    if (s->demand && blocked)
        text_format(&reason, "%s, on %s", blocked->wait_reason, blocked->name);
    else if (s->demand && !s->nodes.count)
        text_add_string(&reason, s->no_node_reason);
    bool is_for_others = reason.length > 0;
    if (!is_for_others && running && running < s->unfinished)
        text_add_string(&reason, "a running job to end");
    announce_wait(s, text_string(&reason), is_for_others);
}

void update_nodes(supervisor *s)
{
    int wanted = demand(s);
    if (wanted != s->demand)
        SEND(&s->owner, STRING("demand"), NUMBER(wanted));
    s->demand = wanted;
    for (int i = 0; i < s->nodes.count; i++) {
        node *n = s->nodes.items[i];
        if (n->is_leaving)
            continue;
        if (n->is_invited != (wanted > 0))
            SEND(&n->channel, STRING("invite"), NUMBER(wanted > 0), NUMBER(most_at_once(s)),
                 NUMBER(s->population.board != NULL));
        n->is_invited = wanted > 0;
        /* An idle allocation costs as much as a busy one, but a paused member soon needs it. */
        n->is_leaving = !wanted && !attempts_on(s, n) && !s->population.held_back;
        if (n->is_leaving)
            SEND(&n->channel, STRING("stop"), NUMBER(0));
    }
    explain_wait(s);
}
