#include "cli/input/template.h"

#include <ctype.h>

static const char *const LATE_NAMES[] = {"seed", "dir", "port"};

/* The length of the name, if a placeholder starts at `at`. */
static size_t name_length(const char *word, const char *at)
{
    if (*at != '{' || (at > word && at[-1] == '$'))
        return 0;
    size_t length = strcspn(at + 1, "{}");
    return at[1 + length] == '}' ? length : 0;
}

void list_placeholders(strings *names, const char *word)
{
    SCOPED text name = {0};
    for (const char *at = word; *at; at++) {
        text_cut(&name, 0);
        text_add(&name, at + 1, name_length(word, at));
        if (name.length && strings_find(names, name.data) < 0)
            LIST_ADD(*names, copy_string(name.data));
    }
}

bool is_placeholder(const char *word)
{
    size_t length = name_length(word, word);
    return length && !word[length + 2];
}

static bool names(const char *name, size_t length, const char *wanted)
{
    return length == strlen(wanted) && starts_with(name, wanted);
}

static bool add_builtin(text *to, const char *name, size_t length, int index)
{
    if (names(name, length, "index")) {
        text_format(to, "%d", index);
        return true;
    }
    for (int i = 0; i < LENGTH(LATE_NAMES); i++)
        if (names(name, length, LATE_NAMES[i])) {
            text_add(to, (char[]){'\0', *name}, 2);
            return true;
        }
    return false;
}

bool is_builtin(const char *name)
{
    return equal(name, "index") || INDEX_IN(name, LATE_NAMES) >= 0;
}

void expand_word(text *to, const char *word, field row, int index)
{
    for (const char *at = word; *at; at++) {
        size_t length = name_length(word, at);
        const char *value = length ? packed_value(row, at + 1, length) : NULL;
        if (value)
            text_add_string(to, value);
        if (value || add_builtin(to, at + 1, length, index))
            at += length + 1;
        else
            text_add_char(to, *at);
    }
}

void expand_shell_line(text *to, const char *line, int index)
{
    char quote = '\0';
    for (const char *at = line; *at; at++) {
        size_t length = name_length(line, at);
        bool is_dir = names(at + 1, length, "dir");
        if (is_dir)
            text_add_string(to, quote == '"'    ? "${COVEY_JOB_DIR}"
                                : quote == '\'' ? "'\"$COVEY_JOB_DIR\"'"
                                                : "\"$COVEY_JOB_DIR\"");
        if (is_dir || add_builtin(to, at + 1, length, index)) {
            at += length + 1;
            continue;
        }
        text_add_char(to, *at);
        if (*at == '\\' && quote != '\'' && at[1] && strchr("\\\"'", at[1]))
            text_add_char(to, *++at);
        else if (*at == quote)
            quote = '\0';
        else if (!quote && (*at == '"' || *at == '\''))
            quote = *at;
    }
}

void add_unmarked(text *to, field word)
{
    for (size_t i = 0; i < word.length; i++) {
        if (word.data[i]) {
            text_add_char(to, word.data[i]);
            continue;
        }
        i++;
        for (int j = 0; j < LENGTH(LATE_NAMES); j++)
            if (*LATE_NAMES[j] == word.data[i])
                text_format(to, "{%s}", LATE_NAMES[j]);
    }
}

void add_quoted(text *to, field word)
{
    bool is_plain = word.length > 0;
    for (size_t i = 0; i < word.length; i++)
        is_plain &= isalnum((unsigned char)word.data[i]) || strchr("%+,-./:=@_", word.data[i]);
    SCOPED text plain = {0};
    add_unmarked(&plain, word);
    text_add_string(to, is_plain ? "" : "'");
    for (const char *at = text_string(&plain); *at; at++) {
        if (*at == '\'')
            text_add_string(to, "'\\'");
        text_add_char(to, *at);
    }
    text_add_string(to, is_plain ? "" : "'");
}

static size_t control_length(const char *at, size_t length)
{
    size_t size = utf8_length(at, length);
    return size && is_control(at) && !strchr("\t\n", *at) ? size : direction_length(at, length);
}

void add_visible_command(text *to, const char *line)
{
    char quote = '\0';
    bool is_escaped = false;
    for (const char *at = line, *end = line + strlen(line); at < end; at++) {
        size_t size = control_length(at, (size_t)(end - at));
        if (size) {
            /* Outside quotes its backslash means nothing, and within them it stands for itself. */
            text_cut(to, to->length - (is_escaped && !quote));
            text_add_string(to, quote == '\'' ? "'\"" : !quote ? "\"" : is_escaped ? "\\" : "");
            text_add_string(to, "$(printf '");
            for (size_t i = 0; i < size; i++)
                text_format(to, "\\%03o", (unsigned char)at[i]);
            text_add_string(to, quote == '\'' ? "')\"'" : !quote ? "')\"" : "')");
            at += size - 1;
            is_escaped = false;
            continue;
        }
        text_add_char(to, *at);
        if (!is_escaped && *at == quote)
            quote = '\0';
        else if (!is_escaped && !quote && (*at == '"' || *at == '\''))
            quote = *at;
        is_escaped = !is_escaped && *at == '\\' && quote != '\'';
    }
}
