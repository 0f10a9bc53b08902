/* Ranks the jobs of a run or the members of a fleet, and prints or saves the result. */
#pragma once

#include "report/groups.h"

enum { CSV, JSON, HTML, FORMATS, TENSORBOARD = FORMATS };

typedef struct report_options {
    const char *folder;               /* of the run */
    const char *targets[FORMATS + 1]; /* a path for each export, "-" for standard output, or NULL */
    criterion ranking;
    grouping grouping;
    int64_t rows; /* of the leaderboard */
    bool follows; /* keep the files current until the run has ended */
} report_options;

bool is_printed(const report_options *o, int format);

/* `lacks_columns` tells whether names past COLUMN_LIMIT were left out. */
covey_status report_run(bool *lacks_columns, const report_options *o);
covey_status report_python(bool *lacks_columns, const report_options *o, field description);

/* The output formats of a ranked study. Each escapes users' text, so that it cannot act as a
 * formula, markup or a control code. */

/* For a terminal: the first `rows` groups or members, in lines cut to `width` unless that is 0. */
void add_leaderboard(text *to, const study *s, int rows, int width);
void add_csv(text *to, const study *s);
void add_json(text *to, const study *s);
void add_page(text *to, const study *s);
/* Adds to the event files what they lack. */
covey_status write_tensorboard(const char *folder, const study *s);
