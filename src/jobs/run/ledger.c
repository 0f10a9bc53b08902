#include "jobs/run/ledger.h"

#include "support/clock.h"
#include "support/process.h"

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
static const double FOREIGN_TIMEOUT = 24 * 3600;
/* Seconds to wait for the lock: for those that will try again, and for those that cannot. On a busy
 * machine, its holder may get no core for some time. */
static const double BRIEF_WAIT = 0.25, LONG_WAIT = 30;

static char usual[64];

static const char *ledger_path(void)
{
    /* Not TMPDIR, which schedulers set anew for each of a user's allocations. */
    snprintf(usual, sizeof usual, "/tmp/covey-%u", geteuid());
    const char *path = getenv("COVEY_STATE_DIR");
    return path && *path ? path : usual;
}

covey_status ledger_open(ledger *l)
{
    const char *path = ledger_path();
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
    PACK_MESSAGE(to, NUMBER(LEDGER_FORMAT), STRING(run->folder), STRING(run->scope),
                 NUMBER(run->owner), NUMBER(run->pid_namespace), NUMBER(run->core_set));
    for (int i = 0; i < run->reservations.count; i++) {
        const reservation *r = &run->reservations.items[i];
        PACK_MESSAGE(to, STRING(r->gpu), NUMBER(r->is_claim), NUMBER(r->portion.memory),
                     NUMBER(r->portion.per_gpu), NUMBER(r->others), NUMBER(r->since),
                     NUMBER(r->host_owed), NUMBER(r->keeper), NUMBER(r->cores), NUMBER(r->port));
    }
}

static reservation unpack_reservation(field from)
{
    reservation r = {0};
    snprintf(r.gpu, sizeof r.gpu, "%s", take_string(&from));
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

static void free_run(ledger_run *run)
{
    free(run->name);
    free(run->folder);
    free(run->scope);
    free(run->reservations.items);
}

static void forget_others(ledger *l)
{
    for (int i = 0; i < l->others.count; i++)
        free_run(&l->others.items[i]);
    l->others.count = 0;
}

/* The match is exact, since the folder may hold the user's files too. */
static bool is_run_file(const char *name)
{
    return starts_with(name, PREFIX) && strlen(name) == strlen(PREFIX) + NAME_DIGITS &&
           strspn(name + strlen(PREFIX), "0123456789abcdef") == NAME_DIGITS;
}

int64_t ledger_mark(const char *name)
{
    /* The mark is stored as a resource limit, so it is too large to matter and unlike any that a
     * person would set. */
    return (int64_t)(strtoull(name, NULL, 16) >> 2 | 1ULL << 62);
}

/* A run in another container leaves its file for a command there, which can see its processes. */
static void remove_dead_run(ledger *l, const char *file_name, int file, field content)
{
    ledger_run run = unpack_run(file_name + strlen(PREFIX), content);
    bool is_foreign = content.length && run.pid_namespace != pid_namespace();
    struct stat status;
    if (!is_foreign)
        l->ended_leftovers += end_marked(ledger_mark(run.name));
    if (!is_foreign || fstat(file, &status) ||
        calendar_time() - (double)status.st_mtime > FOREIGN_TIMEOUT)
        unlinkat(l->folder, file_name, 0);
    free_run(&run);
}

static void read_run(ledger *l, const char *file_name)
{
    const char *name = file_name + strlen(PREFIX);
    if (l->own.name && equal(name, l->own.name))
        return;
    SCOPED_FD int file = openat(l->folder, file_name, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return;
    SCOPED text content = {0};
    text_read(&content, file, FILE_LIMIT);
    if (flock(file, LOCK_SH | LOCK_NB) == 0)
        remove_dead_run(l, file_name, file, field_of(&content));
    else if (content.length)
        LIST_ADD(l->others, unpack_run(name, field_of(&content)));
}

static bool lock_within(ledger *l, double seconds)
{
    if (l->folder < 0)
        return true;
    /* Not a blocking wait: the holder may be suspended. */
    for (double start = now(); flock(l->folder, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK;) {
        if (now() - start > seconds)
            return false;
        poll(NULL, 0, 1);
    }
    forget_others(l);
    SCOPED_DIR DIR *listing = fdopendir(openat(l->folder, ".", O_DIRECTORY | O_CLOEXEC));
    for (struct dirent *entry; listing && (entry = readdir(listing));)
        if (is_run_file(entry->d_name))
            read_run(l, entry->d_name);
    return true;
}

bool ledger_lock(ledger *l)
{
    return lock_within(l, BRIEF_WAIT);
}

static bool write_own(ledger *l, const char *file_name)
{
    struct stat file;
    /* A cleaner of /tmp may have removed the file. */
    if (l->file >= 0 && (fstat(l->file, &file) || !file.st_nlink)) {
        close(l->file);
        l->file = -1;
    }
    if (l->file < 0) {
        l->file = openat(l->folder, file_name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
        if (l->file < 0 || flock(l->file, LOCK_EX | LOCK_NB))
            return false;
    }
    SCOPED text content = {0};
    pack_run(&content, &l->own);
    /* An empty record ends the list, which saves a truncation. */
    PACK(&content, STRING(""));
    return lseek(l->file, 0, SEEK_SET) == 0 && write_all(l->file, content.data, content.length);
}

covey_status ledger_unlock(ledger *l)
{
    if (l->folder < 0)
        return COVEY_OK;
    covey_status status = COVEY_OK;
    if (l->own.name && !write_own(l, path_of("%s%s", PREFIX, l->own.name).string))
        status = FAIL(COVEY_SYSTEM, "cannot write this run's reservations: %s", strerror(errno));
    flock(l->folder, LOCK_UN);
    return status;
}

covey_status ledger_look(ledger *l)
{
    TRY(ledger_open(l));
    if (!lock_within(l, LONG_WAIT))
        return FAIL(COVEY_RUNNING, "a covey run keeps the list of runs locked; is it suspended?");
    return ledger_unlock(l);
}

void ledger_close(ledger *l)
{
    if (l->file >= 0) {
        /* A keeper and the Python server may have been killed together. */
        end_marked(ledger_mark(l->own.name));
        unlinkat(l->folder, path_of("%s%s", PREFIX, l->own.name).string, 0);
        close(l->file);
    }
    if (l->folder >= 0)
        close(l->folder);
    forget_others(l);
    free(l->others.items);
    free(l->own.reservations.items);
    *l = NO_LEDGER;
}

int ledger_end_leftovers(void)
{
    ledger l = NO_LEDGER;
    if (!access(ledger_path(), F_OK) && !ledger_open(&l) && ledger_lock(&l))
        ledger_unlock(&l);
    int count = l.ended_leftovers;
    ledger_close(&l);
    return count;
}
