/* Times in seconds. */
#pragma once

#include <math.h>
#include <time.h>

#define NEVER ((double)INFINITY)

static inline double clock_seconds(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* The same for every process of the machine, and never set back. */
static inline double now(void)
{
    return clock_seconds(CLOCK_MONOTONIC);
}

static inline double calendar_time(void)
{
    return clock_seconds(CLOCK_REALTIME);
}

/* The timeout that makes poll() return at `deadline`. */
static inline int poll_timeout(double deadline)
{
    return deadline == NEVER ? -1 : (int)fmin(fmax(ceil((deadline - now()) * 1e3), 0), 1e9);
}
