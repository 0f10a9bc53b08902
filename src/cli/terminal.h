/* Text for people to read: in columns, and with no control codes of a job's making. */
#pragma once

#include "jobs/common/memory.h"
#include "jobs/common/text.h"

/* Leaves out escape sequences, and shows other control characters as spaces. */
void add_printable(text *to, const char *data, size_t length);
/* Indented, and of a progress bar only the last state. */
void add_last_lines(text *to, const char *data, size_t length, int count);

/* Cut to `width`, unless that is 0. */
void add_cut_line(text *to, const char *line, int width);

typedef struct extent {
    int rows, columns; /* both 0 off a terminal */
} extent;

extent terminal_size(int fd);

typedef struct sheet {
    int columns;
    strings cells; /* row by row */
} sheet;

__attribute__((format(printf, 2, 3))) void sheet_add(sheet *s, const char *format, ...);
/* Cuts lines to `width` unless it is 0, leaves out columns that have only a heading, and frees the
 * cells. */
void sheet_finish(text *to, sheet *s, int width);
void sheet_print(sheet *s);
