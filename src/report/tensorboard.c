/* TensorBoard's event files: a folder for each member and each group, and in it records that each
 * hold an Event, a protocol buffer. Numbers are little-endian, as on every machine that covey
 * supports. */
#include "jobs/run/folder.h"
#include "report/report.h"
#include "support/clock.h"
#include "support/draft.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { LONGEST_LABEL = 100 };

/* A field's number times 8, plus its type: 0 for an integer, 1 a double, 2 bytes and 5 a float. */
enum {
    EVENT_WALL_TIME = 1 * 8 + 1,
    EVENT_STEP = 2 * 8,
    EVENT_FILE_VERSION = 3 * 8 + 2,
    EVENT_SUMMARY = 5 * 8 + 2,
    EVENT_SESSION_LOG = 7 * 8 + 2,
    SUMMARY_VALUE = 1 * 8 + 2,
    VALUE_TAG = 1 * 8 + 2,
    VALUE_SIMPLE = 2 * 8 + 5,
};

static void add_varint(text *to, uint64_t number)
{
    for (; number >= 0x80; number >>= 7)
        text_add_char(to, (char)(number | 0x80));
    text_add_char(to, (char)number);
}

static void add_bytes(text *to, int key, const char *data, size_t length)
{
    add_varint(to, (uint64_t)key);
    add_varint(to, length);
    text_add(to, data, length);
}

static uint32_t masked_crc32c(const char *data, size_t length)
{
    static uint32_t table[256];
    for (uint32_t i = table[1] ? 256 : 0; i < 256; i++) {
        table[i] = i;
        for (int bit = 0; bit < 8; bit++)
            table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0x82F63B78U : 0);
    }
    uint32_t crc = ~0U;
    for (size_t i = 0; i < length; i++)
        crc = table[(crc ^ (unsigned char)data[i]) & 0xFF] ^ crc >> 8;
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xA282EAD8U;
}

static void add_checked(text *to, const void *data, size_t length)
{
    uint32_t check = masked_crc32c(data, length);
    text_add(to, data, length);
    text_add(to, (const char *)&check, sizeof check);
}

static void add_event(text *to, double time, double step, int key, const char *data, size_t length)
{
    SCOPED text event = {0};
    add_varint(&event, EVENT_WALL_TIME);
    text_add(&event, (const char *)&time, sizeof time);
    add_varint(&event, EVENT_STEP);
    add_varint(&event, fabs(step) < 0x1p63 ? (uint64_t)(int64_t)step : 0);
    add_bytes(&event, key, data, length);
    uint64_t size = event.length;
    add_checked(to, &size, sizeof size);
    add_checked(to, event.data, event.length);
}

typedef struct scalar {
    point at;
    const char *name, *suffix;
} scalar;

typedef LIST(scalar) scalars;

static void add_scalar(text *to, double time, const scalar *s)
{
    SCOPED text tag = {0}, value = {0}, summary = {0};
    float single = (float)s->at.value;
    add_printable(&tag, s->name, strlen(s->name));
    text_add_string(&tag, s->suffix);
    add_bytes(&value, VALUE_TAG, text_string(&tag), tag.length);
    add_varint(&value, VALUE_SIMPLE);
    text_add(&value, (const char *)&single, sizeof single);
    add_bytes(&summary, SUMMARY_VALUE, value.data, value.length);
    add_event(to, time, s->at.step, EVENT_SUMMARY, summary.data, summary.length);
}

static int compare_scalars(const void *first, const void *second)
{
    const scalar *a = first, *b = second;
    if (a->at.report != b->at.report)
        return a->at.report < b->at.report ? -1 : 1;
    return equal(a->name, b->name) ? strcmp(a->suffix, b->suffix) : strcmp(a->name, b->name);
}

/* `band` is NULL for a member's curve. TensorBoard's steps are whole, so others are counted. */
static void list_curve(scalars *to, const column *c, const points *curve, const statistic *band)
{
    for (int i = 0; i < curve->count; i++) {
        point p = curve->items[i];
        p.step = c->has_fractional_steps ? i + 1 : p.step;
        LIST_ADD(*to, (scalar){p, c->name, ""});
        if (band && band[i].count > 1)
            LIST_ADD(*to, (scalar){{p.report, p.step, band[i].std}, c->name, "/std"});
        if (band)
            LIST_ADD(*to, (scalar){{p.report, p.step, band[i].count}, c->name, "/count"});
    }
}

/* In the order of the reports, so that a job's later reports only lengthen it. */
static void add_events(text *to, scalars *all, double time)
{
    static const char VERSION[] = "brain.Event:2", STARTED[] = {1 * 8, 1};
    qsort(all->items, (size_t)all->count, sizeof *all->items, compare_scalars);
    add_event(to, time, 0, EVENT_FILE_VERSION, VERSION, strlen(VERSION));
    /* TensorBoard then drops what earlier files hold from this step on. */
    add_event(to, time, all->items[0].at.step, EVENT_SESSION_LOG, STARTED, sizeof STARTED);
    for (int i = 0; i < all->count; i++)
        add_scalar(to, time, &all->items[i]);
}

static file_path events_path(const char *folder, int generation)
{
    return path_of("%s/events.out.tfevents.%010d.covey", folder, generation);
}

/* TensorBoard reads each byte once, so a history that was rewritten needs a later file. */
static bool extend_events(const char *folder, const text *events)
{
    SCOPED text written = {0};
    int generation = 0;
    while (access(events_path(folder, generation + 1).string, F_OK) == 0)
        generation++;
    bool is_read = text_read_file(&written, events_path(folder, generation).string, events->length);
    bool goes_on = is_read ? memcmp(text_string(&written), events->data, written.length) == 0
                           : errno == ENOENT;
    size_t start = goes_on ? written.length : 0;
    int file = open(events_path(folder, generation + !goes_on).string,
                    O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, goes_on ? 0666 : 0600);
    if (file >= 0 && !goes_on)
        copy_permissions(file, events_path(folder, generation).string);
    bool is_written = file >= 0 && write_all(file, events->data + start, events->length - start);
    is_written &= file >= 0 && close(file) == 0;
    return is_written;
}

static text folder_for(const char *parent, const char *noun, int64_t id, const char *label)
{
    text path = text_of("%s/%s-%" PRId64 "%s", parent, noun, id, *label ? "_" : "");
    for (const char *at = label; *at && at < label + LONGEST_LABEL; at++)
        text_format(&path, "%c", isalnum((unsigned char)*at) || strchr("=.-+", *at) ? *at : '_');
    return path;
}

static covey_status write_scalars(const char *folder, scalars *all, const member *first)
{
    if (!all->count)
        return COVEY_OK;
    SCOPED text events = {0};
    add_events(&events, all,
               first->attempts.count ? first->attempts.items[0].started : calendar_time());
    if (!make_with_parents(folder) || !extend_events(folder, &events))
        return FAIL(COVEY_SYSTEM, "cannot write %.300s: %s", folder, strerror(errno));
    return COVEY_OK;
}

static covey_status write_member(const char *folder, const study *s, const member *m)
{
    SCOPED scalars all = {0};
    for (int i = 0; i < m->cells.count; i++)
        list_curve(&all, &s->columns.items[i], &m->cells.items[i].curve, NULL);
    SCOPED text own = folder_for(folder, s->noun, m->id, m->label);
    return write_scalars(own.data, &all, m);
}

/* A mean changes while members run, and each change would need a new file. So it waits for them. */
static covey_status write_group(const char *folder, const study *s, const group *g,
                                const column_order *shown)
{
    if (s->is_live && g->state_counts.running + g->state_counts.queued)
        return COVEY_OK;
    SCOPED scalars all = {0};
    for (int i = 0; i < s->columns.count; i++)
        list_curve(&all, &s->columns.items[i], &g->cells[i].cell.curve, g->cells[i].band);
    SCOPED text label = {0};
    for (int i = 0; i < shown->count; i++) {
        const cell *c = &g->cells[shown->items[i]].cell;
        if (c->kind != ABSENT)
            text_format(&label, "%s%s=%s", label.length ? " " : "",
                        s->columns.items[shown->items[i]].name, c->written);
    }
    SCOPED text own = folder_for(folder, "group", g->id, text_string(&label));
    return write_scalars(own.data, &all, g->members.items[0]);
}

covey_status write_tensorboard(const char *folder, const study *s)
{
    SCOPED column_order shown = shown_group_columns(s);
    for (int i = 0; i < s->members.count; i++)
        TRY(write_member(folder, s, &s->members.items[i]));
    for (int i = 0; i < s->groups.count; i++)
        TRY(write_group(folder, s, &s->groups.items[i], &shown));
    return COVEY_OK;
}
