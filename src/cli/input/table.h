/* The rows of a CSV or JSON Lines file. Every value stays text. */
#pragma once

#include "base/error.h"
#include "jobs/common/wire.h"

typedef struct table {
    strings names;
    text rows; /* a field for each row, which packs names with their values */
    int row_count;
    strings notes; /* of what was assumed */
} table;

/* `wanted` has whatever the command holds between braces. It shows which line is the header, and
 * which columns no row may lack. `content` is decoded text. */
covey_status table_parse(table *t, const text *content, const strings *wanted);
void table_free(table *t);

/* For the two formats. */
covey_status table_add_row(table *t, const text *row);
__attribute__((format(printf, 2, 3))) void table_note(table *t, const char *format, ...);
covey_status parse_csv(table *t, const char *content, const strings *wanted);
covey_status parse_json_lines(table *t, const char *content, const strings *wanted);

/* The value of `name` in a row, or NULL. */
const char *row_value(field row, const char *name, size_t length);
