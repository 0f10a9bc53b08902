/* One random case on GPU 0, against the CPU's reference kernels. */
#pragma once

#include "harness.h"

typedef struct trial_mode {
    const char *name;
    bool may_reside, allows_tf32, avoids_tensor_cores;
} trial_mode;

typedef struct trial {
    const test_case *c;
    int seed;
    const trial_mode *mode;
    bool (*is_wanted)(const char *source); /* if given, it may spare the run */
    bool pads; /* it takes a padded batch, and is skipped if the graph allows none */
    bool is_resident, uses_tf32, is_padded; /* as it turned out */
    char failure[512];
} trial;

/* A case's seeds take the modes in turn: all, or those in COVEY_TEST_MODE, between commas. */
trial trial_for(const test_case *c, int seed);
bool trial_passes(trial *t);
