/* memfd memory is outside /dev/shm and its size limit, and has no name that could be left behind.
 */
#include "base/arithmetic.h"
#include "base/error.h"
#include "jobs/private.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Smaller writes are not worth a look at /proc. */
enum { LARGE = 16 << 20 };
enum { ALIGNMENT = 64 };

const char *covey_jobs_error(void)
{
    return covey_last_error();
}

static int64_t whole_pages(int64_t size)
{
    return round_up(size, sysconf(_SC_PAGESIZE));
}

covey_status covey_segment_create(int *fd)
{
    *fd = memfd_create("covey", MFD_CLOEXEC);
    if (*fd >= 0)
        return COVEY_OK;
    return FAIL(COVEY_SYSTEM, "cannot create shared memory: %s%s", strerror(errno),
                errno == EMFILE ? "; each call of share keeps a file open, so share a whole list "
                                  "in one call"
                                : "");
}

covey_status covey_segment_append(int64_t *offset, int fd, const void *data, int64_t size,
                                  bool starts_page)
{
    /* The kernel would not refuse the write, but kill a process. */
    int64_t available = size < LARGE ? INT64_MAX : covey_available_memory();
    if (size > available)
        return FAIL(COVEY_NO_MEMORY, "cannot share %.2f GB: only %.2f GB of memory is available",
                    (double)size / 1e9, (double)available / 1e9);
    int64_t end = lseek(fd, 0, SEEK_END);
    *offset = (starts_page ? whole_pages(end) : round_up(end, ALIGNMENT)) +
              (int64_t)((uintptr_t)data % ALIGNMENT);
    for (int64_t done = 0; done < size;) {
        ssize_t written =
            pwrite(fd, (const char *)data + done, (size_t)(size - done), *offset + done);
        if (written < 0 && errno != EINTR) {
            int cause = errno;
            covey_segment_discard(fd, *offset, size);
            return FAIL(cause == ENOMEM || cause == ENOSPC ? COVEY_NO_MEMORY : COVEY_SYSTEM,
                        "cannot write to shared memory: %s", strerror(cause));
        }
        done += max64(written, 0);
    }
    return COVEY_OK;
}

void covey_segment_discard(int fd, int64_t offset, int64_t size)
{
    int64_t lead = offset % sysconf(_SC_PAGESIZE);
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset - lead,
              whole_pages(lead + size));
}

static covey_status map(void **address, int fd, int64_t offset, int64_t size, int flags)
{
    *address = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, flags, fd, offset);
    if (*address == MAP_FAILED)
        return FAIL(COVEY_NO_MEMORY, "cannot map shared memory: %s", strerror(errno));
    return COVEY_OK;
}

covey_status covey_segment_map(void **address, int fd, int64_t offset, int64_t size)
{
    return map(address, fd, offset, size, MAP_SHARED);
}

covey_status covey_segment_attach(void **address, pid_t creator, int fd, uint64_t inode,
                                  int64_t offset, int64_t size)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", creator, fd);
    int own = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (own < 0)
        return FAIL(COVEY_SYSTEM, "cannot open shared memory at %s: %s", path, strerror(errno));
    struct stat file;
    covey_status status;
    if (fstat(own, &file) || file.st_ino != inode || file.st_size < offset + size)
        status = FAIL(COVEY_SYSTEM, "the shared memory at %s has been freed", path);
    else
        status = map(address, own, offset, size, MAP_PRIVATE | MAP_NORESERVE);
    close(own);
    return status;
}

void covey_segment_unmap(void *address, int64_t size)
{
    munmap(address, (size_t)size);
}

bool covey_segment_holds(int fd, int64_t offset, const void *data, int64_t size)
{
    void *pages;
    int64_t lead = offset % sysconf(_SC_PAGESIZE);
    if (map(&pages, fd, offset - lead, lead + size, MAP_SHARED))
        return false;
    bool same = memcmp((char *)pages + lead, data, (size_t)size) == 0;
    covey_segment_unmap(pages, lead + size);
    return same;
}
