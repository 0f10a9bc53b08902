/* Writes JSON values. */
#pragma once

#include "jobs/common/text.h"

/* The length of the valid UTF-8 character at `data`, or 0. */
size_t utf8_length(const char *data, size_t available);
/* Whether a terminal might act on this valid character. */
bool is_control(const char *character);

/* Bytes that are not UTF-8 become U+FFFD. */
void json_string(text *to, const char *data, size_t length);
/* The shortest form that reads back exactly; NaN and Infinity as Python spells them. */
void json_number(text *to, double number);
/* With null in place of those. */
void json_finite(text *to, double number);
/* Copies JSON, with null in place of those. */
void json_strict(text *to, const char *json);
/* Adds `"name": `, after a comma unless the object has only just begun. */
void json_key(text *to, const char *name);
void json_member(text *to, const char *name, const char *string);

/* NaN where it is no number. A tensor of one element, which is a list of one, counts. */
double json_single_number(const char *json, bool *is_number);
