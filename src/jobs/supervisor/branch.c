/* A branch is the supervisor on one node of a cluster. It places placeholder jobs, and the head
 * fills in each one that has found room. So no job waits on one node while another node is free. */
#include "jobs/supervisor/state.h"

bool has_new_job(supervisor *s)
{
    if (s->role == BRANCH && !s->is_invited)
        return false;
    if (s->role == BRANCH && s->next_new_job == s->jobs.count) {
        LIST_ADD(s->jobs, (job){.state = JOB_QUEUED, .id = UNKNOWN});
        s->unfinished++;
    }
    return s->next_new_job < s->jobs.count;
}

void fill_placeholder(supervisor *s, int64_t index, field message)
{
    if (index < 0 || index >= s->jobs.count || s->jobs.items[index].state != JOB_ACTIVE)
        return;
    job *j = &s->jobs.items[index];
    j->id = take_number(&message);
    j->position = (int)take_number(&message);
    j->seed = take_number(&message);
    j->attempts = (int)take_number(&message);
    const char *retry_reason = take_string(&message);
    j->retry_reason = *retry_reason ? copy_string(retry_reason) : NULL;
    field payload = take_field(&message);
    j->payload = copy_bytes(payload.data, payload.length);
    j->payload_length = payload.length;
}

void handle_head_request(supervisor *s, const char *verb, field message)
{
    if (!equal(verb, "invite"))
        return;
    s->is_invited = take_number(&message);
    s->workload = (int)take_number(&message);
    s->head_judges = take_number(&message);
    s->is_going = true;
    schedule_now(s);
}

static bool publishes_state(field report)
{
    for (int skipped = 0; skipped < 3; skipped++) /* the token, step and metrics */
        take_field(&report);
    return take_number(&report) != 0;
}

void ask_head(supervisor *s, attempt *a, client *c, field question)
{
    field rest = question;
    const char *verb = take_string(&rest);
    bool is_report = equal(verb, "report");
    if (is_report)
        note_report(s, a);
    /* A job may report every batch, and an answer can take a good part of a second. */
    bool is_one_way =
        equal(verb, "inputs") || (is_report && !s->head_judges && !publishes_state(rest));
    c->ticket = is_one_way ? 0 : ++s->tokens;
    if (equal(verb, "await") && !a->is_waiting) {
        begin_wait(a);
        a->ticket = c->ticket;
    }
    if (!c->ticket)
        SEND(&c->channel, STRING("ok"));
    SEND(&s->owner, STRING("ask"), NUMBER(a->index), NUMBER(c->ticket), BYTES(question));
}

void pass_answer(supervisor *s, field message)
{
    take_field(&message);
    int64_t ticket = take_number(&message);
    for (int i = 0; i < s->attempts.count; i++)
        if (s->attempts.items[i]->ticket == ticket)
            end_wait(s->attempts.items[i]);
    answer_client(s, ticket, take_field(&message));
}
