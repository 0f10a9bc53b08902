/* A study of the latest call in a run's folder. */
#include "cli/report/study.h"
#include "jobs/common/clock.h"
#include "jobs/common/json.h"

#include <math.h>
#include <stdlib.h>

/* The columns of the query of jobs. Those from NODE are also the columns of earlier attempts. */
enum { NODE, DEVICES, STARTED, ENDED, ID, STATE, LABEL, MESSAGE, CONFIG, SUMMARY };

static bool is_null(sqlite3_stmt *row, int index)
{
    return sqlite3_column_type(row, index) == SQLITE_NULL;
}

/* The end of an attempt that died with its run was never recorded. */
static void add_attempt(entrant *e, sqlite3_stmt *row, const char *state)
{
    double started = sqlite3_column_double(row, STARTED);
    double ended = equal(state, "running") ? calendar_time()
                   : is_null(row, ENDED)   ? (double)NAN
                                           : sqlite3_column_double(row, ENDED);
    LIST_ADD(e->attempts, (attempt){copy_string(column_string(row, NODE)),
                                    copy_string(column_string(row, DEVICES)), state, started,
                                    ended < started ? started : ended});
}

static void read_attempts(entrant *e, record *r, sqlite3_stmt *job)
{
    sqlite3_stmt *row = QUERY(
        &r->database,
        "SELECT node, devices, started, ended FROM temp.attempts WHERE job = ? ORDER BY rowid",
        SQL_INTEGER(e->id));
    while (database_row(&r->database, row))
        add_attempt(e, row, "repeated");
    if (is_null(job, STARTED))
        return;
    bool is_queued = equal(e->state, "queued");
    add_attempt(e, job, is_queued ? "repeated" : e->state);
    const attempt *last = &e->attempts.items[e->attempts.count - 1];
    if (!is_queued && !isnan(last->ended))
        e->seconds = last->ended - last->started;
}

/* A run may hold millions of values, so only the last of each metric is decoded. */
static void read_reports(study *s, entrant *e, record *r)
{
    sqlite3_stmt *row =
        QUERY(&r->database,
              "SELECT number, step, name, value FROM reports WHERE job = ? ORDER BY number, rowid",
              SQL_INTEGER(e->id));
    while (database_row(&r->database, row)) {
        cell *c = study_cell(s, e, METRIC, column_string(row, 2));
        if (!c)
            continue;
        const char *json = column_string(row, 3);
        bool is_number;
        double value = json_single_number(json, &is_number);
        double step = is_null(row, 1) ? c->curve.count + 1 : sqlite3_column_double(row, 1);
        if (is_number)
            LIST_ADD(c->curve, (point){sqlite3_column_int64(row, 0), step, value});
        free(c->written);
        size_t brackets = is_number ? strspn(json, "[") : 0;
        c->written =
            copy_bytes(json + brackets, is_number ? strcspn(json, "]") - brackets : strlen(json));
    }
    for (int i = 0; i < e->cells.count; i++) {
        cell *c = &e->cells.items[i];
        char *json = c->written;
        c->written = NULL;
        if (json)
            cell_set_json(c, s, json, strlen(json));
        free(json);
    }
}

static void read_result(study *s, entrant *e, const char *summary)
{
    static const char SINGLE[] = "{\"result\": ";
    bool is_single =
        starts_with(summary, SINGLE) && *json_value_end(summary + strlen(SINGLE)) == '}';
    study_add_object(s, e, METRIC, is_single ? "" : "result.", summary);
}

static void read_jobs(study *s, record *r)
{
    sqlite3_stmt *job =
        database_query(&r->database,
                       "SELECT node, devices, started, ended, id, state, label, message,"
                       " coalesce(latest_config, config), summary"
                       " FROM jobs WHERE position IS NOT NULL ORDER BY position",
                       NULL, 0);
    while (database_row(&r->database, job)) {
        entrant *e = study_add_entrant(s, sqlite3_column_int64(job, ID),
                                       record_state(r, column_string(job, STATE)),
                                       column_string(job, LABEL), column_string(job, MESSAGE));
        read_attempts(e, r, job);
        read_reports(s, e, r);
        read_result(s, e, column_string(job, SUMMARY));
        study_add_object(s, e, SETTING, "", column_string(job, CONFIG));
    }
}

static void read_policy(study *s, database *d)
{
    sqlite3_stmt *row = database_query(d, "SELECT policy, metric, maximizes FROM run", NULL, 0);
    while (database_row(d, row))
        study_set_policy(s, column_string(row, 0), column_string(row, 1),
                         sqlite3_column_int(row, 2));
    row =
        database_query(d,
                       "SELECT job, step, donor, donor_step, lineage.config FROM lineage JOIN jobs"
                       " ON id = job WHERE position IS NOT NULL ORDER BY lineage.rowid",
                       NULL, 0);
    while (database_row(d, row))
        study_add_takeover(s,
                           (takeover){sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1),
                                      sqlite3_column_int64(row, 2), sqlite3_column_int64(row, 3),
                                      NULL},
                           column_string(row, 4));
}

covey_status study_of_run(study *s, const char *folder)
{
    covey_status status = study_begin(s, "job", "step");
    if (status)
        return status;
    record r;
    status = record_open(&r, folder);
    s->folder = folder;
    s->is_live = r.is_live;
    if (!status) {
        /* One transaction, so that a run in progress is seen at one moment. */
        database_execute(&r.database,
                         "PRAGMA temp_store = MEMORY; BEGIN;"
                         "CREATE TEMP TABLE attempts AS SELECT * FROM earlier_attempts;"
                         "CREATE INDEX temp.attempts_by_job ON attempts (job)");
        read_jobs(s, &r);
        read_policy(s, &r.database);
        database_execute(&r.database, "ROLLBACK");
        if (*r.database.failure)
            status = FAIL(COVEY_SYSTEM, "%s", r.database.failure);
    }
    database_close(&r.database);
    return status;
}
