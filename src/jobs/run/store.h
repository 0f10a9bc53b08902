/* What a supervisor records of its run. Each call joins the open transaction, or begins one. */
#pragma once

#include "jobs/common/units.h"
#include "jobs/run/database.h"
#include "jobs/run/options.h"

typedef struct store {
    database database;
    const char *folder;
    int64_t seed, next_id;
    char change[MESSAGE_SIZE]; /* since the jobs that are done, of a kind that is allowed; or "" */
} store;

/* `function` has a line "DIGEST NAME" for each part of a Python function, or of a command's
 * setting. `seed` may be UNKNOWN. Refuses to mix the results of different work. */
covey_status store_open(store *s, const char *folder, const char *kind, const char *function,
                        int64_t seed);

/* Distinct for each job of a run, and below 2^31 so that every library takes it. */
int64_t store_job_seed(const store *s, int64_t id);

typedef struct stored_job {
    int64_t id;
    int attempts;
    const char *ending; /* done or stopped; NULL if it has yet to run */
} stored_job;

typedef struct job_identity {
    field key;
    const char *label, *command, *config;
} job_identity;

/* Finds the earliest job with this key that the present call has not yet named, or adds one. */
stored_job store_match(store *s, const job_identity *who, int position);

typedef struct job_end {
    const char *state; /* done, stopped, failed, cancelled, interrupted, or queued again */
    const char *message;
    int exit_code, signal; /* UNKNOWN and 0 where there is none */
    int64_t result_bytes;  /* or UNKNOWN */
    const char *summary;   /* of its result, as a JSON object; or "" */
} job_end;

static inline job_end bare_end(const char *state, const char *message)
{
    return (job_end){state, message, UNKNOWN, 0, UNKNOWN, ""};
}

void store_policy(store *s, const options *o);
/* `node` is "" for this machine. */
void store_started(store *s, int64_t id, const char *node, const char *devices);
void store_ended(store *s, int64_t id, const job_end *end);
void store_waiting(store *s, const char *reason);

/* `step` is digits or empty, and `metrics` packs names with their values in JSON. */
void store_report(store *s, int64_t id, int64_t number, const char *step, field metrics);
/* Packs the step and the metrics of each report. */
void store_read_reports(text *reports, store *s, int64_t id);
