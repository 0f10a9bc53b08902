/* The subcommands, and what they share. Each takes the arguments that follow its name. */
#pragma once

#include "covey.h"
#include "support/text.h"

#include <sys/types.h>

enum { EXIT_JOBS_FAILED = 1, EXIT_USAGE = 2 };

int run_main(char **arguments);
int devices_main(char **arguments);
int ps_main(char **arguments);
int logs_main(char **arguments);
int cancel_main(char **arguments);
int report_main(char **arguments);
int doctor_main(char **arguments);
/* Like `covey report`, on a history or on results that Python sends to standard input. */
int python_report_main(char **arguments);

/* Prints a job's log from `offset`, and moves that. False with errno set. */
bool print_log(const char *folder, int64_t id, int64_t *offset);
/* Ends the process if it is no number. */
int64_t parse_job(const char *word);

/* Print "covey: ..." on standard error. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);
#define refuse(...) (say(__VA_ARGS__), exit(EXIT_USAGE))
/* Refuses with the last error, if there was one. */
void require(covey_status status);

/* An optional file is the next word, unless that is a flag or a folder; the value is then NULL. */
typedef enum flag_value { NO_VALUE, A_VALUE, AN_OPTIONAL_FILE } flag_value;

typedef struct flag {
    const char *name; /* with its dashes */
    flag_value takes;
} flag;

typedef struct flag_reader {
    char **rest;
    const char *command, *help;
    const flag *flags;
    int flag_count;
    bool is_past_flags;
    const char *value; /* of the last flag, or the last operand */
} flag_reader;

enum { NO_MORE = -2, OPERAND = -1 };

/* Returns the position of the next flag in `flags`. Answers --help, and refuses what it does not
 * know. Unlike getopt it takes no abbreviations, which a new flag would break. */
int next_flag(flag_reader *r);

/* Ctrl-C and its like. The handler itself tells the supervisor, so jobs stop even while this
 * process is blocked on its output; and both end in bounded time even if one is stuck. */
void forward_interrupts(pid_t supervisor);
/* Before the supervisor is reaped, and its number free for another process. */
void stop_forwarding(void);
int interrupt_signal(void); /* 0 if none has come */
/* As poll, but it also returns for an interrupt that came just before, unless that `is_known`. */
struct pollfd;
void poll_until_interrupt(struct pollfd *ready, int milliseconds, bool is_known);
/* Dying of the signal tells a calling shell to stop its own loop too. */
void die_if_interrupted(void);
