/* The sightings of one job, each once. Any of its processes may add one, or die while it does. */
#include "base/hash.h"
#include "jobs/watch/watch.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    BYTES_PER_SLOT = 128,
    PROBES = 32,
    ALIGNMENT = 8,
    IGNORED_SIZE = 1 << 15,
    LONGEST_NAME = 64
};

typedef struct entry {
    _Atomic uint32_t size; /* setting it claims the place */
    _Atomic uint32_t is_whole;
    int64_t length;
    sighting seen;
    char name[];
} entry;

typedef struct header {
    _Atomic int64_t used; /* a hint: no entry before it is free */
    _Atomic int64_t is_full;
    char ignored[IGNORED_SIZE];
    _Atomic uint64_t slots[]; /* a hash set of what has been added */
} header;

static struct journal {
    header *header;
    char *entries;
    int64_t slot_count, capacity;
    char path[LONGEST_NAME];
    bool is_child, is_trial;
} journal, before_trial;

/* Any other model may allocate on a read. */
static _Thread_local bool thread_is_searching __attribute__((tls_model("initial-exec")));

bool covey_watch_start(const char *path, const char *ignored)
{
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return false;
    int64_t size = lseek(fd, 0, SEEK_END);
    bool fits = size > 2 * (int64_t)sizeof(header) && (!ignored || strlen(ignored) < IGNORED_SIZE);
    header *mapped =
        fits ? mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
    close(fd);
    if (mapped == MAP_FAILED)
        return false;
    for (size_t i = 0; ignored && ignored[i]; i++)
        mapped->ignored[i] = (char)(ignored[i] == '\n' ? '\0' : ignored[i]);
    snprintf(journal.path, sizeof journal.path, "%s", path);
    journal.is_child = !ignored;
    journal.slot_count = size / BYTES_PER_SLOT;
    journal.entries = (char *)(mapped->slots + journal.slot_count);
    journal.capacity = (char *)mapped + size - journal.entries;
    journal.header = mapped;
    return true;
}

bool covey_watch_trial(const char *path, const char *ignored)
{
    if (path) {
        before_trial = journal;
        journal.is_trial = covey_watch_start(path, ignored);
    } else if (journal.is_trial) {
        char *start = (char *)journal.header, *end = journal.entries + journal.capacity;
        journal = before_trial;
        munmap(start, (size_t)(end - start));
    }
    return journal.is_trial;
}

bool is_trial(void)
{
    return journal.is_trial;
}

bool is_watching(void)
{
    return journal.header != NULL;
}

const char *journal_path(void)
{
    return journal.path;
}

bool covey_watch_searching(bool is_searching)
{
    bool was_searching = thread_is_searching;
    thread_is_searching = is_searching;
    return was_searching;
}

bool is_child(void)
{
    return journal.is_child;
}

bool is_searching(void)
{
    return thread_is_searching;
}

bool is_ignored(const char *path)
{
    for (const char *start = journal.header->ignored; *start; start += strlen(start) + 1)
        if (!strncmp(path, start, strlen(start)))
            return true;
    return false;
}

static bool is_new(const sighting *seen, const char *name, size_t length)
{
    uint64_t key =
        hash64((uint64_t)seen->kind, (uint64_t)(seen->stamp.changed + seen->stamp.inode));
    for (size_t i = 0; i < length; i++)
        key = hash64(key, (unsigned char)name[i]);
    for (uint64_t probe = 0; probe < PROBES; probe++) {
        _Atomic uint64_t *slot =
            &journal.header->slots[(key + probe) % (uint64_t)journal.slot_count];
        uint64_t held = 0;
        if (atomic_compare_exchange_strong(slot, &held, key) || held == key)
            return !held;
    }
    return true;
}

static entry *entry_at(int64_t position)
{
    return (entry *)(void *)(journal.entries + position);
}

void journal_add(sighting seen, const char *name, size_t length)
{
    if (!is_new(&seen, name, length))
        return;
    int64_t size = (int64_t)(sizeof(entry) + length + ALIGNMENT) / ALIGNMENT * ALIGNMENT;
    for (int64_t at = journal.header->used; at + size <= journal.capacity;) {
        entry *e = entry_at(at);
        uint32_t taken = 0;
        if (atomic_compare_exchange_strong(&e->size, &taken, (uint32_t)size)) {
            journal.header->used = at + size;
            e->length = (int64_t)length;
            e->seen = seen;
            memcpy(e->name, name, length);
            e->is_whole = true;
            return;
        }
        at += taken;
    }
    journal.header->is_full = true;
}

void covey_watch_note(sighting_kind kind, const char *name, int64_t length)
{
    if (is_watching())
        journal_add((sighting){kind, kind == SAW_READ ? stamp_of(name, S_IFREG) : NO_FILE}, name,
                    (size_t)length);
}

const char *covey_watch_next(sighting *found, int64_t *length, int64_t *position, bool is_last)
{
    while (*position + (int64_t)sizeof(entry) <= journal.capacity) {
        entry *e = entry_at(*position);
        if (!e->size || !(e->is_whole || is_last))
            break;
        *position += e->size;
        if (e->is_whole) {
            *found = e->seen;
            *length = e->length;
            return e->name;
        }
    }
    return NULL;
}

bool covey_watch_is_full(void)
{
    return journal.header->is_full;
}
