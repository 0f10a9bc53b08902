/* `covey run` owns a supervisor, as covey.map does, and shows what it says. */
#include "base/hash.h"
#include "cli/cli.h"
#include "cli/input/template.h"
#include "cli/progress.h"
#include "cli/request.h"
#include "support/clock.h"
#include "support/json.h"
#include "support/process.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LONGEST_FINAL_TABLE = 100 };

typedef struct owner {
    run_request request;
    text folder;
    channel supervisor;
    progress progress;
    bool is_interrupted, is_open, is_closed, was_refused, was_halted;
} owner;

typedef struct described_job {
    const char *label, *command, *config;
} described_job;

static described_job take_job(field *messages)
{
    field message = take_field(messages);
    take_field(&message);
    take_field(&message);
    described_job job = {.label = take_string(&message)};
    job.command = take_string(&message);
    job.config = take_string(&message);
    return job;
}

static void print_commands(const run_request *request)
{
    field messages = field_of(&request->workload.messages);
    SCOPED text line = {0};
    for (int index = 0; messages.length; index++, text_cut(&line, 0)) {
        described_job job = take_job(&messages);
        if (request->as_json) {
            text_format(&line, "%s\n{\"index\": %d, \"config\": %s", index ? "," : "[", index,
                        job.config);
            json_member(&line, "command", job.command);
            text_add_string(&line, messages.length ? "}" : "}\n]\n");
        } else {
            add_visible_command(&line, job.command);
            text_add_char(&line, '\n');
        }
        print_escaped("%s", text_string(&line));
    }
}

static void name_folder(text *folder, const char *given)
{
    if (given) {
        text_add_string(folder, given);
        while (folder->length > 1 && folder->data[folder->length - 1] == '/')
            text_cut(folder, folder->length - 1);
        return;
    }
    char stamp[32];
    struct tm local;
    strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", localtime_r(&(time_t){time(NULL)}, &local));
    text_format(folder, "covey-runs/%s-%d", stamp, getpid());
}

static void add_part(text *setting, const char *name, field value)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < value.length; i++)
        digest = hash64(digest, (unsigned char)value.data[i]);
    text_format(setting, "%016" PRIx64 " %s\n", digest, name);
}

static void add_policy(text *setting, const options *o)
{
    const covey_policy *p = &o->policy;
    SCOPED text packed = {0};
    PACK(&packed, NUMBER(p->kind), STRING(o->ranked_metric), NUMBER(p->maximizes), NUMBER(p->grace),
         NUMBER(p->reduction), NUMBER(p->patience));
    if (p->kind)
        add_part(setting, "--policy", field_of(&packed));
}

static void send_open(owner *o)
{
    /* Absolute, since jobs may change directory. */
    SCOPED char *here = getcwd(NULL, 0);
    bool is_relative = here && *text_string(&o->folder) != '/';
    SCOPED text path =
        text_of("%s%s%s", is_relative ? here : "", is_relative ? "/" : "", text_string(&o->folder));
    SEND(&o->supervisor, STRING("open"), BYTES(field_of(&path)), STRING("command"), NUMBER(-1),
         NUMBER(false), NUMBER(false), BYTES(field_of(&o->request.options)),
         BYTES(field_of(&o->request.metric_rules)));
}

static void send_jobs(owner *o)
{
    workload *w = &o->request.workload;
    SCOPED text setting = {0};
    SCOPED char *here = getcwd(NULL, 0);
    add_part(&setting, "the working directory", field_of_string(here ? here : ""));
    add_part(&setting, "--metric", field_of(&o->request.metric_rules));
    add_policy(&setting, &o->request.checked);
    SEND(&o->supervisor, STRING("work"), BYTES(field_of(&setting)));
    text_add(&o->supervisor.out, text_string(&w->messages), w->messages.length);
    text_free(&w->messages);
    SEND(&o->supervisor, STRING("close"));
    SEND(&o->supervisor, STRING("go"));
    if (!o->request.is_quiet)
        progress_say(&o->progress, "%d job%s in %s", w->count, plural(w->count),
                     text_string(&o->folder));
}

static void print_output(owner *o, field ended)
{
    take_number(&ended);
    progress_clear(&o->progress);
    if (!print_log(text_string(&o->folder), take_number(&ended), &(int64_t){0}))
        progress_say(&o->progress, "cannot read a job's log: %s", strerror(errno));
}

static void hear(owner *o, field message)
{
    const char *verb = take_string(&message);
    if (equal(verb, "opened")) {
        o->is_open = true;
        take_string(&message);
        bool is_from_format_4 = take_number(&message);
        if (!is_from_format_4)
            workload_use_former_keys(&o->request.workload);
        if (!o->is_interrupted)
            send_jobs(o);
    } else if (equal(verb, "refused") || equal(verb, "closed")) {
        int64_t status = take_number(&message);
        if (status && !(status == COVEY_CANCELLED && o->is_interrupted))
            progress_say(&o->progress, "%s", take_string(&message));
        o->is_closed = equal(verb, "closed");
        o->was_refused |= !o->is_closed;
        o->was_halted |= status != COVEY_OK;
    } else {
        if (o->request.prints_output && (equal(verb, "ended") || equal(verb, "skipped")))
            print_output(o, message);
        progress_take(&o->progress, verb, message);
    }
}

static void mention_interrupt(owner *o)
{
    if (o->is_interrupted || !interrupt_signal())
        return;
    o->is_interrupted = true;
    progress_say(&o->progress, "stopping the jobs%s",
                 interrupt_signal() == SIGINT ? "; Ctrl-C again kills them at once" : "");
    o->progress.draw_at = 0;
}

static void follow(owner *o)
{
    channel *supervisor = &o->supervisor;
    while (!supervisor->ended && !o->is_closed) {
        channel_flush(supervisor);
        struct pollfd ready = {supervisor->fd, channel_events(supervisor), 0};
        poll_until_interrupt(&ready, poll_timeout(progress_draw(&o->progress)), o->is_interrupted);
        mention_interrupt(o);
        if (ready.revents)
            channel_receive(supervisor);
        for (field message; channel_next(supervisor, &message);)
            hear(o, message);
    }
    if (!o->is_closed)
        progress_say(&o->progress, "the run's supervisor was killed, and its jobs with it");
}

static void mention_unmatched(record *r, field rules)
{
    while (rules.length) {
        const char *rule = take_string(&rules);
        SCOPED char *name = copy_bytes(rule, strcspn(rule, "="));
        if (QUERY_NUMBER(&r->database, "SELECT NOT EXISTS (SELECT 1 FROM reports WHERE name = ?)",
                         SQL_TEXT(name)))
            say("--metric %s matched no line", name);
    }
}

static void mention_unranked(record *r, const run_request *request)
{
    if (request->checked.policy.kind && !request->metric_rules.length &&
        QUERY_NUMBER(&r->database, "SELECT NOT EXISTS (SELECT 1 FROM reports)"))
        say("no job reported %s, so the policy did nothing; --metric reads it from their output",
            request->checked.ranked_metric);
}

static void print_results(const owner *o)
{
    const run_request *request = &o->request;
    bool wants_table = !request->is_quiet && !request->prints_output &&
                       request->workload.count <= LONGEST_FINAL_TABLE;
    record r;
    if (record_open(&r, text_string(&o->folder)) ||
        ((request->as_json || wants_table) && print_jobs(&r, request->as_json))) {
        say("%s", covey_last_error());
    } else if (o->progress.state_counts.done) {
        mention_unmatched(&r, field_of(&request->metric_rules));
        mention_unranked(&r, request);
    }
    record_close(&r);
    fflush(stdout);
}

static void sum_up(const owner *o, bool is_complete)
{
    const progress *p = &o->progress;
    SCOPED text line = {0}, folder = {0};
    add_state_counts(&line, &p->state_counts);
    add_quoted(&folder, field_of(&o->folder));
    if (p->skipped)
        text_format(&line, " (%d done before)", p->skipped);
    if (!is_complete || !o->request.is_quiet)
        say("%s; for their output: covey logs %s [JOB]", text_string(&line), text_string(&folder));
    if (!is_complete)
        say("the same command%s%s runs the jobs that are not done",
            o->request.folder ? "" : " with --dir ", o->request.folder ? "" : text_string(&folder));
}

static int supervise(owner *o)
{
    name_folder(&o->folder, o->request.folder);
    for (field messages = field_of(&o->request.workload.messages); messages.length;)
        LIST_ADD(o->progress.labels, copy_string(take_job(&messages).label));
    o->progress.is_quiet = o->request.is_quiet;
    progress_open(&o->progress);
    pid_t supervisor;
    if ((o->supervisor.fd = spawn_self(&supervisor, "--supervise")) < 0)
        refuse("cannot start the supervisor: %s", strerror(errno));
    forward_interrupts(supervisor);
    send_open(o);
    follow(o);
    stop_forwarding();
    channel_close(&o->supervisor);
    waitpid(supervisor, NULL, 0);
    progress_clear(&o->progress);
    state_counts *t = &o->progress.state_counts;
    t->interrupted += t->running;
    t->running = 0;
    bool is_complete = t->done + t->stopped == o->request.workload.count && !o->was_halted;
    if (o->is_open && !o->was_refused) {
        print_results(o);
        sum_up(o, is_complete);
    }
    die_if_interrupted();
    return o->was_refused ? EXIT_USAGE : is_complete ? 0 : EXIT_JOBS_FAILED;
}

int run_main(char **arguments)
{
    /* Static, since what it holds lasts as long as the process, and is never freed. */
    static owner o;
    read_request(&o.request, arguments);
    for (int i = 0; i < o.request.workload.notes.count; i++)
        say("%s", o.request.workload.notes.items[i]);
    if (!o.request.is_dry)
        return supervise(&o);
    print_commands(&o.request);
    return 0;
}
