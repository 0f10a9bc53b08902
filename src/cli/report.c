#include "cli/cli.h"
#include "cli/report/formats.h"
#include "jobs/common/clock.h"
#include "jobs/common/units.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const char HELP[] =
    "Usage: covey report [OPTION]... DIR\n"
    "Rank the jobs of the run in DIR, in progress or not, by a number that they reported or gave.\n"
    "\n"
    "  covey report runs/a --minimize loss --html runs/a.html\n"
    "\n"
    "Ranking:\n"
    "  --maximize METRIC    rank by METRIC, highest first\n"
    "  --minimize METRIC    lowest first (default: as the policy does, or by the metrics' names)\n"
    "  --best               take each job's best value (default under early stopping)\n"
    "  --last               take each job's last value\n"
    "  --top N              print N jobs (default: 20)\n"
    "\n"
    "Exports, which take the leaderboard's place if there is no FILE:\n"
    "  --csv [FILE]         a row for each job\n"
    "  --json [FILE]        the same, with every curve, attempt and copy\n"
    "  --html [FILE]        one page that needs no other file and no network\n"
    "  --tensorboard DIR    event files of all that was reported\n"
    "  --follow             keep these files current until the run has ended\n";

enum {
    CSV,
    JSON,
    HTML,
    FORMATS,
    TENSORBOARD = FORMATS,
    MAXIMIZE,
    MINIMIZE,
    BEST,
    LAST,
    TOP,
    FOLLOW
};
enum { USUAL_ROWS = 20, FOLLOW_SECONDS = 2 };

static const flag FLAGS[] = {
    {"--csv", AN_OPTIONAL_FILE}, {"--json", AN_OPTIONAL_FILE}, {"--html", AN_OPTIONAL_FILE},
    {"--tensorboard", A_VALUE},  {"--maximize", A_VALUE},      {"--minimize", A_VALUE},
    {"--best", NO_VALUE},        {"--last", NO_VALUE},         {"--top", A_VALUE},
    {"--follow", NO_VALUE},
};

typedef struct order {
    const char *folder;
    const char *targets[FORMATS + 1]; /* "-" is standard output */
    criterion ranking;
    int64_t rows;
    bool follows;
} order;

static void take_flag(order *o, int which, const char *value)
{
    const char *name = FLAGS[which].name;
    if (which <= TENSORBOARD) {
        if (o->targets[which] || (value && !*value))
            refuse(o->targets[which] ? "%s may be given only once" : "%s needs a value", name);
        o->targets[which] = value ? value : "-";
    } else if (which <= MINIMIZE) {
        if (o->ranking.metric)
            refuse("give one of --maximize and --minimize, once");
        o->ranking.metric = value;
        o->ranking.direction = which == MAXIMIZE ? HIGHEST : LOWEST;
    } else if (which <= LAST) {
        o->ranking.moment = which == BEST ? AT_BEST : AT_LAST;
    } else if (which == TOP) {
        if (parse_count(&o->rows, value, 1, INT_MAX))
            refuse("%s %s", name, covey_last_error());
    } else {
        o->follows = true;
    }
}

static bool is_printed(const order *o, int format)
{
    return o->targets[format] && equal(o->targets[format], "-");
}

static int printed_formats(const order *o)
{
    return is_printed(o, CSV) + is_printed(o, JSON) + is_printed(o, HTML);
}

static void check_targets(const order *o)
{
    int files = o->targets[TENSORBOARD] != NULL;
    for (int i = 0; i < FORMATS; i++) {
        files += o->targets[i] && !is_printed(o, i);
        for (int j = 0; j < i; j++)
            if (o->targets[i] && o->targets[j] && equal(o->targets[i], o->targets[j]))
                refuse("%s and %s both go to %s; give each a file of its own", FLAGS[j].name,
                       FLAGS[i].name, is_printed(o, i) ? "standard output" : o->targets[i]);
    }
    if (o->follows && !files)
        refuse("--follow needs a file to keep current, as from --html FILE or --tensorboard DIR");
}

static order read_order(char **arguments)
{
    flag_reader r = {arguments, "report", HELP, FLAGS, .flag_count = LENGTH(FLAGS)};
    order o = {.rows = USUAL_ROWS};
    for (int found; (found = next_flag(&r)) != NO_MORE;) {
        if (found != OPERAND)
            take_flag(&o, found, r.value);
        else if (o.folder)
            refuse("`covey report` takes one folder, and \"%s\" is a second", r.value);
        else
            o.folder = r.value;
    }
    check_targets(&o);
    return o;
}

static bool write_and_close(int file, const text *content)
{
    bool is_written = file >= 0 && write_all(file, text_string(content), content->length);
    int cause = errno;
    if (file >= 0 && close(file) && is_written)
        return false;
    errno = cause;
    return is_written;
}

/* Beside the file and then over it, so that a reader or a failure finds the old one whole. A pipe
 * or a device cannot be replaced. */
static covey_status save(const char *path, const text *content)
{
    struct stat old;
    bool exists = stat(path, &old) == 0, is_saved;
    if (exists && !S_ISREG(old.st_mode)) {
        is_saved = write_and_close(open(path, O_WRONLY | O_CLOEXEC), content);
    } else {
        char *real = realpath(path, NULL);
        text draft = {0};
        text_format(&draft, "%s.%d.part", real ? real : path, getpid());
        int file = open(draft.data, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                        exists ? old.st_mode & 0777 : 0666);
        is_saved = write_and_close(file, content) && rename(draft.data, real ? real : path) == 0;
        int cause = errno;
        if (!is_saved && file >= 0)
            unlink(draft.data);
        text_free(&draft);
        free(real);
        errno = cause;
    }
    return is_saved ? COVEY_OK
                    : FAIL(COVEY_SYSTEM, "cannot write %.300s: %s", path, strerror(errno));
}

static covey_status give_out(study *s, const order *o, bool prints)
{
    static void (*const add_format[FORMATS])(text *, const study *) = {add_csv, add_json, add_page};
    covey_status status = study_rank(s, o->ranking);
    text made = {0};
    for (int i = 0; !status && i < FORMATS; i++, text_cut(&made, 0)) {
        if (!o->targets[i] || (is_printed(o, i) && !prints))
            continue;
        add_format[i](&made, s);
        if (is_printed(o, i))
            fputs(text_string(&made), stdout);
        else
            status = save(o->targets[i], &made);
    }
    if (!status && o->targets[TENSORBOARD])
        status = write_tensorboard(o->targets[TENSORBOARD], s);
    if (!status && prints && !printed_formats(o)) {
        add_leaderboard(&made, s, (int)o->rows, terminal_size(STDOUT_FILENO).columns);
        fputs(text_string(&made), stdout);
    }
    if (!status && prints && s->lacks_columns)
        say("only the first %d names of metrics and settings are in this report", COLUMN_LIMIT);
    text_free(&made);
    return status;
}

int report_main(char **arguments)
{
    order o = read_order(arguments);
    if (!o.folder)
        refuse("`covey report` needs the folder of a run; `covey ps` lists those in progress");
    for (;;) {
        double start = now();
        study s;
        covey_status status = study_of_run(&s, o.folder);
        bool is_last = !o.follows || !s.is_live;
        status = status ? status : give_out(&s, &o, is_last);
        study_free(&s);
        if (status)
            refuse("%s", covey_last_error());
        if (is_last)
            return 0;
        /* A tenth of a core at most. */
        poll(NULL, 0, (int)(1000 * fmax(FOLLOW_SECONDS, 10 * (now() - start))));
    }
}

int fleet_report_main(char **arguments)
{
    order o = read_order(arguments);
    text description = {0};
    if (!text_read(&description, STDIN_FILENO, SIZE_MAX))
        refuse("cannot read the history: %s", strerror(errno));
    study s;
    covey_status status = study_of_fleet(&s, field_of(&description));
    status = status ? status : give_out(&s, &o, true);
    study_free(&s);
    text_free(&description);
    if (status)
        refuse("%s", covey_last_error());
    return 0;
}
