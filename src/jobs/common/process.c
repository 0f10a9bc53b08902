#include "jobs/common/process.h"

#include "jobs/common/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROC_FILE_LIMIT = 1 << 20 };

typedef struct process {
    pid_t pid, parent;
    bool is_alive;
    int64_t activity; /* its page faults and resident pages */
} process;

typedef LIST(process) processes;

static bool read_proc(text *content, pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return text_read_file(content, path, PROC_FILE_LIMIT);
}

static process look_up(pid_t pid)
{
    process found = {.pid = pid};
    text stat = {0};
    /* The name before the parenthesis may hold any character. */
    const char *rest = read_proc(&stat, pid, "stat") ? strrchr(text_string(&stat), ')') : NULL;
    if (rest && strlen(rest) > 4) {
        found.is_alive = !strchr("ZX", rest[2]);
        char *at;
        found.parent = (pid_t)strtol(rest + 4, &at, 10);
        enum { AFTER_PARENT = 5, MINOR_FAULTS = 10, RESIDENT_PAGES = 24 }; /* as in proc(5) */
        for (int column = AFTER_PARENT; column <= RESIDENT_PAGES; column++) {
            int64_t value = strtoll(at, &at, 10);
            found.activity += column == MINOR_FAULTS || column == RESIDENT_PAGES ? value : 0;
        }
    }
    text_free(&stat);
    return found;
}

bool process_is_alive(pid_t pid)
{
    return look_up(pid).is_alive;
}

void process_lineage(pids *lineage, pid_t pid)
{
    for (; pid > 1 && !is_among(lineage, pid); pid = look_up(pid).parent)
        LIST_ADD(*lineage, pid);
}

int watch_process(pid_t pid)
{
    enum { PIDFD_OPEN = 434 }; /* on every architecture, and missing from older headers */
    return (int)syscall(PIDFD_OPEN, pid, 0);
}

int64_t pid_namespace(void)
{
    struct stat link;
    return stat("/proc/self/ns/pid", &link) == 0 ? (int64_t)link.st_ino : 0;
}

bool is_host_pid_namespace(void)
{
    return pid_namespace() == 0xEFFFFFFC; /* the kernel's PROC_PID_INIT_INO */
}

bool is_among(const pids *list, pid_t pid)
{
    for (int i = 0; list && i < list->count; i++)
        if (list->items[i] == pid)
            return true;
    return false;
}

/* Reads every process, since the kernel's lists of children are optional and may skip some. */
static processes descendants(const pids *spared)
{
    processes all = {0}, found = {0};
    DIR *proc = opendir("/proc");
    if (!proc)
        return found;
    for (struct dirent *entry; (entry = readdir(proc));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && !is_among(spared, pid))
            LIST_ADD(all, look_up(pid));
    }
    closedir(proc);
    for (int next = -1; next < found.count; next++) {
        pid_t parent = next < 0 ? getpid() : found.items[next].pid;
        for (int i = 0; i < all.count; i++)
            if (all.items[i].parent == parent) {
                LIST_ADD(found, all.items[i]);
                all.items[i].parent = 0;
            }
    }
    free(all.items);
    return found;
}

int signal_descendants(int signal, const pids *spared)
{
    processes found = descendants(spared);
    int alive = 0;
    for (int i = 0; i < found.count; i++) {
        /* Zombies too: a process whose first thread has left looks like one. */
        kill(found.items[i].pid, signal);
        alive += found.items[i].is_alive;
    }
    free(found.items);
    return alive;
}

void end_descendants(const pids *spared)
{
    /* Bounded, since a process that is stuck in a driver cannot be killed. */
    for (int round = 0, left = 1; left && round < 500; round++) {
        processes found = descendants(spared);
        left = found.count;
        for (int i = 0; i < found.count; i++) {
            kill(found.items[i].pid, SIGKILL);
            waitpid(found.items[i].pid, NULL, WNOHANG);
        }
        free(found.items);
        poll(NULL, 0, left ? 5 : 0);
    }
}

static int64_t number_after(const text *content, const char *key)
{
    const char *at = strstr(text_string(content), key);
    return at ? strtoll(at + strlen(key), NULL, 10) : -1;
}

/* Changes when one of them takes or frees memory, forks or ends. */
static int64_t activity_of(const pids *members)
{
    int64_t sum = 0;
    for (int i = 0; i < members->count; i++)
        sum += look_up(members->items[i]).activity;
    return sum;
}

bool gauge_read(memory_gauge *g)
{
    if (g->members.count && activity_of(&g->members) == g->activity)
        return false;
    processes found = descendants(NULL);
    g->members.count = 0;
    g->activity = 0;
    int64_t kilobytes = 0;
    for (int i = 0; i < found.count; i++) {
        LIST_ADD(g->members, found.items[i].pid);
        g->activity += found.items[i].activity;
        text content = {0};
        read_proc(&content, found.items[i].pid, "smaps_rollup");
        int64_t own = number_after(&content, "\nPss_Anon:");
        if (own < 0 && read_proc(&content, found.items[i].pid, "status")) /* before Linux 5.3 */
            own = number_after(&content, "\nRssAnon:");
        kilobytes += own > 0 ? own : 0;
        text_free(&content);
    }
    free(found.items);
    g->bytes = kilobytes * 1024;
    return true;
}

int64_t kernel_memory_kills(void)
{
    text content = {0};
    text_read_file(&content, "/proc/vmstat", PROC_FILE_LIMIT);
    int64_t kills = number_after(&content, "\noom_kill ");
    text_free(&content);
    return kills;
}

char *process_name(const char *verb)
{
    return equal(verb, "--keep") ? "job-keeper" : "covey";
}

int spawn_self(pid_t *pid, const char *verb)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -1;
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], PEER_FD);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    char *arguments[] = {process_name(verb), (char *)verb, NULL};
    int cause = posix_spawn(pid, "/proc/self/exe", &files, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    if (!cause)
        return ends[0];
    close(ends[0]);
    errno = cause;
    return -1;
}

const char *signal_name(int number)
{
    static const char *const names[] = {
        [SIGHUP] = "SIGHUP",   [SIGINT] = "SIGINT",   [SIGQUIT] = "SIGQUIT", [SIGILL] = "SIGILL",
        [SIGTRAP] = "SIGTRAP", [SIGABRT] = "SIGABRT", [SIGBUS] = "SIGBUS",   [SIGFPE] = "SIGFPE",
        [SIGKILL] = "SIGKILL", [SIGUSR1] = "SIGUSR1", [SIGSEGV] = "SIGSEGV", [SIGUSR2] = "SIGUSR2",
        [SIGPIPE] = "SIGPIPE", [SIGALRM] = "SIGALRM", [SIGTERM] = "SIGTERM", [SIGXCPU] = "SIGXCPU",
        [SIGXFSZ] = "SIGXFSZ", [SIGSYS] = "SIGSYS"};
    return number < LENGTH(names) && names[number] ? names[number] : strsignal(number);
}

int open_signals(void)
{
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP};
    sigset_t set;
    sigemptyset(&set);
    for (int i = 0; i < LENGTH(endings); i++) {
        /* A blocked signal is queued even if ignored, which would undo nohup. */
        struct sigaction action;
        sigaction(endings[i], NULL, &action);
        if (endings[i] != SIGHUP || action.sa_handler != SIG_IGN)
            sigaddset(&set, endings[i]);
    }
    sigaddset(&set, SIGCHLD);
    signal(SIGCHLD, SIG_DFL);
    /* A closed pipe or a file at its size limit must be an error, not the end of the process. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    sigprocmask(SIG_SETMASK, &set, NULL);
    return signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
}

int take_signals(int fd)
{
    int ending = 0;
    for (struct signalfd_siginfo info; read(fd, &info, sizeof info) == sizeof info;)
        if (info.ssi_signo != SIGCHLD)
            ending = (int)info.ssi_signo;
    return ending;
}

void reset_signals(void)
{
    for (int number = 1; number <= SIGSYS; number++)
        signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}
