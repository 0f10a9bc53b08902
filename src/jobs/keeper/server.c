#include "jobs/keeper/keeper.h"

#include "support/process.h"
#include "support/text.h"

#include <errno.h>
#include <poll.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* A message that may carry a descriptor. */
typedef struct envelope {
    struct iovec data;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr header;
} envelope;

static void prepare(envelope *e, char *message, size_t length)
{
    *e = (envelope){.data = {message, length}};
    e->header = (struct msghdr){.msg_iov = &e->data,
                                .msg_iovlen = 1,
                                .msg_control = e->control,
                                .msg_controllen = sizeof e->control};
}

int server_request_keeper(int server, field kind)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return -1;
    SCOPED text message = {0};
    PACK(&message, STRING("keeper"), BYTES(kind));
    envelope e;
    prepare(&e, message.data, message.length);
    struct cmsghdr *rights = (struct cmsghdr *)e.control;
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    memcpy(CMSG_DATA(rights), &ends[1], sizeof(int));
    int cause = sendmsg(server, &e.header, MSG_NOSIGNAL) > 0 ? 0 : errno;
    close(ends[1]);
    return cause ? close_and_fail(ends[0], cause) : ends[0];
}

void server_tell(int server, field kind, field news)
{
    SCOPED text message = {0};
    PACK(&message, STRING("imports"), BYTES(kind), BYTES(news));
    send(server, message.data, message.length, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static pids keepers;
static int signals = -1;

void covey_server_forked(pid_t child)
{
    if (child == 0)
        close(signals);
    else
        LIST_ADD(keepers, child);
}

void covey_server_follow(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

static void reap_keepers(void)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (int i = 0; i < keepers.count; i++)
            if (keepers.items[i] == pid)
                LIST_REMOVE(keepers, i);
        if (status)
            end_descendants(&keepers);
    }
}

int64_t covey_server_next(int *link, char *message, int64_t capacity, int socket, int other,
                          pid_t owner, bool waits)
{
    if (signals < 0) {
        signals = open_signals();
        prctl(PR_SET_CHILD_SUBREAPER, 1);
        watch_parent();
    }
    *link = -1;
    while (getppid() == owner) {
        struct pollfd ready[] = {{socket, POLLIN, 0}, {signals, POLLIN, 0}, {other, POLLIN, 0}};
        if (poll(ready, LENGTH(ready), waits ? -1 : 0) == 0)
            return 0;
        if (take_signals(signals))
            break;
        reap_keepers();
        if (ready[2].revents)
            return 0;
        if (!ready[0].revents)
            continue;
        envelope e;
        prepare(&e, message, (size_t)capacity);
        ssize_t length = recvmsg(socket, &e.header, MSG_CMSG_CLOEXEC);
        if (length <= 0)
            break;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&e.header);
        if (rights)
            memcpy(link, CMSG_DATA(rights), sizeof *link);
        return e.header.msg_flags & MSG_TRUNC ? 0 : length;
    }
    return -1;
}

void covey_server_compact(void)
{
    enum { COLLAPSE = 25 /* MADV_COLLAPSE, since Linux 6.1 */, MAPS_LIMIT = 16 << 20 };
    SCOPED text maps = {0};
    text_read_file(&maps, "/proc/self/maps", MAPS_LIMIT);
    for (char *rest = maps.data, *line; (line = strsep(&rest, "\n"));) {
        char *start, *end;
        bool is_heap = strstr(line, " rw-p ") && !strchr(line, '/') && !strstr(line, "[stack]");
        if (is_heap && sscanf(line, "%p-%p", (void **)&start, (void **)&end) == 2)
            madvise(start, (size_t)(end - start), COLLAPSE);
    }
}
