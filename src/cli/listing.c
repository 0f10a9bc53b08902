#include "cli/listing.h"

#include "cli/input/table.h"
#include "jobs/common/clock.h"
#include "jobs/common/json.h"
#include "jobs/common/units.h"
#include "jobs/run/folder.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { METRIC_COLUMN_LIMIT = 8 };

void sheet_add_heading(sheet *s, const strings *metric_names)
{
    static const char *const headings[] = {"JOB", "STATE", "NODE", "GPU", "TIME"};
    for (int i = 0; i < LENGTH(headings); i++)
        sheet_add(s, "%s", headings[i]);
    for (int i = 0; i < metric_names->count; i++)
        sheet_add(s, "%s", metric_names->items[i]);
    sheet_add(s, "WHAT");
    s->columns = s->cells.count;
}

void add_metric_value(text *to, const char *json)
{
    char *end;
    double number = strtod(json, &end);
    if (*end || !strpbrk(json, ".eE"))
        text_format(to, "%.40s", json);
    else
        text_format(to, "%.6g", number);
}

void sheet_add_job(sheet *s, const strings *metric_names, const job_row *row)
{
    sheet_add(s, "%" PRId64, row->id);
    sheet_add(s, "%s", row->state);
    sheet_add(s, "%s", row->node);
    sheet_add(s, "%s", row->devices);
    sheet_add(s, "%s", row->seconds < 0 ? "" : duration_words(row->seconds).string);
    text value = {0};
    for (int i = 0; i < metric_names->count; i++, text_cut(&value, 0)) {
        const char *name = metric_names->items[i],
                   *json = row_value(row->metrics, name, strlen(name));
        add_metric_value(&value, json ? json : "");
        sheet_add(s, "%s", text_string(&value));
    }
    text_free(&value);
    bool has_news = *row->message && !equal(row->message, row->state);
    sheet_add(s, "%s%s%s", row->label, has_news ? ": " : "", has_news ? row->message : "");
}

static const char *const STATES[] = {"done",   "stopped",   "running",    "queued",
                                     "failed", "cancelled", "interrupted"};

void tally_add(tally *t, const char *state, int count)
{
    int *counts[] = {&t->done,   &t->stopped,   &t->running,    &t->queued,
                     &t->failed, &t->cancelled, &t->interrupted};
    for (int i = 0; i < LENGTH(STATES); i++)
        *counts[i] += equal(state, STATES[i]) ? count : 0;
}

void add_tally(text *to, const tally *t)
{
    const int counts[] = {t->done,   t->stopped,   t->running,    t->queued,
                          t->failed, t->cancelled, t->interrupted};
    for (int i = 0; i < LENGTH(STATES); i++)
        if (counts[i] || i == 0)
            text_format(to, "%s%d %s", i ? ", " : "", counts[i], STATES[i]);
}

covey_status record_open(record *r, const char *folder)
{
    writer unused;
    *r = (record){.folder = folder, .is_live = folder_writer(&unused, folder)};
    return database_open(&r->database, folder, false);
}

const char *record_state(const record *r, const char *recorded)
{
    return !r->is_live && equal(recorded, "running") ? "interrupted" : recorded;
}

tally record_tally(record *r)
{
    tally t = {0};
    sqlite3_stmt *row = database_query(
        &r->database, "SELECT state, count(*) FROM jobs WHERE position IS NOT NULL GROUP BY state",
        NULL, 0);
    while (database_row(&r->database, row))
        tally_add(&t, record_state(r, column_string(row, 0)), sqlite3_column_int(row, 1));
    return t;
}

void record_add_waiting(text *to, record *r)
{
    sqlite3_stmt *row = database_query(&r->database, "SELECT waiting FROM run", NULL, 0);
    while (database_row(&r->database, row))
        text_add_string(to, r->is_live ? column_string(row, 0) : "");
}

static void read_last_metrics(text *metrics, record *r, int64_t id)
{
    sqlite3_stmt *row = QUERY(
        &r->database, "SELECT name, value, max(rowid) FROM reports WHERE job = ? GROUP BY name",
        SQL_INTEGER(id));
    for (text_cut(metrics, 0); database_row(&r->database, row);)
        PACK(metrics, STRING(column_string(row, 0)), STRING(column_string(row, 1)));
}

static strings read_metric_names(record *r)
{
    strings names = {0};
    sqlite3_stmt *row =
        QUERY(&r->database, "SELECT name FROM reports GROUP BY name ORDER BY min(rowid) LIMIT ?",
              SQL_INTEGER(METRIC_COLUMN_LIMIT));
    while (database_row(&r->database, row))
        LIST_ADD(names, copy_string(column_string(row, 0)));
    return names;
}

/* The columns of the query below. */
enum {
    ID,
    POSITION,
    SEED,
    ATTEMPTS,
    EXIT_CODE,
    SIGNAL,
    STATE,
    DEVICES,
    LABEL,
    MESSAGE,
    COMMAND,
    CONFIG,
    STARTED,
    ENDED,
    NODE
};

static double seconds_of(const char *state, sqlite3_stmt *job)
{
    bool is_running = equal(state, "running");
    if (equal(state, "queued") || (!is_running && sqlite3_column_type(job, ENDED) == SQLITE_NULL))
        return UNKNOWN;
    double end = is_running ? calendar_time() : sqlite3_column_double(job, ENDED);
    return fmax(end - sqlite3_column_double(job, STARTED), 0);
}

static void add_json_job(text *to, const record *r, sqlite3_stmt *job, const job_row *row)
{
    static const char *const numbers[] = {"job",      "index",     "seed",
                                          "attempts", "exit_code", "signal"};
    text_add_char(to, '{');
    for (int i = 0; i < LENGTH(numbers); i++) {
        json_key(to, numbers[i]);
        text_add_string(to, *column_string(job, i) ? column_string(job, i) : "null");
    }
    json_member(to, "state", row->state);
    json_member(to, "message", row->message);
    json_member(to, "node", row->node);
    json_member(to, "command", column_string(job, COMMAND));
    text_format(to, ", \"config\": %s, \"gpus\": [%s], \"seconds\": ", column_string(job, CONFIG),
                row->devices);
    if (row->seconds < 0)
        text_add_string(to, "null");
    else
        text_format(to, "%.3f", row->seconds);
    text_add_string(to, ", \"metrics\": {");
    for (field metrics = row->metrics; metrics.length;) {
        json_key(to, take_string(&metrics));
        json_strict(to, take_string(&metrics));
    }
    text_add_char(to, '}');
    text path = {0};
    json_member(to, "dir", folder_job_path(&path, r->folder, JOB_FOLDER, row->id));
    json_member(to, "log", folder_job_path(&path, r->folder, JOB_LOG, row->id));
    text_add_char(to, '}');
    text_free(&path);
}

covey_status print_jobs(record *r, bool as_json)
{
    text out = {0}, metrics = {0};
    strings names = as_json ? (strings){0} : read_metric_names(r);
    sheet s = {0};
    sheet_add_heading(&s, &names);
    sqlite3_stmt *job = database_query(
        &r->database,
        "SELECT id, position, seed, attempts, exit_code, signal, state, devices, label, message,"
        " command, config, started, ended, node FROM jobs WHERE position IS NOT NULL ORDER BY "
        "position",
        NULL, 0);
    while (database_row(&r->database, job)) {
        int64_t id = sqlite3_column_int64(job, ID);
        const char *state = record_state(r, column_string(job, STATE));
        read_last_metrics(&metrics, r, id);
        job_row row = {id,
                       state,
                       column_string(job, DEVICES),
                       column_string(job, LABEL),
                       column_string(job, MESSAGE),
                       seconds_of(state, job),
                       field_of(&metrics),
                       column_string(job, NODE)};
        if (as_json) {
            text_add_string(&out, out.length ? ",\n" : "\n");
            add_json_job(&out, r, job, &row);
        } else {
            sheet_add_job(&s, &names, &row);
        }
    }
    if (as_json)
        strings_free(&s.cells);
    else
        sheet_finish(&out, &s, terminal_size(STDOUT_FILENO).columns);
    const char *failure = r->database.failure;
    if (!*failure)
        printf(as_json ? "[%s\n]\n" : "%s", text_string(&out));
    strings_free(&names);
    text_free(&out);
    text_free(&metrics);
    return *failure ? FAIL(COVEY_SYSTEM, "%s", failure) : COVEY_OK;
}
