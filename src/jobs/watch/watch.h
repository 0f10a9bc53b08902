/* libcovey_watch.so, which Python jobs preload to learn what they read and write, in C libraries
 * and in forked workers too. It does nothing until it is asked to.
 * python/covey/_jobs/inputs/ and warm/ are its users. */
#pragma once

#include "covey.h"
#include "jobs/inputs/stamp.h"

#include <stddef.h>

typedef enum sighting_kind {
    SAW_READ = 1,
    SAW_WRITE,
    SAW_UPDATE, /* opened for both; it comes out as one of those */
    SAW_LISTING,
    SAW_SEARCH, /* a child Python's listing, which may be an import's */
    SAW_MODULE,
    SAW_VARIABLE,
    SAW_COMMAND,    /* whose name packs its time, its directory and its words */
    SAW_TOO_LITTLE, /* whose name says why */
    SAW_OVERWRITE,  /* which a trial has prevented */
    SAW_PRODUCT,    /* a folder of the job's outputs, as seen from the run's folder */
    SAW_TEST, /* in a trial: `inode` is its covey_watch_state, and `size` 1 if it was relative */
} sighting_kind;

typedef struct sighting {
    int64_t kind;
    stamp stamp;
} sighting;

/* `path` names a memory file that all of a job's processes share. The first gives `ignored`: the
 * starts of paths that are never inputs, each followed by a newline. */
COVEY_API bool covey_watch_start(const char *path, const char *ignored);
/* Tries an import with a journal of its own, until it is called with NULL. Meanwhile it also lists
 * the files that are tested and the variables that C code reads, and fails every opening that could
 * overwrite a file. */
COVEY_API bool covey_watch_trial(const char *path, const char *ignored);
/* While it is true, this thread's listings, tests and effects are left out. Gives what it was. */
COVEY_API bool covey_watch_searching(bool is_searching);
/* Adds what only the caller can know. */
COVEY_API void covey_watch_note(sighting_kind kind, const char *name, int64_t length);
/* Gives the name of the sighting at `position`, which starts at 0, and moves past it; or NULL.
 * Where another process is still writing one, it stops, or skips it if `is_last`. */
COVEY_API const char *covey_watch_next(sighting *found, int64_t *length, int64_t *position,
                                       bool is_last);
COVEY_API bool covey_watch_is_full(void);

/* A digest of what opening or testing the path could tell. A folder's entries count only if the
 * path ends in "/./". */
COVEY_API int64_t covey_watch_state(const char *path);
/* `paths` follow each other, each with its NUL. Gives the index of one in another state, or -1. */
COVEY_API int64_t covey_watch_first_changed(const char *paths, const int64_t *states,
                                            int64_t count);

/* What a job asks of its run in order to start again, just before it kills itself. */
typedef struct restart {
    int64_t pid;
    const char *run;                 /* an abstract socket's name */
    const char *questions, *answers; /* with any other answers, the job goes on */
    int64_t length, answers_length;
} restart;

/* An effect is the change of a file, the start of a process, a signal, or a socket's use. */
COVEY_API void covey_watch_await_effect(void);
COVEY_API bool covey_watch_had_effect(void);
/* Until it is called with NULL, the job starts again before its first effect, or after `seconds` of
 * CPU time from the first call. `r` must stay valid for good. */
COVEY_API void covey_watch_hold(const restart *r, int seconds);
/* Returns if the job is not held, or if its run refuses, which ends the hold for good. `r` may be
 * NULL, for the hold's. */
COVEY_API void covey_watch_start_again(const restart *r);

/* effects.c. `caller` is the address that the hidden function returns to. */
#define CALLER __builtin_return_address(0)
bool awaits_effect(void);
void before_effect(const void *caller);
void before_change(const char *name, const void *caller);

/* probes.c */
void before_test(int folder, const char *name);

/* calls.c. False if it does not fit in PATH_MAX, and then no file has that path. */
bool make_absolute(char *path, int folder, const char *name);

/* journal.c. They take no lock and allocate nothing, since open() may be called anywhere. */
bool is_watching(void);
bool is_searching(void);
bool is_child(void);
bool is_trial(void);
const char *journal_path(void);
bool is_ignored(const char *path);
void journal_add(sighting seen, const char *name, size_t length);
