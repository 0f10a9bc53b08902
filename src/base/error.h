#pragma once

#include "covey.h"

enum { MESSAGE_SIZE = 320 };

/* Sets this thread's covey_last_error. */
__attribute__((format(printf, 1, 2))) void error_set(const char *format, ...);

/* Puts words before the error that is already there. */
__attribute__((format(printf, 1, 2))) void error_prefix(const char *format, ...);

/* A macro, so that static analysis sees which status comes back. */
#define FAIL(status, ...) (error_set(__VA_ARGS__), (covey_status)(status))
#define FAIL_WITHIN(status, ...) (error_prefix(__VA_ARGS__), (covey_status)(status))

/* Returns the status of a call that has failed. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        covey_status tried = (call);                                                               \
        if (tried != COVEY_OK)                                                                     \
            return tried;                                                                          \
    } while (0)
