/* The names and values that --grid gives. Every value stays text. */
#pragma once

#include "base/error.h"
#include "support/text.h"

typedef struct axis {
    char *name;
    strings values;
    bool has_open_bracket; /* which nothing closes, so that it is plain text */
} axis;

typedef LIST(axis) axes;

/* `rule` is NAME=VALUE,VALUE,... A comma within brackets or quotes belongs to its value, and so
 * does \, anywhere. range(...) stands for its numbers. */
covey_status axes_add(axes *grid, const char *rule);
const axis *axis_named(const axes *grid, const char *name, size_t length);
void axes_free(axes *grid);

/* For `call`, which is range(STOP), range(START,STOP) or range(START,STOP,STEP). */
covey_status add_range(strings *values, const char *call);
