/* CSV as people save it. The header is the line that names most of the command's placeholders,
 * which settles both the separator and what is only a title. */
#include "cli/input/decode.h"
#include "cli/input/table.h"

#include <stdlib.h>

enum { HEADER_SEARCH_LINES = 50 };

typedef struct dialect {
    char separator;
    bool trims; /* spaces around values, as the header has them around names */
} dialect;

static const char *after_spaces(const char *at)
{
    return at + strspn(at, " ");
}

/* Gives what follows the closing quote, or NULL without one. */
static const char *read_quoted(text *cell, const char *at)
{
    for (at++; *at; at++) {
        if (*at == '"' && *++at != '"')
            return after_spaces(at);
        text_add_char(cell, *at);
    }
    return NULL;
}

static const char *read_plain(text *cell, const char *at, dialect d)
{
    at = d.trims ? after_spaces(at) : at;
    size_t length = strcspn(at, (char[]){d.separator, '\n', '\0'}), kept = length;
    while (d.trims && kept && at[kept - 1] == ' ')
        kept--;
    text_add(cell, at, kept);
    return at + length;
}

/* Gives the start of the next record, or NULL if this one's quotes are broken. */
static const char *read_record(strings *cells, const char *at, dialect d)
{
    strings_free(cells);
    text cell = {0};
    for (bool has_more = true; has_more; text_cut(&cell, 0)) {
        const char *start = d.trims ? after_spaces(at) : at;
        at = *start == '"' ? read_quoted(&cell, start) : read_plain(&cell, at, d);
        if (at && *at && *at != '\n' && *at != d.separator)
            at = NULL;
        LIST_ADD(*cells, copy_string(text_string(&cell)));
        has_more = at && *at == d.separator;
        if (at && *at)
            at++;
    }
    text_free(&cell);
    return at;
}

static bool is_blank(const char *cell)
{
    return !cell[strspn(cell, " \t")];
}

/* Without the empty cells at its end. */
static int filled_width(const strings *cells)
{
    int width = cells->count;
    while (width && is_blank(cells->items[width - 1]))
        width--;
    return width;
}

typedef struct header {
    const char *start;
    dialect dialect;
    int matches, width;
} header;

static header find_header(const char *content, const strings *wanted)
{
    header best = {0};
    strings cells = {0};
    for (int line = 0; line < HEADER_SEARCH_LINES; line++) {
        content += strspn(content, "\n");
        for (const char *separator = ",;\t|"; *separator; separator++) {
            header h = {.start = content, .dialect = {*separator, true}};
            if (!read_record(&cells, content, h.dialect))
                continue;
            for (int i = 0; i < wanted->count; i++)
                h.matches += strings_find(&cells, wanted->items[i]) >= 0;
            h.width = filled_width(&cells);
            /* Of equal lines the first wins, unless none matches: then the error shows the widest.
             */
            bool is_wider = h.width > best.width && (h.start == best.start || !best.matches);
            if (h.matches > best.matches || (h.matches == best.matches && is_wider))
                best = h;
        }
        content += strcspn(content, "\n");
    }
    strings_free(&cells);
    return best;
}

static bool are_same(const strings *a, const strings *b)
{
    bool same = a->count == b->count;
    for (int i = 0; same && i < a->count; i++)
        same = equal(a->items[i], b->items[i]);
    return same;
}

static covey_status refuse_header(const strings *names)
{
    text list = {0};
    for (int i = 0; i < names->count; i++)
        if (*names->items[i])
            text_format(&list, "%s{%s}", list.length ? " " : "", names->items[i]);
    error_set("the command uses none of its columns, which seem to be %.200s", text_string(&list));
    text_free(&list);
    return COVEY_INVALID;
}

/* Gives where the rows begin. */
static const char *read_header(table *t, header *h)
{
    const char *rows = read_record(&t->names, h->start, h->dialect);
    strings exact = {0};
    h->dialect.trims = !read_record(&exact, h->start, (dialect){h->dialect.separator, false}) ||
                       !are_same(&exact, &t->names);
    strings_free(&exact);
    return rows;
}

static bool has_decimal_comma(const char *value)
{
    static const char digits[] = "0123456789";
    value += *value == '-';
    size_t whole = strspn(value, digits);
    return whole && value[whole] == ',' && strspn(value + whole + 1, digits) &&
           !value[whole + 1 + strspn(value + whole + 1, "0123456789eE+-")];
}

typedef struct oddities {
    bool comma, gap, comment, hash;
} oddities;

/* Once for each kind. A gap often marks a row of units or totals. */
static void note_odd_value(table *t, oddities *noted, int line, const char *name, const char *value)
{
    if (!noted->comma && has_decimal_comma(value)) {
        table_note(t, "line %d: \"%s\" goes to the job as it is, with its comma", line, value);
        noted->comma = true;
    }
    if (!noted->gap && is_blank(value)) {
        table_note(t, "line %d has nothing for {%s}, and is a job all the same", line, name);
        noted->gap = true;
    }
}

static bool is_rule(const char *line)
{
    size_t length = strcspn(line, "\n");
    return strspn(line, "|-: ") == length && memmem(line, length, "--", 2) &&
           memchr(line, '|', length);
}

/* Values such as #ff0000 start with # too, so a line that could be either is mentioned. */
static bool is_no_row(table *t, oddities *noted, const strings *cells, const char *start, int line)
{
    if (!filled_width(cells) || are_same(cells, &t->names) || is_rule(start))
        return true;
    if (*start != '#' || cells->count != t->names.count)
        return *start == '#';
    bool is_comment = start[1] == ' ';
    bool *was_noted = is_comment ? &noted->comment : &noted->hash;
    if (!*was_noted)
        table_note(t,
                   is_comment ? "line %d is left out as a comment; quotes would make it a value"
                              : "line %d is a job; a space after its # would make it a comment",
                   line);
    *was_noted = true;
    return is_comment;
}

static covey_status check_row(const table *t, const strings *cells, const header *h, int line)
{
    int names = 0;
    for (int i = 0; i < cells->count; i++)
        names += *cells->items[i] && strings_find(&t->names, cells->items[i]) >= 0 &&
                 strings_find(cells, cells->items[i]) == i;
    if (names > 1 && names == filled_width(cells))
        return FAIL(COVEY_INVALID, "line %d is a second header, with other columns than the first",
                    line);
    int width = cells->count < h->width ? cells->count : filled_width(cells);
    if (cells->count >= h->width && width <= h->width)
        return COVEY_OK;
    return FAIL(COVEY_INVALID, "line %d has %d value%s, but the header has %d name%s%s", line,
                width, plural(width), h->width, plural(h->width),
                width > h->width ? "; put quotes around a value that holds the separator" : "");
}

static covey_status read_rows(table *t, const char *content, const char *at, const header *h,
                              const strings *wanted)
{
    strings cells = {0};
    text row = {0};
    covey_status status = COVEY_OK;
    oddities noted = {.comma = h->dialect.separator == ','};
    const char *start = content;
    for (int line = 1; !status && at && *at; text_cut(&row, 0)) {
        line += line_number(start, at) - 1;
        start = at;
        if (!(at = read_record(&cells, start, h->dialect)))
            status = FAIL(COVEY_INVALID,
                          "line %d has a quote that is not closed, or text after one; write a "
                          "quote inside quotes as \"\"",
                          line);
        if (status || is_no_row(t, &noted, &cells, start, line) ||
            (status = check_row(t, &cells, h, line)))
            continue;
        for (int i = 0; i < h->width; i++) {
            const char *name = t->names.items[i], *value = cells.items[i];
            if (*name && strings_find(&t->names, name) == i)
                PACK(&row, STRING(name), STRING(value));
            if (strings_find(wanted, name) >= 0)
                note_odd_value(t, &noted, line, name, value);
        }
        status = table_add_row(t, &row);
    }
    strings_free(&cells);
    text_free(&row);
    return status;
}

covey_status parse_csv(table *t, const char *content, const strings *wanted)
{
    header h = find_header(content, wanted);
    if (!h.start)
        return FAIL(COVEY_INVALID, "it has no header: no line of names");
    const char *rows = read_header(t, &h);
    if (!h.matches)
        return refuse_header(&t->names);
    for (int i = 0; i < t->names.count; i++) {
        const char *name = t->names.items[i];
        if (strings_find(&t->names, name) < i && strings_find(wanted, name) >= 0)
            return FAIL(COVEY_INVALID, "two columns are named \"%.100s\"", name);
    }
    if (content + strspn(content, " \t\n,;") < h.start)
        table_note(t, "line %d is the header, and what is above it is left out",
                   line_number(content, h.start));
    return read_rows(t, content, rows, &h, wanted);
}
