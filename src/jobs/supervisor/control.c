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

static covey_status serve(supervisor *s, field message)
{
    const char *verb = take_string(&message);
    if (equal(verb, "cancel"))
        return cancel(s, message);
    attempt *a = attempt_with(s, take_number(&message));
    if (!a)
        return FAIL(COVEY_INVALID, "the job has ended");
    if (equal(verb, "report"))
        take_report(s, a, message);
    else if (equal(verb, "outcome"))
        take_outcome(s, a, message);
    else
        return FAIL(COVEY_INVALID, "this run's covey does not know \"%.40s\"", verb);
    return COVEY_OK;
}

void hear_client(supervisor *s, channel *client)
{
    for (field message; channel_next(client, &message);) {
        if (serve(s, message) == COVEY_OK)
            SEND(client, STRING("ok"));
        else
            SEND(client, STRING("refused"), STRING(covey_last_error()));
    }
}
