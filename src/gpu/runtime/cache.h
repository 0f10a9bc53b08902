/* Files that are kept between processes and can be made again: compiled kernels, and verdicts. */
#pragma once

#include "base/error.h"

#include <stddef.h>

typedef struct blob {
    void *data;
    size_t size;
} blob;

/* A key is a list of strings that ends in NULL. The file holds the whole key and a checksum, so a
 * damaged file or another key's counts as absent: `data` is then NULL, and otherwise the caller's
 * to free. */
blob cache_read(const char *subfolder, const char *const *key);
/* Writes atomically. */
covey_status cache_write(const char *subfolder, const char *const *key, blob value);
/* A subfolder that has grown too large loses its least recently used files. */
void cache_trim(const char *subfolder);

/* Writes the real path, of PATH_MAX bytes, of the loaded file that holds this address. */
bool file_holding(char *path, const void *address);

typedef struct file_description {
    char text[400];
} file_description;

/* That file's real name and size, which change with its version. */
file_description describe_file(const void *address);
