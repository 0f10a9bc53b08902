#include "cli/cli.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

enum { SECONDS_TO_STOP = 20, SECONDS_TO_KILL = 2 };

static volatile sig_atomic_t received, target;

void die_if_interrupted(void)
{
    if (received) {
        signal(received, SIG_DFL);
        raise(received);
    }
}

static void handle(int number)
{
    int saved = errno;
    /* The second differs from the first, since the kernel merges equal signals that both wait. */
    if (target)
        kill(target, number == SIGALRM ? SIGKILL : received ? SIGINT : SIGTERM);
    if (number == SIGALRM || !target) {
        received = received ? received : number;
        die_if_interrupted();
    }
    alarm(received ? SECONDS_TO_KILL : SECONDS_TO_STOP);
    received = number;
    errno = saved;
}

void forward_interrupts(pid_t supervisor)
{
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGALRM};
    target = supervisor;
    for (int i = 0; i < LENGTH(numbers); i++) {
        struct sigaction before;
        sigaction(numbers[i], NULL, &before);
        if (numbers[i] != SIGHUP || before.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(numbers[i], &(struct sigaction){.sa_handler = handle, .sa_flags = SA_RESTART},
                      NULL);
    }
    /* A reader that has gone must not end the run. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

void stop_forwarding(void)
{
    target = 0;
}

int interrupt_signal(void)
{
    return received;
}

void poll_until_interrupt(struct pollfd *ready, int milliseconds, bool is_known)
{
    const struct timespec timeout = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    if (is_known || !received)
        ppoll(ready, 1, milliseconds < 0 ? NULL : &timeout, &before);
    sigprocmask(SIG_SETMASK, &before, NULL);
}
