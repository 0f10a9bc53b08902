/* Notices a job's first effect outside its own process, and can end the job just before it. Such a
 * job may start again, and nothing is done twice. */
#include "jobs/watch/watch.h"

#include <dlfcn.h>
#include <errno.h>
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
static struct sigaction usual_handler;

void covey_watch_await_effect(void)
{
    had_effect = false;
}

bool covey_watch_had_effect(void)
{
    return had_effect;
}

/* It is safe in a signal handler and in a child of vfork, so it passes by the wrappers. */
static _Noreturn void start_again(const restart *r)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(r->run, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, r->run, length);
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    length += offsetof(struct sockaddr_un, sun_path) + 1;
    if (!syscall(SYS_connect, fd, &address, length) &&
        send(fd, r->questions, (size_t)r->length, MSG_NOSIGNAL) > 0) {
        char byte;
        for (int64_t left = r->answers_length; left && recv(fd, &byte, 1, 0) > 0;)
            left--;
    }
    syscall(SYS_kill, r->pid, SIGKILL);
    _exit(1);
}

static void on_long_work(int signal)
{
    (void)signal;
    const restart *r = held;
    if (r)
        start_again(r);
}

void covey_watch_hold(const restart *r, int seconds)
{
    const restart *before = atomic_exchange(&held, r);
    if (r && !before) {
        sigaction(SIGVTALRM, &(struct sigaction){.sa_handler = on_long_work}, &usual_handler);
        setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value.tv_sec = seconds}, NULL);
    }
    struct sigaction present; /* the job may have taken the timer for itself */
    if (before && !r && !sigaction(SIGVTALRM, NULL, &present) &&
        present.sa_handler == on_long_work) {
        setitimer(ITIMER_VIRTUAL, &(struct itimerval){0}, NULL);
        sigaction(SIGVTALRM, &usual_handler, NULL);
    }
}

void covey_watch_start_again(const restart *r)
{
    start_again(r);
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
        const restart *r = held;
        if (r)
            start_again(r);
        had_effect = true;
    }
    errno = cause;
}

void before_change(const char *name, const void *caller)
{
    if (awaits_effect() && strcmp(name, "/dev/null") != 0 && !strstr(name, "/__pycache__"))
        before_effect(caller);
}
