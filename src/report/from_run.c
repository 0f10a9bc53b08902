/* A study of the latest call in a run's folder. */
#include "report/study.h"
#include "support/clock.h"

#include <math.h>

/* The columns of the query of jobs. Those before ID are also those of earlier attempts. */
enum { NODE, DEVICES, STARTED, ENDED, MESSAGE, ID, STATE, LABEL, CONFIG, SUMMARY, GIVEN };

/* The end of an attempt that died with its run was never recorded. */
static void add_attempt(member *m, sqlite3_stmt *row, const char *state)
{
    double started = sqlite3_column_double(row, STARTED);
    double ended = equal(state, "running")      ? calendar_time()
                   : column_is_null(row, ENDED) ? (double)NAN
                                                : sqlite3_column_double(row, ENDED);
    LIST_ADD(m->attempts, (attempt){copy_string(column_string(row, NODE)),
                                    copy_string(column_string(row, DEVICES)), state, started,
                                    ended < started ? started : ended});
}

static const char *state_of_earlier(sqlite3_stmt *row)
{
    return equal(column_string(row, MESSAGE), "paused") ? "paused" : "repeated";
}

static void read_attempts(member *m, record *r, sqlite3_stmt *job)
{
    FOR_ROWS(row, &r->database,
             "SELECT node, devices, started, ended, message FROM temp.attempts WHERE job = ?"
             " ORDER BY rowid",
             SQL_INTEGER(m->id))
        add_attempt(m, row, state_of_earlier(row));
    if (column_is_null(job, STARTED))
        return;
    bool is_queued = equal(m->state, "queued");
    add_attempt(m, job, is_queued ? state_of_earlier(job) : m->state);
    const attempt *last = &m->attempts.items[m->attempts.count - 1];
    if (equal(last->state, "repeated") || isnan(last->ended))
        return;
    m->seconds = last->ended - last->started;
    /* A pause does not end an attempt. */
    for (const attempt *a = last; a > m->attempts.items && equal(a[-1].state, "paused"); a--)
        m->seconds += a[-1].ended - a[-1].started;
}

static void read_reports(study *s, member *m, record *r)
{
    FOR_ROWS(row, &r->database,
             "SELECT number, step, name, value FROM reports WHERE job = ? ORDER BY number, rowid",
             SQL_INTEGER(m->id))
        study_add_report(s, m, sqlite3_column_int64(row, 0),
                         column_is_null(row, 1) ? (double)NAN : sqlite3_column_double(row, 1),
                         column_string(row, 2), column_string(row, 3));
    member_end_reports(m);
}

static void read_jobs(study *s, record *r)
{
    FOR_ROWS(job, &r->database,
             "SELECT node, devices, started, ended, message, id, state, label,"
             " coalesce(latest_config, config), summary, config"
             " FROM jobs WHERE position IS NOT NULL ORDER BY position") {
        member *m = study_add_member(s, sqlite3_column_int64(job, ID),
                                     record_state(r, column_string(job, STATE)),
                                     column_string(job, LABEL), column_string(job, MESSAGE));
        read_attempts(m, r, job);
        read_reports(s, m, r);
        study_add_result(s, m, column_string(job, SUMMARY));
        study_add_settings(s, m, column_string(job, CONFIG));
        if (!equal(column_string(job, GIVEN), column_string(job, CONFIG)))
            study_add_given_settings(s, m, column_string(job, GIVEN));
    }
}

static void read_policy(study *s, database *d)
{
    FOR_ROWS(row, d, "SELECT policy, metric, maximizes FROM run")
        study_set_policy(s, column_string(row, 0), column_string(row, 1),
                         sqlite3_column_int(row, 2));
    FOR_ROWS(row, d,
             "SELECT job, step, donor, donor_step, lineage.config FROM lineage JOIN jobs"
             " ON id = job WHERE position IS NOT NULL ORDER BY lineage.rowid")
        study_add_copy(s,
                       (state_copy){sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1),
                                    sqlite3_column_int64(row, 2), sqlite3_column_int64(row, 3),
                                    NULL},
                       column_string(row, 4));
}

covey_status study_of_run(study *s, const char *folder)
{
    study_begin(s, "job", "step");
    SCOPED_WITH(record_close) record r = {0};
    TRY(record_open(&r, folder));
    s->folder = folder;
    s->is_live = r.is_live;
    /* One transaction, so that a run in progress is seen at one moment. */
    database_execute(&r.database, "PRAGMA temp_store = MEMORY; BEGIN;"
                                  "CREATE TEMP TABLE attempts AS SELECT * FROM earlier_attempts;"
                                  "CREATE INDEX temp.attempts_by_job ON attempts (job)");
    read_jobs(s, &r);
    read_policy(s, &r.database);
    database_execute(&r.database, "ROLLBACK");
    return database_status(&r.database);
}
