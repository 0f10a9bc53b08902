/* Every parser of what users type, save or send, under libFuzzer: `make fuzz`. The first byte
 * chooses the parser. */
#include "cli/input/decode.h"
#include "cli/input/workload.h"
#include "jobs/commands/metrics.h"
#include "jobs/devices/gpus.h"
#include "jobs/run/options.h"
#include "report/report.h"
#include "support/json.h"
#include "support/units.h"

#include <math.h>
#include <stdlib.h>

static void require(bool fact)
{
    if (!fact)
        abort();
}

static bool is_utf8(const text *t)
{
    size_t end = 0;
    for (size_t size = 1; size && end < t->length; end += size)
        size = utf8_length(t->data + end, t->length - end);
    return end == t->length;
}

static void check_jobs(workload *w, covey_status status)
{
    int count = 0;
    for (field messages = field_of(&w->messages); messages.length; count++) {
        field message = take_field(&messages);
        require(equal(take_string(&message), "job"));
    }
    require(count == w->count && (status ? *covey_last_error() : count > 0));
    text_free(&w->messages);
    text_free(&w->former_keys);
    strings_free(&w->notes);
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
    if (is_utf8(&csv)) {
        require(table_parse(&t, &csv, &(strings){(char *[]){"a", "b"}, 2, 2}) == COVEY_OK);
        field rows = field_of(&t.rows);
        require(t.row_count == 1 &&
                equal(packed_value(take_field(&rows), "b", 1), text_string(input)));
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
    /* A range can make more jobs than there is time for. */
    if (axes_add(&grid, input->data) == COVEY_OK && grid.items[0].values.count < 1000)
        check_jobs(&w, workload_of_command(&w, command, &grid, NULL, "table"));
    axes_free(&grid);
}

static void as_option(text *input)
{
    static const char *const names[] = {"gpus", "gpu_memory", "timeout", "seed"};
    for (int i = 0; i < LENGTH(names); i++) {
        options o = DEFAULT_OPTIONS;
        if (options_set(&o, names[i], input->data) == COVEY_OK)
            require(o.gpus <= MAX_GPUS && o.gpu_memory >= 0 && o.timeout >= 0 && o.seed >= UNKNOWN);
    }
}

static void as_visible_devices(text *input)
{
    static gpu_info all[] = {{.uuid = "GPU-aa", .gpu_uuid = "GPU-aa"},
                             {.uuid = "MIG-b1", .gpu_uuid = "GPU-ab", .ordinal = 1},
                             {.uuid = "MIG-b2", .gpu_uuid = "GPU-ab", .ordinal = 1}};
    int chosen[MAX_GPUS];
    const char *rejected;
    int count = parse_visible(chosen, &rejected, input->data, &(gpu_list){all, LENGTH(all), 0});
    gpu_set seen = 0;
    for (int i = 0; i < count; seen |= gpu_bit(chosen[i++]))
        require(chosen[i] >= 0 && chosen[i] < LENGTH(all) && !has_gpu(seen, chosen[i]));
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
    require(is_utf8(&made));
    text_cut(&made, 0);
    add_last_lines(&made, input->data, input->length, 3);
    add_cut_line(&made, input->data, 10);
    require(is_utf8(&made) && !strchr(text_string(&made), '\033'));
    text_free(&made);
}

/* Whatever a record holds, its report is JSON, and has nothing for a terminal to act on. */
static void as_record(text *input)
{
    study s;
    study_begin(&s, "job", "step");
    member *m = study_add_member(&s, 0, "failed", input->data, input->data);
    cell_set_json(study_cell(&s, m, METRIC, input->data), field_of_string(input->data));
    study_add_settings(&s, m, input->data);
    study_add_copy(&s, (state_copy){0}, input->data);
    study_add_settings(&s, m, "{\"seed\": 0}");
    m = study_add_member(&s, 1, "done", "", "");
    study_add_report(&s, m, 0, NAN, "epoch", input->data);
    study_add_report(&s, m, 1, NAN, "loss", input->data);
    member_end_reports(m);
    study_add_settings(&s, m, input->data);
    study_add_settings(&s, m, "{\"seed\": 1}");
    require(study_rank(&s, (criterion){0}) == COVEY_OK);
    require(study_group(&s, &(grouping){0}) == COVEY_OK);
    text made = {0};
    add_json(&made, &s);
    require(json_is_valid((field){made.data, made.length - 1}));
    add_csv(&made, &s);
    add_leaderboard(&made, &s, 2, 30);
    require(is_utf8(&made));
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
