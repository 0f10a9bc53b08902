/* A run's folder, and the lock that gives it one writer. */
#pragma once

#include "covey.h"
#include "jobs/common/text.h"

#include <sys/types.h>

typedef enum job_file { JOB_FOLDER, JOB_LOG, JOB_RESULT } job_file;

/* Each of these replaces what `path` held, and gives it as a string. */
const char *folder_path(text *path, const char *folder, const char *name);
const char *folder_job_path(text *path, const char *folder, job_file file, int64_t id);

/* False with errno set. */
bool make_with_parents(const char *folder);

typedef struct writer {
    pid_t owner;
    char host[256], control[64];
} writer;

/* Creates the folder and locks it until `lock` is closed, which any death does. */
covey_status folder_claim(int *lock, const char *folder, pid_t owner, const char *control);
/* False once the folder has been deleted, moved or replaced. */
bool folder_is_intact(const char *folder, int lock);
/* Removes all that is covey's own; whatever jobs saved in their folders stays. */
void folder_discard(const char *folder);
/* The latest time, in nanoseconds, at which anything in a job's folder changed; 0 if it is empty.
 */
int64_t folder_last_change(const char *folder, int64_t id);
/* False when no run is writing. */
bool folder_writer(writer *found, const char *folder);
bool is_this_host(const char *host);
/* False for NFS and its like, and for any file system that covey does not know. */
bool folder_is_local(const char *folder);
