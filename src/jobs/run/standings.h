/* What a supervisor records of its population: scores, published states, and who copied whom. */
#pragma once

#include "jobs/run/store.h"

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
/* Packs a position, a step, the donor's position or -1, its step, and the values, for each copy
 * that the jobs of the present call made. */
void store_read_lineage(text *copies, store *s);

/* The job's values as it has changed them, as a JSON object. */
void store_config(store *s, int64_t id, const char *config);
/* Packs the state, the values, and the last report's number, step and metrics, for each job. */
void store_read_board(text *rows, store *s);

/* Keeps only the job's first `steps` steps and `reports` reports. */
void store_rewind(store *s, int64_t id, int64_t steps, int64_t reports);
