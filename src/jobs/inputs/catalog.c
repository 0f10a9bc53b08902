#include "jobs/inputs/catalog.h"

#include "support/clock.h"
#include "support/digest.h"

#include <stdlib.h>
#include <unistd.h>

static const int64_t ALLOWANCE = (int64_t)4 << 30;

static const char *const KINDS[INPUT_KINDS] = {
    [INPUT_FILE] = "file",         [INPUT_MODULE] = "module",
    [INPUT_LISTING] = "listing",   [INPUT_SETTINGS] = "settings",
    [OUTPUT] = "output",           [INPUT_PROGRAM] = "program",
    [INPUT_VARIABLE] = "variable", [INPUT_DIRECTORY] = "directory",
    [INPUT_WORK] = "work",         [INPUT_CONFIG] = "config",
    [INPUT_PRODUCT] = "product",   [INPUT_UNSEEN] = "unseen"};
static const char *const METHODS[INPUT_METHODS] = {[BY_CONTENT] = "content",
                                                   [BY_OUTLINE] = "outline",
                                                   [BY_ABSENCE] = "absence",
                                                   [BY_NOTHING] = "nothing"};

/* The last of the words stands for any that is unknown, and never counts as unchanged. */
static int index_among(const char *word, const char *const *words, int count)
{
    int index = index_in(word, words, count);
    return index < 0 ? count - 1 : index;
}

static int *slot_for(const catalog *c, input_kind kind, const char *name)
{
    for (uint64_t at = digest_bytes(name, strlen(name)) + kind;; at++) {
        int *slot = &c->slots[at % (uint64_t)c->slot_count];
        if (!*slot ||
            (input_with(c, *slot)->kind == kind && equal(input_with(c, *slot)->name, name)))
            return slot;
    }
}

int catalog_find(const catalog *c, input_kind kind, const char *name)
{
    return c->slot_count ? *slot_for(c, kind, name) : 0;
}

static int add(catalog *c, input made, const char *name, const char *place)
{
    made.name = copy_string(name);
    made.place = equal(place, c->directory) ? c->directory : copy_string(place);
    LIST_ADD(c->inputs, made);
    int unlisted = c->inputs.count;
    if (2 * c->inputs.count > c->slot_count) {
        free(c->slots);
        c->slot_count = 4 * c->inputs.count;
        c->slots = allocate((size_t)c->slot_count, sizeof *c->slots);
        unlisted = 1;
    }
    for (int id = unlisted; id <= c->inputs.count; id++)
        *slot_for(c, input_with(c, id)->kind, input_with(c, id)->name) = id;
    return c->inputs.count;
}

static void load(catalog *c, sqlite3_stmt *row)
{
    input read = {.kind = (input_kind)index_among(column_string(row, 0), KINDS, INPUT_KINDS),
                  .method =
                      (input_method)index_among(column_string(row, 3), METHODS, INPUT_METHODS),
                  .digest = (uint64_t)sqlite3_column_int64(row, 4),
                  .stamp = {sqlite3_column_int64(row, 5), sqlite3_column_int64(row, 6),
                            sqlite3_column_int64(row, 7), sqlite3_column_int64(row, 8)}};
    read.is_settled = sqlite3_column_int(row, 9);
    c->has_outputs |= read.kind == OUTPUT;
    const char *name = column_string(row, 1), *place = column_string(row, 2);
    SCOPED text moved = {0};
    if (is_named_by_path(read.kind) && !equal(place, c->directory) &&
        moved_path(&moved, name, place, c->directory) &&
        (!access(moved.data, F_OK) || (is_within(name, place) && access(name, F_OK)))) {
        name = moved.data;
        place = c->directory;
    }
    add(c, read, name, place);
}

void catalog_open(catalog *c, database *d, const char *folder)
{
    char *here = getcwd(NULL, 0), *real = realpath(folder, NULL);
    *c = (catalog){d, here ? here : copy_string("/"), real ? real : copy_string(folder),
                   .allowance = ALLOWANCE, .opened = calendar_nanoseconds()};
    FOR_ROWS(row, d,
             "SELECT kind, name, place, method, digest, size, modified,"
             " changed, inode, settled FROM inputs ORDER BY id")
        load(c, row);
}

void catalog_save(catalog *c, int id)
{
    const input *i = input_with(c, id);
    EXECUTE(c->database, "REPLACE INTO inputs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            SQL_INTEGER(id), SQL_TEXT(KINDS[i->kind]), SQL_TEXT(i->name), SQL_TEXT(i->place),
            SQL_TEXT(METHODS[i->method]), SQL_INTEGER(i->digest), SQL_INTEGER(i->stamp.size),
            SQL_INTEGER(i->stamp.modified), SQL_INTEGER(i->stamp.changed),
            SQL_INTEGER(i->stamp.inode), SQL_INTEGER(i->is_settled));
}

static int record(catalog *c, input made, const char *name)
{
    const char *place = c->is_anchored ? "" : c->directory;
    int id = add(c, made, name, made.kind == INPUT_DIRECTORY ? c->folder : place);
    catalog_save(c, id);
    return id;
}

/* One from an earlier call may hide a write within the tick of its stamp. */
static bool is_current(const input *i)
{
    return i->is_settled || i->is_fresh;
}

int catalog_file(catalog *c, input_kind kind, const char *name, stamp seen)
{
    int id = catalog_find(c, kind, name);
    input *latest = id ? input_with(c, id) : NULL;
    if (latest && (latest->is_given || (is_same_stamp(latest->stamp, seen) && is_current(latest))))
        return id;
    /* A job that still runs may have written it again. */
    if (is_output(c, name, seen.changed < c->opened ? seen.changed : 0))
        return 0;
    SCOPED text path = {0};
    input made = {kind, BY_NOTHING, .stamp = seen, .is_fresh = true};
    if (seen.size < 0 || is_same_stamp(locate(&path, kind, name), seen))
        measure(&made, text_string(&path), &c->allowance);
    bool is_only_touched = latest && latest->method == made.method &&
                           latest->digest == made.digest &&
                           (made.method == BY_CONTENT || made.method == BY_ABSENCE ||
                            is_same_stamp(latest->stamp, seen));
    if (!is_only_touched)
        return record(c, made, name);
    latest->stamp = seen;
    latest->is_fresh = true;
    latest->is_settled = made.is_settled;
    catalog_save(c, id);
    return id;
}

int catalog_value(catalog *c, input_kind kind, const char *name, uint64_t digest)
{
    int id = catalog_find(c, kind, name);
    const input *latest = id ? input_with(c, id) : NULL;
    if (latest && latest->method == BY_CONTENT && latest->digest == digest)
        return id;
    return record(c, (input){kind, BY_CONTENT, .digest = digest}, name);
}

int catalog_listing(catalog *c, const char *folder, stamp seen)
{
    int id = catalog_find(c, INPUT_LISTING, folder);
    if (id && is_same_stamp(input_with(c, id)->stamp, seen))
        return id;
    SCOPED text names = {0};
    list_folder(&names, c, folder, seen);
    int earlier_count = c->inputs.count;
    id = catalog_value(c, INPUT_LISTING, folder, digest_bytes(text_string(&names), names.length));
    input_with(c, id)->stamp = seen;
    if (id > earlier_count)
        EXECUTE(c->database, "INSERT INTO listings VALUES (?, ?)", SQL_INTEGER(id),
                SQL_TEXT(text_string(&names)));
    return id;
}

static int ascending(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

/* In ranges, since jobs mostly read what the first of them did, and that may be a million files. */
void catalog_link(catalog *c, int64_t job, input_ids *ids)
{
    if (ids->count)
        qsort(ids->items, (size_t)ids->count, sizeof *ids->items, ascending);
    for (int first = 0, last; first < ids->count; first = last + 1) {
        for (last = first; last + 1 < ids->count && ids->items[first] &&
                           ids->items[last + 1] <= ids->items[last] + 1;)
            last++;
        if (ids->items[first])
            EXECUTE(c->database, "INSERT OR IGNORE INTO job_inputs VALUES (?, ?, ?)",
                    SQL_INTEGER(job), SQL_INTEGER(ids->items[first]),
                    SQL_INTEGER(ids->items[last]));
    }
}

void catalog_unlink(catalog *c, int64_t job)
{
    EXECUTE(c->database, "DELETE FROM job_inputs WHERE job = ?", SQL_INTEGER(job));
}
