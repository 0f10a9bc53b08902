#include "jobs/run/store.h"

#include "base/hash.h"
#include "jobs/common/clock.h"
#include "jobs/common/units.h"
#include "jobs/run/folder.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const uint64_t SEED_MASK = 0x7FFFFFFF;

/* The name on the first line of `lines` that `others` lacks, up to its newline; or NULL. */
static const char *first_difference(const char *lines, const char *others)
{
    for (size_t length; *lines; lines += length + (lines[length] == '\n')) {
        length = strcspn(lines, "\n");
        const char *name = memchr(lines, ' ', length);
        if (name && !memmem(others, strlen(others), lines, length))
            return name + 1;
    }
    return NULL;
}

static covey_status check_same_work(store *s, sqlite3_stmt *run, const char *kind,
                                    const char *function, int64_t seed)
{
    const char *earlier = column_string(run, 1);
    if (!equal(kind, column_string(run, 0)))
        return FAIL(COVEY_INVALID, "%.150s holds the finished jobs of %s; use another folder",
                    s->folder, equal(kind, "python") ? "`covey run`" : "covey.map");
    if (seed != UNKNOWN && seed != s->seed)
        return FAIL(COVEY_INVALID,
                    "the jobs in %.150s ran with seed %" PRId64 ", not %" PRId64
                    "; use another folder",
                    s->folder, s->seed, seed);
    if (equal(function, earlier))
        return COVEY_OK;
    const char *name = first_difference(function, earlier);
    name = name ? name : first_difference(earlier, function);
    name = name ? name : "its code";
    int length = (int)fmin((double)strcspn(name, "\n"), 80);
    if (equal(kind, "command")) {
        snprintf(s->change, sizeof s->change, "%.*s", length, name);
        return COVEY_OK;
    }
    return FAIL(COVEY_INVALID,
                "the function has changed since its jobs ran in %.130s: %.*s differs; use another "
                "folder, or delete this one to start again",
                s->folder, length, name);
}

/* A command's first part is its directory, which has no bearing on what its scores mean. */
static bool has_only_moved(const char *function, const char *earlier)
{
    return equal(function + strcspn(function, "\n"), earlier + strcspn(earlier, "\n"));
}

covey_status store_open(store *s, const char *folder, const char *kind, const char *function,
                        int64_t seed)
{
    database *d = &s->database;
    covey_status status = database_open(d, folder, true);
    if (status)
        return status;
    s->folder = folder;
    s->seed = (int64_t)(hash64((uint64_t)(calendar_time() * 1e9), (uint64_t)getpid()) & SEED_MASK);
    database_begin(d);
    sqlite3_stmt *run =
        database_query(d,
                       "SELECT kind, function, seed, (SELECT max(id) + 1 FROM jobs),"
                       " EXISTS (SELECT 1 FROM jobs WHERE state IN ('done', 'stopped'))"
                       " FROM run",
                       NULL, 0);
    bool has_changed = false;
    while (database_row(d, run)) {
        s->seed = sqlite3_column_int64(run, 2);
        has_changed =
            !equal(function, column_string(run, 1)) || (seed != UNKNOWN && seed != s->seed);
        s->next_id = sqlite3_column_int64(run, 3);
        if (sqlite3_column_int(run, 4)) {
            status = check_same_work(s, run, kind, function, seed);
            has_changed &= !has_only_moved(function, column_string(run, 1));
        }
    }
    if (status)
        return status;
    s->seed = seed == UNKNOWN ? s->seed : seed;
    /* No job may resume from other work, or be ranked against it. */
    if (has_changed)
        database_execute(d, "DELETE FROM steps; DELETE FROM lineage");
    database_execute(d, "DELETE FROM run;"
                        "UPDATE jobs SET position = NULL WHERE position IS NOT NULL;"
                        "UPDATE jobs SET state = 'interrupted' WHERE state = 'running'");
    EXECUTE(d, "INSERT INTO run (kind, function, seed) VALUES (?, ?, ?)", SQL_TEXT(kind),
            SQL_TEXT(function), SQL_INTEGER(s->seed));
    return *d->failure ? FAIL(COVEY_SYSTEM, "%s", d->failure) : COVEY_OK;
}

/* Every step can be undone, so no two ids share a seed. Saved runs rely on it as it is. */
int64_t store_job_seed(const store *s, int64_t id)
{
    uint64_t x = (uint64_t)id;
    for (uint64_t round = 0; round < 3; round++) {
        x = ((x + hash64((uint64_t)s->seed, round)) * 0x7feb352dU) & SEED_MASK;
        x ^= x >> 15;
    }
    return (int64_t)x;
}

static bool has_result(const store *s, int64_t id, int64_t bytes)
{
    text path = {0};
    struct stat file;
    bool is_whole = stat(folder_job_path(&path, s->folder, JOB_RESULT, id), &file) == 0 &&
                    file.st_size == bytes;
    text_free(&path);
    return is_whole;
}

stored_job store_match(store *s, const job_identity *who, int position)
{
    database *d = &s->database;
    database_begin(d);
    stored_job job = {.id = s->next_id};
    sqlite3_stmt *found = QUERY(d,
                                "SELECT id, attempts, state, result_bytes FROM jobs"
                                " WHERE key = ? AND position IS NULL ORDER BY id LIMIT 1",
                                SQL_BLOB(who->key));
    while (database_row(d, found)) {
        const char *state = column_string(found, 2);
        job = (stored_job){sqlite3_column_int64(found, 0), sqlite3_column_int(found, 1),
                           equal(state, "done")      ? "done"
                           : equal(state, "stopped") ? "stopped"
                                                     : NULL};
        if (job.ending && sqlite3_column_type(found, 3) != SQLITE_NULL &&
            !has_result(s, job.id, sqlite3_column_int64(found, 3)))
            job.ending = NULL;
    }
    s->next_id += job.id == s->next_id;
    EXECUTE(d,
            "INSERT INTO jobs (id, key, position, label, command, config, seed, state)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
            " SET position = ?3, seed = ?7, state = ?8,"
            " label = CASE ?8 WHEN 'queued' THEN ?4 ELSE label END,"
            " config = CASE ?8 WHEN 'queued' THEN ?6 ELSE config END",
            SQL_INTEGER(job.id), SQL_BLOB(who->key), SQL_INTEGER(position), SQL_TEXT(who->label),
            SQL_TEXT(who->command), SQL_TEXT(who->config), SQL_INTEGER(store_job_seed(s, job.id)),
            SQL_TEXT(job.ending ? job.ending : "queued"));
    return job;
}

void store_policy(store *s, const options *o)
{
    if (o->policy.kind)
        EXECUTE(&s->database, "UPDATE run SET policy = ?, metric = ?, maximizes = ?",
                SQL_TEXT(policy_name(o->policy.kind)), SQL_TEXT(o->ranked_metric),
                SQL_INTEGER(o->policy.maximizes));
}

void store_started(store *s, int64_t id, const char *node, const char *devices)
{
    database_begin(&s->database);
    EXECUTE(&s->database,
            "INSERT INTO earlier_attempts SELECT id, node, devices, started, ended, message"
            " FROM jobs WHERE id = ? AND started IS NOT NULL",
            SQL_INTEGER(id));
    EXECUTE(&s->database,
            "UPDATE jobs SET state = 'running', attempts = attempts + 1, node = nullif(?, ''),"
            " devices = ?, started = ?, ended = NULL, exit_code = NULL, signal = NULL,"
            " message = NULL, result_bytes = NULL, summary = NULL WHERE id = ?",
            SQL_TEXT(node), SQL_TEXT(devices), SQL_REAL(calendar_time()), SQL_INTEGER(id));
}

void store_ended(store *s, int64_t id, const job_end *end)
{
    database_begin(&s->database);
    EXECUTE(&s->database,
            "UPDATE jobs SET state = ?, message = nullif(?, ''), exit_code = nullif(?, -1),"
            " signal = nullif(?, 0), result_bytes = nullif(?, -1), summary = nullif(?, ''),"
            " ended = CASE state WHEN 'running' THEN ? ELSE ended END WHERE id = ?",
            SQL_TEXT(end->state), SQL_TEXT(end->message), SQL_INTEGER(end->exit_code),
            SQL_INTEGER(end->signal), SQL_INTEGER(end->result_bytes), SQL_TEXT(end->summary),
            SQL_REAL(calendar_time()), SQL_INTEGER(id));
}

void store_waiting(store *s, const char *reason)
{
    database_begin(&s->database);
    EXECUTE(&s->database, "UPDATE run SET waiting = nullif(?, '')", SQL_TEXT(reason));
}

void store_report(store *s, int64_t id, int64_t number, const char *step, field metrics)
{
    database_begin(&s->database);
    while (metrics.length) {
        const char *name = take_string(&metrics), *value = take_string(&metrics);
        EXECUTE(&s->database, "INSERT INTO reports VALUES (?, ?, nullif(?, ''), ?, ?)",
                SQL_INTEGER(id), SQL_INTEGER(number), SQL_TEXT(step), SQL_TEXT(name),
                SQL_TEXT(value));
    }
}

void store_read_reports(text *reports, store *s, int64_t id)
{
    sqlite3_stmt *row =
        QUERY(&s->database,
              "SELECT number, step, name, value FROM reports WHERE job = ? ORDER BY number, rowid",
              SQL_INTEGER(id));
    text metrics = {0};
    for (bool has_row = database_row(&s->database, row); has_row; text_cut(&metrics, 0)) {
        int64_t number = sqlite3_column_int64(row, 0);
        PACK(reports, STRING(column_string(row, 1)));
        for (; has_row && sqlite3_column_int64(row, 0) == number;
             has_row = database_row(&s->database, row))
            PACK(&metrics, STRING(column_string(row, 2)), STRING(column_string(row, 3)));
        PACK(reports, BYTES(field_of(&metrics)));
    }
    text_free(&metrics);
}
