#include "jobs/supervisor/supervisor.h"

#include "jobs/supervisor/state.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const double SYNC_INTERVAL = 1;

enum { OWNER, SIGNALS, LISTENER, FIXED_SOURCES };

typedef LIST(channel *) channels;

static void list_channels(channels *all, supervisor *s)
{
    for (int i = 0; i < s->attempts.count; i++)
        if (s->attempts.items[i]->keeper)
            LIST_ADD(*all, &s->attempts.items[i]->keeper->channel);
    for (int i = 0; i < s->clients.count; i++)
        LIST_ADD(*all, &s->clients.items[i]->channel);
    for (int i = 0; i < s->nodes.count; i++)
        LIST_ADD(*all, &s->nodes.items[i]->channel);
}

static struct pollfd watch_channel(channel *c)
{
    channel_flush(c);
    return (struct pollfd){c->ended ? -1 : c->fd, channel_events(c), 0};
}

static double next_deadline(const supervisor *s)
{
    double deadline = s->is_going ? fmin(fmin(s->schedule_at, s->sync_at), s->pressure_at) : NEVER;
    for (int i = 0; i < s->attempts.count; i++)
        deadline = fmin(deadline, s->attempts.items[i]->deadline);
    return deadline;
}

static void accept_clients(supervisor *s)
{
    for (int fd; (fd = control_accept(s->listener)) >= 0;) {
        client *c = allocate(1, sizeof *c);
        c->channel.fd = fd;
        LIST_ADD(s->clients, c);
    }
    if (errno == EMFILE) {
        halt(s, COVEY_SYSTEM, "too many files are open; raise the limit with ulimit -n");
        close(s->listener);
        s->listener = -1;
    }
}

/* Sends what waits to be sent, and receives what arrives by the next deadline. */
static void exchange(supervisor *s)
{
    SCOPED LIST(struct pollfd) set = {0};
    SCOPED channels all = {0};
    list_channels(&all, s);
    LIST_ADD(set, watch_channel(&s->owner));
    LIST_ADD(set, (struct pollfd){s->signals, POLLIN, 0});
    LIST_ADD(set, (struct pollfd){s->is_going ? s->listener : -1, POLLIN, 0});
    for (int i = 0; i < all.count; i++)
        LIST_ADD(set, watch_channel(all.items[i]));
    poll(set.items, (nfds_t)set.count, poll_timeout(next_deadline(s)));

    for (int i = 0; i < all.count; i++)
        if (set.items[FIXED_SOURCES + i].revents)
            channel_receive(all.items[i]);
    if (set.items[OWNER].revents)
        channel_receive(&s->owner);
    if (set.items[SIGNALS].revents) {
        int endings = take_signals(s->signals), both = 1 << SIGTERM | 1 << SIGINT;
        s->owner.ended |= getppid() != s->owner_pid;
        bool is_repeated = s->halt_status == COVEY_CANCELLED || (endings & both) == both;
        if (endings)
            halt(s, COVEY_CANCELLED, "the run was ended by a signal");
        if (endings && is_repeated)
            stop_run(s, 0);
        while (waitpid(-1, NULL, WNOHANG) > 0)
            continue;
    }
    if (set.items[LISTENER].revents)
        accept_clients(s);
}

static void serve_clients(supervisor *s)
{
    for (int i = s->clients.count - 1; i >= 0; i--) {
        client *c = s->clients.items[i];
        read_from_client(s, c);
        if (c->channel.ended) {
            channel_close(&c->channel);
            free(c);
            LIST_REMOVE(s->clients, i);
        }
    }
}

/* Runs before anything is sent, so that nobody hears of what a kill could still undo. */
static void record(supervisor *s)
{
    database *d = &s->store.database;
    bool is_due = now() >= s->sync_at;
    commit_result result = s->is_unsaved && !is_due ? HELD_OFF : database_commit(d);
    if (result == HELD_OFF && !s->is_unsaved)
        tell_owner(s, "another program is reading %s; nothing is saved until it lets go", d->path);
    s->is_unsaved = result == HELD_OFF;
    /* Before the sync, whose failure undoes no commit. */
    if (!s->is_unsaved)
        announce_ends(s, !*d->failure);
    if (is_due && !s->is_unsaved)
        database_sync(d);
    if (is_due)
        s->sync_at = NEVER;
    if (result != NOTHING_TO_COMMIT)
        s->sync_at = fmin(s->sync_at, now() + SYNC_INTERVAL);
    if (*d->failure)
        halt(s, COVEY_SYSTEM, "%s", d->failure);
    else if (!s->is_unsaved)
        sweep_states(s);
}

static void handle_events(supervisor *s)
{
    serve_clients(s);
    read_from_nodes(s);
    for (int i = 0; i < s->attempts.count; i++) {
        attempt *a = s->attempts.items[i];
        if (a->keeper)
            read_from_keeper(s, a);
        if (now() >= a->deadline)
            handle_deadline(s, a);
    }
    read_from_owner(s);
    if (s->owner.ended)
        stop_run(s, 0);
    if (!s->is_going)
        return;
    if (now() >= s->schedule_at)
        schedule(s);
    watch_pressure(s);
    record(s);
}

static bool is_over(const supervisor *s)
{
    for (int i = 0; i < s->attempts.count; i++)
        /* The next run would take memory that is still draining for another program's. */
        if (s->attempts.items[i]->phase != DRAINING || !s->is_stopping)
            return false;
    return s->is_stopping || (s->is_going && s->is_closed && !s->unfinished && !s->is_unsaved);
}

static void close_run(supervisor *s)
{
    announce_ends(s, false);
    close_population(s);
    for (int i = 0; i < s->idle_keepers.count; i++)
        close_keeper(s->idle_keepers.items[i]);
    for (int i = 0; i < s->clients.count; i++) {
        channel_flush(&s->clients.items[i]->channel);
        channel_close(&s->clients.items[i]->channel);
    }
    for (int i = 0; i < s->nodes.count; i++)
        close_node(s->nodes.items[i]);
    database_close(&s->store.database);
    ledger_close(&s->ledger);
    if (s->lock >= 0)
        close(s->lock);
}

/* Waits for the owner to leave: it may be suspended, and must still read how its jobs ended. */
static void wait_for_owner(supervisor *s)
{
    SEND(&s->owner, STRING("closed"), NUMBER(s->halt_status), BYTES(field_of(&s->halt)));
    while (!s->owner.ended) {
        struct pollfd ready[] = {watch_channel(&s->owner), {s->signals, POLLIN, 0}};
        poll(ready, LENGTH(ready), -1);
        channel_receive(&s->owner);
        take_signals(s->signals);
        s->owner.ended |= getppid() != s->owner_pid;
        for (field message; channel_next(&s->owner, &message);)
            s->is_temporary &= !equal(take_string(&message), "keep");
    }
    channel_close(&s->owner);
    if (s->is_temporary)
        folder_discard(s->folder);
}

int supervisor_main(int socket)
{
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    /* Static, since what it holds lasts as long as the process, and is never freed. */
    static supervisor s;
    s = (supervisor){
        .owner.fd = socket,
        .signals = open_signals(),
        .listener = -1,
        .server = -1,
        .lock = -1,
        .ledger = NO_LEDGER,
        .sync_at = NEVER,
    };
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    s.owner_pid = watch_parent();
    while (!is_over(&s)) {
        exchange(&s);
        handle_events(&s);
    }
    close_run(&s);
    wait_for_owner(&s);
    return 0;
}
