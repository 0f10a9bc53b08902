/* Stands before the C library's calls that open or change files, or reach beyond the process. */
#undef _FORTIFY_SOURCE
#include "base/symbol.h"
#include "jobs/watch/watch.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum { NO_DESCRIPTOR = INT_MAX };

bool make_absolute(char *path, int folder, const char *name)
{
    ssize_t length = 0;
    if (*name != '/' && folder == AT_FDCWD) {
        length = getcwd(path, PATH_MAX) ? (ssize_t)strlen(path) : -1;
    } else if (*name != '/') {
        char link[32];
        snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
        length = readlink(link, path, PATH_MAX - 1);
    }
    if (length < 0 || (size_t)length + strlen(name) + 2 > PATH_MAX)
        return false;
    if (length)
        path[length++] = '/';
    memcpy(path + length, name, strlen(name) + 1);
    return true;
}

/* Python reads folder/__pycache__/name.TAG.pyc in place of folder/name.py. */
static bool turn_into_source(char *path)
{
    static const char cache[] = "/__pycache__/";
    char *folder_end = strstr(path, cache);
    if (!folder_end)
        return false;
    const char *name = folder_end + strlen(cache);
    size_t stem = strcspn(name, ".");
    memmove(folder_end + 1, name, stem);
    memcpy(folder_end + 1 + stem, ".py", sizeof ".py");
    return true;
}

static void add(sighting_kind kind, char *path, int fd)
{
    struct stat file;
    sighting seen = {kind, NO_FILE};
    if (turn_into_source(path)) {
        if (kind != SAW_READ || fd < 0)
            return;
        seen.stamp = stamp_of(path, S_IFREG);
    } else if (fd >= 0 && fd != NO_DESCRIPTOR) {
        if (fstat(fd, &file) || !(kind >= SAW_LISTING || S_ISREG(file.st_mode)))
            return;
        seen.stamp = stamp_from(&file);
        if (kind == SAW_WRITE) /* once, however often it is appended to */
            seen.stamp = (stamp){.inode = seen.stamp.inode};
    }
    journal_add(seen, path, strlen(path));
}

/* `fd` is -1 where the call has failed. A file that a job missed is an input too. */
static void see(sighting_kind kind, int folder, const char *name, int fd)
{
    if (!is_watching() || (fd < 0 && (errno != ENOENT || kind == SAW_WRITE)))
        return;
    int cause = errno;
    char path[PATH_MAX];
    if (*name && make_absolute(path, folder, name) && !is_ignored(path))
        add(kind, path, fd);
    errno = cause;
}

static int opened(int fd, int folder, const char *name, int flags)
{
    bool is_replaced = flags & (O_TRUNC | O_EXCL), only_reads = (flags & O_ACCMODE) == O_RDONLY;
    bool only_writes = (flags & O_ACCMODE) == O_WRONLY;
    if (!(flags & (O_PATH | O_DIRECTORY)))
        see(is_replaced || only_writes ? SAW_WRITE
            : only_reads               ? SAW_READ
                                       : SAW_UPDATE,
            folder, name, fd);
    return fd;
}

static FILE *streamed(FILE *stream, const char *name, const char *mode)
{
    int flags = *mode == 'w' ? O_TRUNC : strchr(mode, '+') ? O_RDWR : *mode == 'a' ? O_WRONLY : 0;
    opened(stream ? fileno(stream) : -1, AT_FDCWD, name, flags);
    return stream;
}

static int changed(int status, int folder, const char *name)
{
    see(SAW_WRITE, folder, name, status < 0 ? status : NO_DESCRIPTOR);
    return status;
}

static DIR *listed(DIR *listing, const char *name)
{
    if (!is_searching())
        see(is_child() ? SAW_SEARCH : SAW_LISTING, AT_FDCWD, name, listing ? dirfd(listing) : -1);
    return listing;
}

/* A job makes the same import as a trial does, so only the job may write to its files. The empty
 * name fails to open. */
static const char *spared(const char *name, bool overwrites)
{
    if (!is_trial() || !overwrites || is_ignored(name))
        return name;
    journal_add((sighting){SAW_OVERWRITE, NO_FILE}, name, strlen(name));
    return "";
}

/* Reading takes the data out of it. */
static bool is_pipe(int folder, const char *name)
{
    struct stat file;
    return !fstatat(folder, name, &file, 0) && S_ISFIFO(file.st_mode);
}

static const char *to_open(int folder, const char *name, int flags, const void *caller)
{
    bool writes = (flags & O_ACCMODE) != O_RDONLY;
    if (writes || flags & O_CREAT || (awaits_effect() && is_pipe(folder, name)))
        before_change(name, caller);
    else
        before_test(folder, name);
    return spared(name, writes && !(flags & O_EXCL));
}

static const char *to_stream(const char *name, const char *mode, const void *caller)
{
    return to_open(AT_FDCWD, name, *mode != 'r' || strchr(mode, '+') ? O_RDWR : O_RDONLY, caller);
}

/* Making what is there, or removing what is not, only tests for it. */
static const char *to_make_or_remove(int folder, const char *name, bool makes, const void *caller)
{
    struct stat file;
    if ((awaits_effect() || is_trial()) &&
        makes == (fstatat(folder, name, &file, AT_SYMLINK_NOFOLLOW) != 0))
        before_change(name, caller);
    return name;
}

/* A socket with a path leaves a file, and a second one could not have that path. */
static void before_bind(const struct sockaddr *to, socklen_t size, const void *caller)
{
    if (to && size > offsetof(struct sockaddr_un, sun_path) && to->sa_family == AF_UNIX &&
        to->sa_data[0])
        before_effect(caller);
}

#define TO_MAKE(folder, name) to_make_or_remove(folder, name, true, CALLER)
#define TO_REMOVE(folder, name) to_make_or_remove(folder, name, false, CALLER)
#define TO_CHANGE(name) (before_change(name, CALLER), name)

/* Allocators call this as they start, so it must not look up a symbol. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
COVEY_API char *getenv(const char *name)
{
    if (is_trial())
        journal_add((sighting){SAW_VARIABLE, NO_FILE}, name, strlen(name));
    return secure_getenv(name);
}

/* Each defines a function, in which `real` is the one that it hides. */
#define BIND(name)                                                                                 \
    static __typeof__(name) *real;                                                                 \
    if (!real)                                                                                     \
    bind_symbol(&real, RTLD_NEXT, #name)

#define WRAP(result, name, parameters, call)                                                       \
    COVEY_API result name parameters;                                                              \
    result name parameters                                                                         \
    {                                                                                              \
        BIND(name);                                                                                \
        return call;                                                                               \
    }

#define WRAP_WITH_MODE(name, parameters, call)                                                     \
    COVEY_API int name parameters                                                                  \
    {                                                                                              \
        BIND(name);                                                                                \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        mode_t mode =                                                                              \
            flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;        \
        va_end(rest);                                                                              \
        return call;                                                                               \
    }

/* clang-format off */
/* NOLINTBEGIN: the names and signatures are the C library's. */
typedef const char *file_name;
WRAP_WITH_MODE(open, (file_name p, int flags, ...), opened(real(to_open(AT_FDCWD, p, flags, CALLER), flags, mode), AT_FDCWD, p, flags))
WRAP_WITH_MODE(open64, (file_name p, int flags, ...), opened(real(to_open(AT_FDCWD, p, flags, CALLER), flags, mode), AT_FDCWD, p, flags))
WRAP_WITH_MODE(openat, (int at, file_name p, int flags, ...), opened(real(at, to_open(at, p, flags, CALLER), flags, mode), at, p, flags))
WRAP_WITH_MODE(openat64, (int at, file_name p, int flags, ...), opened(real(at, to_open(at, p, flags, CALLER), flags, mode), at, p, flags))
WRAP(int, __open_2, (file_name p, int flags), opened(real(to_open(AT_FDCWD, p, flags, CALLER), flags), AT_FDCWD, p, flags))
WRAP(int, __open64_2, (file_name p, int flags), opened(real(to_open(AT_FDCWD, p, flags, CALLER), flags), AT_FDCWD, p, flags))
WRAP(int, __openat_2, (int at, file_name p, int flags), opened(real(at, to_open(at, p, flags, CALLER), flags), at, p, flags))
WRAP(int, __openat64_2, (int at, file_name p, int flags), opened(real(at, to_open(at, p, flags, CALLER), flags), at, p, flags))
WRAP(int, creat, (file_name p, mode_t mode), changed(real(spared(TO_CHANGE(p), true), mode), AT_FDCWD, p))
WRAP(int, creat64, (file_name p, mode_t mode), changed(real(spared(TO_CHANGE(p), true), mode), AT_FDCWD, p))
WRAP(FILE *, fopen, (file_name p, const char *mode), streamed(real(to_stream(p, mode, CALLER), mode), p, mode))
WRAP(FILE *, fopen64, (file_name p, const char *mode), streamed(real(to_stream(p, mode, CALLER), mode), p, mode))
WRAP(DIR *, opendir, (file_name p), listed(real(p), p))
WRAP(int, mkdir, (file_name p, mode_t mode), changed(real(TO_MAKE(AT_FDCWD, p), mode), AT_FDCWD, p))
WRAP(int, unlink, (file_name p), changed(real(TO_REMOVE(AT_FDCWD, p)), AT_FDCWD, p))
WRAP(int, remove, (file_name p), changed(real(TO_REMOVE(AT_FDCWD, p)), AT_FDCWD, p))
WRAP(int, unlinkat, (int at, file_name p, int flags), changed(real(at, TO_REMOVE(at, p), flags), at, p))
WRAP(int, link, (file_name from, file_name p), changed(real(from, TO_MAKE(AT_FDCWD, p)), AT_FDCWD, p))
WRAP(int, rename, (file_name from, file_name p), changed(changed(real(from, TO_CHANGE(p)), AT_FDCWD, from), AT_FDCWD, p))
WRAP(int, renameat, (int from_at, file_name from, int at, file_name p), changed(changed(real(from_at, from, at, TO_CHANGE(p)), from_at, from), at, p))

#define TEST(result, name, parameters, folder, ...) WRAP(result, name, parameters, (before_test(folder, p), real(__VA_ARGS__)))
TEST(int, faccessat, (int at, file_name p, int mode, int flags), at, at, p, mode, flags)
TEST(int, euidaccess, (file_name p, int mode), AT_FDCWD, p, mode)
TEST(int, eaccess, (file_name p, int mode), AT_FDCWD, p, mode)

/* Calls such as chmod are left out, since a second one changes nothing more. */
#define EFFECT(result, name, parameters, ...) WRAP(result, name, parameters, (before_effect(CALLER), real(__VA_ARGS__)))
EFFECT(int, rmdir, (file_name p), p)
EFFECT(int, mkdirat, (int at, file_name p, mode_t mode), at, p, mode)
EFFECT(int, mkfifo, (file_name p, mode_t mode), p, mode)
EFFECT(int, mkfifoat, (int at, file_name p, mode_t mode), at, p, mode)
EFFECT(int, symlink, (file_name from, file_name p), from, p)
EFFECT(int, symlinkat, (file_name from, int at, file_name p), from, at, p)
EFFECT(int, linkat, (int from_at, file_name from, int at, file_name p, int flags), from_at, from, at, p, flags)
EFFECT(int, mkstemp, (char *p), p)
EFFECT(int, mkstemp64, (char *p), p)
EFFECT(int, mkostemp, (char *p, int flags), p, flags)
EFFECT(int, mkostemp64, (char *p, int flags), p, flags)
EFFECT(char *, mkdtemp, (char *p), p)
EFFECT(FILE *, freopen, (file_name p, const char *mode, FILE *stream), p, mode, stream)
EFFECT(FILE *, freopen64, (file_name p, const char *mode, FILE *stream), p, mode, stream)
EFFECT(int, listen, (int fd, int backlog), fd, backlog)
EFFECT(int, connect, (int fd, __CONST_SOCKADDR_ARG to, socklen_t size), fd, to, size)
EFFECT(ssize_t, sendto, (int fd, const void *data, size_t length, int flags, __CONST_SOCKADDR_ARG to, socklen_t size), fd, data, length, flags, to, size)
EFFECT(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags), fd, message, flags)
EFFECT(int, kill, (pid_t pid, int signal), pid, signal)
EFFECT(int, killpg, (pid_t group, int signal), group, signal)
EFFECT(int, system, (const char *command), command)
EFFECT(FILE *, popen, (const char *command, const char *mode), command, mode)
EFFECT(int, execvp, (file_name p, char *const arguments[]), p, arguments)
EFFECT(int, posix_spawnp, (pid_t *pid, file_name p, const posix_spawn_file_actions_t *actions, const posix_spawnattr_t *attributes, char *const arguments[], char *const variables[]), pid, p, actions, attributes, arguments, variables)
WRAP(pid_t, fork, (void), (before_effect(CALLER), real()))
WRAP(int, bind, (int fd, __CONST_SOCKADDR_ARG to, socklen_t size), (before_bind(to.__sockaddr__, size, CALLER), real(fd, to, size)))

/* Which of these names the C library has depends on its version. */
#define DIRECT_EFFECT(symbol, parameters, ...)                                                     \
    COVEY_API int watched_##symbol parameters __asm__(#symbol);                                    \
    int watched_##symbol parameters { before_effect(CALLER); return (int)syscall(__VA_ARGS__); }
DIRECT_EFFECT(mknod, (file_name p, mode_t mode, dev_t device), SYS_mknodat, AT_FDCWD, p, mode, device)
DIRECT_EFFECT(mknodat, (int at, file_name p, mode_t mode, dev_t device), SYS_mknodat, at, p, mode, device)
DIRECT_EFFECT(__xmknod, (int v, file_name p, mode_t mode, dev_t *device), SYS_mknodat, ((void)v, AT_FDCWD), p, mode, *device)
DIRECT_EFFECT(__xmknodat, (int v, int at, file_name p, mode_t mode, dev_t *device), SYS_mknodat, ((void)v, at), p, mode, *device)
DIRECT_EFFECT(renameat2, (int from_at, file_name from, int at, file_name p, unsigned flags), SYS_renameat2, from_at, from, at, p, flags)
/* NOLINTEND */
/* clang-format on */

/* Before glibc 2.34 it is in librt, which RTLD_NEXT misses if only an extension module links it. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
COVEY_API int shm_open(const char *name, int flags, mode_t mode)
{
    BIND(shm_open);
    if (!real)
        bind_symbol(&real, dlopen("librt.so.1", RTLD_NOW), "shm_open");
    before_effect(CALLER);
    return real(name, flags, mode);
}
