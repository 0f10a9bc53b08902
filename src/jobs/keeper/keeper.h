/* A keeper runs one job at a time as its child. It is a subreaper, so every process that the job
 * starts stays its descendant, however it detaches; and it is a process of its own, so the job
 * ends even if the supervisor is killed. It serves job after job, which saves a fork for each.
 *
 * From the supervisor:  metrics RULES, first and only to a keeper of commands
 *                       launch MARK LOG NOTE VARIABLES PAYLOAD
 *                       stop GRACE_MS
 * To the supervisor:    ready PID SERVES_ONCE
 *                       report STEP METRICS
 *                       memory BYTES
 *                       unlogged ERRNO
 *                       gone START_ERRNO WAIT_STATUS WAS_STOPPED PEAK_BYTES LEFT_PROCESSES TAIL */
#pragma once

#include "jobs/private.h"
#include "support/wire.h"

/* `read` packs a name and a value in JSON for each metric of a line. It may be null. */
typedef struct line_reader {
    void (*read)(text *found, const void *rules, field line);
    const void *rules;
} line_reader;

/* What a job writes: it goes to the log, and is read for metrics on the way. A job writes to a pipe
 * and not to the file, so that `> /dev/stderr` cannot empty the log and a full disk is noticed. */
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

struct covey_keeper {
    channel supervisor;
    pid_t pid;
    int signals;
    int pipe[2];
    bool must_leave;
    line_reader reader;
    int64_t mark;
    text launch; /* the fields after the mark */
};

/* The keeper of commands: `covey --keep`. */
int keeper_main(void);

/* The server is a Python process that has imported PyTorch and does nothing but fork keepers.
 * This gives a socket to a new keeper, or -1 with errno set. The keeper may take seconds to answer,
 * and the socket closes if the server fails. The keeper may already have what earlier jobs of this
 * `kind` imported. An empty kind asks for a cold one. */
int server_request_keeper(int server, field kind);
/* Passes on what a job says of its imports, or drops it if the server is far behind. */
void server_tell(int server, field kind, field news);
