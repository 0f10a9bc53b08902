/* Where covey keeps what it can make again. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* COVEY_CACHE_DIR, or else covey under XDG_CACHE_HOME or ~/.cache. False if none is set, or if the
 * path does not fit. */
static inline bool find_cache_folder(char *path, size_t size)
{
    static const char *const roots[][2] = {
        {"COVEY_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "/covey"}, {"HOME", "/.cache/covey"}};
    for (size_t i = 0; i < sizeof roots / sizeof *roots; i++) {
        const char *root = getenv(roots[i][0]);
        if (root && *root)
            return (size_t)snprintf(path, size, "%s%s", root, roots[i][1]) < size;
    }
    return false;
}
