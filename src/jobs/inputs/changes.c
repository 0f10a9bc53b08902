/* Which inputs are no longer what they were, and how to say so. */
#include "base/arithmetic.h"
#include "jobs/inputs/catalog.h"

#include <unistd.h>

enum { LONGEST_PART = 80 };

/* A project that was moved leaves nothing behind, and one that was copied brings its run along. */
static bool is_same_project(const catalog *c, const input *directory)
{
    if (equal(directory->name, c->directory) || access(directory->name, F_OK))
        return true;
    SCOPED text moved = {0};
    return moved_path(&moved, directory->place, directory->name, c->directory) &&
           equal(moved.data, c->folder) && !equal(directory->place, c->folder);
}

static uint64_t given_digest(const catalog *c, const input *i)
{
    const input *latest = input_with(c, catalog_find(c, i->kind, i->name));
    return latest->is_given ? latest->digest : 0;
}

static fate judge_file(catalog *c, int id)
{
    input *i = input_with(c, id);
    input before = *i;
    if (is_output(c, i->name, i->stamp.changed))
        return UNCHANGED;
    fate found = remeasure(i);
    if (!is_same_stamp(before.stamp, i->stamp) || before.is_settled != i->is_settled)
        catalog_save(c, id); /* so that the next call need not read it */
    return found;
}

static fate judge_listing(catalog *c, int id)
{
    fate found = CHANGED;
    FOR_ROWS(row, c->database, "SELECT names FROM listings WHERE input = ?", SQL_INTEGER(id))
        if (!has_listing_changed(c, input_with(c, id)->name, column_string(row, 0)))
            found = UNCHANGED;
    return found;
}

static fate judge_product(const catalog *c, const input *i)
{
    SCOPED text path = {0};
    return access(join_path(&path, c->folder, i->name), F_OK) ? GONE : UNCHANGED;
}

static fate judge(catalog *c, int id, const char *work)
{
    const input *i = input_with(c, id);
    switch (i->kind) {
    case INPUT_SETTINGS:
    case INPUT_CONFIG:
        return i->digest == given_digest(c, i) ? UNCHANGED : CHANGED;
    case INPUT_VARIABLE:
        return i->digest == digest_variable(i->name) ? UNCHANGED : CHANGED;
    case INPUT_DIRECTORY:
        return is_same_project(c, i) ? UNCHANGED : CHANGED;
    case INPUT_WORK:
        return equal(i->name, work) ? UNCHANGED : CHANGED;
    case INPUT_LISTING:
        return judge_listing(c, id);
    case INPUT_PRODUCT:
        return judge_product(c, i);
    case INPUT_UNSEEN:
        return CHANGED;
    default:
        return judge_file(c, id);
    }
}

bool find_changes(input_ids *changes, catalog *c, int64_t job, const char *work)
{
    bool has_changed = false;
    FOR_ROWS(range, c->database, "SELECT first, last FROM job_inputs WHERE job = ?",
             SQL_INTEGER(job)) {
        int64_t last = min64(sqlite3_column_int(range, 1), c->inputs.count);
        for (int id = (int)max64(sqlite3_column_int(range, 0), 1); id <= last; id++) {
            input *i = input_with(c, id);
            i->fate = i->fate ? i->fate : judge(c, id, work);
            if (i->fate == UNCHANGED)
                continue;
            has_changed = true;
            input *latest = input_with(c, catalog_find(c, i->kind, i->name));
            if (changes && !latest->is_listed)
                LIST_ADD(*changes, id);
            latest->is_listed |= changes != NULL;
        }
    }
    return has_changed;
}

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

void name_difference(text *to, const char *work, const char *earlier)
{
    const char *name = first_difference(work, earlier);
    name = name ? name : first_difference(earlier, work);
    name = name ? name : "its code";
    text_add(to, name, (size_t)min64((int64_t)strcspn(name, "\n"), LONGEST_PART));
}

static void describe_work(text *to, const char *work, const char *earlier)
{
    SCOPED text part = {0};
    name_difference(&part, work, earlier);
    bool is_option = starts_with(text_string(&part), "--");
    text_format(to, is_option ? "%s has changed" : "the function has changed (%s differs)",
                text_string(&part));
}

void describe_change(text *to, const catalog *c, const input *i, const char *work)
{
    static const char *const subjects[INPUT_KINDS] = {[INPUT_FILE] = "the file",
                                                      [INPUT_MODULE] = "the module",
                                                      [INPUT_LISTING] = "the list of files in",
                                                      [INPUT_SETTINGS] = "what the caller sets in",
                                                      [INPUT_PROGRAM] = "the program",
                                                      [INPUT_CONFIG] = "the config for",
                                                      [INPUT_PRODUCT] = "the output folder",
                                                      [INPUT_VARIABLE] = "the variable"};
    static const char *const fates[] = {
        [CHANGED] = "has changed",
        [GONE] = "has gone",
        [APPEARED] = "has appeared",
        [TOUCHED] = "has a new modification time, and is too large to compare"};
    size_t here = strlen(c->directory);
    bool is_inside = is_named_by_path(i->kind) && is_within(i->name, c->directory) && i->name[here];
    if (i->kind == INPUT_WORK)
        describe_work(to, work, i->name);
    else if (i->kind == INPUT_DIRECTORY)
        text_format(to, "the working directory has changed from %s", i->name);
    else if (i->kind == INPUT_UNSEEN)
        text_format(to, "what was read is not known, as %s", i->name);
    else
        text_format(to, "%s %s %s", subjects[i->kind], i->name + (is_inside ? here + 1 : 0),
                    fates[i->fate]);
}
