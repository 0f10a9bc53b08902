#pragma once

#include "base/error.h"
#include "jobs/common/text.h"

/* Makes a file's bytes plain text with \n line ends, whatever saved it. */
covey_status decode_text(text *content);
covey_status require_utf8(const text *content);
/* Reads and decodes a file, or standard input for "-". */
covey_status read_input(text *content, const char *path);

/* Counted from 1. */
int line_number(const char *start, const char *at);
