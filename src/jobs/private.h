/* What libcovey_jobs exports to covey's own Python package, along with population/population.h,
 * fleet/spread.h, and shortage.h, draft.h and guards.h in support/. Unlike covey.h, it is no stable
 * interface. The first two groups run in the user's process, and return their errors. */
#pragma once

#include "covey.h"

#include <sys/types.h>

/* ---- Shared memory: anonymous files, which vanish with their last user ---- */

COVEY_API covey_status covey_segment_create(int *fd);
/* Writes past the end, on a new page if asked, at an offset that is aligned as `data` is. One
 * thread at a time. */
COVEY_API covey_status covey_segment_append(int64_t *offset, int fd, const void *data, int64_t size,
                                            bool starts_page);
/* Gives the pages back; nobody may read them again. */
COVEY_API void covey_segment_discard(int fd, int64_t offset, int64_t size);
/* For the creator, whose writes everyone sees. */
COVEY_API covey_status covey_segment_map(void **address, int fd, int64_t offset, int64_t size);
/* For a job, whose writes stay its own. `inode` guards against a descriptor that was reused. */
COVEY_API covey_status covey_segment_attach(void **address, pid_t creator, int fd, uint64_t inode,
                                            int64_t offset, int64_t size);
COVEY_API void covey_segment_unmap(void *address, int64_t size);
COVEY_API bool covey_segment_holds(int fd, int64_t offset, const void *data, int64_t size);

/* ---- For callers and fleets ---- */

/* If OpenMP has bound this thread, writes the cores that it had before, and gives their count. */
COVEY_API int covey_list_cores(int *ids, int capacity);
/* As base/cache_folder.h finds it. */
COVEY_API bool covey_cache_folder(char *path, size_t size);

/* ---- The Python server and its keepers, which fork through Python so that it stays sound ---- */

/* Waits for a supervisor's message, and gives its length: "keeper KIND", with the `link` that the
 * keeper must serve, or "imports KIND NEWS". It gives 0 if `other` can be read or it must not wait,
 * and -1 once the owner has gone. Meanwhile it ends whatever a killed keeper left behind. */
COVEY_API int64_t covey_server_next(int *link, char *message, int64_t capacity, int socket,
                                    int other, pid_t owner, bool waits);
/* In a child of the server: has it killed when the server ends. */
COVEY_API void covey_server_follow(void);
/* Moves the heap to huge pages where Linux allows it, which makes a fork three times as fast. */
COVEY_API void covey_server_compact(void);
COVEY_API void covey_server_forked(pid_t child);

typedef struct covey_keeper covey_keeper;

COVEY_API covey_keeper *covey_keeper_open(int socket, bool serves_once);
/* Waits for the next job. False once the supervisor has gone. */
COVEY_API bool covey_keeper_next(covey_keeper *keeper);
/* In the forked child: takes on the job's output and process group, and gives its "launch". */
COVEY_API const char *covey_keeper_enter(covey_keeper *keeper, int64_t *length);
/* In the parent: returns when the job's last process has gone. `child` is -errno if fork failed. */
COVEY_API void covey_keeper_watch(covey_keeper *keeper, pid_t child);

COVEY_API const char *covey_jobs_error(void);
