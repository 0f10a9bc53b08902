/* Jobs as a table or as JSON. */
#pragma once

#include "cli/terminal.h"
#include "jobs/run/database.h"

typedef struct job_row {
    int64_t id;
    const char *state, *devices, *label, *message;
    double seconds; /* negative before it starts */
    field metrics;  /* names with their values in JSON */
    const char *node;
} job_row;

/* `metric_names` gives the columns. */
void sheet_add_heading(sheet *s, const strings *metric_names);
void sheet_add_job(sheet *s, const strings *metric_names, const job_row *row);
void add_metric_value(text *to, const char *json);

typedef struct tally {
    int running, queued, done, stopped, failed, cancelled, interrupted;
} tally;

void tally_add(tally *t, const char *state, int count);
void add_tally(text *to, const tally *t);

/* A run's record, open for reading. */
typedef struct record {
    database database;
    const char *folder;
    bool is_live;
} record;

covey_status record_open(record *r, const char *folder);
/* A job that is recorded as running was interrupted, if the run has died. */
const char *record_state(const record *r, const char *recorded);
tally record_tally(record *r);
void record_add_waiting(text *to, record *r);
/* The jobs of the latest call. Nothing is printed until all are read, so that a slow reader cannot
 * hold the run up. */
covey_status print_jobs(record *r, bool as_json);
