/* What the owner asks: to open the run, to add jobs, to stop. */
#include "base/arithmetic.h"
#include "base/hash.h"
#include "jobs/run/folder.h"
#include "jobs/supervisor/state.h"

#include <errno.h>
#include <inttypes.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

void tell_owner(supervisor *s, const char *format, ...)
{
    char note[2 * MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note, sizeof note, format, arguments);
    va_end(arguments);
    SEND(&s->owner, STRING("note"), STRING(note));
}

static covey_status read_options(options *o, field given)
{
    *o = default_options();
    while (given.length) {
        const char *name = take_string(&given);
        if (options_set(o, name, take_string(&given)))
            return FAIL_WITHIN(COVEY_INVALID, "%s ", name);
    }
    return options_finish(o);
}

/* A run inside a job divides that job's cores and GPU memory. */
static void stay_within_job(survey *v)
{
    v->view.cores = covey_available_cores();
    v->budget = inherited_count("COVEY_JOB_GPU_MEMORY", 0);
}

/* Runs that are pinned to different cores do not compete for them. */
static int64_t core_set(void)
{
    cpu_set_t set;
    uint64_t digest = 0;
    if (sched_getaffinity(0, sizeof set, &set) == 0)
        for (size_t core = 0; core < CPU_SETSIZE; core++)
            digest = CPU_ISSET(core, &set) ? hash64(digest, core) : digest;
    return (int64_t)(digest >> 1);
}

/* Each job takes a socket to its keeper, and one to report on. */
static int64_t slots_within_file_limit(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) || files.rlim_cur > (rlim_t)4 * CONCURRENCY_LIMIT)
        return CONCURRENCY_LIMIT;
    return clamp64(((int64_t)files.rlim_cur - 64) / 2, 1, CONCURRENCY_LIMIT);
}

static covey_status plan(supervisor *s)
{
    const options *o = &s->options;
    if (o->gpus != 0 && cards_discover(&s->cards))
        return COVEY_SYSTEM;
    if (*s->cards.notice)
        tell_owner(s, "%s", s->cards.notice);
    s->usual = (request){
        .gpus = (int)(o->gpus == UNKNOWN ? s->cards.list.count > 0 : o->gpus),
        .portion = {o->gpu_memory, (int)o->jobs_per_gpu},
        .cores = (int)o->cpus,
    };
    if (o->measures_memory || (!o->gpu_memory && !o->jobs_per_gpu))
        s->usual.portion = (portion){.per_gpu = 1};
    stay_within_job(&s->survey);
    s->survey.pids_match = is_host_pid_namespace();
    int64_t slots = o->max_jobs     ? o->max_jobs
                    : s->usual.gpus ? CONCURRENCY_LIMIT
                                    : s->survey.view.cores;
    s->slots = (int)min64(slots, slots_within_file_limit());
    if (o->max_jobs > s->slots)
        tell_owner(s, "the limit on open files (ulimit -n) allows %d jobs at once", s->slots);
    survey_machine(s);
    decision d = place(&s->survey.view, &s->usual, 0);
    return d.verdict == PLACE_NEVER ? FAIL(COVEY_INVALID, "%s", d.reason) : COVEY_OK;
}

static void join_ledger(supervisor *s)
{
    char *scope = getenv("COVEY_JOB");
    s->ledger.own = (ledger_run){
        .name = s->control_name,
        .folder = s->folder,
        .scope = scope ? scope : "",
        .owner = s->owner_pid,
        .pid_namespace = pid_namespace(),
        .core_set = core_set(),
    };
    if (ledger_open(&s->ledger))
        tell_owner(s, "this run cannot see other covey runs, nor they it: %s; set COVEY_STATE_DIR",
                   covey_last_error());
}

static covey_status open_run(supervisor *s, field message)
{
    s->folder = copy_string(take_string(&message));
    const char *kind = take_string(&message), *function = take_string(&message);
    s->runs_python = equal(kind, "python");
    s->server = (int)take_number(&message);
    s->asks_first = take_number(&message);
    s->is_temporary = s->population.is_throwaway = take_number(&message);
    covey_status status = read_options(&s->options, take_field(&message));
    field rules = take_field(&message);
    text_add(&s->metric_rules, rules.data, rules.length);
    const char *role = take_string(&message), *home = take_string(&message);
    s->role = equal(role, "head") ? HEAD : equal(role, "branch") ? BRANCH : ALONE;
    s->home = copy_string(*home ? home : s->folder);
    if (status || (s->role != HEAD && (status = plan(s))))
        return status;

    uint64_t nonce = hash64((uint64_t)(calendar_time() * 1e9), (uint64_t)getpid());
    snprintf(s->control_name, sizeof s->control_name, "%016" PRIx64, nonce);
    s->next_port = (int)(nonce >> 40);
    s->listener = control_listen(s->control_name);
    if (s->listener < 0)
        return FAIL(COVEY_SYSTEM, "cannot open the run's socket: %s", strerror(errno));
    if ((status = folder_claim(&s->lock, s->folder, s->owner_pid, s->control_name)) ||
        (status = store_open(&s->store, s->folder, kind, function, s->options.seed)))
        return status;
    store_policy(&s->store, &s->options);
    if (*s->store.change)
        tell_owner(s, "%s has changed, but the jobs that are done are skipped all the same",
                   s->store.change);
    join_ledger(s);
    return COVEY_OK;
}

static void answer_open(supervisor *s, field message)
{
    covey_status status = open_run(s, message);
    s->is_open = !status;
    s->is_stopping |= !s->is_open;
    if (s->is_open)
        SEND(&s->owner, STRING("opened"), STRING(s->control_name));
    else
        SEND(&s->owner, STRING("refused"), NUMBER(status), STRING(covey_last_error()));
}

static void add_job(supervisor *s, field message)
{
    job_identity who = {.key = take_field(&message)};
    who.label = take_string(&message);
    who.command = take_string(&message);
    who.config = take_string(&message);
    field payload = take_field(&message);
    int index = s->jobs.count;
    stored_job stored = store_match(&s->store, &who, index);
    job added = {.state = JOB_OVER,
                 .attempts = stored.attempts,
                 .position = index,
                 .id = stored.id,
                 .seed = store_job_seed(&s->store, stored.id)};
    if (stored.ending) {
        text reports = {0};
        store_read_reports(&reports, &s->store, stored.id);
        SEND(&s->owner, STRING("skipped"), NUMBER(index), NUMBER(stored.id), STRING(stored.ending),
             BYTES(field_of(&reports)));
        s->population.finished++;
        text_free(&reports);
    } else {
        added.state = JOB_QUEUED;
        added.payload = copy_bytes(payload.data, payload.length);
        added.payload_length = payload.length;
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

static void obey(supervisor *s, const char *verb, field message)
{
    if (equal(verb, "job")) {
        add_job(s, message);
    } else if (equal(verb, "close")) {
        s->is_closed = true;
    } else if (equal(verb, "go")) {
        s->is_going = true;
        s->workload = s->is_closed ? s->unfinished : INT32_MAX;
        gather_population(s);
    } else if (equal(verb, "confirm")) {
        int64_t index = take_number(&message);
        if (s->role == BRANCH)
            fill_blank(s, index, message);
        confirm(s, index);
    } else if (equal(verb, "cancel")) {
        int64_t index = take_number(&message);
        if (index >= 0 && index < s->jobs.count)
            cancel_job(s, (int)index);
    } else if (equal(verb, "hindered")) {
        snprintf(s->hindrance, sizeof s->hindrance, "%s", take_string(&message));
        schedule_now(s);
    } else if (s->role == BRANCH) {
        obey_head(s, verb, message);
    }
}

void hear_owner(supervisor *s)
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
            obey(s, verb, message);
    }
}
