#include "cli/cli.h"
#include "cli/listing.h"
#include "jobs/common/units.h"
#include "jobs/run/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char HELP[] =
    "Usage: covey logs [--follow] DIR [JOB]...\n"
    "Print what these jobs wrote, or all the run's jobs. JOB is a number from `covey ps DIR`.\n"
    "\n"
    "  -f, --follow  go on printing until the job has ended\n";

enum { FOLLOW_MILLISECONDS = 200 };

typedef LIST(int64_t) job_ids;

bool print_log(const char *folder, int64_t id, int64_t *offset)
{
    text path = {0};
    int log = open(folder_job_path(&path, folder, JOB_LOG, id), O_RDONLY | O_CLOEXEC);
    text_free(&path);
    if (log < 0)
        return errno == ENOENT; /* a job that writes nothing has no log */
    char block[1 << 16];
    ssize_t length;
    for (; (length = pread(log, block, sizeof block, *offset)) > 0; *offset += length)
        fwrite(block, 1, (size_t)length, stdout);
    close(log);
    fflush(stdout);
    return length == 0;
}

/* Sets `label`, and gives whether the job may still write. */
static bool look_up(text *label, record *r, int64_t id)
{
    writer unused;
    bool is_found = false, is_active = false, is_live = folder_writer(&unused, r->folder);
    sqlite3_stmt *row = QUERY(&r->database,
                              "SELECT label, state IN ('queued', 'running') AND position IS NOT "
                              "NULL FROM jobs WHERE id = ?",
                              SQL_INTEGER(id));
    for (text_cut(label, 0); database_row(&r->database, row); is_found = true) {
        add_printable(label, column_string(row, 0), strlen(column_string(row, 0)));
        is_active = is_live && sqlite3_column_int(row, 1);
    }
    if (*r->database.failure)
        refuse("%s", r->database.failure);
    if (!is_found)
        refuse("%s has no job %" PRId64 "; `covey ps` lists its jobs", r->folder, id);
    return is_active;
}

static void show(record *r, int64_t id, bool follows, bool has_heading)
{
    text label = {0};
    bool is_active = look_up(&label, r, id);
    if (has_heading)
        printf("==> job %" PRId64 ": %s <==\n", id, text_string(&label));
    for (int64_t offset = 0;; is_active = look_up(&label, r, id)) {
        if (!print_log(r->folder, id, &offset))
            refuse("cannot read the log of job %" PRId64 ": %s", id, strerror(errno));
        if (!follows || !is_active)
            break;
        poll(NULL, 0, FOLLOW_MILLISECONDS);
        if (!r->database.is_copy)
            continue;
        database_close(&r->database);
        if (record_open(r, r->folder))
            refuse("%s", covey_last_error());
    }
    text_free(&label);
}

int64_t parse_job(const char *word)
{
    int64_t id;
    if (parse_count(&id, word, 0, INT64_MAX))
        refuse("\"%s\" is not a job's number; `covey ps DIR` lists them", word);
    return id;
}

int logs_main(char **arguments)
{
    static const flag flags[] = {{"--follow", NO_VALUE}, {"-f", NO_VALUE}};
    flag_reader reader = {arguments, "logs", HELP, flags, .flag_count = LENGTH(flags)};
    const char *folder = NULL;
    job_ids ids = {0};
    bool follows = false;
    for (int found; (found = next_flag(&reader)) != NO_MORE;) {
        if (found != OPERAND)
            follows = true;
        else if (folder)
            LIST_ADD(ids, parse_job(reader.value));
        else
            folder = reader.value;
    }
    if (!folder)
        refuse("`covey logs` needs the folder of a run; `covey ps` lists those in progress");
    record r;
    if (record_open(&r, folder))
        refuse("%s", covey_last_error());
    bool has_headings = ids.count != 1;
    if (!ids.count) {
        sqlite3_stmt *row = database_query(
            &r.database, "SELECT id FROM jobs WHERE position IS NOT NULL ORDER BY position", NULL,
            0);
        while (database_row(&r.database, row))
            LIST_ADD(ids, sqlite3_column_int64(row, 0));
    }
    for (int i = 0; i < ids.count; i++)
        show(&r, ids.items[i], follows, has_headings);
    free(ids.items);
    database_close(&r.database);
    return 0;
}
