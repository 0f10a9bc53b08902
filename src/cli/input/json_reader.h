/* Reads JSON. SQLite validates it and decodes its strings. Values are split here, since SQLite
 * would rewrite numbers, and 1e-3 or 0.10 must stay as it was written. */
#pragma once

#include "covey.h"
#include "jobs/common/text.h"

#include <sqlite3.h>

typedef struct json_reader {
    sqlite3 *sqlite;
    sqlite3_stmt *validate, *decode;
} json_reader;

/* Close it even if this fails. */
covey_status json_reader_open(json_reader *r);
void json_reader_close(json_reader *r);

/* With NaN and Infinity, which Python writes. */
bool json_is_valid(const json_reader *r, const char *json, size_t length);

/* These take valid JSON. */
const char *json_past_spaces(const char *at);
const char *json_value_end(const char *at);
/* Replaces what `to` held. False if the string has \u0000, which becomes U+FFFD. */
bool json_decode_string(text *to, const json_reader *r, const char *json, size_t length);
