/* Times the stages of a task's steps, if it has asked for that. */
#pragma once

#include "fleet/plan.h"

enum { BATCH_ENTRY, FIRST_PASS_ENTRY }; /* the update's follows the passes' */

void open_profile(const covey_task *task);
double monotonic_seconds(void);

static inline double start_timing(const covey_task *task)
{
    return task->profile ? monotonic_seconds() : 0;
}

/* Adds the time since `*since` to an entry, and starts anew. */
static inline void charge(const covey_task *task, int entry, double *since)
{
    if (!task->profile)
        return;
    double now = monotonic_seconds();
    task->profile[entry].seconds += now - *since;
    *since = now;
}
