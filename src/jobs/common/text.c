#include "jobs/common/text.h"

#include "jobs/common/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char *room_for(text *t, size_t length)
{
    if (!t->data || t->length + length >= t->capacity) {
        t->capacity = (t->length + length) / 2 * 3 + 32;
        t->data = reallocate(t->data, t->capacity);
    }
    return t->data + t->length;
}

void text_add(text *t, const char *data, size_t length)
{
    char *end = room_for(t, length);
    if (length)
        memcpy(end, data, length);
    end[length] = '\0';
    t->length += length;
}

void text_add_string(text *t, const char *string)
{
    text_add(t, string, strlen(string));
}

void text_add_char(text *t, char c)
{
    text_add(t, &c, 1);
}

void text_format(text *t, const char *format, ...)
{
    va_list arguments, again;
    va_start(arguments, format);
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, arguments);
    if (length >= 0) {
        vsnprintf(room_for(t, (size_t)length), (size_t)length + 1, format, again);
        t->length += (size_t)length;
    }
    va_end(again);
    va_end(arguments);
}

void text_cut(text *t, size_t length)
{
    if (length < t->length) {
        t->data[length] = '\0';
        t->length = length;
    }
}

void text_drop_front(text *t, size_t length)
{
    if (length) {
        t->length -= length;
        memmove(t->data, t->data + length, t->length + 1);
    }
}

const char *text_string(const text *t)
{
    return t->data ? t->data : "";
}

void text_free(text *t)
{
    free(t->data);
    *t = (text){0};
}

bool text_read(text *t, int fd, size_t limit)
{
    char block[1 << 14];
    while (t->length <= limit) {
        ssize_t length = read(fd, block, sizeof block);
        if (length < 0 && errno == EINTR)
            continue;
        if (length <= 0)
            return length == 0;
        text_add(t, block, (size_t)length);
    }
    errno = EFBIG;
    return false;
}

bool text_read_file(text *t, const char *path, size_t limit)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool whole = text_read(t, fd, limit);
    int cause = errno;
    close(fd);
    errno = cause;
    return whole;
}

bool write_all(int fd, const char *data, size_t length)
{
    while (length) {
        ssize_t written = write(fd, data, length);
        if (written < 0 && errno == EINTR)
            continue;
        if (written < 0)
            return false;
        data += written;
        length -= (size_t)written;
    }
    return true;
}

size_t escape_length(const char *data, size_t length)
{
    size_t end = 2;
    if (length < end || data[0] != '\033' || data[1] != '[')
        return 0;
    while (end < length && data[end] >= ' ' && data[end] < '@')
        end++;
    return end + (end < length);
}
