/* Ctrl-C and its like. The handler itself tells the supervisor, so jobs stop even while this
 * process is blocked on its output; and both end in bounded time even if one is stuck. */
#pragma once

#include <sys/types.h>

void forward_interrupts(pid_t supervisor);
/* Before the supervisor is reaped, and its number free for another process. */
void stop_forwarding(void);
int interrupt_signal(void); /* 0 if none has come */
/* Dying of the signal tells a calling shell to stop its own loop too. */
void die_if_interrupted(void);
