#include "gpu/runtime/cache.h"

#include "base/cache_folder.h"
#include "base/digest.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SUBFOLDER_BYTES = 256 << 20 };

/* Then the key's strings with their zeros, then the value. */
typedef struct header {
    char format[16];
    uint64_t size, checksum; /* of the value */
} header;

#define FORMAT "covey cache 1"

static bool find_path(char *path, const char *subfolder, const char *const *key)
{
    char folder[PATH_MAX];
    uint64_t name = 0;
    for (; *key; key++)
        name = digest_text(name, *key);
    return find_cache_folder(folder, sizeof folder) &&
           snprintf(path, PATH_MAX, "%s/%s/%016" PRIx64, folder, subfolder, name) < PATH_MAX;
}

static bool holds_key(FILE *file, const char *const *key)
{
    for (; *key; key++)
        for (size_t i = 0, size = strlen(*key) + 1; i < size; i++)
            if (getc_unlocked(file) != (unsigned char)(*key)[i])
                return false;
    return true;
}

blob cache_read(const char *subfolder, const char *const *key)
{
    char path[PATH_MAX];
    FILE *file = find_path(path, subfolder, key) ? fopen(path, "rbe") : NULL;
    if (!file)
        return (blob){0};
    header h = {0};
    bool matches = fread(&h, sizeof h, 1, file) == 1 && !memcmp(h.format, FORMAT, sizeof FORMAT) &&
                   h.size <= SUBFOLDER_BYTES && holds_key(file, key);
    blob value = {matches ? calloc(h.size + 1, 1) : NULL, h.size};
    if (value.data && fread(value.data, 1, h.size, file) == h.size &&
        digest(0, value.data, h.size) == h.checksum) {
        futimens(fileno(file), NULL);
    } else {
        free(value.data);
        value = (blob){0};
    }
    fclose(file);
    return value;
}

static void make_folders(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
}

/* False once the folder is small enough. */
static bool drop_oldest(DIR *folder)
{
    char oldest[NAME_MAX + 1] = "";
    int64_t total = 0, earliest = INT64_MAX;
    rewinddir(folder);
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat file;
        if (strspn(entry->d_name, "0123456789abcdef") != 16 ||
            fstatat(dirfd(folder), entry->d_name, &file, 0))
            continue;
        total += file.st_size;
        if (file.st_mtime < earliest) {
            earliest = file.st_mtime;
            snprintf(oldest, sizeof oldest, "%s", entry->d_name);
        }
    }
    return total > SUBFOLDER_BYTES && !unlinkat(dirfd(folder), oldest, 0);
}

static bool write_file(int fd, const char *const *key, blob value)
{
    FILE *file = fdopen(fd, "wb");
    if (!file) {
        close(fd);
        return false;
    }
    fwrite(&(header){FORMAT, value.size, digest(0, value.data, value.size)}, sizeof(header), 1,
           file);
    for (; *key; key++)
        fwrite(*key, strlen(*key) + 1, 1, file);
    fwrite(value.data, value.size, 1, file);
    bool is_whole = !ferror(file);
    return !fclose(file) && is_whole;
}

covey_status cache_write(const char *subfolder, const char *const *key, blob value)
{
    char path[PATH_MAX], unfinished[PATH_MAX + 8];
    if (!find_path(path, subfolder, key))
        return FAIL(COVEY_SYSTEM, "there is no folder for the cache: set COVEY_CACHE_DIR");
    make_folders(path);
    snprintf(unfinished, sizeof unfinished, "%s.XXXXXX", path);
    int fd = mkostemp(unfinished, O_CLOEXEC);
    if (fd < 0 || !write_file(fd, key, value) || rename(unfinished, path)) {
        error_set("cannot write %.200s: %s", path, strerror(errno));
        unlink(unfinished);
        return COVEY_SYSTEM;
    }
    return COVEY_OK;
}

void cache_trim(const char *subfolder)
{
    char path[PATH_MAX];
    if (!find_path(path, subfolder, (const char *[]){NULL}))
        return;
    *strrchr(path, '/') = '\0';
    DIR *folder = opendir(path);
    while (folder && drop_oldest(folder))
        continue;
    if (folder)
        closedir(folder);
}

bool file_holding(char *path, const void *address)
{
    Dl_info info;
    struct link_map *map = NULL;
    return dladdr1(address, &info, (void **)&map, RTLD_DL_LINKMAP) &&
           realpath(*map->l_name ? map->l_name : "/proc/self/exe", path);
}

file_description describe_file(const void *address)
{
    file_description d = {"an unknown file"};
    char path[PATH_MAX];
    struct stat file;
    if (file_holding(path, address) && !stat(path, &file))
        snprintf(d.text, sizeof d.text, "%.300s of %jd bytes", strrchr(path, '/') + 1,
                 (intmax_t)file.st_size);
    return d;
}
