/* The files in which jobs publish their state. A job writes each once, under a new name, before it
 * reports it; so a reader never sees half of one, and only the supervisor decides when one goes. */
#include "jobs/supervisor/state.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

enum { NAME_DIGITS = 16, LONGEST_POSITION = 1 << 20 };
static const char ENDING[] = ".state";

static file_path folder_of_states(const supervisor *s, int index)
{
    return path_of("%s/states/%" PRId64, s->folder, s->jobs.items[index].id);
}

file_path state_path(const supervisor *s, published state)
{
    if (!state.name)
        return (file_path){""};
    return path_of("%s/%016" PRIx64 "%s", folder_of_states(s, state.index).string,
                   (uint64_t)state.name, ENDING);
}

static file_path position_path(const supervisor *s, int index)
{
    return path_of("%s/position", folder_of_states(s, index).string);
}

/* A position serves only for a check, so a run goes on without one that cannot be written. */
void keep_position(const supervisor *s, int index, field position)
{
    if (!position.length)
        return;
    SCOPED_FD int fd =
        open(position_path(s, index).string, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (fd >= 0 && !write_all(fd, position.data, position.length))
        forget_position(s, index);
}

void tell_position(text *answer, const supervisor *s, int index)
{
    SCOPED text position = {0};
    text_read_file(&position, position_path(s, index).string, LONGEST_POSITION);
    PACK(answer, BYTES(field_of(&position)));
}

void forget_position(const supervisor *s, int index)
{
    unlink(position_path(s, index).string);
}

void release_state(void *owner, int index, int64_t name)
{
    supervisor *s = owner;
    if (name)
        LIST_ADD(s->population.released, (published){index, name});
}

void replace_state(supervisor *s, int index, int64_t *place, int64_t name)
{
    release_state(s, index, *place);
    *place = name;
}

void release_all_states(supervisor *s, int index)
{
    SCOPED_DIR DIR *listing = opendir(folder_of_states(s, index).string);
    for (struct dirent *file; listing && (file = readdir(listing));)
        if (strspn(file->d_name, "0123456789abcdef") == NAME_DIGITS &&
            equal(file->d_name + NAME_DIGITS, ENDING))
            release_state(s, index, (int64_t)strtoull(file->d_name, NULL, 16));
}

static bool is_lent(const supervisor *s, published state)
{
    for (int i = 0; i < s->attempts.count; i++) {
        const attempt *a = s->attempts.items[i];
        if (a->phase == RUNNING && a->offer.donor == state.index && a->offer.state == state.name)
            return true;
    }
    return false;
}

static bool is_needed(const supervisor *s, published state)
{
    const job *j = &s->jobs.items[state.index];
    return state.name == j->latest_state || state.name == j->best_state ||
           (s->population.board && board_keeps(s->population.board, state.index, state.name));
}

static void delete_state(const supervisor *s, published state)
{
    unlink(state_path(s, state).string);
    if (s->jobs.items[state.index].state == JOB_OVER)
        rmdir(folder_of_states(s, state.index).string);
}

void sweep_states(supervisor *s)
{
    population *p = &s->population;
    int waiting = 0;
    for (int i = 0; i < p->released.count; i++) {
        published state = p->released.items[i];
        if (is_lent(s, state))
            p->released.items[waiting++] = state;
        else if (!is_needed(s, state))
            delete_state(s, state);
    }
    p->released.count = waiting;
}

bool has_states(const supervisor *s)
{
    return access(folder_path(s->folder, "states").string, F_OK) == 0;
}

void delete_all_states(supervisor *s)
{
    population *p = &s->population;
    for (int index = 0; index < s->jobs.count; index++) {
        p->released.count = 0;
        release_all_states(s, index);
        for (int i = 0; i < p->released.count; i++)
            delete_state(s, p->released.items[i]);
        forget_position(s, index);
        rmdir(folder_of_states(s, index).string);
    }
    rmdir(folder_path(s->folder, "states").string);
}
