/* Lets the watch go on in a child that is the same Python, such as a spawned worker. No other
 * program gets the library, since it may be built for another C library. */
#include "base/symbol.h"
#include "jobs/watch/watch.h"

#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_VARIABLES = 4096, LONGEST_PRELOAD = 2 * PATH_MAX };
static const char PRELOAD[] = "LD_PRELOAD", JOURNAL[] = "COVEY_JOURNAL";

/* On the stack, since the caller may be a child of vfork. */
typedef struct environment {
    char *variables[MOST_VARIABLES + 3];
    char preload[LONGEST_PRELOAD], journal[PATH_MAX];
} environment;

static char library[PATH_MAX];
static int (*real_execve)(const char *, char *const *, char *const *);
static __typeof__(posix_spawn) *real_posix_spawn;

static bool is_this_program(const char *path)
{
    struct stat ours, theirs;
    return !stat("/proc/self/exe", &ours) && !stat(path, &theirs) && ours.st_ino == theirs.st_ino &&
           ours.st_dev == theirs.st_dev;
}

static char *const *for_child(environment *e, const char *path, char *const *given)
{
    if (!is_watching() || !given || !is_this_program(path))
        return given;
    const char *others = "";
    int count = 0;
    for (char *const *variable = given; *variable; variable++) {
        if (count == MOST_VARIABLES)
            return given;
        if (strncmp(*variable, "LD_PRELOAD=", sizeof PRELOAD) != 0)
            e->variables[count++] = *variable;
        else
            others = *variable + sizeof PRELOAD;
    }
    bool has_it = strstr(others, ":/proc/") != NULL; /* as for the server of a run in a job */
    if (snprintf(e->preload, LONGEST_PRELOAD, "%s=%s%s%s", PRELOAD, others, has_it ? "" : ":",
                 has_it ? "" : library) >= LONGEST_PRELOAD)
        return given;
    snprintf(e->journal, PATH_MAX, "%s=%s", JOURNAL, journal_path());
    memcpy(e->variables + count, (char *[]){e->preload, e->journal, NULL}, 3 * sizeof(char *));
    return e->variables;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
COVEY_API int execve(const char *path, char *const *arguments, char *const *variables)
{
    environment e;
    before_effect(CALLER);
    return real_execve(path, arguments, for_child(&e, path, variables));
}

COVEY_API int execv(const char *path, char *const *arguments)
{
    return execve(path, arguments, environ);
}

COVEY_API int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                          const posix_spawnattr_t *attributes, char *const *arguments,
                          char *const *variables)
{
    environment e;
    before_effect(CALLER);
    return real_posix_spawn(pid, path, actions, attributes, arguments,
                            for_child(&e, path, variables));
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* Whoever preloads the library puts it last. The program then sees its environment without it. */
__attribute__((constructor)) static void enter(void)
{
    bind_symbol(&real_execve, RTLD_NEXT, "execve");
    bind_symbol(&real_posix_spawn, RTLD_NEXT, "posix_spawn");
    char *preloaded = getenv(PRELOAD), *last = preloaded ? strrchr(preloaded, ':') : NULL;
    if (!last)
        return;
    snprintf(library, sizeof library, "%s", last + 1);
    *last = '\0';
    if (!*preloaded)
        unsetenv(PRELOAD);
    const char *journal = getenv(JOURNAL);
    if (journal)
        covey_watch_start(journal, NULL);
    unsetenv(JOURNAL);
}
