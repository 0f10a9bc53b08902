/* Processes and their descendants, as /proc shows them. */
#pragma once

#include "support/memory.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef LIST(pid_t) pids;
bool is_among(const pids *list, pid_t pid); /* the list may be NULL */

bool process_is_alive(pid_t pid); /* a zombie is not */
/* Adds the process and its ancestors. */
void process_lineage(pids *lineage, pid_t pid);
/* Gives the parent, and asks for a SIGCHLD when it ends. One also comes if only a thread of it
 * ends, so getppid has to tell. The end of a socket is not enough, since the parent's forked
 * children keep it open, and pidfd_open needs Linux 5.3. Call open_signals first. */
pid_t watch_parent(void);
/* Identifies this process's view of process ids; 0 if unknown. */
int64_t pid_namespace(void);
bool is_host_pid_namespace(void);

/* Signals this process's descendants, except the children in `spared` and theirs. Returns the
 * number that were alive. */
int signal_descendants(int signal, const pids *spared);
/* Kills and reaps them. The caller must be a subreaper, or orphans escape. */
void end_descendants(const pids *spared);

/* A mark says which run a process belongs to, even after its keeper has died. It is stored as the
 * soft limit on file locks, which Linux has not enforced since 2.4. Unlike a process group, a
 * session or an environment variable, it survives fork, exec and setsid, and no unrelated process
 * gets it. */
void take_mark(int64_t mark);
/* Kills every other process that has the mark. Returns the number that were alive. */
int end_marked(int64_t mark);

typedef struct memory_gauge {
    /* Anonymous memory, with the pages that forks share divided among them. */
    int64_t bytes;
    pids members;
    int64_t activity;
} memory_gauge;

/* Measures this process's descendants. False, and nearly free, if none has run since last time. */
bool gauge_read(memory_gauge *g);
/* The memory of each root's descendants. It is quicker, and counts shared pages in full. */
void measure_descendants(int64_t *bytes, const pids *roots);
/* How many processes the kernel has killed for want of memory since boot. */
int64_t kernel_memory_kills(void);

/* Starts this program again as `covey VERB`, in a session of its own, with a socket as descriptor
 * PEER_FD. Returns the socket's other end, or -1 with errno set. */
enum { PEER_FD = 3 };
int spawn_self(pid_t *pid, const char *verb);

/* Keepers have a name of their own, to outlive `pkill -9 covey` and end the jobs. */
char *process_name(const char *verb);

const char *signal_name(int number);

/* Blocks the signals that ask a process to end, and SIGCHLD, and gives a signalfd for them. */
int open_signals(void);
/* Empties the signalfd. Bit n of the result is set if signal n asked the process to end. */
int take_signals(int fd);
/* Gives a job every signal's default action, whatever its ancestors ignored or blocked. */
void reset_signals(void);
