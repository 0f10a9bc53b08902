/* A spare row has draws of its own, so it may be NaN where the row that it repeats is not. */
#pragma once

#include "plan/spare_rows.h"

/* Whether a row reads a statistic of the real rows, which need not cover it: x - min(x) may then be
 * negative, and batch norm huge. Or whether it divides by a value that dropout may have made 0, or
 * takes its logarithm or root. */
bool draws_may_spoil_rows(const padded_graph *p);
