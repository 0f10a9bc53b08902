/* Every parser of what users type, save or send, under libFuzzer: `make fuzz`. The first byte
 * chooses the parser. */
#include "cli/input/decode.h"
#include "cli/input/workload.h"
#include "cli/report/formats.h"
#include "jobs/commands/metrics.h"
#include "jobs/common/json.h"
#include "jobs/common/units.h"
#include "jobs/devices/cards.h"
#include "jobs/run/options.h"

#include <stdlib.h>

static void require(bool fact)
{
    if (!fact)
        abort();
}

static void check_jobs(workload *w, covey_status status)
{
    int count = 0;
    for (field messages = field_of(&w->messages); messages.length; count++) {
        field message = take_field(&messages);
        require(equal(take_string(&message), "job"));
    }
    require(count == w->count && (status ? *covey_last_error() : count > 0));
    workload_free(w);
}

static void as_table(text *input)
{
    workload w = {0};
    char *command[] = {"run", "{a}", "--b={b}", "{seed}", NULL};
    if (decode_text(input) == COVEY_OK)
        check_jobs(&w, workload_of_command(&w, command, &(axes){0}, input, "table"));
}

/* Whatever a value holds, it comes back from a quoted cell as it was. */
static void as_cell(text *input)
{
    text csv = {0};
    text_add_string(&csv, "a;b\nx;\"");
    for (const char *at = text_string(input); *at; at++)
        text_format(&csv, "%c%s", *at, *at == '"' ? "\"" : "");
    text_add_string(&csv, "\"\n");
    table t = {0};
    if (require_utf8(&csv) == COVEY_OK) {
        require(table_parse(&t, &csv, &(strings){(char *[]){"a", "b"}, 2, 2}) == COVEY_OK);
        field rows = field_of(&t.rows);
        require(t.row_count == 1 &&
                equal(row_value(take_field(&rows), "b", 1), text_string(input)));
    }
    table_free(&t);
    text_free(&csv);
}

static void as_lines(text *input)
{
    workload w = {0};
    if (decode_text(input) == COVEY_OK)
        check_jobs(&w, workload_of_lines(&w, text_string(input)));
}

static void as_grid_and_command(text *input)
{
    axes grid = {0};
    workload w = {0};
    char *command[] = {input->data, NULL};
    if (axes_add(&grid, input->data) == COVEY_OK)
        check_jobs(&w, workload_of_command(&w, command, &grid, NULL, "table"));
    axes_free(&grid);
}

static void as_option(text *input)
{
    static const char *const names[] = {"gpus", "gpu_memory", "timeout", "seed"};
    for (int i = 0; i < LENGTH(names); i++) {
        options o = default_options();
        if (options_set(&o, names[i], input->data) == COVEY_OK)
            require(o.gpus <= MAX_CARDS && o.gpu_memory >= 0 && o.timeout >= 0 &&
                    o.seed >= UNKNOWN);
    }
}

static void as_visible_devices(text *input)
{
    static card all[] = {{.uuid = "GPU-aa", .gpu_uuid = "GPU-aa"},
                         {.uuid = "MIG-b1", .gpu_uuid = "GPU-ab", .ordinal = 1},
                         {.uuid = "MIG-b2", .gpu_uuid = "GPU-ab", .ordinal = 1}};
    int chosen[MAX_CARDS];
    const char *rejected;
    int count = parse_visible(chosen, &rejected, input->data, &(card_list){all, LENGTH(all), 0});
    card_set seen = 0;
    for (int i = 0; i < count; seen |= only_card(chosen[i++]))
        require(chosen[i] >= 0 && chosen[i] < LENGTH(all) && !has_card(seen, chosen[i]));
}

static void as_output(text *input)
{
    static metrics rules;
    if (!rules.count)
        require(metrics_add(&rules, "loss=l(\\S*)|(x)") == COVEY_OK);
    text made = {0};
    metrics_find(&made, &rules, input->data, input->length);
    json_strict(&made, input->data);
    text_cut(&made, 0);
    json_string(&made, input->data, input->length);
    require(require_utf8(&made) == COVEY_OK);
    text_cut(&made, 0);
    add_last_lines(&made, input->data, input->length, 3);
    add_cut_line(&made, input->data, 10);
    require(require_utf8(&made) == COVEY_OK && !strchr(text_string(&made), '\033'));
    text_free(&made);
}

/* Whatever a record holds, its report is JSON, and has nothing for a terminal to act on. */
static void as_record(text *input)
{
    study s;
    require(study_begin(&s, "job", "step") == COVEY_OK);
    entrant *e = study_add_entrant(&s, 0, "failed", input->data, input->data);
    cell_set_json(study_cell(&s, e, METRIC, input->data), &s, input->data, strlen(input->data));
    study_add_object(&s, e, SETTING, "", input->data);
    study_add_takeover(&s, (takeover){0}, input->data);
    study_add_entrant(&s, 1, "done", "", "");
    require(study_rank(&s, (criterion){0}) == COVEY_OK);
    text made = {0};
    add_json(&made, &s);
    require(json_is_valid(&s.json, made.data, made.length));
    add_csv(&made, &s);
    add_leaderboard(&made, &s, 2, 30);
    require(require_utf8(&made) == COVEY_OK);
    for (size_t i = 0; i < made.length; i += utf8_length(made.data + i, made.length - i))
        require(made.data[i] == '\n' || !is_control(made.data + i));
    text_free(&made);
    study_free(&s);
}

static void as_messages(text *input)
{
    channel c = {.in = *input};
    for (field message; channel_next(&c, &message);)
        while (message.length) {
            field part = take_field(&message);
            require(part.data[part.length] == '\0');
        }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const parsers[])(text *) = {
        as_table,  as_cell,     as_lines,           as_grid_and_command, as_option,
        as_output, as_messages, as_visible_devices, as_record,
    };
    if (!size)
        return 0;
    text input = {0};
    text_add(&input, (const char *)data + 1, size - 1);
    parsers[data[0] % LENGTH(parsers)](&input);
    text_free(&input);
    return 0;
}
