#include "support/process.h"

#include "base/arithmetic.h"
#include "support/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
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

/* The number that follows `key` in a file of /proc, or -1. */
static int64_t number_after(file_path path, const char *key)
{
    SCOPED text content = {0};
    text_read_file(&content, path.string, PROC_FILE_LIMIT);
    const char *at = strstr(text_string(&content), key);
    return at ? strtoll(at + strlen(key), NULL, 10) : -1;
}

static process look_up(pid_t pid)
{
    process found = {.pid = pid};
    SCOPED text stat = {0};
    bool is_read = text_read_file(&stat, path_of("/proc/%d/stat", pid).string, PROC_FILE_LIMIT);
    /* The name before the parenthesis may hold any character. */
    const char *rest = is_read ? strrchr(text_string(&stat), ')') : NULL;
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

pid_t watch_parent(void)
{
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
    return getppid();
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

static pids list_pids(void)
{
    pids all = {0};
    SCOPED_DIR DIR *proc = opendir("/proc");
    for (struct dirent *entry; proc && (entry = readdir(proc));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0)
            LIST_ADD(all, pid);
    }
    return all;
}

/* Reads every process, since the kernel's lists of children are optional and may skip some. */
static processes look_up_all(const pids *spared)
{
    processes all = {0};
    SCOPED pids listed = list_pids();
    for (int i = 0; i < listed.count; i++)
        if (!is_among(spared, listed.items[i]))
            LIST_ADD(all, look_up(listed.items[i]));
    return all;
}

/* Each process of `all` is added once at most. */
static void add_descendants(processes *found, processes *all, pid_t root)
{
    for (int first = found->count, next = first - 1; next < found->count; next++) {
        pid_t parent = next < first ? root : found->items[next].pid;
        for (int i = 0; i < all->count; i++)
            if (all->items[i].parent == parent) {
                LIST_ADD(*found, all->items[i]);
                all->items[i].parent = -1;
            }
    }
}

static processes descendants(const pids *spared)
{
    SCOPED processes all = look_up_all(spared);
    processes found = {0};
    add_descendants(&found, &all, getpid());
    return found;
}

int signal_descendants(int signal, const pids *spared)
{
    SCOPED processes found = descendants(spared);
    int alive = 0;
    for (int i = 0; i < found.count; i++) {
        /* Signal zombies too: a process whose first thread has exited looks like one. */
        kill(found.items[i].pid, signal);
        alive += found.items[i].is_alive;
    }
    return alive;
}

void end_descendants(const pids *spared)
{
    /* Bounded, since a process that is stuck in a driver cannot be killed. */
    for (int round = 0, left = 1; left && round < 500; round++) {
        SCOPED processes found = descendants(spared);
        left = found.count;
        for (int i = 0; i < found.count; i++) {
            kill(found.items[i].pid, SIGKILL);
            waitpid(found.items[i].pid, NULL, WNOHANG);
        }
        poll(NULL, 0, left ? 5 : 0);
    }
}

void take_mark(int64_t mark)
{
    struct rlimit locks;
    if (getrlimit(RLIMIT_LOCKS, &locks) == 0)
        setrlimit(RLIMIT_LOCKS, &(struct rlimit){(rlim_t)mark, locks.rlim_max});
}

/* The marked processes and their descendants, which may have another mark, as the jobs of a nested
 * run do. */
static processes marked(int64_t mark, const pids *spared)
{
    processes found = {0};
    SCOPED pids listed = list_pids();
    for (int i = 0; i < listed.count; i++) {
        struct rlimit locks;
        if (prlimit(listed.items[i], RLIMIT_LOCKS, NULL, &locks) == 0 &&
            locks.rlim_cur == (rlim_t)mark && !is_among(spared, listed.items[i]))
            LIST_ADD(found, look_up(listed.items[i]));
    }
    SCOPED processes all = found.count ? look_up_all(spared) : (processes){0};
    for (int i = 0, roots = found.count; i < roots; i++)
        add_descendants(&found, &all, found.items[i].pid);
    return found;
}

int end_marked(int64_t mark)
{
    SCOPED pids seen = {0};
    LIST_ADD(seen, getpid());
    int alive = 0;
    /* Repeat, for the children that they have forked meanwhile. A killed process cannot fork. */
    for (int before = 0; seen.count > before;) {
        before = seen.count;
        SCOPED processes found = marked(mark, &seen);
        for (int i = 0; i < found.count; i++) {
            if (is_among(&seen, found.items[i].pid))
                continue;
            LIST_ADD(seen, found.items[i].pid);
            alive += kill(found.items[i].pid, SIGKILL) == 0 && found.items[i].is_alive;
        }
    }
    return alive;
}

static int64_t resident_kilobytes(pid_t pid)
{
    return max64(number_after(path_of("/proc/%d/status", pid), "\nRssAnon:"), 0);
}

/* A page that processes share is divided among them. */
static int64_t own_kilobytes(pid_t pid)
{
    file_path totals = path_of("/proc/%d/smaps_rollup", pid);
    int64_t own = number_after(totals, "\nPss_Anon:");
    if (own >= 0)
        return own;
    /* Before Linux 5.3 there are two upper bounds. Only the first counts mapped files. */
    int64_t with_files = number_after(totals, "\nPss:"), undivided = resident_kilobytes(pid);
    return with_files >= 0 ? min64(with_files, undivided) : undivided;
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
    SCOPED processes found = descendants(NULL);
    g->members.count = 0;
    g->activity = 0;
    int64_t kilobytes = 0;
    for (int i = 0; i < found.count; i++) {
        LIST_ADD(g->members, found.items[i].pid);
        g->activity += found.items[i].activity;
        kilobytes += own_kilobytes(found.items[i].pid);
    }
    g->bytes = kilobytes * 1024;
    return true;
}

void measure_descendants(int64_t *bytes, const pids *roots)
{
    SCOPED processes all = look_up_all(NULL), found = {0};
    for (int i = 0; i < roots->count; i++, found.count = 0) {
        add_descendants(&found, &all, roots->items[i]);
        bytes[i] = 0;
        for (int j = 0; j < found.count; j++)
            bytes[i] += resident_kilobytes(found.items[j].pid) * 1024;
    }
}

int64_t kernel_memory_kills(void)
{
    return number_after(path_of("/proc/vmstat"), "\noom_kill ");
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
    return cause ? close_and_fail(ends[0], cause) : ends[0];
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
    int endings = 0;
    for (struct signalfd_siginfo info; read(fd, &info, sizeof info) == sizeof info;)
        if (info.ssi_signo != SIGCHLD)
            endings |= 1 << info.ssi_signo;
    return endings;
}

void reset_signals(void)
{
    for (int number = 1; number <= SIGSYS; number++)
        signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}
