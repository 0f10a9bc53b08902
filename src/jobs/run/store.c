#include "jobs/run/store.h"

#include "base/hash.h"
#include "jobs/run/folder.h"
#include "support/clock.h"
#include "support/digest.h"
#include "support/units.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

static const uint64_t SEED_MASK = 0x7FFFFFFF;
static const char FORGET_STEPS[] = "DELETE FROM steps; DELETE FROM lineage";

static covey_status check_same_run(const store *s, const char *earlier_kind, int64_t seed)
{
    if (!equal(s->kind, earlier_kind))
        return FAIL(COVEY_INVALID, "%.150s holds the finished jobs of %s; use another folder",
                    s->folder, equal(s->kind, "python") ? "`covey run`" : "covey.map");
    if (seed != UNKNOWN && seed != s->seed)
        return FAIL(COVEY_INVALID,
                    "the jobs in %.150s ran with seed %" PRId64 ", not %" PRId64
                    "; use another folder",
                    s->folder, s->seed, seed);
    return COVEY_OK;
}

covey_status store_open(store *s, const char *folder, const char *kind, int64_t seed)
{
    database *d = &s->database;
    TRY(database_open(d, folder, true));
    s->folder = folder;
    s->kind = kind;
    s->seed = (int64_t)(hash64((uint64_t)(calendar_time() * 1e9), (uint64_t)getpid()) & SEED_MASK);
    s->has_relative_paths = true;
    covey_status status = COVEY_OK;
    bool is_reseeded = false;
    database_begin(d);
    FOR_ROWS(run, d,
             "SELECT kind, function, seed, (SELECT max(id) + 1 FROM jobs),"
             " EXISTS (SELECT 1 FROM jobs WHERE state IN ('done', 'stopped')),"
             " relative_paths FROM run") {
        text_add_string(&s->earlier_work, column_string(run, 1));
        s->seed = sqlite3_column_int64(run, 2);
        s->next_id = sqlite3_column_int64(run, 3);
        s->has_finished = sqlite3_column_int(run, 4);
        s->has_relative_paths = sqlite3_column_int(run, 5);
        is_reseeded = seed != UNKNOWN && seed != s->seed;
        if (s->has_finished)
            status = check_same_run(s, column_string(run, 0), seed);
    }
    TRY(status);
    s->seed = seed == UNKNOWN ? s->seed : seed;
    if (is_reseeded)
        database_execute(d, FORGET_STEPS);
    return database_status(d);
}

void store_begin(store *s, const char *work, const options *o, int first_position,
                 bool forgets_steps)
{
    database *d = &s->database;
    if (forgets_steps)
        database_execute(d, FORGET_STEPS);
    database_execute(d, "DELETE FROM run;"
                        "UPDATE jobs SET state = 'interrupted' WHERE state = 'running'");
    EXECUTE(d, "UPDATE jobs SET position = NULL WHERE position >= ?", SQL_INTEGER(first_position));
    EXECUTE(d, "INSERT INTO run (kind, function, seed, relative_paths) VALUES (?, ?, ?, ?)",
            SQL_TEXT(s->kind), SQL_TEXT(work), SQL_INTEGER(s->seed),
            SQL_INTEGER(s->has_relative_paths));
    if (o->policy.kind)
        EXECUTE(d, "UPDATE run SET policy = ?, metric = ?, maximizes = ?",
                SQL_TEXT(policy_name(o->policy.kind)), SQL_TEXT(o->ranked_metric),
                SQL_INTEGER(o->policy.maximizes));
}

bool store_has_finished_from(store *s, int input)
{
    return QUERY_NUMBER(&s->database,
                        "SELECT 1 FROM jobs LEFT JOIN job_inputs ON job = id"
                        " WHERE state IN ('done', 'stopped')"
                        " AND ? BETWEEN coalesce(first, 0) AND coalesce(last, 0) LIMIT 1",
                        SQL_INTEGER(input));
}

bool store_has_state(store *s, int64_t id)
{
    return QUERY_NUMBER(&s->database,
                        "SELECT 1 FROM steps WHERE job = ? AND state IS NOT NULL LIMIT 1",
                        SQL_INTEGER(id));
}

/* Every step is invertible, so no two ids share a seed. Saved runs rely on it as it is. */
int64_t store_job_seed(const store *s, int64_t id)
{
    uint64_t x = (uint64_t)id;
    for (uint64_t round = 0; round < 3; round++) {
        x = ((x + hash64((uint64_t)s->seed, round)) * 0x7feb352dU) & SEED_MASK;
        x ^= x >> 15;
    }
    return (int64_t)x;
}

/* False unless the file has that size. */
static bool digest_result(uint64_t *digest, const store *s, int64_t id, int64_t bytes)
{
    SCOPED_FD int fd =
        open(folder_job_path(s->folder, JOB_RESULT, id).string, O_RDONLY | O_CLOEXEC);
    struct stat file;
    return fd >= 0 && !fstat(fd, &file) && file.st_size == bytes && digest_file(digest, fd, bytes);
}

/* The columns are result_bytes and result_digest. Before format 4 there was only the first. */
static bool is_result_intact(const store *s, int64_t id, sqlite3_stmt *row, int column)
{
    uint64_t digest;
    return column_is_null(row, column) ||
           (digest_result(&digest, s, id, sqlite3_column_int64(row, column)) &&
            (column_is_null(row, column + 1) ||
             (int64_t)digest == sqlite3_column_int64(row, column + 1)));
}

void store_seal_result(store *s, int64_t id, int64_t bytes)
{
    uint64_t digest;
    if (bytes != UNKNOWN && digest_result(&digest, s, id, bytes))
        EXECUTE(&s->database, "UPDATE jobs SET result_digest = ? WHERE id = ?", SQL_INTEGER(digest),
                SQL_INTEGER(id));
}

stored_job store_find(store *s, field key)
{
    database *d = &s->database;
    database_begin(d);
    stored_job job = {.id = s->next_id};
    FOR_ROWS(found, d,
             "SELECT id, attempts, state, result_bytes, result_digest FROM jobs"
             " WHERE key = ? AND position IS NULL ORDER BY id LIMIT 1",
             SQL_BLOB(key)) {
        const char *state = column_string(found, 2);
        job = (stored_job){sqlite3_column_int64(found, 0), sqlite3_column_int(found, 1),
                           equal(state, "done")      ? "done"
                           : equal(state, "stopped") ? "stopped"
                                                     : NULL,
                           false};
        job.is_damaged = job.ending && !is_result_intact(s, job.id, found, 3);
        job.ending = job.is_damaged ? NULL : job.ending;
    }
    s->next_id += job.id == s->next_id;
    return job;
}

void store_place(store *s, stored_job job, const job_identity *who, int position)
{
    EXECUTE(&s->database,
            "INSERT INTO jobs (id, key, position, label, command, config, seed, state)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
            " SET position = ?3, seed = ?7, state = ?8,"
            " label = CASE ?8 WHEN 'queued' THEN ?4 ELSE label END,"
            " config = CASE ?8 WHEN 'queued' THEN ?6 ELSE config END",
            SQL_INTEGER(job.id), SQL_BLOB(who->key), SQL_INTEGER(position), SQL_TEXT(who->label),
            SQL_TEXT(who->command), SQL_TEXT(who->config), SQL_INTEGER(store_job_seed(s, job.id)),
            SQL_TEXT(job.ending ? job.ending : "queued"));
}

void store_started(store *s, int64_t id, const char *node, const char *devices, bool is_new)
{
    EXECUTE(&s->database,
            "INSERT INTO earlier_attempts SELECT id, node, devices, started, ended, message"
            " FROM jobs WHERE id = ? AND started IS NOT NULL",
            SQL_INTEGER(id));
    EXECUTE(
        &s->database,
        "UPDATE jobs SET state = 'running', attempts = attempts + ?, node = nullif(?, ''),"
        " devices = ?, started = ?, ended = NULL, exit_code = NULL, signal = NULL,"
        " message = NULL, result_bytes = NULL, result_digest = NULL, summary = NULL WHERE id = ?",
        SQL_INTEGER(is_new), SQL_TEXT(node), SQL_TEXT(devices), SQL_REAL(calendar_time()),
        SQL_INTEGER(id));
}

void store_ended(store *s, int64_t id, const job_end *end)
{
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
    EXECUTE(&s->database, "UPDATE run SET waiting = nullif(?, '')", SQL_TEXT(reason));
}

void store_report(store *s, int64_t id, int64_t number, const char *step, field metrics)
{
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
    SCOPED text metrics = {0};
    for (bool has_row = database_row(&s->database, row); has_row; text_cut(&metrics, 0)) {
        int64_t number = sqlite3_column_int64(row, 0);
        PACK(reports, STRING(column_string(row, 1)));
        for (; has_row && sqlite3_column_int64(row, 0) == number;
             has_row = database_row(&s->database, row))
            PACK(&metrics, STRING(column_string(row, 2)), STRING(column_string(row, 3)));
        PACK(reports, BYTES(field_of(&metrics)));
    }
}
