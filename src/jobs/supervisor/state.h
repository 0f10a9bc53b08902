/* What the parts of the supervisor share. */
#pragma once

#include "jobs/common/clock.h"
#include "jobs/common/process.h"
#include "jobs/common/units.h"
#include "jobs/devices/cards.h"
#include "jobs/run/ledger.h"
#include "jobs/run/options.h"
#include "jobs/run/store.h"

/* Seconds between SIGTERM and SIGKILL. */
#define STOP_GRACE 5.0
#define NO_BYTES ((field){"", 0})

typedef struct job {
    enum { JOB_QUEUED, JOB_ACTIVE, JOB_OVER } state;
    int attempts, failures, lone_shortages;
    int position;
    int64_t id, seed;
    char *payload;
    size_t payload_length;
    char *setback; /* why its last attempt did not count */

    /* What it has proved to need; zero for the run's usual. */
    portion portion;
    int64_t host_memory;

    int64_t latest_state, best_state; /* that it has published; or 0 */

    /* How often it has lost its node, and how far it had come by then. */
    int losses, fruitless_losses, stateless_losses;
    int64_t most_saved_steps, folder_changed;

    int64_t since;           /* when it reached the head of the queue */
    card_set claim, shunned; /* that it waits for, and on which it met a fault */
} job;

typedef struct keeper_link {
    channel channel;
    pid_t pid;
    bool is_ready, serves_once;
} keeper_link;

/* A process on the control socket. */
typedef struct client {
    channel channel;
    int64_t ticket; /* of the question that waits for the head's answer */
} client;

/* A branch, as its head sees it. */
typedef struct node {
    channel channel;
    char *name;
    bool is_invited, is_leaving;
    char obstacle[MESSAGE_SIZE]; /* another program that it waits for; or "" */
} node;

/* What a Python job says of itself just before it ends. */
typedef struct outcome {
    enum { SAID_NOTHING, RETURNED, RAISED, COULD_NOT_SAVE } kind;
    bool follows_stop;
    int64_t result_bytes;
    text message, trace, details, summary;
} outcome;

typedef struct remains {
    const char *mishap; /* of covey's own, which leaves no status; or NULL */
    int status;
    bool was_stopped, left_processes, lost_node;
    int64_t peak_memory;
    field tail;
} remains;

/* One of an attempt's cards, as it was at the start. */
typedef struct seat {
    int card;
    int64_t others, strangers, room;
} seat;

typedef enum stop_cause {
    NOT_STOPPED,
    TIMED_OUT,
    CANCELLED,
    INTERRUPTED,
    CARD_LOST,
    LINGERED,
    OUTDONE
} stop_cause;

typedef struct attempt {
    /* Placed, it waits for the word of the owner or its node. Doubted, it has failed, perhaps only
     * because its node is going down. Draining, it has ended and its memory is not back. */
    enum { PLACED, RUNNING, DOUBTED, DRAINING } phase;
    int index;
    int64_t token, since;
    keeper_link *keeper;

    node *node;    /* in a head, until the attempt has ended */
    int64_t place; /* its index there */
    text ending;   /* what the node said of a doubted attempt */

    card_set cards;
    LIST(seat) seats;
    portion portion;
    int threads, port;
    bool is_measured, had_company, keeps_folder, lost_output;

    int64_t reports, steps; /* the latter are the reports that count for the policy */
    bool has_reported;
    bool may_resume; /* an earlier attempt's reports still stand */
    bool is_outdone, was_told_to_stop;
    covey_verdict offer; /* whose state is not deleted until the job has copied it */

    int64_t memory_kills;
    int64_t host_need, host_use, host_peak, gpu_peak;
    double peak_grew_at;
    double deadline; /* for whatever its phase waits for */
    stop_cause stopped;
    outcome outcome;
} attempt;

/* The machine as it was last read, with this run's later decisions added. */
typedef struct survey {
    machine_view view;
    LIST(holding) holdings;
    int64_t strangers[MAX_CARDS]; /* of living processes that belong to no job */
    int64_t budget;               /* on each card, of the job that this run is inside; or 0 */
    bool pids_match;              /* NVML's process ids are this namespace's */
} survey;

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
    bool is_board_read, is_throwaway;
    text layout; /* of the first job's state, which only jobs can read */
    strings notices;
} population;

typedef struct supervisor {
    channel owner;
    pid_t owner_pid;
    int signals, listener, server, lock;
    char control_name[32];
    LIST(client *) clients;

    enum { ALONE, HEAD, BRANCH } role;
    LIST(node *) nodes;
    int demand;                   /* for places on nodes, as the owner last heard it */
    char hindrance[MESSAGE_SIZE]; /* to getting nodes, in the owner's words */
    bool is_invited, head_judges; /* of a branch */

    bool is_open, is_going, is_closed, is_stopping;
    bool runs_python, asks_first, is_temporary;
    covey_status halt_status;
    char halt[MESSAGE_SIZE];
    char *folder;
    char *home; /* has the jobs' files: the same folder, unless a branch shares its head's */
    text metric_rules;
    options options;
    store store;
    ledger ledger;
    bool warned_of_ledger, warned_of_leftovers, is_unsaved;

    cards cards;
    survey survey;
    request usual;
    bool has_measured;
    int slots;
    int64_t recent_peaks[RECENT_JOBS]; /* of host memory */
    int strikes[MAX_CARDS];

    LIST(job) jobs;
    int next_fresh, unfinished, workload;
    LIST(int) again; /* ascending, so that the longest wait comes first */
    LIST(attempt *) attempts;
    LIST(keeper_link *) idle_keepers;
    int64_t tokens, ended;
    int next_port;
    population population;

    char waiting[MESSAGE_SIZE];
    double schedule_at, patience, sync_at;
} supervisor;

static inline job *job_of(const supervisor *s, const attempt *a)
{
    return &s->jobs.items[a->index];
}

static inline void schedule_now(supervisor *s)
{
    s->schedule_at = 0;
    s->patience = 0;
}

/* owner.c */
void hear_owner(supervisor *s);
__attribute__((format(printf, 2, 3))) void tell_owner(supervisor *s, const char *format, ...);

/* control.c */
/* Packs the whole answer to a job's request: "ok" or "refused", and the rest. */
void answer_job(text *answer, supervisor *s, attempt *a, field question);
void notice_once(supervisor *s, const char *notice);
void hear_client(supervisor *s, client *c);

/* head.c */
void adopt_node(supervisor *s, channel *link, const char *name);
void hear_nodes(supervisor *s);
void tend_nodes(supervisor *s);
void stop_on_node(supervisor *s, attempt *a);
void confirm_end(supervisor *s, attempt *a);
/* Whether a job that has lost its node gets another at no cost. If not, adds why. */
bool excuse_loss(supervisor *s, const attempt *a, text *message);
void dismiss_node(node *n);

/* branch.c */
void obey_head(supervisor *s, const char *verb, field message);
void fill_blank(supervisor *s, int64_t index, field message);
/* Whether there is a fresh job to place. An invited branch makes blank ones for its head to fill.
 */
bool has_fresh_job(supervisor *s);
void ask_head(supervisor *s, attempt *a, client *c, field question);
void pass_answer(supervisor *s, field message);

/* queue.c */
void finish_job(supervisor *s, int index, const job_end *end, field tail, field details);
void requeue_job(supervisor *s, int index, const job_end *end);
void cancel_job(supervisor *s, int index);
void stop_run(supervisor *s, double grace);
/* Halts the run if its folder is no longer its own. */
bool check_folder(supervisor *s);
/* Stops the run for a cause that is no job's fault. The first cause is kept. */
__attribute__((format(printf, 3, 4))) void halt(supervisor *s, covey_status status,
                                                const char *format, ...);

/* survey.c */
void survey_machine(supervisor *s);
void survey_add(supervisor *s, const attempt *a);
/* The view as this job sees it, behind other runs' older claims. */
machine_view view_for(const supervisor *s, const job *waiting);
bool has_drained(supervisor *s, const attempt *a);
void list_reservations(supervisor *s);

/* estimate.c */
int64_t expected_host_memory(const supervisor *s);
int64_t host_memory_owed(const attempt *a, int64_t expected);
void note_gpu_use(attempt *a, int64_t bytes);
/* `is_warm` says that the job has shown what it needs. */
void learn_gpu_need(supervisor *s, attempt *a, bool is_warm);

/* schedule.c */
void schedule(supervisor *s);
void announce_wait(supervisor *s, const char *reason, bool is_for_others);

/* launch.c */
int free_port(supervisor *s);
void launch(supervisor *s, attempt *a);
void announce_start(supervisor *s, const attempt *a, const char *devices);
void dismiss_keeper(keeper_link *keeper);

/* attempt.c */
attempt *add_attempt(supervisor *s, int index);
void hear_keeper(supervisor *s, attempt *a);
void take_outcome(supervisor *s, attempt *a, field message);
void stop_attempt(supervisor *s, attempt *a, stop_cause cause, double grace);
void end_attempt(supervisor *s, attempt *a, const remains *r);
void meet_deadline(supervisor *s, attempt *a);
void free_attempt(attempt *a);

/* reports.c */
void note_report(supervisor *s, attempt *a);
void take_printed_report(supervisor *s, attempt *a, field report);
covey_status take_report(text *answer, supervisor *s, attempt *a, field report);
covey_status take_copy(supervisor *s, attempt *a, field message);

/* members.c */
void gather_population(supervisor *s);
void start_member(supervisor *s, attempt *a);
/* Drops what earlier attempts reported, unless this one has resumed from them. */
void start_afresh(supervisor *s, attempt *a);
covey_status resume_member(text *answer, supervisor *s, attempt *a);
void post_score(supervisor *s, int index, double score, int64_t state);
void prune_states(supervisor *s);
void end_member(supervisor *s, attempt *a, bool has_finished);
void disband_population(supervisor *s);

/* states.c */
const char *state_path(text *path, const supervisor *s, published state); /* "" for no state */
bool state_exists(const supervisor *s, published state);
bool has_states(const supervisor *s);
/* The next sweep deletes a released state, unless something else needs it. `owner` is `s`. */
void release_state(void *owner, int index, int64_t name);
void replace_state(supervisor *s, int index, int64_t *place, int64_t name);
/* Only for a job that is not running, and so is writing none. */
void release_all_states(supervisor *s, int index);
/* Only when all is committed, so that the record never counts on a state that has gone. */
void sweep_states(supervisor *s);
void delete_all_states(supervisor *s);

/* conclude.c */
void conclude(supervisor *s, attempt *a, const remains *r);
