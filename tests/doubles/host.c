/* For LD_PRELOAD: files of FAKE_HOST stand in for /proc/meminfo and /proc/vmstat, and the files nfs
 * and nolocks there make every file system look like NFS, or refuse locks. */
#undef _FORTIFY_SOURCE
#include "base/symbol.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/vfs.h>
#include <unistd.h>

static const char *stand_in(const char *name)
{
    static _Thread_local char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_HOST"), name);
    return access(path, F_OK) == 0 ? path : NULL;
}

static const char *redirected(const char *path)
{
    bool is_faked = strcmp(path, "/proc/meminfo") == 0 || strcmp(path, "/proc/vmstat") == 0;
    const char *other = is_faked ? stand_in(path + strlen("/proc/")) : NULL;
    return other ? other : path;
}

FILE *fopen(const char *filename, const char *modes)
{
    FILE *(*real)(const char *, const char *);
    bind_symbol(&real, RTLD_NEXT, "fopen");
    return real(redirected(filename), modes);
}

int open(const char *file, int oflag, ...)
{
    va_list arguments;
    va_start(arguments, oflag);
    int mode = oflag & O_CREAT ? va_arg(arguments, int) : 0;
    va_end(arguments);
    return openat(AT_FDCWD, redirected(file), oflag, mode);
}

int statfs(const char *file, struct statfs *buf)
{
    int (*real)(const char *, struct statfs *);
    bind_symbol(&real, RTLD_NEXT, "statfs");
    int status = real(file, buf);
    if (stand_in("nfs"))
        buf->f_type = 0x6969;
    return status;
}

int fcntl(int fd, int cmd, ...)
{
    va_list arguments;
    va_start(arguments, cmd);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    if (cmd == F_OFD_SETLK && stand_in("nolocks")) {
        errno = ENOLCK;
        return -1;
    }
    int (*real)(int, int, ...);
    bind_symbol(&real, RTLD_NEXT, "fcntl");
    return real(fd, cmd, argument);
}
