/* What a supervisor records of its run. Each call joins the open transaction, or begins one. */
#pragma once

#include "jobs/run/database.h"
#include "jobs/run/options.h"

typedef struct store {
    database database;
    const char *folder, *kind;
    int64_t seed, next_id;
    /* As the last call left it. */
    text earlier_work;
    bool has_finished;
    bool has_relative_paths; /* in its fingerprints, which runs from before format 4 have not */
} store;

/* `seed` may be UNKNOWN. Refuses to mix the results of two kinds, or of two seeds. `folder` and
 * `kind` must last. Close its database even if this fails. */
covey_status store_open(store *s, const char *folder, const char *kind, int64_t seed);
/* Starts a call, which keeps only the jobs before `first_position`. `work` has a line "DIGEST NAME"
 * for each part of a Python function, or of a command's setting. */
void store_begin(store *s, const char *work, const options *o, int first_position,
                 bool forgets_steps);

/* Whether a job that is done or stopped has this input; or, for 0, has none. */
bool store_has_finished_from(store *s, int input);
bool store_has_state(store *s, int64_t id);

/* Distinct for each job of a run, and below 2^31 so that every library takes it. */
int64_t store_job_seed(const store *s, int64_t id);

typedef struct stored_job {
    int64_t id;
    int attempts;
    const char *ending; /* done or stopped; NULL if it has yet to run */
    bool is_damaged;    /* its result is damaged or missing, so it runs again */
} stored_job;

typedef struct job_identity {
    field key;
    const char *label, *command, *config;
} job_identity;

/* Finds the earliest job with this key that the present call has not yet placed, or a new id. */
stored_job store_find(store *s, field key);
void store_place(store *s, stored_job job, const job_identity *who, int position);

typedef struct job_end {
    const char *state; /* done, stopped, failed, cancelled, interrupted, or queued again */
    const char *message;
    int exit_code, signal; /* UNKNOWN and 0 where there is none */
    int64_t result_bytes;  /* or UNKNOWN */
    const char *summary;   /* of its result, as a JSON object; or "" */
} job_end;

#define BARE_END(state, message) ((job_end){state, message, UNKNOWN, 0, UNKNOWN, ""})

/* `node` is "" for this machine. A start after a pause is no new attempt. */
void store_started(store *s, int64_t id, const char *node, const char *devices, bool is_new);
void store_ended(store *s, int64_t id, const job_end *end);
/* After the end: records the checksum of the result's file. */
void store_seal_result(store *s, int64_t id, int64_t bytes);
void store_waiting(store *s, const char *reason);

/* `step` is digits or empty, and `metrics` packs names with their values in JSON. */
void store_report(store *s, int64_t id, int64_t number, const char *step, field metrics);
/* Packs the step and the metrics of each report. */
void store_read_reports(text *reports, store *s, int64_t id);

/* ---- standings.c: the population's scores, its published states, and who copied whom ---- */

typedef struct stored_step {
    int64_t step, report;
    double score;
    int64_t state;
    int64_t copied_age, copied_state; /* 0 unless it copied a donor at this step */
} stored_step;

void store_step(store *s, int64_t id, const stored_step *step);
typedef LIST(stored_step) stored_steps;
void store_read_steps(stored_steps *steps, store *s, int64_t id);

/* `values` is a JSON object. */
void store_copy(store *s, int64_t id, const stored_step *step, int64_t donor, int64_t donor_step,
                const char *values);
/* Gives the job's last copy other values, or with "" takes it back. */
void store_revise_copy(store *s, int64_t id, const char *values);
/* Packs a position, a step, the donor's position or -1, its step, and the values, for each copy
 * that the jobs of the present call made. */
void store_read_lineage(text *copies, store *s);

/* The job's values as it has changed them, as a JSON object. */
void store_config(store *s, int64_t id, const char *config);
/* Packs the state, the values, and the last report's number, step and metrics, for each job. */
void store_read_board(text *rows, store *s);

/* Keeps only the job's first `steps` steps and `reports` reports. */
void store_rewind(store *s, int64_t id, int64_t steps, int64_t reports);
/* Drops those of its `reports` that follow its last step, and gives whether there were any. */
bool store_end_at_last_step(store *s, int64_t id, int64_t reports);

/* Of the job's last attempt, in calendar time. */
double store_start_time(store *s, int64_t id);
/* Packs the metrics whose last value is NaN in every job that has one. `ranked` may be "". */
void store_read_nan_metrics(text *names, store *s, const char *ranked);
