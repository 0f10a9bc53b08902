/* A thread for each GPU of a run, which launches its members' steps and reports on them. */
#pragma once

#include "fleet/fleet.h"

/* The order in which a GPU's members must lie, after the CPU's: by GPU, plan, steps and feed. */
int compare_gpu_members(const covey_task *a, const covey_task *b);
/* Opens the GPUs that these members name, and deals the members to them. */
covey_status prepare_runners(covey_fleet *fleet, member *members, int count);
/* With signals blocked. A thread that cannot start fails the run. */
void start_runners(covey_fleet *fleet, const pthread_attr_t *attr);
void join_runners(covey_fleet *fleet);
void close_runners(covey_fleet *fleet);
