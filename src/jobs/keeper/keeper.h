/* A keeper runs one job at a time as its child. It is a subreaper, so every process that the job
 * starts stays its descendant, however it detaches; and it is a process of its own, so the job
 * ends even if the supervisor is killed. It serves job after job, which saves a fork for each.
 *
 * From the supervisor:  metrics RULES, first and only to a keeper of commands
 *                       launch LOG NOTE VARIABLES PAYLOAD
 *                       stop GRACE_MS
 * To the supervisor:    ready PID SERVES_ONCE
 *                       report STEP METRICS
 *                       memory BYTES
 *                       unlogged ERRNO
 *                       gone START_ERRNO WAIT_STATUS WAS_STOPPED PEAK_BYTES LEFT_PROCESSES TAIL */
#pragma once

#include "jobs/common/wire.h"
#include "jobs/keeper/output.h"
#include "jobs/private.h"

struct covey_keeper {
    channel supervisor;
    pid_t pid;
    int signals;
    int pipe[2];
    bool must_leave;
    line_reader reader;
    text launch; /* the fields after the verb */
};

/* The keeper of commands: `covey --keep`. */
int keeper_main(void);
