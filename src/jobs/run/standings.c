#include "jobs/run/standings.h"

#include <math.h>

void store_step(store *s, int64_t id, const stored_step *step)
{
    database_begin(&s->database);
    EXECUTE(&s->database, "INSERT INTO steps VALUES (?, ?, ?, ?, nullif(?, 0))", SQL_INTEGER(id),
            SQL_INTEGER(step->step), SQL_INTEGER(step->report), SQL_REAL(step->score),
            SQL_INTEGER(step->state));
}

void store_read_steps(stored_steps *steps, store *s, int64_t id)
{
    sqlite3_stmt *row = QUERY(&s->database,
                              "SELECT step, report, score, steps.state, age, lineage.state"
                              " FROM steps LEFT JOIN lineage USING (job, step)"
                              " WHERE job = ? ORDER BY step",
                              SQL_INTEGER(id));
    while (database_row(&s->database, row)) {
        bool is_number = sqlite3_column_type(row, 2) != SQLITE_NULL;
        LIST_ADD(*steps, (stored_step){sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1),
                                       is_number ? sqlite3_column_double(row, 2) : NAN,
                                       sqlite3_column_int64(row, 3), sqlite3_column_int64(row, 4),
                                       sqlite3_column_int64(row, 5)});
    }
}

void store_copy(store *s, int64_t id, const stored_step *step, int64_t donor, int64_t donor_step,
                const char *values)
{
    database_begin(&s->database);
    EXECUTE(&s->database, "INSERT INTO lineage VALUES (?, ?, ?, ?, ?, ?, ?)", SQL_INTEGER(id),
            SQL_INTEGER(step->step), SQL_INTEGER(donor), SQL_INTEGER(donor_step),
            SQL_INTEGER(step->copied_age), SQL_INTEGER(step->copied_state), SQL_TEXT(values));
}

void store_read_lineage(text *copies, store *s)
{
    sqlite3_stmt *row = database_query(
        &s->database,
        "SELECT taker.position, step, coalesce(giver.position, -1), donor_step, lineage.config"
        " FROM lineage JOIN jobs AS taker ON taker.id = job JOIN jobs AS giver ON giver.id = donor"
        " WHERE taker.position IS NOT NULL ORDER BY lineage.rowid",
        NULL, 0);
    while (database_row(&s->database, row))
        pack_message(copies,
                     WIRE_VALUES(STRING(column_string(row, 0)), STRING(column_string(row, 1)),
                                 STRING(column_string(row, 2)), STRING(column_string(row, 3)),
                                 STRING(column_string(row, 4))));
}

void store_config(store *s, int64_t id, const char *config)
{
    database_begin(&s->database);
    EXECUTE(&s->database, "UPDATE jobs SET latest_config = nullif(?, '') WHERE id = ?",
            SQL_TEXT(config), SQL_INTEGER(id));
}

static void pack_last_report(text *to, store *s, int64_t id)
{
    sqlite3_stmt *row = QUERY(&s->database,
                              "SELECT number, step, name, value FROM reports WHERE job = ?1 AND"
                              " number = (SELECT max(number) FROM reports WHERE job = ?1)",
                              SQL_INTEGER(id));
    text metrics = {0};
    while (database_row(&s->database, row)) {
        if (!metrics.length)
            PACK(to, STRING(column_string(row, 0)), STRING(column_string(row, 1)));
        PACK(&metrics, STRING(column_string(row, 2)), STRING(column_string(row, 3)));
    }
    if (!metrics.length)
        PACK(to, NUMBER(-1), STRING(""));
    PACK(to, BYTES(field_of(&metrics)));
    text_free(&metrics);
}

void store_read_board(text *rows, store *s)
{
    sqlite3_stmt *job = database_query(&s->database,
                                       "SELECT id, state, coalesce(latest_config, config) FROM jobs"
                                       " WHERE position IS NOT NULL ORDER BY position",
                                       NULL, 0);
    text row = {0};
    for (; database_row(&s->database, job); text_cut(&row, 0)) {
        PACK(&row, STRING(column_string(job, 1)), STRING(column_string(job, 2)));
        pack_last_report(&row, s, sqlite3_column_int64(job, 0));
        PACK(rows, BYTES(field_of(&row)));
    }
    text_free(&row);
}

void store_rewind(store *s, int64_t id, int64_t steps, int64_t reports)
{
    database *d = &s->database;
    database_begin(d);
    EXECUTE(d, "DELETE FROM reports WHERE job = ? AND number >= ?", SQL_INTEGER(id),
            SQL_INTEGER(reports));
    EXECUTE(d, "DELETE FROM steps WHERE job = ? AND step > ?", SQL_INTEGER(id), SQL_INTEGER(steps));
    EXECUTE(d, "DELETE FROM lineage WHERE job = ? AND step > ?", SQL_INTEGER(id),
            SQL_INTEGER(steps));
    store_config(s, id, "");
}
