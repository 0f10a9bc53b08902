#include "cli/request.h"

#include "cli/cli.h"
#include "cli/input/decode.h"
#include "jobs/commands/metrics.h"

static const char HELP[] =
    "Usage: covey run [OPTION]... [--grid NAME=A,B]... [--table FILE] -- COMMAND [ARGUMENT]...\n"
    "       covey run [OPTION]... --file FILE\n"
    "Run many jobs, each on a GPU of its own, or on a core where there is no GPU.\n"
    "\n"
    "  covey run --grid lr=0.1,0.01 --grid seed=1,2,3 -- python train.py --lr {lr} --seed {seed}\n"
    "  covey run --file commands.txt --dir runs/a      # the same line again resumes\n"
    "\n"
    "Jobs:\n"
    "  --grid NAME=A,B,...  a job for each value, and each combination; [1,2] is one value,\n"
    "                       \\, is a plain comma, and range(5) or range(0,1,0.1) gives its "
    "numbers\n"
    "  --table FILE         a job for each row of a CSV or JSON Lines file; - is standard input\n"
    "  --file FILE          a job for each line, which /bin/sh runs; - is standard input\n"
    "COMMAND runs through no shell. In it, {NAME} is the job's value. There and in --file, "
    "{index}\n"
    "is the job's position, {seed} its seed, {dir} its folder and {port} a free port. Other "
    "braces\n"
    "are left alone. An argument that is only {NAME} is left out where the value is empty.\n"
    "\n"
    "What each job gets:\n"
    "  --gpus N             GPUs (default: 1 if there are any, else 0)\n"
    "  --gpu-memory SIZE    share GPUs by memory, such as 3GB with CUDA's context; auto measures "
    "it\n"
    "  --jobs-per-gpu N     share each GPU among at most N jobs\n"
    "  --cpus N             cores (default: an equal share)\n"
    "  --timeout TIME       fail a job after TIME, such as 90, 15m or 2h\n"
    "  --retries N          run a failed job up to N more times\n"
    "\n"
    "Stopping poor jobs early, by a metric whose values count as steps:\n"
    "  --policy NAME        asha or early-stopping, with one of the next two\n"
    "  --maximize METRIC    a higher METRIC is better\n"
    "  --minimize METRIC    a lower METRIC is better\n"
    "  --grace N            asha: the first step at which jobs are compared (default: 1)\n"
    "  --reduction N        asha: one job in N goes on, for N times as long (default: 4)\n"
    "  --patience N         early-stopping: stop after N steps without a new best\n"
    "\n"
    "The run:\n"
    "  --max-jobs N         at most N jobs at once (default: what the GPUs hold, or one per core)\n"
    "  --dir DIR            keep logs and results in DIR, and skip the jobs that are done there\n"
    "                       (default: a new folder in ./covey-runs)\n"
    "  --changed WHAT       if the script or a file of a job that is done has changed: error (the\n"
    "                       default), keep, or rerun\n"
    "  --seed N             derive the jobs' seeds from N\n"
    "  --metric NAME=REGEX  record the first group of each matching line, as in 'loss=loss "
    "(\\S+)'\n"
    "  --print              print each job's output when it ends\n"
    "  --json               print the jobs as a JSON array at the end\n"
    "  --quiet              show only failures and warnings\n"
    "  --dry-run            print the commands, and run nothing\n"
    "\n"
    "Limits: 1,000,000 jobs, and 100,000 bytes in a command.\n"
    "Exit status: 0 if every job is done or stopped, 1 if any is not, 2 if the run was refused.\n";

enum { GRID, TABLE, LINES, FOLDER, METRIC, PRINT, JSON, QUIET, DRY_RUN, FIRST_RESOURCE };

static const flag FLAGS[] = {
    {"--grid", A_VALUE},      {"--table", A_VALUE},      {"--file", A_VALUE},
    {"--dir", A_VALUE},       {"--metric", A_VALUE},     {"--print", NO_VALUE},
    {"--json", NO_VALUE},     {"--quiet", NO_VALUE},     {"--dry-run", NO_VALUE},
    {"--gpus", A_VALUE},      {"--gpu-memory", A_VALUE}, {"--jobs-per-gpu", A_VALUE},
    {"--cpus", A_VALUE},      {"--timeout", A_VALUE},    {"--retries", A_VALUE},
    {"--max-jobs", A_VALUE},  {"--seed", A_VALUE},       {"--policy", A_VALUE},
    {"--maximize", A_VALUE},  {"--minimize", A_VALUE},   {"--grace", A_VALUE},
    {"--reduction", A_VALUE}, {"--patience", A_VALUE},   {"--changed", A_VALUE},
};

typedef struct sources {
    axes grid;
    const char *table, *lines;
    char **command;
} sources;

static covey_status add_resource(run_request *request, const char *flag_name, const char *value)
{
    SCOPED char *name = copy_string(flag_name + 2);
    for (char *dash; (dash = strchr(name, '-'));)
        *dash = '_';
    covey_status status = options_set(&request->checked, name, value);
    PACK(&request->options, STRING(name), STRING(value));
    return status;
}

static covey_status set_once(const char **place, const char *value)
{
    if (*place || !*value)
        return FAIL(COVEY_INVALID, *place ? "may be given only once" : "needs a value");
    *place = value;
    return COVEY_OK;
}

static covey_status take_flag(run_request *request, sources *from, metrics *rules, int which,
                              const char *value)
{
    bool *switches[] = {&request->prints_output, &request->as_json, &request->is_quiet,
                        &request->is_dry};
    if (which >= FIRST_RESOURCE)
        return add_resource(request, FLAGS[which].name, value);
    if (which >= PRINT) {
        *switches[which - PRINT] = true;
        return COVEY_OK;
    }
    if (which == METRIC) {
        PACK(&request->metric_rules, STRING(value));
        return metrics_add(rules, value);
    }
    if (which == GRID)
        return axes_add(&from->grid, value);
    return set_once(which == FOLDER  ? &request->folder
                    : which == TABLE ? &from->table
                                     : &from->lines,
                    value);
}

static void make_jobs(workload *w, const sources *from)
{
    if (from->lines && (from->command || from->table || from->grid.count))
        refuse("--file has its own commands, so it goes without --grid, --table and a command");
    if (!from->lines && !from->command)
        refuse(
            "there is nothing to run: give a command after --, or --file; see `covey run --help`");
    const char *path = from->lines ? from->lines : from->table;
    const char *name = path && equal(path, "-") ? "standard input" : path;
    SCOPED text content = {0};
    if ((path && read_input(&content, path)) ||
        (from->lines && workload_of_lines(w, text_string(&content))))
        refuse("%s: %s", name, covey_last_error());
    if (from->command)
        require(workload_of_command(w, from->command, &from->grid, path ? &content : NULL, name));
}

static void check_policy(options *o, const metrics *rules)
{
    if (o->policy.kind == COVEY_PBT)
        refuse("--policy pbt must reach a job's state, so it is for covey.map; commands have asha "
               "and early-stopping");
    require(options_finish(o));
    /* Without rules, the jobs are scripts that report by themselves. */
    bool is_known = !o->policy.kind || !rules->count;
    SCOPED text names = {0};
    for (int i = 0; i < rules->count; i++) {
        is_known |= equal(rules->items[i].name, o->ranked_metric);
        text_format(&names, "%s%s", i ? ", " : "", rules->items[i].name);
    }
    if (!is_known)
        refuse("the policy's metric is \"%s\", but --metric names only: %s", o->ranked_metric,
               text_string(&names));
}

void read_request(run_request *request, char **arguments)
{
    flag_reader r = {arguments, "run", HELP, FLAGS, .flag_count = LENGTH(FLAGS)};
    sources from = {0};
    static metrics rules;
    request->checked = DEFAULT_OPTIONS;
    int found;
    while ((found = next_flag(&r)) > OPERAND)
        if (take_flag(request, &from, &rules, found, r.value))
            refuse("%s %s", FLAGS[found].name, covey_last_error());
    if (found == OPERAND && equal(r.value, "-") && !r.is_past_flags && !from.lines && !*r.rest)
        from.lines = r.value;
    else if (found == OPERAND)
        from.command = r.rest - 1;
    for (char **word = r.rest; from.command && !r.is_past_flags && *word; word++)
        if (equal(*word, "--"))
            refuse("\"%s\" stands before --, but is no option; does a value need quotes?", r.value);
    if (request->as_json && request->prints_output)
        refuse("--json and --print both write to standard output; choose one");
    check_policy(&request->checked, &rules);
    make_jobs(&request->workload, &from);
    axes_free(&from.grid);
}
