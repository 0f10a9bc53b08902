/* What the owner asks: to open the run, to add jobs, to stop. */
#include "base/hash.h"
#include "jobs/supervisor/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

void tell_owner(supervisor *s, const char *format, ...)
{
    SCOPED text note = {0};
    TEXT_FORMAT_ARGUMENTS(&note, format);
    text_cut(&note, 2 * MESSAGE_SIZE - 1);
    SEND(&s->owner, STRING("note"), BYTES(field_of(&note)));
}

static covey_status read_options(options *o, field given)
{
    *o = DEFAULT_OPTIONS;
    while (given.length) {
        const char *name = take_string(&given);
        if (options_set(o, name, take_string(&given)))
            return FAIL_WITHIN(COVEY_INVALID, "%s ", name);
    }
    return options_finish(o);
}

static covey_status open_run(supervisor *s, field message)
{
    s->folder = copy_string(take_string(&message));
    s->runs_python = equal(take_string(&message), "python");
    s->server = (int)take_number(&message);
    s->asks_first = take_number(&message);
    s->is_temporary = s->population.is_ephemeral = take_number(&message);
    covey_status status = read_options(&s->options, take_field(&message));
    field rules = take_field(&message);
    text_add(&s->metric_rules, rules.data, rules.length);
    const char *role = take_string(&message), *home = take_string(&message);
    s->role = equal(role, "head") ? HEAD : equal(role, "branch") ? BRANCH : ALONE;
    s->home = copy_string(*home ? home : s->folder);
    if (status || (s->role != HEAD && (status = plan_capacity(s))))
        return status;

    uint64_t nonce = hash64((uint64_t)(calendar_time() * 1e9), (uint64_t)getpid());
    snprintf(s->control_name, sizeof s->control_name, "%016" PRIx64, nonce);
    s->next_port = (int)(nonce >> 40);
    s->listener = control_listen(s->control_name);
    if (s->listener < 0)
        return FAIL(COVEY_SYSTEM, "cannot open the run's socket: %s", strerror(errno));
    TRY(folder_claim(&s->lock, s->folder, s->owner_pid, s->control_name));
    TRY(store_open(&s->store, s->folder, s->runs_python ? "python" : "command", s->options.seed));
    if (!can_resume(s))
        store_begin(&s->store, "", &s->options, 0, false);
    join_ledger(s);
    return COVEY_OK;
}

static void answer_open(supervisor *s, field message)
{
    covey_status status = open_run(s, message);
    s->is_open = !status;
    s->is_stopping |= !s->is_open;
    if (s->is_open)
        SEND(&s->owner, STRING("opened"), STRING(s->control_name),
             NUMBER(s->store.has_relative_paths));
    else
        SEND(&s->owner, STRING("refused"), NUMBER(status), STRING(covey_last_error()));
}

static void add_job(supervisor *s, field message)
{
    job_identity who = {.key = take_field(&message)};
    who.label = take_string(&message);
    who.command = take_string(&message);
    who.config = take_string(&message);
    field payload = take_field(&message), mapped = take_field(&message);
    int index = s->jobs.count, position = s->history.first_position + index;
    int config = take_config(s, message);
    stored_job stored = store_find(&s->store, who.key);
    review_job(s, &stored);
    store_place(&s->store, stored, &who, position);
    job added = {.state = JOB_OVER,
                 .attempts = stored.attempts,
                 .position = position,
                 .config = config,
                 .id = stored.id,
                 .seed = store_job_seed(&s->store, stored.id)};
    if (stored.is_damaged)
        tell_owner(s, "the result of job %" PRId64 " is damaged or missing, so the job runs again",
                   stored.id);
    if (stored.ending) {
        SCOPED text reports = {0};
        store_read_reports(&reports, &s->store, stored.id);
        PACK_MESSAGE(&s->history.skipped, STRING("skipped"), NUMBER(index), NUMBER(stored.id),
                     STRING(stored.ending), BYTES(field_of(&reports)));
        s->population.finished++;
    } else {
        added.state = JOB_QUEUED;
        added.payload = copy_bytes(payload.data, payload.length);
        added.payload_length = payload.length;
        take_mapped(s, &added, mapped);
        s->unfinished++;
        schedule_now(s);
    }
    LIST_ADD(s->jobs, added);
}

static void confirm(supervisor *s, int64_t index)
{
    for (int i = 0; i < s->attempts.count; i++)
        if (s->attempts.items[i]->index == index && s->attempts.items[i]->phase == PLACED)
            launch(s, s->attempts.items[i]);
    schedule_now(s); /* for the ledger to name its keeper */
}

static void go(supervisor *s)
{
    if (!settle_changes(s))
        return;
    text *skipped = &s->history.skipped;
    text_add(&s->owner.out, text_string(skipped), skipped->length);
    text_free(skipped);
    s->is_going = true;
    s->workload = s->is_closed ? s->unfinished : INT32_MAX;
    open_population(s);
}

static void handle_request(supervisor *s, const char *verb, field message)
{
    if (equal(verb, "work")) {
        take_work(s, message);
    } else if (equal(verb, "job")) {
        add_job(s, message);
    } else if (equal(verb, "close")) {
        s->is_closed = true;
    } else if (equal(verb, "go")) {
        go(s);
    } else if (equal(verb, "confirm")) {
        int64_t index = take_number(&message);
        if (s->role == BRANCH)
            fill_placeholder(s, index, message);
        confirm(s, index);
    } else if (equal(verb, "cancel")) {
        int64_t index = take_number(&message);
        if (index >= 0 && index < s->jobs.count)
            cancel_job(s, (int)index);
    } else if (equal(verb, "hindered")) {
        snprintf(s->no_node_reason, sizeof s->no_node_reason, "%s", take_string(&message));
        schedule_now(s);
    } else if (s->role == BRANCH) {
        handle_head_request(s, verb, message);
    }
}

void read_from_owner(supervisor *s)
{
    for (field message; channel_next(&s->owner, &message);) {
        const char *verb = take_string(&message);
        if (equal(verb, "keep"))
            s->is_temporary = false;
        else if (equal(verb, "stop"))
            stop_run(s, (double)take_number(&message) / 1e3);
        else if (equal(verb, "open") && !s->folder)
            answer_open(s, message);
        else if (equal(verb, "answer"))
            pass_answer(s, message);
        else if (s->is_open && !s->is_stopping)
            handle_request(s, verb, message);
    }
}
