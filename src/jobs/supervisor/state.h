/* What the parts of the supervisor share. */
#pragma once

#include "jobs/devices/gpus.h"
#include "jobs/inputs/command.h"
#include "jobs/run/folder.h"
#include "jobs/run/ledger.h"
#include "jobs/run/options.h"
#include "jobs/run/store.h"
#include "support/clock.h"
#include "support/process.h"
#include "support/units.h"

/* Seconds between SIGTERM and SIGKILL. */
#define STOP_GRACE 5.0
/* Seconds for a job that stops or pauses to run its `finally` blocks and save its state. */
#define TIME_TO_UNWIND 30.0
#define NO_BYTES ((field){"", 0})

typedef struct job {
    /* JOB_HELD_BACK: it has ended a generation that others have not, and has no process. */
    enum { JOB_QUEUED, JOB_HELD_BACK, JOB_ACTIVE, JOB_OVER } state;
    int attempts, failures, solo_failures;
    int position;
    int64_t id, seed;
    char *payload;
    size_t payload_length;
    int config;         /* the id of that input, or 0 */
    input_ids mapped;   /* the files behind the data that it is sent */
    char *retry_reason; /* why its last attempt did not count */

    /* What earlier attempts showed that it needs; zero for the run's default. */
    portion portion;
    int64_t host_memory;
    bool starts_cold; /* with no package imported ahead of it */

    int64_t latest_state, best_state; /* the names of the states that it has saved; or 0 */
    int64_t standing_reports;         /* all that it made before a pause, if none will come again */

    /* How often it has lost its node, and how far it had come by then. */
    int losses, losses_without_progress, stateless_losses;
    int64_t most_saved_steps, folder_changed;

    int64_t since;               /* when it reached the head of the queue */
    gpu_set claim, avoided_gpus; /* the GPUs that it waits for, and those on which it failed */
} job;

typedef struct keeper_link {
    channel channel;
    pid_t pid;
    bool is_ready, serves_once;
} keeper_link;

/* A process on the control socket. */
typedef struct client {
    channel channel;
    int64_t ticket; /* of the question that waits for an answer */
} client;

/* A branch, as its head sees it. */
typedef struct node {
    channel channel;
    char *name;
    bool is_invited, is_leaving;
    char wait_reason[MESSAGE_SIZE]; /* another program that it waits for; or "" */
} node;

/* What a Python job says of itself just before it ends. */
typedef struct outcome {
    enum { SAID_NOTHING, RETURNED, RAISED, COULD_NOT_SAVE, NEEDS_COLD_START } kind;
    bool follows_stop;
    int64_t result_bytes;
    text message, trace, details, summary;
} outcome;

typedef struct exit_report {
    const char *internal_error; /* a failure in covey, which leaves no exit status; or NULL */
    int status;
    bool was_stopped, left_processes, lost_node;
    int64_t peak_memory;
    field tail;
} exit_report;

/* One of an attempt's GPUs, as it was at the start. */
typedef struct gpu_slot {
    int gpu;
    int64_t others, foreign_memory, room;
} gpu_slot;

typedef enum stop_cause {
    NOT_STOPPED,
    TIMED_OUT,
    CANCELLED,
    INTERRUPTED,
    GPU_LOST,
    SHORT_OF_MEMORY,
    SLOW_TO_EXIT,
    STOPPED_BY_POLICY
} stop_cause;

typedef struct attempt {
    /* PLACED: it waits for the owner or its node to confirm the start. UNCONFIRMED: its node has
     * reported its end, but may itself be shutting down. DRAINING: it has ended, and its GPU memory
     * is not free yet. */
    enum { PLACED, RUNNING, UNCONFIRMED, DRAINING } phase;
    int index;
    int64_t token, since;
    keeper_link *keeper;

    node *node;    /* in a head, until the attempt has ended */
    int64_t place; /* its index there */
    text ending;   /* the node's report of an unconfirmed end */

    gpu_set gpus;
    LIST(gpu_slot) gpu_slots;
    portion portion;
    int threads, port;
    bool is_measured, shared_machine, keeps_folder, lost_output;

    int64_t reports, steps; /* steps are the reports that the policy ranks */
    bool has_reported;
    bool may_resume; /* an earlier attempt's reports still stand */
    bool is_outdone, was_told_to_stop;
    covey_verdict offer; /* its donor's state is kept until the job has copied it */

    bool is_waiting;  /* for its verdict under synchronous PBT, with its timeout held */
    int64_t ticket;   /* of that question */
    double time_left; /* of that timeout */
    bool must_pause, has_paused;

    int64_t started; /* by the calendar, in nanoseconds */
    mention_list mentions;

    int64_t memory_kills;
    int64_t host_need, host_use, host_peak, gpu_peak;
    double peak_grew_at;
    double deadline; /* for whatever its phase waits for */
    stop_cause stopped;
    outcome outcome;
} attempt;

/* The machine as it was last read, with this run's later decisions added. */
typedef struct machine_state {
    machine_view view;
    LIST(allocation) allocations;
    int64_t foreign_memory[MAX_GPUS]; /* GPU memory of processes that belong to no job */
    int64_t budget;                   /* GPU memory of the job that started this run; or 0 */
    int64_t memory_margin; /* host memory to keep free, where running out kills the run */
    bool pids_match;       /* NVML's process ids are this namespace's */
} machine_state;

enum { RECENT_JOBS = 16 };

typedef struct published {
    int index;
    int64_t name; /* 0 for no state */
} published;

typedef struct population {
    covey_board *board; /* NULL without a policy */
    LIST(published) released;
    LIST(int) recently_finished;
    int finished; /* done or stopped */
    int held_back;
    bool is_board_read, is_ephemeral, warned_of_places;
    text layout; /* the shape of the first job's state, which only jobs can parse */
    strings notices;
} population;

/* What the jobs are made from, and how that differs from what earlier calls' were. */
typedef struct history {
    char *work; /* NULL in a run that cannot be resumed, which keeps none of this */
    catalog catalog;
    neighbourhoods neighbourhoods;
    int work_id, directory_id;
    int first_position; /* the jobs before it are those of the owner's earlier batches */

    input_ids changes;
    int stale_count;
    int64_t first_stale;
    bool has_shifted; /* some of the population runs again */
    LIST(stored_job) outdated;
    text skipped; /* messages that wait until no job is known to be stale */
} history;

typedef struct supervisor {
    channel owner;
    pid_t owner_pid;
    int signals, listener, server, lock;
    char control_name[32];
    LIST(client *) clients;

    enum { ALONE, HEAD, BRANCH } role;
    LIST(node *) nodes;
    int demand;                        /* jobs that wait for a node, as last sent to the owner */
    char no_node_reason[MESSAGE_SIZE]; /* why there are no nodes, in the owner's words */
    bool is_invited, head_judges;      /* of a branch */

    bool is_open, is_going, is_closed, is_stopping;
    bool runs_python, asks_first, is_temporary;
    covey_status halt_status;
    text halt;
    char *folder;
    char *home; /* has the jobs' files: the same folder, unless a branch shares its head's */
    text metric_rules;
    options options;
    store store;
    history history;
    ledger ledger;
    bool warned_of_ledger, warned_of_leftovers, is_unsaved;

    visible_gpus gpus;
    machine_state machine_state;
    request default_request;
    bool has_measured;
    int slots;
    int64_t recent_peaks[RECENT_JOBS]; /* of host memory */
    int fault_counts[MAX_GPUS];

    LIST(job) jobs;
    int next_new_job, unfinished, workload;
    LIST(int) retry_queue; /* ascending, so that the longest wait comes first */
    LIST(attempt *) attempts;
    LIST(keeper_link *) idle_keepers;
    int64_t tokens, ended;
    int next_port;
    population population;

    text unrecorded; /* the "ended" messages of successes, which wait for a commit */
    char waiting[MESSAGE_SIZE];
    double schedule_at, poll_interval, sync_at, pressure_at;
} supervisor;

static inline job *job_of(const supervisor *s, const attempt *a)
{
    return &s->jobs.items[a->index];
}

/* Whether a later call may count on this run's record. */
static inline bool can_resume(const supervisor *s)
{
    return !s->population.is_ephemeral && s->role != BRANCH;
}

static inline void schedule_now(supervisor *s)
{
    s->schedule_at = 0;
    s->poll_interval = 0;
}

/* owner.c */
void read_from_owner(supervisor *s);
__attribute__((format(printf, 2, 3))) void tell_owner(supervisor *s, const char *format, ...);

/* resume.c */
void take_work(supervisor *s, field message);
/* Marks the job as unfinished if it must run again. */
void review_job(supervisor *s, stored_job *stored);
/* Call it after every job is reviewed. False if the run is refused. */
bool settle_changes(supervisor *s);

/* inputs.c */
/* `modules` packs the path, source and settings of each that the caller gives its jobs. */
void open_history(supervisor *s, const char *work, field modules);
/* At the call, since a job may get a copy, or a file that has been replaced since. */
/* Gives the id of the input, or 0 if the job has none. */
int take_config(supervisor *s, field message);
void take_mapped(supervisor *s, job *j, field paths);
/* Once the attempt is counted, and before it starts. `command` packs its arguments. */
void begin_inputs(supervisor *s, attempt *a, field command);
void take_inputs(supervisor *s, const attempt *a, field sightings);

/* capacity.c */
/* Finds the GPUs and cores, and refuses a request that can never fit. */
covey_status plan_capacity(supervisor *s);
void join_ledger(supervisor *s);

/* control.c */
/* Packs the whole answer to a job's request: "ok" or "refused", and the rest. False if the
 * answer comes later, under the `ticket` that the caller must then give the attempt. */
bool answer_job(text *answer, supervisor *s, attempt *a, field question);
void answer_client(supervisor *s, int64_t ticket, field answer);
void notice_once(supervisor *s, const char *notice);
void read_from_client(supervisor *s, client *c);

/* head.c */
void add_node(supervisor *s, channel *link, const char *name);
void read_from_nodes(supervisor *s);
void update_nodes(supervisor *s);
void stop_on_node(supervisor *s, attempt *a);
void confirm_end(supervisor *s, attempt *a);
/* Whether a job that has lost its node runs again without using a retry. If not, adds the
 * reason. */
bool retry_after_node_loss(supervisor *s, const attempt *a, text *message);
void close_node(node *n);

/* branch.c */
void handle_head_request(supervisor *s, const char *verb, field message);
void fill_placeholder(supervisor *s, int64_t index, field message);
/* Whether there is a new job to place. An invited branch makes placeholders for its head to
 * fill. */
bool has_new_job(supervisor *s);
void ask_head(supervisor *s, attempt *a, client *c, field question);
void pass_answer(supervisor *s, field message);

/* queue.c */
void finish_job(supervisor *s, int index, const job_end *end, field tail, field details);
/* Tells the owner which jobs have succeeded. If that could not be recorded, they count as
 * interrupted. */
void announce_ends(supervisor *s, bool are_recorded);
void note_setback(job *j, const char *reason);
void enqueue_job(supervisor *s, int index);
void requeue_job(supervisor *s, int index, const job_end *end);
void cancel_job(supervisor *s, int index);
void stop_run(supervisor *s, double grace);
/* Halts the run if its folder is no longer its own. */
bool check_folder(supervisor *s);
/* Stops the run for a cause that is no job's fault. The first cause is kept. */
__attribute__((format(printf, 3, 4))) void halt(supervisor *s, covey_status status,
                                                const char *format, ...);

/* machine_view.c */
void read_machine_state(supervisor *s);
void count_attempt(supervisor *s, const attempt *a);
/* The machine as this job sees it: without what other runs' older jobs have claimed. */
machine_view view_for(const supervisor *s, const job *waiting);
bool has_drained(supervisor *s, const attempt *a);
void list_reservations(supervisor *s);

/* estimate.c */
int64_t expected_host_memory(const supervisor *s);
int64_t host_memory_owed(const attempt *a, int64_t expected);
void note_gpu_use(attempt *a, int64_t bytes);
/* `is_warm` says that the job has shown what it needs. */
void learn_gpu_need(supervisor *s, attempt *a, bool is_warm);

/* pressure.c */
void watch_pressure(supervisor *s);

/* schedule.c */
void schedule(supervisor *s);
void announce_wait(supervisor *s, const char *reason, bool is_for_others);

/* launch.c */
int free_port(supervisor *s);
void launch(supervisor *s, attempt *a);
void announce_start(supervisor *s, const attempt *a, const char *devices);
void close_keeper(keeper_link *keeper);
void take_imports(supervisor *s, attempt *a, field news);

/* attempt.c */
attempt *add_attempt(supervisor *s, int index);
void read_from_keeper(supervisor *s, attempt *a);
void take_outcome(supervisor *s, attempt *a, field message);
void stop_attempt(supervisor *s, attempt *a, stop_cause cause, double grace);
void end_attempt(supervisor *s, attempt *a, const exit_report *r);
void handle_deadline(supervisor *s, attempt *a);
void free_attempt(attempt *a);

/* reports.c */
void note_report(supervisor *s, attempt *a);
void take_printed_report(supervisor *s, attempt *a, field report);
void tell_to_stop(text *answer, supervisor *s, attempt *a);
covey_status take_report(text *answer, supervisor *s, attempt *a, field report);
void offer_copy(text *answer, const supervisor *s, const attempt *a);
covey_status take_copy(supervisor *s, attempt *a, field message);

/* members.c */
void open_population(supervisor *s);
void start_member(supervisor *s, attempt *a);
/* Drops what earlier attempts reported, unless this one has resumed from them. */
void discard_earlier_reports(supervisor *s, attempt *a);
covey_status resume_member(text *answer, supervisor *s, attempt *a);
/* Ends the job's record at the step at which the policy stopped it. */
void stop_member(supervisor *s, const attempt *a);
void revise_copy(supervisor *s, const attempt *a, field message);
void post_score(supervisor *s, int index, double score, int64_t state);
void prune_states(supervisor *s);
void end_member(supervisor *s, attempt *a, bool has_finished);
void close_population(supervisor *s);

/* generations.c */
covey_status await_verdict(supervisor *s, attempt *a, const char *config);
void begin_wait(attempt *a);
void end_wait(attempt *a);
/* Call it before jobs are placed. It answers the members whose generation all have ended. */
void advance_generation(supervisor *s);
/* Call it after jobs are placed. It pauses waiting members for those that found no place. */
void pause_for_others(supervisor *s);
void take_pause(supervisor *s, attempt *a, field message);
void end_as_paused(job_end *end, text *message, supervisor *s, const attempt *a);
bool follows_pause(const job *j);

/* saved_states.c */
file_path state_path(const supervisor *s, published state); /* "" for no state */
/* A position says where in its code a job was last paused. Only the job reads it. */
void keep_position(const supervisor *s, int index, field position);
void tell_position(text *answer, const supervisor *s, int index);
void forget_position(const supervisor *s, int index);
bool has_states(const supervisor *s);
/* The next sweep deletes a released state, unless something else needs it. `owner` is `s`. */
void release_state(void *owner, int index, int64_t name);
void replace_state(supervisor *s, int index, int64_t *place, int64_t name);
/* The job must not be running, since it could be writing a state. */
void release_all_states(supervisor *s, int index);
/* Call it only after a commit, so that the record never names a deleted state. */
void sweep_states(supervisor *s);
void delete_all_states(supervisor *s);

/* retry.c */
/* Only the job's own failures use up its retries. */
bool should_retry(supervisor *s, attempt *a, const exit_report *r, text *message);
/* Call it after a success. It disables a GPU on which jobs keep failing that then run well
 * elsewhere. */
void count_gpu_faults(supervisor *s, const attempt *a);

/* outcome.c */
void handle_outcome(supervisor *s, attempt *a, const exit_report *r);
