#pragma once

#include "cpu/team.h"
#include "fleet/plan.h"

/* Whether every trained state has the settings and the memory that its steps will need. */
covey_status check_optimizers(const covey_task *task);

/* Clips the gradients that step `step` of the task left in the frame, and applies them. */
void update_member(const covey_task *task, int64_t step, const call *c, team *t, offer *own);
