#pragma once

#include "fleet/plan.h"

/* Whether the feed can supply `steps` batches to the plan. */
covey_status check_feed(const covey_plan *plan, const covey_feed *feed, int64_t steps);
/* Whether its subset exists. `checked`, if not NULL, is a feed that has passed. */
covey_status check_rows(const covey_feed *feed, const covey_feed *checked);

/* Gathers one batch, as float32 in the plan's layouts, into plan->batch_size floats. */
void stage_batch(float *staged, const covey_plan *plan, const covey_feed *feed, int64_t step);
