/* Records what each job is made from, for a later call to compare. */
#include "jobs/supervisor/state.h"
#include "jobs/watch/watch.h"
#include "support/digest.h"

#include <unistd.h>

static int take_given(catalog *c, input_kind kind, const char *name, uint64_t digest)
{
    int id = catalog_value(c, kind, name, digest);
    input_with(c, id)->is_given = true;
    return id;
}

void open_history(supervisor *s, const char *work, field modules)
{
    history *h = &s->history;
    catalog *c = &h->catalog;
    catalog_open(c, &s->store.database, s->folder);
    h->work = copy_string(work);
    h->work_id = catalog_value(c, INPUT_WORK, work, 0);
    uint64_t folder = digest_bytes(c->folder, strlen(c->folder));
    h->directory_id = catalog_value(c, INPUT_DIRECTORY, c->directory, folder);
    SCOPED text path = {0};
    while (modules.length) {
        join_path(&path, c->directory, take_string(&modules));
        take_given(c, INPUT_MODULE, path.data, digest_python(take_field(&modules)));
        field settings = take_field(&modules);
        if (settings.length)
            take_given(c, INPUT_SETTINGS, path.data, digest_bytes(settings.data, settings.length));
    }
}

int take_config(supervisor *s, field message)
{
    const char *name = take_string(&message);
    field digest = take_field(&message);
    if (!s->history.work || !digest.length)
        return 0;
    return take_given(&s->history.catalog, INPUT_CONFIG, name,
                      digest_bytes(digest.data, digest.length));
}

void take_mapped(supervisor *s, job *j, field paths)
{
    catalog *c = &s->history.catalog;
    while (s->history.work && paths.length) {
        const char *path = take_string(&paths);
        if (!is_runs_own(c, path))
            LIST_ADD(j->mapped, catalog_file(c, INPUT_FILE, path, stamp_of(path, S_IFREG)));
    }
}

void begin_inputs(supervisor *s, attempt *a, field command)
{
    history *h = &s->history;
    const job *j = job_of(s, a);
    if (!h->work)
        return;
    a->started = calendar_nanoseconds();
    if (j->attempts > 1 && !j->latest_state && !folder_last_change(s->folder, j->id))
        catalog_unlink(&h->catalog, j->id);
    SCOPED input_ids found = {0};
    LIST_ADD(found, h->work_id);
    LIST_ADD(found, h->directory_id);
    if (j->config)
        LIST_ADD(found, j->config);
    for (int i = 0; i < j->mapped.count; i++)
        LIST_ADD(found, j->mapped.items[i]);
    command_reader reader = {&h->catalog, &h->neighbourhoods, &found, .mentions = &a->mentions};
    if (!s->runs_python)
        read_command(&reader, h->catalog.directory, command);
    catalog_link(&h->catalog, j->id, &found);
}

static void take_subprocess(supervisor *s, input_ids *found, field message)
{
    history *h = &s->history;
    command_reader reader = {&h->catalog, &h->neighbourhoods, found,
                             .started = take_number(&message)};
    const char *directory = take_string(&message);
    read_command(&reader, directory, message);
}

/* A node's files may be its own, or seen through another mount. This host's stand for them, unless
 * they have changed since the job began. False if this host has none. */
static bool adopt_stamp(stamp *seen, const attempt *a, input_kind kind, const char *path)
{
    stamp ours = stamp_of(path, kind == INPUT_LISTING ? S_IFDIR : S_IFREG);
    if (ours.size < 0 || seen->size < 0)
        return ours.size == seen->size;
    if (ours.changed < a->started || (ours.size == seen->size && ours.modified == seen->modified))
        *seen = ours;
    return true;
}

static void add_settings(input_ids *found, catalog *c, const char *module)
{
    int id = catalog_find(c, INPUT_SETTINGS, module);
    LIST_ADD(*found,
             id && input_with(c, id)->is_given ? id : catalog_value(c, INPUT_SETTINGS, module, 0));
}

static void take_path(supervisor *s, const attempt *a, input_ids *found, const sighting *seen,
                      const char *path)
{
    catalog *c = &s->history.catalog;
    if (is_runs_own(c, path))
        return;
    if (seen->kind == SAW_WRITE) {
        catalog_output(c, path);
        return;
    }
    input_kind kind = seen->kind == SAW_LISTING  ? INPUT_LISTING
                      : seen->kind == SAW_MODULE ? INPUT_MODULE
                                                 : INPUT_FILE;
    stamp then = seen->stamp;
    if (s->role == HEAD && !adopt_stamp(&then, a, kind, path))
        return;
    bool was_scratch = then.changed >= a->started && access(path, F_OK);
    if (was_scratch)
        return;
    LIST_ADD(*found, kind == INPUT_LISTING ? catalog_listing(c, path, then)
                                           : catalog_file(c, kind, path, then));
    if (kind == INPUT_MODULE)
        add_settings(found, c, path);
}

void take_inputs(supervisor *s, const attempt *a, field sightings)
{
    catalog *c = &s->history.catalog;
    SCOPED input_ids found = {0};
    SCOPED text path = {0};
    while (s->history.work && sightings.length) {
        field head = take_field(&sightings), name = take_field(&sightings);
        sighting seen = {0};
        if (head.length == sizeof seen)
            memcpy(&seen, head.data, sizeof seen);
        if (seen.kind == SAW_COMMAND)
            take_subprocess(s, &found, name);
        else if (seen.kind == SAW_TOO_LITTLE)
            LIST_ADD(found, catalog_value(c, INPUT_UNSEEN, name.data, 0));
        else if (seen.kind == SAW_PRODUCT)
            LIST_ADD(found, catalog_value(c, INPUT_PRODUCT, name.data, 0));
        else if (seen.kind != SAW_VARIABLE)
            take_path(s, a, &found, &seen, join_path(&path, c->directory, name.data));
        else if (!is_incidental_variable(name.data))
            LIST_ADD(found,
                     catalog_value(c, INPUT_VARIABLE, name.data, digest_variable(name.data)));
    }
    if (found.count)
        catalog_link(c, job_of(s, a)->id, &found);
}
