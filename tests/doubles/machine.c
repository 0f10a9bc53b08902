#include "machine.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static int open_in_machine(const char *name, int flags)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_GPUS"), name);
    return open(path, flags | O_CLOEXEC, 0666);
}

fake_machine read_machine(void)
{
    fake_machine m = {0};
    FILE *file = fdopen(open_in_machine("cards", O_RDONLY), "r");
    if (!file || fscanf(file, "%lf %d", &m.release_seconds, &m.nvml_status) != 2)
        abort();
    for (fake_card *c = m.cards; m.count < MOST_CARDS; c++, m.count++)
        if (fscanf(file, "%95s %lld %d %15s %95[^\n]", c->uuid, &c->total, &c->parent, c->traits,
                   c->name) != 5)
            break;
    fclose(file);
    return m;
}

/* The first to see that its process has gone writes the time of death in the file. */
static bool is_still_held(const fake_machine *machine, int file)
{
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double now = (double)clock.tv_sec + (double)clock.tv_nsec * 1e-9, died = now;
    if (read(file, &died, sizeof died) != sizeof died && write(file, &now, sizeof now) < 0)
        abort();
    return now - died < machine->release_seconds;
}

static fake_use add_up(const fake_machine *machine, int card)
{
    fake_use use = {0};
    DIR *listing = fdopendir(open_in_machine("memory", O_DIRECTORY));
    if (!listing)
        abort();
    for (struct dirent *entry; (entry = readdir(listing));) {
        int where, pid;
        long long bytes;
        if (sscanf(entry->d_name, "%d.%d.%lld", &where, &pid, &bytes) != 3 || where != card)
            continue;
        int file = openat(dirfd(listing), entry->d_name, O_RDWR | O_CLOEXEC), user = 0;
        bool is_alive = flock(file, LOCK_EX | LOCK_NB) != 0;
        bool is_late =
            !is_alive && (is(&machine->cards[card], KEEPS_PAGES) || is_still_held(machine, file));
        use.bytes += is_alive || is_late ? bytes : 0;
        use.late_bytes += is_late ? bytes : 0;
        close(file);
        while (user < use.count && use.users[user].pid != pid)
            user++;
        if (!is_alive || user == MOST_USERS)
            continue;
        use.count += user == use.count;
        use.users[user].pid = pid;
        use.users[user].bytes += bytes;
    }
    closedir(listing);
    return use;
}

static int lock_machine(void)
{
    int lock = open_in_machine("memory", O_DIRECTORY);
    flock(lock, LOCK_EX);
    return lock;
}

fake_use read_use(const fake_machine *machine, int card)
{
    int lock = lock_machine();
    fake_use use = add_up(machine, card);
    close(lock);
    return use;
}

void count_reading(void)
{
    int file = open_in_machine("readings", O_WRONLY | O_APPEND);
    if (file >= 0 && (write(file, ".", 1) != 1 || close(file)))
        abort();
}

void pause_if_asked(void)
{
    int folder = open_in_machine(".", O_DIRECTORY);
    if (!renameat(folder, "pause", folder, "paused"))
        while (!faccessat(folder, "paused", F_OK, 0))
            poll(NULL, 0, 10);
    close(folder);
}

static void add_allocation(int card, long long bytes)
{
    static int allocations;
    char name[96];
    snprintf(name, sizeof name, "memory/%d.%d.%lld.%d", card, getpid(), bytes, allocations++);
    flock(open_in_machine(name, O_RDWR | O_CREAT), LOCK_EX);
}

bool take_card(const fake_machine *machine, int card)
{
    int lock = lock_machine();
    bool is_free = !add_up(machine, card).count;
    if (is_free)
        add_allocation(card, 0);
    close(lock);
    return is_free;
}

bool take_memory(const fake_machine *machine, int card, long long bytes)
{
    int lock = lock_machine();
    fake_use use = add_up(machine, card);
    long long taken = use.bytes - (is(&machine->cards[card], KEEPS_PAGES) ? use.late_bytes : 0);
    bool fits = taken + bytes <= machine->cards[card].total;
    if (fits)
        add_allocation(card, bytes);
    close(lock);
    return fits;
}
