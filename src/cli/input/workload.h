/* The jobs of one `covey run`, all made and checked before the first starts. */
#pragma once

#include "cli/input/grid.h"
#include "cli/input/table.h"

typedef struct workload {
    text messages;    /* a "job" for the supervisor for each */
    text former_keys; /* an index and a key for each job that had another key */
    int count;
    strings notes;
} workload;

/* One job for each row and each point of the grid, whose last axis changes fastest. `table_text` is
 * decoded text or NULL; errors in it begin with `table_name`. */
covey_status workload_of_command(workload *w, char *const *command, const axes *grid,
                                 const text *table_text, const char *table_name);
/* One job for each shell command in decoded text. */
covey_status workload_of_lines(workload *w, const char *lines);

/* Runs from before format 4 know a job by its arguments with the empty values among them. */
void workload_use_former_keys(workload *w);
