/* Decides which of the jobs that an earlier call ran still stand. Nothing changes on disk before
 * "go", so a refusal leaves the run as it was. */
#include "jobs/supervisor/state.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

enum { NAMED_CHANGES = 3 };

static const char *next_line(const char *lines)
{
    lines += strcspn(lines, "\n");
    return lines + (*lines == '\n');
}

/* Adds the lines that say what a score means. */
static void add_scoring(text *to, const char *work)
{
    for (const char *line = work; *line; line = next_line(line)) {
        const char *name = line + strcspn(line, " \n");
        if (starts_with(name, " --") || starts_with(name, " the policy"))
            text_add(to, line, strcspn(line, "\n"));
    }
}

static bool has_same_scoring(const char *work, const char *earlier)
{
    SCOPED text ours = {0}, theirs = {0};
    add_scoring(&ours, work);
    add_scoring(&theirs, earlier);
    return equal(text_string(&ours), text_string(&theirs));
}

static void refuse_to_resume(supervisor *s, text *reason)
{
    const char *option = s->runs_python ? "changed=\"" : "--changed ";
    const char *end = s->runs_python ? "\"" : "";
    text_format(reason,
                "; %srerun%s runs the jobs again, %skeep%s keeps what they made, or use another "
                "folder",
                option, end, option, end);
    SEND(&s->owner, STRING("refused"), NUMBER(COVEY_INVALID), BYTES(field_of(reason)));
    s->is_stopping = true;
}

static bool has_any_change(supervisor *s)
{
    history *h = &s->history;
    bool has_one = false;
    FOR_ROWS(row, &s->store.database, "SELECT id FROM jobs WHERE position IS NOT NULL")
        has_one |= find_changes(NULL, &h->catalog, sqlite3_column_int64(row, 0), h->work);
    return has_one;
}

static void compare_work(supervisor *s, const char *work)
{
    const history *h = &s->history;
    const char *earlier = text_string(&s->store.earlier_work);
    if (!s->store.has_finished || equal(work, earlier))
        return;
    SCOPED text message = {0};
    if (!s->runs_python && store_has_finished_from(&s->store, 0)) {
        name_difference(&message, work, earlier);
        tell_owner(s, "%s has changed, but the jobs that an earlier covey ran are skipped",
                   message.data);
    } else if (s->runs_python && s->options.changed == REFUSE_CHANGES &&
               !store_has_finished_from(&s->store, h->work_id)) {
        text_format(&message, "the function has changed since its jobs ran in %s: ", s->folder);
        name_difference(&message, work, earlier);
        text_add_string(&message, " differs");
        refuse_to_resume(s, &message);
    }
}

void take_work(supervisor *s, field message)
{
    history *h = &s->history;
    const char *work = take_string(&message), *earlier = text_string(&s->store.earlier_work);
    /* A command's first line is its directory, which may move. */
    open_history(s, s->runs_python ? work : next_line(work), take_field(&message));
    h->first_position = (int)take_number(&message);
    compare_work(s, work);
    h->has_shifted =
        s->options.changed == RERUN_CHANGED && s->options.policy.kind && has_any_change(s);
    bool starts_over =
        !s->store.has_finished && s->options.changed != KEEP_CHANGED && !equal(work, earlier);
    /* No job may resume from other work, or be ranked by another measure. */
    store_begin(&s->store, work, &s->options, h->first_position,
                starts_over || !has_same_scoring(work, earlier));
}

/* A member of PBT may have copied any other, and ASHA stopped a job for the others' scores. */
static bool depends_on_others(const supervisor *s, const stored_job *stored)
{
    return s->options.policy.kind == COVEY_PBT ||
           (s->options.policy.kind == COVEY_ASHA && stored->ending &&
            equal(stored->ending, "stopped"));
}

void review_job(supervisor *s, stored_job *stored)
{
    history *h = &s->history;
    if (!stored->attempts || !h->work)
        return;
    bool holds_work = stored->ending || store_has_state(&s->store, stored->id) ||
                      folder_last_change(s->folder, stored->id); /* a checkpoint of its own */
    if (!find_changes(holds_work ? &h->changes : NULL, &h->catalog, stored->id, h->work) &&
        !(h->has_shifted && depends_on_others(s, stored)))
        return;
    if (holds_work && !h->stale_count++)
        h->first_stale = stored->id;
    if (holds_work && s->options.changed != RERUN_CHANGED)
        return;
    stored->ending = NULL;
    store_rewind(&s->store, stored->id, 0, 0);
    catalog_unlink(&h->catalog, stored->id);
    if (s->options.changed == RERUN_CHANGED)
        LIST_ADD(h->outdated, *stored);
}

static void describe_changes(text *to, const supervisor *s)
{
    const history *h = &s->history;
    text_format(to, "since job %" PRId64, h->first_stale);
    if (h->stale_count > 1)
        text_format(to, " and %d other%s", h->stale_count - 1, plural(h->stale_count - 1));
    text_format(to, " ran in %s", s->folder);
    for (int i = 0; i < h->changes.count && i < NAMED_CHANGES; i++) {
        text_add_string(to, i ? ", and " : ", ");
        describe_change(to, &h->catalog, input_with(&h->catalog, h->changes.items[i]), h->work);
    }
    if (h->changes.count > NAMED_CHANGES)
        text_format(to, ", among %d changes", h->changes.count);
    if (!h->changes.count)
        text_add_string(to, ", the inputs of another member have changed");
}

/* A job that runs again must not find the checkpoints of its stale self, and none may be lost. */
static void set_aside(supervisor *s, const stored_job *outdated, job_file file)
{
    file_path path = folder_job_path(s->folder, file, outdated->id), aside;
    for (int number = 1; number == 1 || !access(aside.string, F_OK); number++)
        aside = path_of("%s.old%d", path.string, number);
    if ((file != JOB_FOLDER || rmdir(path.string)) && rename(path.string, aside.string) &&
        errno != ENOENT)
        halt(s, COVEY_SYSTEM, "cannot rename %.200s: %s", path.string, strerror(errno));
}

bool settle_changes(supervisor *s)
{
    history *h = &s->history;
    SCOPED text message = {0};
    if (h->stale_count)
        describe_changes(&message, s);
    if (h->stale_count && s->options.changed == REFUSE_CHANGES)
        refuse_to_resume(s, &message);
    else if (h->stale_count)
        tell_owner(s, "%.500s; %s", message.data,
                   s->options.changed == KEEP_CHANGED ? "the results are kept" : "running again");
    for (int i = 0; i < h->outdated.count; i++)
        for (job_file file = JOB_FOLDER; file <= JOB_RESULT; file++)
            set_aside(s, &h->outdated.items[i], file);
    return !s->is_stopping;
}
