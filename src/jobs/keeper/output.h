/* What a job writes: it goes to the log, and is read for metrics on the way. A job writes to a pipe
 * and not to the file, so that `> /dev/stderr` cannot empty the log and a full disk is noticed. */
#pragma once

#include "jobs/common/wire.h"

/* `read` packs a name and a value in JSON for each metric of a line. It may be null. */
typedef struct line_reader {
    void (*read)(text *found, const void *rules, field line);
    const void *rules;
} line_reader;

typedef struct output {
    const char *path; /* created by the first byte */
    line_reader reader;
    channel *supervisor;
    int file; /* -1 until then */
    bool has_failed;
    text line, tail;
} output;

void output_add(output *o, const char *data, size_t length);
/* A line of covey's own, which is not read for metrics. */
void output_note(output *o, const char *note);
/* Leaves the last of the output in `tail`, for the caller to free. */
void output_finish(output *o);
