/* Notices a job's first effect outside its own process, and can end the job just before it. Such a
 * job may start again, and nothing is done twice. */
#include "jobs/watch/watch.h"

#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

static _Atomic bool had_effect = true; /* so that no call is looked at until a job asks for it */
static const restart *_Atomic held;
/* While one thread asks to start again, no other may end the hold and go on to an effect. */
static atomic_flag is_locked = ATOMIC_FLAG_INIT;
static _Atomic bool was_refused;
static struct sigaction usual_handler;

void covey_watch_await_effect(void)
{
    had_effect = false;
}

bool covey_watch_had_effect(void)
{
    return had_effect;
}

/* What follows is safe in a signal handler and in a child of vfork. */
static sigset_t lock(void)
{
    sigset_t all, blocked;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &blocked);
    while (atomic_flag_test_and_set(&is_locked))
        poll(NULL, 0, 1);
    return blocked;
}

static void unlock(const sigset_t *blocked)
{
    atomic_flag_clear(&is_locked);
    sigprocmask(SIG_SETMASK, blocked, NULL);
}

/* It passes by the wrappers. */
static bool run_agrees(const restart *r)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(r->run, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, r->run, length);
    length += offsetof(struct sockaddr_un, sun_path) + 1;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool agrees = !syscall(SYS_connect, fd, &address, length) &&
                  send(fd, r->questions, (size_t)r->length, MSG_NOSIGNAL) > 0;
    char byte;
    for (int64_t i = 0; agrees && i < r->answers_length; i++)
        agrees = recv(fd, &byte, 1, 0) > 0 && byte == r->answers[i];
    close(fd);
    return agrees;
}

void covey_watch_start_again(const restart *r)
{
    if (!held)
        return;
    int cause = errno;
    sigset_t blocked = lock();
    if (held) {
        r = r ? r : held;
        if (run_agrees(r)) {
            syscall(SYS_kill, r->pid, SIGKILL);
            _exit(1);
        }
        was_refused = true;
        held = NULL;
    }
    unlock(&blocked);
    errno = cause;
}

static void on_long_work(int signal)
{
    (void)signal;
    covey_watch_start_again(NULL);
}

void covey_watch_hold(const restart *r, int seconds)
{
    if (was_refused)
        return;
    sigset_t blocked = lock();
    const restart *before = atomic_exchange(&held, was_refused ? NULL : r);
    if (held && !before) {
        struct sigaction action = {.sa_handler = on_long_work, .sa_flags = SA_RESTART};
        sigaction(SIGVTALRM, &action, &usual_handler);
        setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_sec = seconds}, NULL);
    }
    struct sigaction present; /* the job may have taken the timer for itself */
    bool has_timer =
        before && !r && !sigaction(SIGVTALRM, NULL, &present) && present.sa_handler == on_long_work;
    if (has_timer)
        setitimer(ITIMER_VIRTUAL, &(struct itimerval){0}, NULL);
    unlock(&blocked); /* which delivers a signal that is pending, while it is still harmless */
    if (has_timer)
        sigaction(SIGVTALRM, &usual_handler, NULL);
}

bool awaits_effect(void)
{
    return !had_effect && !is_searching();
}

/* As it starts, it opens devices, makes its cache and connects to its daemons. */
static bool is_gpu_driver(const void *code)
{
    Dl_info found;
    return dladdr(code, &found) && found.dli_fname &&
           (strstr(found.dli_fname, "libcuda.so") || strstr(found.dli_fname, "libnvidia-"));
}

void before_effect(const void *caller)
{
    int cause = errno;
    if (awaits_effect() && !is_gpu_driver(caller)) {
        covey_watch_start_again(NULL);
        had_effect = true;
    }
    errno = cause;
}

void before_change(const char *name, const void *caller)
{
    if (awaits_effect() && strcmp(name, "/dev/null") != 0 && !strstr(name, "/__pycache__"))
        before_effect(caller);
}
