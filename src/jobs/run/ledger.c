#include "jobs/run/ledger.h"

#include "jobs/common/clock.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* Later formats may only add fields at the end of a record, since versions run side by side. */
enum { LEDGER_FORMAT = 1, NAME_DIGITS = 16, FILE_LIMIT = 64 << 20 };
static const char PREFIX[] = "covey-run-";
static const double LOCK_PATIENCE = 0.25;

covey_status ledger_open(ledger *l)
{
    /* Not TMPDIR, which schedulers set anew for each of a user's allocations. */
    char usual[64];
    snprintf(usual, sizeof usual, "/tmp/covey-%u", geteuid());
    const char *path = getenv("COVEY_STATE_DIR");
    path = path && *path ? path : usual;
    if (mkdir(path, 0700) && errno != EEXIST)
        return FAIL(COVEY_SYSTEM, "cannot make %.200s: %s", path, strerror(errno));
    int folder = open(path, O_DIRECTORY | O_CLOEXEC | (path == usual ? O_NOFOLLOW : 0));
    if (folder < 0)
        return FAIL(COVEY_SYSTEM, "cannot open %.200s: %s", path, strerror(errno));
    struct stat status;
    if (fstat(folder, &status) || status.st_uid != geteuid()) {
        close(folder);
        return FAIL(COVEY_SYSTEM, "%.200s belongs to another user", path);
    }
    l->folder = folder;
    return COVEY_OK;
}

static void pack_run(text *to, const ledger_run *run)
{
    pack_message(to, WIRE_VALUES(NUMBER(LEDGER_FORMAT), STRING(run->folder), STRING(run->scope),
                                 NUMBER(run->owner), NUMBER(run->pid_namespace),
                                 NUMBER(run->core_set)));
    for (int i = 0; i < run->reservations.count; i++) {
        const reservation *r = &run->reservations.items[i];
        pack_message(to, WIRE_VALUES(STRING(r->card), NUMBER(r->is_claim),
                                     NUMBER(r->portion.memory), NUMBER(r->portion.per_gpu),
                                     NUMBER(r->others), NUMBER(r->since), NUMBER(r->host_owed),
                                     NUMBER(r->keeper), NUMBER(r->cores), NUMBER(r->port)));
    }
}

static reservation unpack_reservation(field from)
{
    reservation r = {0};
    snprintf(r.card, sizeof r.card, "%s", take_string(&from));
    r.is_claim = take_number(&from);
    r.portion.memory = take_number(&from);
    r.portion.per_gpu = (int)take_number(&from);
    if (!r.portion.memory && !r.portion.per_gpu)
        r.portion.per_gpu = 1;
    r.others = take_number(&from);
    r.since = take_number(&from);
    r.host_owed = take_number(&from);
    r.keeper = (pid_t)take_number(&from);
    r.cores = (int)take_number(&from);
    r.port = (int)take_number(&from);
    return r;
}

static ledger_run unpack_run(const char *name, field from)
{
    field header = take_field(&from);
    take_number(&header);
    ledger_run run = {.name = copy_string(name)};
    run.folder = copy_string(take_string(&header));
    run.scope = copy_string(take_string(&header));
    run.owner = (pid_t)take_number(&header);
    run.pid_namespace = take_number(&header);
    run.core_set = take_number(&header);
    for (field record; (record = take_field(&from)).length;)
        LIST_ADD(run.reservations, unpack_reservation(record));
    return run;
}

static void forget_others(ledger *l)
{
    for (int i = 0; i < l->others.count; i++) {
        ledger_run *run = &l->others.items[i];
        free(run->name);
        free(run->folder);
        free(run->scope);
        free(run->reservations.items);
    }
    l->others.count = 0;
}

/* Exact, since the folder may hold the user's files too. */
static bool is_run_file(const char *name)
{
    return starts_with(name, PREFIX) && strlen(name) == strlen(PREFIX) + NAME_DIGITS &&
           strspn(name + strlen(PREFIX), "0123456789abcdef") == NAME_DIGITS;
}

static void read_run(ledger *l, const char *file_name)
{
    const char *name = file_name + strlen(PREFIX);
    if (l->own.name && equal(name, l->own.name))
        return;
    int file = openat(l->folder, file_name, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return;
    text content = {0};
    if (flock(file, LOCK_SH | LOCK_NB) == 0)
        unlinkat(l->folder, file_name, 0);
    else if (text_read(&content, file, FILE_LIMIT) && content.length)
        LIST_ADD(l->others, unpack_run(name, field_of(&content)));
    text_free(&content);
    close(file);
}

bool ledger_lock(ledger *l)
{
    if (l->folder < 0)
        return true;
    /* Not a blocking wait: the holder may be suspended. */
    for (double start = now(); flock(l->folder, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK;) {
        if (now() - start > LOCK_PATIENCE)
            return false;
        poll(NULL, 0, 1);
    }
    forget_others(l);
    DIR *listing = fdopendir(openat(l->folder, ".", O_DIRECTORY | O_CLOEXEC));
    if (!listing)
        return true;
    for (struct dirent *entry; (entry = readdir(listing));)
        if (is_run_file(entry->d_name))
            read_run(l, entry->d_name);
    closedir(listing);
    return true;
}

static bool write_own(ledger *l, const char *file_name)
{
    struct stat file;
    /* A cleaner of /tmp may have removed it. */
    if (l->file >= 0 && (fstat(l->file, &file) || !file.st_nlink)) {
        close(l->file);
        l->file = -1;
    }
    if (l->file < 0) {
        l->file = openat(l->folder, file_name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        if (l->file < 0 || flock(l->file, LOCK_EX | LOCK_NB))
            return false;
    }
    text content = {0};
    pack_run(&content, &l->own);
    /* An empty record ends the list, which saves a truncation. */
    PACK(&content, STRING(""));
    bool is_written =
        lseek(l->file, 0, SEEK_SET) == 0 && write_all(l->file, content.data, content.length);
    text_free(&content);
    return is_written;
}

static const char *own_file_name(char name[NAME_MAX], const ledger *l)
{
    snprintf(name, NAME_MAX, "%s%s", PREFIX, l->own.name);
    return name;
}

covey_status ledger_unlock(ledger *l)
{
    if (l->folder < 0)
        return COVEY_OK;
    char name[NAME_MAX];
    covey_status status = COVEY_OK;
    if (l->own.name && !write_own(l, own_file_name(name, l)))
        status = FAIL(COVEY_SYSTEM, "cannot write this run's reservations: %s", strerror(errno));
    flock(l->folder, LOCK_UN);
    return status;
}

covey_status ledger_look(ledger *l)
{
    if (ledger_open(l))
        return COVEY_SYSTEM;
    if (!ledger_lock(l))
        return FAIL(COVEY_RUNNING, "a covey run keeps the list of runs locked; is it suspended?");
    return ledger_unlock(l);
}

void ledger_close(ledger *l)
{
    char name[NAME_MAX];
    if (l->file >= 0) {
        unlinkat(l->folder, own_file_name(name, l), 0);
        close(l->file);
    }
    if (l->folder >= 0)
        close(l->folder);
    forget_others(l);
    free(l->others.items);
    free(l->own.reservations.items);
    *l = NO_LEDGER;
}
