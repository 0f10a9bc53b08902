/* A growing run of bytes, which may hold zeros and always ends in one. All zeros is empty. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

typedef struct text {
    char *data;
    size_t length, capacity;
} text;

void text_add(text *t, const char *data, size_t length);
void text_add_string(text *t, const char *string);
void text_add_char(text *t, char c);
__attribute__((format(printf, 2, 3))) void text_format(text *t, const char *format, ...);
void text_cut(text *t, size_t length);
void text_drop_front(text *t, size_t length);
const char *text_string(const text *t);
void text_free(text *t);

/* Adds all that `fd` gives. False with errno set; EFBIG past `limit` bytes. */
bool text_read(text *t, int fd, size_t limit);
bool text_read_file(text *t, const char *path, size_t limit);
bool write_all(int fd, const char *data, size_t length);

/* The length of the terminal's control sequence at `data`, such as a colour; or 0. */
size_t escape_length(const char *data, size_t length);

static inline bool equal(const char *a, const char *b)
{
    return strcmp(a, b) == 0;
}

static inline bool starts_with(const char *string, const char *prefix)
{
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

static inline const char *plural(long count)
{
    return count == 1 ? "" : "s";
}
