/* Trains small models, which between them use every kind of kernel, on a GPU and on the CPU, and
 * compares the results. `covey doctor` runs it on the user's cards, and the tests on a simulator.
 */
#pragma once

#include "covey.h"

enum { MOST_SPECIMEN_STATES = 12 };

typedef struct specimen {
    covey_graph *graph;
    covey_value output, loss;
    covey_shape input; /* of a batch; the labels are the second column */
    int tokens;        /* the input is indices below this; or 0 */
    int classes;
    int64_t sizes[MOST_SPECIMEN_STATES];
} specimen;

typedef struct subject {
    const char *name;
    void (*build)(specimen *s);
    bool is_resident;
} subject;

extern const subject subjects[];
extern const int subject_count;

/* Fails with what differed. A thorough one also repeats the run, and tries a bad label. */
covey_status examine(int gpu, const subject *s, bool is_thorough);
/* All subjects; and remembers the verdict. */
covey_status examine_card(int gpu);
