#include "cli/cli.h"
#include "cli/terminal.h"
#include "jobs/common/json.h"
#include "jobs/common/units.h"
#include "jobs/devices/cards.h"
#include "jobs/run/ledger.h"

#include <inttypes.h>
#include <stdio.h>

static const char HELP[] =
    "Usage: covey devices [--json]\n"
    "Show the GPUs, cores and memory that jobs may use, within CUDA_VISIBLE_DEVICES, the CPU\n"
    "affinity and the cgroup's limits. JOBS counts your covey jobs on each GPU.\n"
    "\n"
    "  --json  print a JSON object, with sizes in bytes, and null for what is unknown\n";

static int jobs_on(const ledger *l, const card *c)
{
    int count = 0;
    for (int i = 0; i < l->others.count; i++)
        for (int j = 0; j < l->others.items[i].reservations.count; j++) {
            const reservation *r = &l->others.items[i].reservations.items[j];
            count += !r->is_claim && equal(r->card, c->uuid);
        }
    return count;
}

static void json_size(text *to, const char *name, int64_t bytes)
{
    json_key(to, name);
    if (bytes == UNKNOWN)
        text_add_string(to, "null");
    else
        text_format(to, "%" PRId64, bytes);
}

static void print_json(const card_list *list, const ledger *l)
{
    text json = {0};
    text_add_string(&json, "{\"gpus\": [");
    for (int i = 0; i < list->count; i++) {
        const card *c = &list->items[i];
        text_format(&json, "%s\n{\"index\": %d, \"jobs\": %d", i ? "," : "", i, jobs_on(l, c));
        json_member(&json, "name", c->name);
        json_member(&json, "uuid", c->uuid);
        json_size(&json, "total_memory", c->state.total);
        json_size(&json, "free_memory", c->state.free);
        json_member(&json, "trouble", c->trouble ? c->trouble : "");
        text_add_char(&json, '}');
    }
    printf("%s], \"cores\": %d, \"free_memory\": %" PRId64 "}\n", text_string(&json),
           covey_available_cores(), covey_available_memory());
    text_free(&json);
}

static void print_table(const card_list *list, const ledger *l)
{
    static const char *const headings[] = {"GPU", "NAME", "FREE", "TOTAL", "JOBS", "UUID", "NOTE"};
    sheet s = {.columns = LENGTH(headings)};
    for (int i = 0; i < LENGTH(headings); i++)
        sheet_add(&s, "%s", headings[i]);
    for (int i = 0; i < list->count; i++) {
        const card *c = &list->items[i];
        sheet_add(&s, "%d", i);
        sheet_add(&s, "%s", c->name);
        sheet_add(&s, "%s", size_words(c->state.free).string);
        sheet_add(&s, "%s", size_words(c->state.total).string);
        sheet_add(&s, "%d", jobs_on(l, c));
        sheet_add(&s, "%.12s", c->uuid);
        sheet_add(&s, "%s",
                  c->trouble                   ? c->trouble
                  : c->state.is_unified        ? "shares the host's memory"
                  : c->state.takes_one_process ? "takes one process at a time"
                                               : "");
    }
    if (list->count)
        sheet_print(&s);
    else
        puts("No GPU is visible, so jobs run on the CPU.");
    strings_free(&s.cells);
    int cores = covey_available_cores();
    printf("%d core%s, %s of memory free\n", cores, plural(cores),
           size_words(covey_available_memory()).string);
}

int devices_main(char **arguments)
{
    static const flag flags[] = {{"--json", NO_VALUE}};
    flag_reader r = {arguments, "devices", HELP, flags, .flag_count = LENGTH(flags)};
    bool as_json = false;
    for (int found; (found = next_flag(&r)) != NO_MORE; as_json = true)
        if (found == OPERAND)
            refuse("`covey devices` takes no \"%s\"", r.value);
    cards found = {0};
    if (cards_discover(&found))
        refuse("%s", covey_last_error());
    if (*found.notice)
        say("%s", found.notice);
    ledger l = NO_LEDGER;
    if (ledger_look(&l))
        say("cannot count covey's jobs: %s", covey_last_error());
    (as_json ? print_json : print_table)(&found.list, &l);
    ledger_close(&l);
    cards_close(&found);
    return 0;
}
