/* The head of a run on a cluster places nothing. It keeps the queue, the record and the population,
 * and is the owner of a branch on each node. */
#include "base/arithmetic.h"
#include "jobs/run/folder.h"
#include "jobs/supervisor/state.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

/* A time limit or a shutdown signals every process, and a job may die of it, or return early,
 * before its branch has heard. So an end counts only if the node outlives it by this many seconds.
 */
static const double DOUBT = 1;
static const double STOP_PATIENCE = STOP_GRACE + 25;
/* A file that has changed may be a checkpoint, or only a log. */
enum { FRUITLESS_LOSS_LIMIT = 3, STATELESS_LOSS_LIMIT = 10, LOSS_LIMIT = 100 };

void adopt_node(supervisor *s, channel *link, const char *name)
{
    node *n = allocate(1, sizeof *n);
    *n = (node){.channel = *link, .name = copy_string(name)};
    *link = (channel){.fd = -1, .ended = true};
    LIST_ADD(s->nodes, n);
    schedule_now(s);
}

void dismiss_node(node *n)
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
    return s->is_stopping ? 0 : most_at_once(s) - attempts_on(s, NULL);
}

/* There must be demand. */
static int take_queued(supervisor *s)
{
    for (;;) {
        int index = s->again.count ? s->again.items[0] : s->next_fresh++;
        if (s->again.count)
            LIST_REMOVE(s->again, 0);
        if (s->jobs.items[index].state == JOB_QUEUED)
            return index;
    }
}

static void fill_place(supervisor *s, node *n, int64_t place)
{
    if (n->is_leaving || !demand(s)) {
        SEND(&n->channel, STRING("cancel"), NUMBER(place));
        return;
    }
    attempt *a = add_attempt(s, take_queued(s));
    a->node = n;
    a->place = place;
    const job *j = job_of(s, a);
    SEND(&n->channel, STRING("confirm"), NUMBER(place), NUMBER(j->id), NUMBER(j->position),
         NUMBER(j->seed), NUMBER(j->attempts), STRING(j->setback ? j->setback : ""),
         BYTES(((field){j->payload, j->payload_length})));
    schedule_now(s);
}

static void take_start(supervisor *s, attempt *a, field message)
{
    take_field(&message);
    a->phase = RUNNING;
    start_member(s, a);
    job_of(s, a)->attempts++;
    announce_start(s, a, take_string(&message));
}

/* The node runs it again by itself, as with more memory, and may be writing its states already. */
static void take_setback(supervisor *s, attempt *a, const char *reason)
{
    if (a->stopped || a->was_told_to_stop) {
        stop_attempt(s, a, LINGERED, 0);
        return;
    }
    job_end end = bare_end("queued", reason);
    store_ended(&s->store, job_of(s, a)->id, &end);
    SEND(&s->owner, STRING("requeued"), NUMBER(a->index), STRING(reason));
    *a = (attempt){.index = a->index, .node = a->node, .place = a->place, .deadline = NEVER};
}

void confirm_end(supervisor *s, attempt *a)
{
    outcome *o = &a->outcome;
    field message = field_of(&a->ending);
    bool is_done = equal(take_string(&message), "done");
    const char *cause = take_string(&message);
    remains r = {.tail = take_field(&message)};
    field details = take_field(&message);
    int exit_code = (int)take_number(&message), signal = (int)take_number(&message);
    r.status = signal ? signal : W_EXITCODE(exit_code & 0xFF, 0);
    r.mishap = !signal && exit_code == UNKNOWN ? cause : NULL;
    o->kind = is_done ? RETURNED : RAISED;
    o->result_bytes = take_number(&message);
    text_add_string(&o->summary, take_string(&message));
    text_add_string(&o->message, cause);
    text_add(&o->details, details.data, details.length);
    end_attempt(s, a, &r);
}

static void lose(supervisor *s, attempt *a)
{
    text cause = {0};
    text_format(&cause, "lost its place on %s", a->node->name);
    remains r = {text_string(&cause), .was_stopped = true, .lost_node = true, .tail = NO_BYTES};
    if (a->phase == PLACED && !a->stopped) {
        job_end end = bare_end("queued", r.mishap);
        *a = (attempt){DRAINING, a->index, .deadline = NEVER};
        requeue_job(s, a->index, &end);
    } else {
        end_attempt(s, a, &r);
    }
    text_free(&cause);
}

bool excuse_loss(supervisor *s, const attempt *a, text *message)
{
    job *j = job_of(s, a);
    int64_t saved = j->latest_state ? a->steps : 0, changed = folder_last_change(s->folder, j->id);
    bool has_advanced = saved > j->most_saved_steps || changed > j->folder_changed;
    j->stateless_losses = saved > j->most_saved_steps ? 0 : j->stateless_losses + 1;
    j->most_saved_steps = max64(j->most_saved_steps, saved);
    j->folder_changed = max64(j->folder_changed, changed);
    j->fruitless_losses = has_advanced ? 0 : j->fruitless_losses + 1;
    if (++j->losses >= LOSS_LIMIT)
        text_format(message, ", and %d others before", j->losses - 1);
    else if (j->fruitless_losses >= FRUITLESS_LOSS_LIMIT)
        text_format(message,
                    ", %d times in a row with nothing saved; give it more time, or use "
                    "job.report(state=...) and job.resume",
                    j->fruitless_losses);
    else if (j->stateless_losses >= STATELESS_LOSS_LIMIT)
        text_format(message, ", %d times in a row with no new job.report(state=...)",
                    j->stateless_losses);
    else
        return true;
    return false;
}

static void hear_of_end(supervisor *s, attempt *a, field message)
{
    take_field(&message);
    const char *state = take_string(&(field){message.data, message.length});
    if (!equal(state, "done") && !equal(state, "failed")) {
        lose(s, a);
    } else {
        text_add(&a->ending, message.data, message.length);
        a->phase = DOUBTED;
        a->deadline = now() + (a->stopped || a->was_told_to_stop ? 0 : DOUBT);
    }
}

void stop_on_node(supervisor *s, attempt *a)
{
    if (a->phase == DOUBTED) {
        confirm_end(s, a);
        return;
    }
    a->deadline = now() + STOP_PATIENCE;
    SEND(&a->node->channel, STRING("cancel"), NUMBER(a->place));
}

static void answer(supervisor *s, node *n, attempt *a, int64_t place, field message)
{
    int64_t ticket = take_number(&message);
    text reply = {0};
    answer_job(&reply, s, a && a->phase == RUNNING ? a : NULL, take_field(&message));
    if (ticket)
        SEND(&n->channel, STRING("answer"), NUMBER(place), NUMBER(ticket), BYTES(field_of(&reply)));
    text_free(&reply);
}

static void hear_of_place(supervisor *s, node *n, const char *verb, field message)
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
        take_setback(s, a, take_string(&message));
    else if (a && equal(verb, "ended"))
        hear_of_end(s, a, message);
}

static void hear_node(supervisor *s, node *n)
{
    for (field message; channel_next(&n->channel, &message);) {
        const char *verb = take_string(&message);
        if (equal(verb, "note")) {
            text note = {0};
            text_format(&note, "on %s, %s", n->name, take_string(&message));
            notice_once(s, text_string(&note));
            text_free(&note);
        } else if (equal(verb, "waiting")) {
            const char *reason = take_string(&message);
            snprintf(n->obstacle, sizeof n->obstacle, "%s", take_number(&message) ? reason : "");
            schedule_now(s);
        } else if (equal(verb, "leaving")) {
            n->is_leaving = true;
        } else {
            hear_of_place(s, n, verb, message);
        }
    }
}

void hear_nodes(supervisor *s)
{
    for (int i = s->nodes.count - 1; i >= 0; i--) {
        node *n = s->nodes.items[i];
        hear_node(s, n);
        bool is_gone = n->channel.ended || s->owner.ended;
        for (int j = 0; j < s->attempts.count; j++) {
            attempt *a = s->attempts.items[j];
            if (a->node == n && (is_gone || (n->is_leaving && a->phase == DOUBTED)))
                lose(s, a);
        }
        if (is_gone) {
            dismiss_node(n);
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
        blocked = *s->nodes.items[i]->obstacle ? s->nodes.items[i] : NULL;
    text reason = {0};
    if (s->demand && blocked)
        text_format(&reason, "%s, on %s", blocked->obstacle, blocked->name);
    else if (s->demand && !s->nodes.count)
        text_add_string(&reason, s->hindrance);
    bool is_for_others = reason.length > 0;
    if (!is_for_others && running && running < s->unfinished)
        text_add_string(&reason, "a running job to end");
    announce_wait(s, text_string(&reason), is_for_others);
    text_free(&reason);
}

void tend_nodes(supervisor *s)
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
        /* An idle allocation costs as much as a busy one. */
        n->is_leaving = !wanted && !attempts_on(s, n);
        if (n->is_leaving)
            SEND(&n->channel, STRING("stop"), NUMBER(0));
    }
    explain_wait(s);
}
