#include "report/report.h"
#include "cli/cli.h"
#include "support/units.h"

#include <errno.h>
#include <limits.h>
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
    "  --top N              print N rows (default: 20)\n"
    "  --over NAME          rank the mean of the jobs that differ only in this setting, or in\n"
    "                       several, as in seed,split (default: any named seed or fold)\n"
    "  --ungrouped          rank each job by itself\n"
    "\n"
    "Exports, which take the leaderboard's place if there is no FILE:\n"
    "  --csv [FILE]         a row for each job, with its group's mean, spread and count\n"
    "  --json [FILE]        the same, with every curve, attempt and copy\n"
    "  --html [FILE]        one page that needs no other file and no network\n"
    "  --tensorboard DIR    event files of all that was reported\n"
    "  --follow             keep these files current until the run has ended\n";

enum { MAXIMIZE = TENSORBOARD + 1, MINIMIZE, BEST, LAST, TOP, OVER, UNGROUPED, FOLLOW };
enum { DEFAULT_ROWS = 20 };

static const flag FLAGS[] = {
    {"--csv", AN_OPTIONAL_FILE}, {"--json", AN_OPTIONAL_FILE}, {"--html", AN_OPTIONAL_FILE},
    {"--tensorboard", A_VALUE},  {"--maximize", A_VALUE},      {"--minimize", A_VALUE},
    {"--best", NO_VALUE},        {"--last", NO_VALUE},         {"--top", A_VALUE},
    {"--over", A_VALUE},         {"--ungrouped", NO_VALUE},    {"--follow", NO_VALUE},
};

/* As in a grid, \, is a comma within a name. */
static void add_names(strings *names, const char *list)
{
    SCOPED text name = {0};
    do {
        text_cut(&name, 0);
        for (list += strspn(list, " "); *list && *list != ','; list++) {
            list += starts_with(list, "\\,");
            text_add_char(&name, *list);
        }
        if (!name.length)
            refuse("--over needs the name of a setting, or several with commas between them");
        LIST_ADD(*names, copy_string(text_string(&name)));
    } while (*list++);
}

static void options_free(report_options *o)
{
    strings_free(&o->grouping.over);
}

static void take_flag(report_options *o, int which, const char *value)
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
        o->ranking.score_time = which == BEST ? AT_BEST : AT_LAST;
    } else if (which == TOP) {
        if (parse_count(&o->rows, value, 1, INT_MAX))
            refuse("%s %s", name, covey_last_error());
    } else if (which == OVER) {
        add_names(&o->grouping.over, value);
    } else if (which == UNGROUPED) {
        o->grouping.is_off = true;
    } else {
        o->follows = true;
    }
}

static void check_targets(const report_options *o)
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

static report_options read_options(char **arguments)
{
    flag_reader r = {arguments, "report", HELP, FLAGS, .flag_count = LENGTH(FLAGS)};
    report_options o = {.rows = DEFAULT_ROWS};
    for (int found; (found = next_flag(&r)) != NO_MORE;) {
        if (found != OPERAND)
            take_flag(&o, found, r.value);
        else if (o.folder)
            refuse("`covey report` takes one folder, and \"%s\" is a second", r.value);
        else
            o.folder = r.value;
    }
    check_targets(&o);
    if (o.grouping.is_off && o.grouping.over.count)
        refuse("give one of --over and --ungrouped");
    return o;
}

static void warn_of_columns(bool lacks_columns)
{
    if (lacks_columns)
        say("only the first %d names of metrics and settings are in this report", COLUMN_LIMIT);
}

int report_main(char **arguments)
{
    SCOPED_WITH(options_free) report_options o = read_options(arguments);
    if (!o.folder)
        refuse("`covey report` needs the folder of a run; `covey ps` lists those in progress");
    bool lacks_columns;
    require(report_run(&lacks_columns, &o));
    warn_of_columns(lacks_columns);
    return 0;
}

int python_report_main(char **arguments)
{
    SCOPED_WITH(options_free) report_options o = read_options(arguments);
    SCOPED text description = {0};
    if (!text_read(&description, STDIN_FILENO, SIZE_MAX))
        refuse("cannot read what to report: %s", strerror(errno));
    bool lacks_columns;
    require(report_python(&lacks_columns, &o, field_of(&description)));
    warn_of_columns(lacks_columns);
    return 0;
}
