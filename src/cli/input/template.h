/* Placeholders in commands. Only known names are replaced, in one pass, so that JSON, ${...} and
 * whatever a value holds all survive. */
#pragma once

#include "support/wire.h"

/* Adds each new name that stands between braces. */
void list_placeholders(strings *names, const char *word);
/* Whether the word is one placeholder and nothing else. */
bool is_placeholder(const char *word);
bool is_builtin(const char *name);

/* {seed}, {dir} and {port} become the supervisor's marks, unless `row` has those names. */
void expand_word(text *to, const char *word, field row, int index);
/* For a shell, {dir} is also quoted as its place needs. */
void expand_shell_line(text *to, const char *line, int index);

/* As a shell would take it, with the marks shown as placeholders again. */
void add_quoted(text *to, field word);
void add_unmarked(text *to, field word);
/* A shell line that does the same, with its control characters written out for printf. */
void add_visible_command(text *to, const char *line);
