/* Stands before the C library's calls that test a file without opening it. Only a trial notes them.
 *
 * The wrappers make the system call themselves: an allocator may call one as it starts, and which
 * of the names the C library has depends on its version. */
#include "base/hash.h"
#include "jobs/watch/watch.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int status_of(int folder, const char *name, void *status, int flags)
{
    return (int)syscall(SYS_newfstatat, folder, name, status, flags);
}

static uint64_t add_status(uint64_t hash, const char *path, int flags, bool *is_link)
{
    struct stat file;
    if (status_of(AT_FDCWD, path, &file, flags))
        return hash64(hash, (uint64_t)errno);
    *is_link = S_ISLNK(file.st_mode);
    hash = hash64(hash64(hash, file.st_mode), (uint64_t)file.st_uid << 32 | file.st_gid);
    /* A folder's times move with every file that is made in it. */
    const char *last = strrchr(path, '/');
    bool is_listing = last && last - path >= 2 && !strcmp(last - 2, "/./");
    if (!S_ISREG(file.st_mode) && !*is_link && !is_listing)
        return hash;
    stamp s = stamp_from(&file);
    return hash64(hash64(hash64(hash, (uint64_t)s.size), (uint64_t)s.modified), (uint64_t)s.inode);
}

int64_t covey_watch_state(const char *path)
{
    bool is_link = false;
    uint64_t hash = add_status(0, path, AT_SYMLINK_NOFOLLOW, &is_link);
    return (int64_t)(is_link ? add_status(hash, path, 0, &is_link) : hash);
}

int64_t covey_watch_first_changed(const char *paths, const int64_t *states, int64_t count)
{
    for (int64_t i = 0; i < count; i++, paths += strlen(paths) + 1)
        if (covey_watch_state(paths) != states[i])
            return i;
    return -1;
}

/* Before the call itself, so that a change in between makes a job's check fail. */
void before_test(int folder, const char *name)
{
    if (!is_trial() || is_searching() || !name || !*name)
        return;
    int cause = errno;
    char path[PATH_MAX];
    if (make_absolute(path, folder, name) && !is_ignored(path)) {
        stamp state = {.size = *name != '/' && folder == AT_FDCWD,
                       .inode = covey_watch_state(path)};
        journal_add((sighting){SAW_TEST, state}, path, strlen(path));
    }
    errno = cause;
}

/* Under another name in C, since older headers define some of these inline. */
#define TEST(result, symbol, parameters, folder, call)                                             \
    COVEY_API result watched_##symbol parameters __asm__(#symbol);                                 \
    result watched_##symbol parameters                                                             \
    {                                                                                              \
        before_test(folder, p);                                                                    \
        return (result)(call);                                                                     \
    }

/* clang-format off */
/* NOLINTBEGIN: the names and signatures are the C library's. */
typedef const char *file_name;
#define STATS(size)                                                                                \
TEST(int, stat##size, (file_name p, void *s), AT_FDCWD, status_of(AT_FDCWD, p, s, 0))              \
TEST(int, lstat##size, (file_name p, void *s), AT_FDCWD, status_of(AT_FDCWD, p, s, AT_SYMLINK_NOFOLLOW)) \
TEST(int, fstatat##size, (int at, file_name p, void *s, int flags), at, status_of(at, p, s, flags)) \
TEST(int, __xstat##size, (int v, file_name p, void *s), AT_FDCWD, ((void)v, status_of(AT_FDCWD, p, s, 0))) \
TEST(int, __lxstat##size, (int v, file_name p, void *s), AT_FDCWD, ((void)v, status_of(AT_FDCWD, p, s, AT_SYMLINK_NOFOLLOW))) \
TEST(int, __fxstatat##size, (int v, int at, file_name p, void *s, int flags), at, ((void)v, status_of(at, p, s, flags)))
STATS()
STATS(64)
TEST(int, statx, (int at, file_name p, int flags, unsigned mask, void *s), at, syscall(SYS_statx, at, p, flags, mask, s))
TEST(int, access, (file_name p, int mode), AT_FDCWD, syscall(SYS_faccessat, AT_FDCWD, p, mode))
TEST(ssize_t, readlink, (file_name p, char *to, size_t size), AT_FDCWD, syscall(SYS_readlinkat, AT_FDCWD, p, to, size))
/* NOLINTEND */
/* clang-format on */
