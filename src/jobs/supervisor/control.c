/* What jobs and `covey cancel` ask on the control socket. */
#include "jobs/supervisor/state.h"

#include <inttypes.h>

static attempt *attempt_with(const supervisor *s, int64_t token)
{
    for (int i = 0; i < s->attempts.count; i++)
        if (s->attempts.items[i]->token == token && s->attempts.items[i]->phase == RUNNING)
            return s->attempts.items[i];
    return NULL;
}

static int index_of(const supervisor *s, int64_t id)
{
    for (int index = 0; index < s->jobs.count; index++)
        if (s->jobs.items[index].id == id)
            return index;
    return -1;
}

static covey_status cancel(supervisor *s, field ids)
{
    for (field rest = ids; rest.length;) {
        int64_t id = take_number(&rest);
        if (index_of(s, id) < 0)
            return FAIL(COVEY_INVALID, "the run has no job %" PRId64 "; nothing was cancelled", id);
    }
    for (int index = 0; !ids.length && index < s->jobs.count; index++)
        cancel_job(s, index);
    while (ids.length)
        cancel_job(s, index_of(s, take_number(&ids)));
    return COVEY_OK;
}

static covey_status find_state(text *answer, supervisor *s, const attempt *a, field which)
{
    int first = s->history.first_position;
    int64_t index =
        *take_string(&(field){which.data, which.length}) ? take_number(&which) - first : a->index;
    if (index < 0 || index >= s->jobs.count)
        return FAIL(COVEY_INVALID, "there is no member %" PRId64 ": the %s has %d", index + first,
                    first ? "batch" : "run", s->jobs.count);
    s->population.is_board_read |= index != a->index;
    published latest = {(int)index, s->jobs.items[index].latest_state};
    PACK(answer, STRING(state_path(s, latest).string));
    return COVEY_OK;
}

static void share_layout(text *answer, text *first, field own)
{
    if (!first->length)
        text_add(first, own.data, own.length);
    PACK(answer, BYTES(field_of(first)));
}

void notice_once(supervisor *s, const char *notice)
{
    if (strings_find(&s->population.notices, notice) >= 0)
        return;
    LIST_ADD(s->population.notices, copy_string(notice));
    tell_owner(s, "%s", notice);
}

static covey_status serve(text *answer, supervisor *s, attempt *a, field message)
{
    const char *verb = take_string(&message);
    if (equal(verb, "cancel"))
        return cancel(s, message);
    take_field(&message); /* the token */
    if (!a)
        return FAIL(COVEY_CANCELLED, "the job has ended");
    if (equal(verb, "report"))
        return take_report(answer, s, a, message);
    if (equal(verb, "copied"))
        return take_copy(s, a, message);
    if (equal(verb, "await"))
        return await_verdict(s, a, take_string(&message));
    if (equal(verb, "resume"))
        return resume_member(answer, s, a);
    if (equal(verb, "fetch"))
        return find_state(answer, s, a, message);
    if (equal(verb, "board")) {
        s->population.is_board_read = true;
        store_read_board(answer, &s->store);
    } else if (equal(verb, "layout")) {
        share_layout(answer, &s->population.layout, take_field(&message));
    } else if (equal(verb, "stop")) {
        tell_to_stop(answer, s, a);
    } else if (equal(verb, "paused")) {
        take_pause(s, a, message);
    } else if (equal(verb, "position")) {
        tell_position(answer, s, a->index);
    } else if (equal(verb, "revise")) {
        revise_copy(s, a, message);
    } else if (equal(verb, "notice")) {
        notice_once(s, take_string(&message));
    } else if (equal(verb, "inputs")) {
        take_inputs(s, a, take_field(&message));
    } else if (equal(verb, "imports")) {
        take_imports(s, a, take_field(&message));
    } else if (equal(verb, "outcome")) {
        field rest = message;
        if (a->stopped && equal(take_string(&rest), "stale")) /* it may be saving its work */
            return FAIL(COVEY_CANCELLED, "the job is being stopped");
        take_outcome(s, a, message);
    } else {
        return FAIL(COVEY_SYSTEM, "this run's covey does not know \"%.40s\"", verb);
    }
    return COVEY_OK;
}

bool answer_job(text *answer, supervisor *s, attempt *a, field question)
{
    PACK(answer, STRING("ok"));
    covey_status status = serve(answer, s, a, question);
    if (!status)
        return !equal(take_string(&question), "await");
    text_cut(answer, 0);
    PACK(answer, STRING("refused"), STRING(covey_last_error()), NUMBER(status));
    return true;
}

void answer_client(supervisor *s, int64_t ticket, field answer)
{
    for (int i = 0; i < s->clients.count; i++)
        if (s->clients.items[i]->ticket == ticket)
            PACK(&s->clients.items[i]->channel.out, BYTES(answer));
}

void read_from_client(supervisor *s, client *c)
{
    SCOPED text answer = {0};
    for (field question; channel_next(&c->channel, &question); text_cut(&answer, 0)) {
        field rest = question;
        const char *verb = take_string(&rest);
        if (s->role == HEAD && equal(verb, "join")) {
            add_node(s, &c->channel, take_string(&rest));
            break;
        }
        attempt *a = equal(verb, "cancel") ? NULL : attempt_with(s, take_number(&rest));
        if (a && s->role == BRANCH && !equal(verb, "outcome") && !equal(verb, "imports")) {
            ask_head(s, a, c, question);
            continue;
        }
        if (answer_job(&answer, s, a, question))
            PACK(&c->channel.out, BYTES(field_of(&answer)));
        else if (a)
            a->ticket = c->ticket = ++s->tokens;
    }
}
