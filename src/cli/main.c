#include "cli/cli.h"
#include "cli/examine.h"
#include "jobs/devices/gpus.h"
#include "jobs/keeper/keeper.h"
#include "jobs/run/ledger.h"
#include "jobs/supervisor/supervisor.h"
#include "support/process.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

static const char HELP[] =
    "Usage: covey COMMAND [OPTION]...\n"
    "Run many jobs on this machine's GPUs and cores.\n"
    "\n"
    "  run      run a command for each point of a grid or row of a table, or a list of commands\n"
    "  devices  show the GPUs, cores and memory that jobs may use\n"
    "  ps       show the runs in progress, or the jobs of one run\n"
    "  logs     print or follow what jobs wrote\n"
    "  cancel   end some of a run's jobs, or all\n"
    "  report   rank a run's jobs, and export them as CSV, JSON, a page or for TensorBoard\n"
    "  doctor   check the set-up, and try covey's own kernels on each GPU\n"
    "\n"
    "  covey run --grid lr=0.1,0.01 -- python train.py --lr {lr}\n"
    "\n"
    "`covey COMMAND --help` tells more, and `covey --version` the version.\n";

/* Otherwise a socket could take the place of a closed one, and receive what is printed. */
static void fill_standard_streams(void)
{
    int fd;
    while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
        continue;
    if (fd >= 0)
        close(fd);
}

static void end_leftovers(void)
{
    int count = ledger_end_leftovers();
    if (count)
        say("ended %d process%s that the jobs of a killed run had left", count,
            count == 1 ? "" : "es");
}

static int dispatch(const char *verb, char **rest)
{
    static const struct {
        const char *name;
        int (*main)(char **);
    } commands[] = {{"run", run_main},      {"devices", devices_main}, {"ps", ps_main},
                    {"logs", logs_main},    {"cancel", cancel_main},   {"report", report_main},
                    {"doctor", doctor_main}};
    bool asks_help = equal(verb, "help") && *rest;
    for (int i = 0; i < LENGTH(commands); i++)
        if (equal(asks_help ? *rest : verb, commands[i].name)) {
            end_leftovers();
            return commands[i].main(asks_help ? (char *[]){"--help", NULL} : rest);
        }
    if (equal(verb, "--help") || equal(verb, "-h") || equal(verb, "help"))
        return fputs(HELP, stdout) < 0;
    if (equal(verb, "--version"))
        return puts("covey " COVEY_PROJECT_VERSION) < 0;
    /* covey's own processes, which `ps` would otherwise call "exe". */
    prctl(PR_SET_NAME, process_name(verb));
    if (equal(verb, "--supervise"))
        return supervisor_main(*rest ? (int)strtol(*rest, NULL, 10) : PEER_FD);
    if (equal(verb, "--keep"))
        return keeper_main();
    if (equal(verb, "--probe"))
        return probe_main();
    if (equal(verb, "--examine"))
        return examine_main();
    if (equal(verb, "--verdict"))
        return verdict_main(rest);
    if (equal(verb, "--report"))
        return python_report_main(rest);
    refuse("\"%s\" is not a command; see `covey --help`", verb);
}

int main(int count, char **arguments)
{
    fill_standard_streams();
    if (count < 2) {
        fputs(HELP, stderr);
        return EXIT_USAGE;
    }
    int status = dispatch(arguments[1], arguments + 2);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    if (errno != EPIPE)
        say("cannot write the output: %s", strerror(errno));
    return status ? status : EXIT_FAILURE;
}
