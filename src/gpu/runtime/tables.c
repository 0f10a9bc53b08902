/* Lays out, in a wave's workspace, the records that its kernels read and the host's tensors. */
#include "gpu/runtime/wave.h"

#include "base/hash.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* A column of the host that lasts for one run is sent with the tables, unless copying it there
 * would take longer than an allocation of its own. */
enum { SMALL_COLUMN_BYTES = 4 << 20 };

_Static_assert((int)GPU_UINT8 == COVEY_UINT8, "");
_Static_assert(sizeof(gpu_column){0}.strides == sizeof(covey_shape){0}.dims, "");

static uint64_t place_table(wave *w, section where, int64_t count, size_t size)
{
    return workspace_place(w->space, where, NULL, count * (int64_t)size);
}

static void write_entry(wave *w, section where, uint64_t table, int64_t index, const void *entry,
                        size_t size)
{
    workspace_write(w->space, where, table + (uint64_t)index * size, entry, (int64_t)size);
}

/* A tensor on the GPU is used in place, unless it is misaligned, as a view of a flat buffer may be.
 */
static uint64_t aligned(wave *w, void *tensor, int64_t bytes, bool is_written)
{
    if ((uintptr_t)tensor % 16 == 0 || bytes <= (int64_t)sizeof(float))
        return (uintptr_t)tensor;
    const uint64_t copy = workspace_place(w->space, SECTION_ARENAS, NULL, bytes);
    w->realignments[w->realignment_count++] =
        (realignment){(uintptr_t)tensor, copy, bytes, is_written};
    return copy;
}

/* Gives a host tensor a copy in the workspace. */
static covey_status place_written(uint64_t *address, wave *w, void *tensor, int64_t bytes)
{
    bool is_on_gpu = true;
    if (tensor)
        TRY(workspace_owns(&is_on_gpu, w->space, w->device, tensor));
    if (is_on_gpu) {
        *address = aligned(w, tensor, bytes, true);
        return COVEY_OK;
    }
    *address = workspace_place(w->space, SECTION_WRITTEN, tensor, bytes);
    w->write_backs[w->write_back_count++] = (write_back){tensor, *address, bytes, NULL};
    return COVEY_OK;
}

static covey_status place_output(uint64_t *address, wave *w, const task_part *part, int i)
{
    float *output = part->task.outputs[i];
    bool is_on_gpu = false;
    if (!part->whole->plan->has_host_outputs)
        TRY(workspace_owns(&is_on_gpu, w->space, w->device, output));
    *address = (uintptr_t)output;
    if (is_on_gpu)
        return COVEY_OK;
    const int64_t bytes = 4 * floats_in(part->task.plan->outputs[i]);
    *address = workspace_place(w->space, SECTION_OUTPUTS, NULL, bytes * part->task.steps);
    w->write_backs[w->write_back_count++] = (write_back){output, *address, bytes, part};
    return COVEY_OK;
}

/* Where to keep the address of memory that the kernels only read. Gives whether this is the first
 * that they read of it. */
static bool find_copy(uint64_t **copy, wave *w, const void *start, int64_t bytes)
{
    const int known = w->read_only.count;
    const int number =
        number_of(&w->read_only, hash64(hash64(0, (uintptr_t)start), (uint64_t)bytes));
    *copy = &w->copies[number];
    return number == known;
}

static uint64_t place_once(wave *w, section where, const void *host, int64_t bytes)
{
    uint64_t *copy;
    if (find_copy(&copy, w, host, bytes))
        *copy = workspace_place(w->space, where, host, bytes);
    return *copy;
}

static covey_status place_read_only(uint64_t *address, wave *w, void *tensor, int64_t bytes)
{
    uint64_t *copy;
    if (find_copy(&copy, w, tensor, bytes)) {
        bool is_on_gpu;
        TRY(workspace_owns(&is_on_gpu, w->space, w->device, tensor));
        *copy = is_on_gpu ? aligned(w, tensor, bytes, false)
                          : workspace_place(w->space, SECTION_READ, tensor, bytes);
    }
    *address = *copy;
    return COVEY_OK;
}

static covey_status place_state(gpu_slot *slot, wave *w, const plan_state *planned,
                                const covey_state *s)
{
    int64_t bytes = planned->size * (int64_t)sizeof(float);
    *slot = (gpu_slot){.group = s->group, .is_trained = planned->gradient != NULL};
    if (!planned->n->place.storage && !planned->assigned && !planned->gradient)
        return COVEY_OK;
    if (!planned->gradient && !planned->assigned)
        return place_read_only(&slot->data, w, s->data, bytes);
    TRY(place_written(&slot->data, w, s->data, bytes));
    if (!planned->gradient)
        return COVEY_OK;
    TRY(place_written(&slot->momentum, w, s->momentum, bytes));
    TRY(place_written(&slot->squares, w, s->squares, bytes));
    TRY(place_written(&slot->extra, w, s->extra, bytes));
    TRY(place_written(&slot->gradient, w, s->gradient, bytes));
    return place_written(&slot->updates, w, s->updates, sizeof(float));
}

static gpu_optimizer optimizer_of(const covey_optimizer *o)
{
    bool is_adam = o->algorithm == COVEY_ADAM;
    update_rule rule = update_rule_of(o);
    /* The kernels' division takes a subnormal for 0, and would make a dead unit's update NaN. */
    rule.eps = rule.eps > 0 ? fmaxf(rule.eps, FLT_MIN) : rule.eps;
    return (gpu_optimizer){rule, is_adam ? (float)log(o->momentum) : 0,
                           is_adam ? (float)log(o->decay) : 0};
}

static uint64_t place_optimizers(wave *w, const covey_task *task)
{
    bool has_any = task->plan->has_updates && task->optimizers && task->group_count > 0;
    int64_t count = has_any ? task->group_count * (task->scheduled ? task->steps : 1) : 0;
    uint64_t table = place_table(w, SECTION_SETTINGS, count, sizeof(gpu_optimizer));
    for (int64_t i = 0; i < count; i++) {
        const gpu_optimizer optimizer = optimizer_of(&task->optimizers[i]);
        write_entry(w, SECTION_SETTINGS, table, i, &optimizer, sizeof optimizer);
    }
    return table;
}

/* A task without steps has no row of settings, but its kernels may read one. */
static uint64_t place_settings(wave *w, const covey_task *task)
{
    int64_t rows = task->scheduled ? max64(task->steps, 1) : 1;
    return workspace_place(w->space, SECTION_SETTINGS, task->steps ? task->settings : NULL,
                           rows * task->plan->graph->setting_count * (int64_t)sizeof(float));
}

/* Of the tasks that read this feed, this one has the most steps. */
static covey_status place_column(gpu_column *to, wave *w, const covey_task *task, int i)
{
    static const int64_t units[] = {[COVEY_FLOAT32] = 4,
                                    [COVEY_FLOAT64] = 8,
                                    [COVEY_INT64] = 8,
                                    [COVEY_INT32] = 4,
                                    [COVEY_UINT8] = 1};
    const covey_feed *feed = task->feed;
    const covey_column *column = &feed->columns[i];
    *to = (gpu_column){.data = (uintptr_t)column->data, .dtype = column->dtype};
    if (column->strides)
        memcpy(to->strides, column->strides, sizeof(int64_t) * (size_t)column->shape.rank);
    else
        shape_row_major(to->strides, &column->shape);
    bool is_on_gpu;
    TRY(workspace_owns(&is_on_gpu, w->space, w->device, column->data));
    if (is_on_gpu)
        return COVEY_OK;
    /* A copy for one run needs only the rows that the run reads. */
    covey_shape shape = column->shape;
    int64_t low = 0, unit = units[column->dtype];
    if (!column->version && !feed->shuffle && !feed->rows) {
        shape.dims[0] = task->steps * rows_taken(task->plan, task->plan->inputs[i].n);
        low = feed->first * to->strides[0];
    }
    int64_t high = low;
    for (int axis = 0; axis < shape.rank; axis++)
        *(to->strides[axis] < 0 ? &low : &high) += to->strides[axis] * (shape.dims[axis] - 1);
    const char *start = (const char *)column->data + low * unit;
    const int64_t count = high - low + 1;
    if (!column->version && count * unit <= SMALL_COLUMN_BYTES)
        to->data = place_once(w, SECTION_BATCHES, start, count * unit);
    else
        TRY(device_replicate(&to->data, w->device, start, count, unit, column->version));
    to->data += (uint64_t)(-low * unit);
    return COVEY_OK;
}

/* Feeds that differ only in their order share the table of the one before. */
static covey_status place_columns(wave *w, const covey_task *task)
{
    const int count = task->feed->column_count;
    bool is_same = count == w->column_count;
    for (int i = 0; i < count; i++) {
        gpu_column column = {0};
        if (task->plan->inputs[i].used && task->steps)
            TRY(place_column(&column, w, task, i));
        is_same &= !memcmp(&w->columns[i], &column, sizeof column);
        w->columns[i] = column;
    }
    w->column_count = count;
    if (!is_same)
        w->columns_address = workspace_place(w->space, SECTION_FEEDS, w->columns,
                                             count * (int64_t)sizeof *w->columns);
    return COVEY_OK;
}

static covey_status place_feed(uint64_t *address, wave *w, const covey_task *task,
                               const gpu_origin *origin)
{
    const covey_feed *feed = task->feed;
    gpu_feed record = {.first = feed->first - origin->first,
                       .shuffles = feed->shuffle,
                       .seed = feed->shuffle ? feed->seed : 0,
                       .epoch = feed->shuffle ? feed->epoch - origin->epoch : 0};
    TRY(place_columns(w, task));
    record.columns = w->columns_address;
    record.row_count = feed->column_count ? rows_in(feed, 0) : 0;
    if (feed->rows && record.row_count)
        record.rows =
            place_once(w, SECTION_READ, feed->rows, feed->row_count * (int64_t)sizeof *feed->rows);
    *address = workspace_place(w->space, SECTION_FEEDS, &record, sizeof record);
    return COVEY_OK;
}

static uint64_t place_shared(wave *w, const task_part *part)
{
    const int count = part->task.plan->shared_count;
    uint64_t table = place_table(w, SECTION_TABLES, count, sizeof(uint64_t));
    for (int i = 0; i < count; i++) {
        const uint64_t address = w->rows + sizeof(float) * (uint64_t)part->offsets[i];
        write_entry(w, SECTION_TABLES, table, i, &address, sizeof address);
    }
    return table;
}

static gpu_origin origin_of(const launch_group *g)
{
    const covey_task *task = &g->parts->task;
    return (gpu_origin){task->first_step, task->feed->epoch, task->feed->first};
}

static bool begins_feed(const launch_group *g, int index)
{
    return index == 0 || g->parts[index - 1].task.feed != g->parts[index].task.feed;
}

/* On entry `record` is the previous member's, whose batch is shared if the feed is the same. */
static covey_status place_member(gpu_member *record, wave *w, const launch_group *g, int index)
{
    const task_part *part = &g->parts[index];
    const covey_task *task = &part->task;
    const covey_plan *plan = task->plan;
    const gpu_origin origin = origin_of(g);
    const uint64_t optimizers = place_optimizers(w, task), settings = place_settings(w, task);
    *record = (gpu_member){.origin = record->origin,
                           .feed = record->feed,
                           .batch = record->batch,
                           .optimizers = optimizers,
                           .settings = settings,
                           .shared = place_shared(w, part),
                           .row_size = w->sharing.row_size,
                           .row_count = w->row_count,
                           .key = hash64(task->seed, task->stream),
                           .first_step = task->first_step - origin.first_step,
                           .steps = task->steps,
                           .optimizers_per_step = task->scheduled ? task->group_count : 0,
                           .settings_per_step = task->scheduled ? plan->graph->setting_count : 0,
                           .loader = record->loader,
                           .clip_norm =
                               task->clip_norm != 0 ? fmaxf((float)task->clip_norm, FLT_MIN) : 0};
    if (begins_feed(g, index)) {
        TRY(place_feed(&record->feed, w, task, &origin));
        record->batch = place_table(
            w, SECTION_ARENAS, g->program->is_resident ? 0 : 2 * plan->batch_size, sizeof(float));
    }
    for (int i = 0; i < task->state_count; i++) {
        gpu_slot slot;
        TRY(place_state(&slot, w, &plan->states[i], &task->states[i]));
        write_entry(w, SECTION_TABLES, g->parameters.slots, (int64_t)index * task->state_count + i,
                    &slot, sizeof slot);
    }
    record->outputs = place_table(w, SECTION_TABLES, plan->output_count, sizeof(uint64_t));
    for (int i = 0; i < plan->output_count; i++) {
        uint64_t output;
        TRY(place_output(&output, w, part, i));
        write_entry(w, SECTION_TABLES, record->outputs, i, &output, sizeof output);
    }
    write_entry(w, SECTION_TABLES, g->parameters.members, index, record, sizeof *record);
    return COVEY_OK;
}

static covey_status place_group(wave *w, launch_group *g, uint64_t origin)
{
    const gpu_program *program = g->program;
    const int64_t count = g->count, states = g->parts->task.plan->graph->state_count;
    launch_parameters *at = &g->parameters;
    at->members = place_table(w, SECTION_TABLES, count, sizeof(gpu_member));
    at->progress = place_table(w, SECTION_PROGRESS, count, sizeof(gpu_progress));
    at->slots = place_table(w, SECTION_TABLES, count * states, sizeof(gpu_slot));
    at->constants =
        workspace_place(w->space, SECTION_TABLES, program->constants, program->constant_bytes);
    at->arenas = place_table(w, SECTION_ARENAS,
                             program->is_resident ? 0 : count * program->arena_size, sizeof(float));
    gpu_member record = {.origin = origin};
    at->feeds = 0;
    for (int i = 0, loader = 0; i < g->count; i++, loader++) {
        while (loader < g->count && !begins_feed(g, loader))
            loader++;
        record.loader = loader < g->count ? loader : 0;
        at->feeds += loader < g->count;
        TRY(place_member(&record, w, g, i));
        at->clips |= record.clip_norm != 0;
    }
    return COVEY_OK;
}

covey_status lay_out(wave *w)
{
    workspace_begin(w->space, w->device);
    w->write_back_count = w->realignment_count = 0;
    w->column_count = -1;
    numbering_clear(&w->read_only);
    w->rows = place_table(w, SECTION_ARENAS, w->row_count * w->sharing.row_size, sizeof(float));
    const uint64_t origins = place_table(w, SECTION_BATCHES, w->group_count, sizeof(gpu_origin));
    for (int i = 0; i < w->group_count; i++) {
        const gpu_origin origin = origin_of(&w->groups[i]);
        write_entry(w, SECTION_BATCHES, origins, i, &origin, sizeof origin);
        TRY(place_group(w, &w->groups[i], origins + (uint64_t)i * sizeof origin));
    }
    return COVEY_OK;
}
