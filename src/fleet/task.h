/* One member's steps, on one thread's memory. */
#pragma once

#include "cpu/team.h"
#include "fleet/plan.h"

typedef struct bench {
    team *team;
    offer *offer;
    const atomic_bool *cancelled;
    float *arena;
    float **frame;
    char fault[MESSAGE_SIZE];
} bench;

covey_status check_task(const covey_task *task);

/* Points the frame at this member. */
void bind_task(bench *b, const covey_task *task);

/* Takes the step and adds its loss to `loss_sum`; or changes nothing and returns COVEY_CANCELLED,
 * or COVEY_INVALID with the reason in b->fault. Allocates nothing. */
covey_status take_step(double *loss_sum, bench *b, const covey_task *task, int64_t step,
                       float *staged);
