#pragma once

#include "covey.h"

enum { MESSAGE_SIZE = 320 };

/* Sets this thread's covey_last_error. */
__attribute__((format(printf, 1, 2))) void error_set(const char *format, ...);

/* A macro, so that static analysis sees which status comes back. */
#define FAIL(status, ...) (error_set(__VA_ARGS__), (status))
