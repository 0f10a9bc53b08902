#include "cli/input/decode.h"

#include "jobs/common/json.h"
#include "jobs/common/memory.h"

#include <errno.h>
#include <iconv.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

enum { INPUT_LIMIT = 1000 * 1000 * 1000 };

int line_number(const char *start, const char *at)
{
    int line = 1;
    for (; start < at; start++)
        line += *start == '\n';
    return line;
}

static covey_status from_utf16(text *content)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return FAIL(COVEY_INVALID,
                    "it is UTF-16, which this system cannot convert; save it as UTF-8");
    size_t left = content->length, capacity = 2 * left, room = capacity;
    char *from = content->data, *converted = allocate(capacity, 1), *to = converted;
    bool is_whole = iconv(converter, &from, &left, &to, &room) != (size_t)-1;
    iconv_close(converter);
    text_cut(content, 0);
    text_add(content, converted, capacity - room);
    free(converted);
    return is_whole ? COVEY_OK : FAIL(COVEY_INVALID, "it starts as UTF-16, but is damaged");
}

covey_status decode_text(text *content)
{
    static const char mark[] = "\xEF\xBB\xBF";
    const char *data = text_string(content);
    if (starts_with(data, "PK\3\4") || starts_with(data, "\xD0\xCF\x11\xE0"))
        return FAIL(COVEY_INVALID, "it is a workbook or an archive, not text; save it as CSV");
    if ((starts_with(data, "\xFF\xFE") || starts_with(data, "\xFE\xFF")) && from_utf16(content))
        return COVEY_INVALID;
    data = text_string(content);
    if (strlen(data) < content->length)
        return FAIL(COVEY_INVALID,
                    "line %d has a zero byte, so it is not plain text; save it as UTF-8",
                    line_number(data, data + strlen(data)));
    size_t kept = 0;
    for (size_t i = 0; i < content->length; i++) {
        bool starts_line = !kept || content->data[kept - 1] == '\n';
        /* Files that were joined have a mark where each began. DOS ended its files with ^Z. */
        if (starts_line && starts_with(data + i, mark))
            i += strlen(mark) - 1;
        else if (data[i] == '\r' && data[i + 1] != '\n')
            content->data[kept++] = '\n';
        else if (data[i] != '\r' && (data[i] != '\032' || data[i + 1]))
            content->data[kept++] = data[i];
    }
    text_cut(content, kept);
    return COVEY_OK;
}

covey_status require_utf8(const text *content)
{
    const char *data = text_string(content);
    for (size_t i = 0, size; i < content->length; i += size)
        if (!(size = utf8_length(data + i, content->length - i)))
            return FAIL(
                COVEY_INVALID,
                "line %d is not UTF-8, and its encoding cannot be told; save the file as UTF-8",
                line_number(data, data + i));
    return COVEY_OK;
}

covey_status read_input(text *content, const char *path)
{
    if (equal(path, "-") ? text_read(content, STDIN_FILENO, INPUT_LIMIT)
                         : text_read_file(content, path, INPUT_LIMIT))
        return decode_text(content);
    return FAIL(COVEY_INVALID, "%s",
                errno == EFBIG ? "it is over the limit of 1 GB" : strerror(errno));
}
