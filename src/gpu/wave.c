#include "gpu/wave.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 16, LINE = 128 };

_Static_assert((int)GPU_RMSPROP == COVEY_RMSPROP && (int)GPU_UINT8 == COVEY_UINT8, "");
_Static_assert(sizeof(gpu_column){0}.strides == sizeof(covey_shape){0}.dims, "");

/* Gives the address of some bytes, which `contents` fills unless it is NULL. */
static uint64_t place(wave *w, section where, const void *contents, int64_t bytes)
{
    int64_t offset = round_up(w->ends[where], bytes < LINE ? ALIGNMENT : LINE);
    w->ends[where] = offset + bytes;
    if (w->image && contents && bytes)
        memcpy(w->image + offset, contents, (size_t)bytes);
    return w->card->workspace.address + (uint64_t)offset;
}

static char *host_side(const wave *w, uint64_t address)
{
    return w->image + (address - w->card->workspace.address);
}

static void write_entry(wave *w, uint64_t table, int64_t index, const void *entry, size_t size)
{
    if (w->image)
        memcpy(host_side(w, table) + (size_t)index * size, entry, size);
}

/* `owner` is given for an output, which has `bytes` for each step. */
static covey_status lend(uint64_t *address, wave *w, section where, void *tensor, int64_t bytes,
                         const member *owner)
{
    bool is_here = true;
    if (tensor)
        TRY(card_owns(&is_here, w->card, tensor));
    *address = (uintptr_t)tensor;
    if (is_here)
        return COVEY_OK;
    *address = place(w, where, owner ? NULL : tensor, owner ? bytes * owner->task->steps : bytes);
    if (where != SECTION_IN && w->image)
        w->loans[w->loan_count] = (loan){tensor, host_side(w, *address) - w->image, bytes, owner};
    w->loan_count += where != SECTION_IN;
    return COVEY_OK;
}

static covey_status place_state(gpu_slot *slot, wave *w, const plan_state *planned,
                                const covey_state *s)
{
    int64_t bytes = planned->size * (int64_t)sizeof(float);
    *slot = (gpu_slot){.group = s->group, .is_trained = planned->gradient != NULL};
    if (!planned->n->place.storage && !planned->assigned && !planned->gradient)
        return COVEY_OK;
    bool is_written = planned->gradient || planned->assigned;
    TRY(lend(&slot->data, w, is_written ? SECTION_BOTH : SECTION_IN, s->data, bytes, NULL));
    if (!planned->gradient)
        return COVEY_OK;
    TRY(lend(&slot->momentum, w, SECTION_BOTH, s->momentum, bytes, NULL));
    TRY(lend(&slot->squares, w, SECTION_BOTH, s->squares, bytes, NULL));
    TRY(lend(&slot->extra, w, SECTION_BOTH, s->extra, bytes, NULL));
    TRY(lend(&slot->gradient, w, SECTION_BOTH, s->gradient, bytes, NULL));
    return lend(&slot->updates, w, SECTION_BOTH, s->updates, sizeof(float), NULL);
}

static gpu_setting setting_of(const covey_optimizer *o)
{
    bool is_sgd = o->algorithm == COVEY_SGD, is_adam = o->algorithm == COVEY_ADAM;
    return (gpu_setting){.algorithm = (int32_t)o->algorithm,
                         .uses_momentum = is_adam || o->momentum != 0,
                         .has_variant = is_sgd    ? o->nesterov
                                        : is_adam ? o->amsgrad
                                                  : o->centered,
                         .gradient_scale = o->maximize ? -1.0F : 1.0F,
                         .decay_into_gradient = o->decoupled ? 0 : (float)o->weight_decay,
                         .shrink = o->decoupled ? (float)(1 - o->lr * o->weight_decay) : 1,
                         .step_size = (float)o->lr,
                         .eps = (float)o->eps,
                         .root_scale = 1,
                         .momentum = (float)o->momentum,
                         .momentum_intake = (float)(is_sgd    ? 1 - o->dampening
                                                    : is_adam ? 1 - o->momentum
                                                              : 1),
                         .log_momentum = is_adam ? (float)log(o->momentum) : 0,
                         .decay = (float)o->decay,
                         .decay_intake = (float)(1 - o->decay),
                         .log_decay = is_adam ? (float)log(o->decay) : 0};
}

static uint64_t place_settings(wave *w, const covey_task *task)
{
    bool has_any = task->plan->loss && task->optimizers && task->group_count > 0;
    int64_t count = has_any ? task->group_count * (task->scheduled ? task->steps : 1) : 0;
    uint64_t table = place(w, SECTION_IN, NULL, count * (int64_t)sizeof(gpu_setting));
    for (int64_t i = 0; i < count && w->image; i++)
        ((gpu_setting *)host_side(w, table))[i] = setting_of(&task->optimizers[i]);
    return table;
}

static covey_status place_column(gpu_column *to, gpu_card *card, const covey_column *column)
{
    static const int64_t units[] = {[COVEY_FLOAT32] = 4,
                                    [COVEY_FLOAT64] = 8,
                                    [COVEY_INT64] = 8,
                                    [COVEY_INT32] = 4,
                                    [COVEY_UINT8] = 1};
    *to = (gpu_column){.data = (uintptr_t)column->data, .dtype = column->dtype};
    if (column->strides)
        memcpy(to->strides, column->strides, sizeof(int64_t) * (size_t)column->shape.rank);
    else
        shape_row_major(to->strides, &column->shape);
    bool is_here;
    TRY(card_owns(&is_here, card, column->data));
    if (is_here)
        return COVEY_OK;
    int64_t low = 0, high = 0, unit = units[column->dtype];
    for (int axis = 0; axis < column->shape.rank; axis++)
        *(to->strides[axis] < 0 ? &low : &high) +=
            to->strides[axis] * (column->shape.dims[axis] - 1);
    TRY(card_replicate(&to->data, card, (const char *)column->data + low * unit, high - low + 1,
                       unit, column->version));
    to->data += (uint64_t)(-low * unit);
    return COVEY_OK;
}

static covey_status place_feed(uint64_t *address, wave *w, const covey_plan *plan,
                               const covey_feed *feed)
{
    gpu_feed record = {.first = feed->first, .shuffles = feed->shuffle};
    record.columns = place(w, SECTION_IN, NULL, feed->column_count * (int64_t)sizeof(gpu_column));
    for (int i = 0; i < feed->column_count; i++) {
        gpu_column column = {0};
        if (plan->inputs[i].used)
            TRY(place_column(&column, w->card, &feed->columns[i]));
        write_entry(w, record.columns, i, &column, sizeof column);
        record.row_count = feed->rows ? feed->row_count : feed->columns[0].shape.dims[0];
    }
    if (feed->rows && record.row_count)
        TRY(card_replicate(&record.rows, w->card, (const char *)feed->rows, feed->row_count,
                           sizeof *feed->rows, 0));
    record.network = network_for(record.row_count, feed->seed, feed->epoch);
    *address = place(w, SECTION_IN, &record, sizeof record);
    return COVEY_OK;
}

/* `record` holds the member before, whose batch this one shares if it can. */
static covey_status place_member(gpu_member *record, wave *w, const squad *s, int index)
{
    const member *m = &s->members[index];
    const covey_task *task = m->task;
    const covey_plan *plan = task->plan;
    *record = (gpu_member){.feed = record->feed,
                           .batch = record->batch,
                           .settings = place_settings(w, task),
                           .key = hash64(task->seed, task->stream),
                           .first_step = task->first_step,
                           .steps = task->steps,
                           .settings_per_step = task->scheduled ? task->group_count : 0,
                           .loads = index == 0 || m[-1].task->feed != task->feed,
                           .clip_norm =
                               task->clip_norm != 0 ? fmaxf((float)task->clip_norm, FLT_MIN) : 0};
    if (record->loads) {
        TRY(place_feed(&record->feed, w, plan, task->feed));
        record->batch =
            place(w, SECTION_SCRATCH, NULL, plan->gpu->is_resident ? 0 : 4 * plan->batch_size);
    }
    for (int i = 0; i < task->state_count; i++) {
        gpu_slot slot;
        TRY(place_state(&slot, w, &plan->states[i], &task->states[i]));
        write_entry(w, s->place.slots, (int64_t)index * task->state_count + i, &slot, sizeof slot);
    }
    record->outputs = place(w, SECTION_IN, NULL, plan->output_count * (int64_t)sizeof(uint64_t));
    for (int i = 0; i < plan->output_count; i++) {
        uint64_t output;
        TRY(lend(&output, w, SECTION_OUT, task->outputs[i],
                 4 * shape_size(&plan->outputs[i]->shape), m));
        write_entry(w, record->outputs, i, &output, sizeof output);
    }
    write_entry(w, s->place.members, index, record, sizeof *record);
    return COVEY_OK;
}

static covey_status place_squad(wave *w, squad *s)
{
    const covey_plan *plan = s->members->task->plan;
    const gpu_program *program = plan->gpu;
    int64_t count = s->count;
    s->place.members = place(w, SECTION_BOTH, NULL, count * (int64_t)sizeof(gpu_member));
    s->place.slots =
        place(w, SECTION_IN, NULL, count * plan->graph->state_count * (int64_t)sizeof(gpu_slot));
    s->place.constants = place(w, SECTION_IN, program->constants, program->constant_bytes);
    s->place.arenas =
        place(w, SECTION_SCRATCH, NULL, program->is_resident ? 0 : count * 4 * program->arena_size);
    gpu_member record = {0};
    for (int i = 0; i < s->count; i++) {
        TRY(place_member(&record, w, s, i));
        s->place.clips |= record.clip_norm != 0;
    }
    return COVEY_OK;
}

static covey_status lay_out(wave *w)
{
    memcpy(w->ends, w->starts, sizeof w->ends);
    w->loan_count = 0;
    for (int i = 0; i < w->squad_count; i++)
        TRY(place_squad(w, &w->squads[i]));
    return COVEY_OK;
}

covey_status wave_open(wave *w, gpu_card *card, member *members, int count)
{
    *w = (wave){.card = card};
    w->squads = region_allocate(&w->memory, (size_t)count, sizeof *w->squads);
    if (!w->squads)
        return FAIL(COVEY_NO_MEMORY, "out of memory for %d tasks", count);
    for (int i = 0; i < count; i++) {
        if (i == 0 || members[i].task->plan != members[i - 1].task->plan) {
            squad *s = &w->squads[w->squad_count++];
            s->members = &members[i];
            TRY(card_module(&s->module, card, members[i].task->plan->gpu));
        }
        w->squads[w->squad_count - 1].count++;
    }
    TRY(lay_out(w));
    for (int i = 1; i < SECTIONS; i++)
        w->starts[i] = w->starts[i - 1] + round_up(w->ends[i - 1], LINE);
    TRY(card_reserve(card, w->starts[SECTION_SCRATCH] + w->ends[SECTION_SCRATCH]));
    w->loans = region_allocate(&w->memory, (size_t)w->loan_count, sizeof *w->loans);
    w->image = region_allocate(&w->memory, (size_t)w->starts[SECTION_SCRATCH], 1);
    if (!w->loans || !w->image)
        return FAIL(COVEY_NO_MEMORY, "out of memory for %.3g GB of tensors",
                    (double)w->starts[SECTION_SCRATCH] / 1e9);
    TRY(lay_out(w));
    TRY(CUDA(&card->cuda, cuMemcpyHtoDAsync_v2, card->workspace.address, w->image,
             (size_t)w->ends[SECTION_BOTH], card->lanes[0]));
    return CUDA(&card->cuda, cuStreamSynchronize, card->lanes[0]);
}

const gpu_member *wave_records(const wave *w, const squad *s)
{
    return (const gpu_member *)host_side(w, s->place.members);
}

static covey_status synchronize(wave *w)
{
    for (int i = 0; i < min64(LANES, w->squad_count); i++)
        TRY(CUDA(&w->card->cuda, cuStreamSynchronize, w->card->lanes[i]));
    return COVEY_OK;
}

static covey_status fetch(wave *w, uint64_t address, int64_t bytes)
{
    return CUDA(&w->card->cuda, cuMemcpyDtoHAsync_v2, host_side(w, address), address, (size_t)bytes,
                w->card->lanes[0]);
}

covey_status wave_await(wave *w)
{
    TRY(synchronize(w));
    for (const squad *s = w->squads; s < w->squads + w->squad_count; s++)
        TRY(fetch(w, s->place.members, s->count * (int64_t)sizeof(gpu_member)));
    return CUDA(&w->card->cuda, cuStreamSynchronize, w->card->lanes[0]);
}

static int64_t steps_done(const wave *w, const member *m)
{
    const squad *s = w->squads;
    while (m >= s->members + s->count)
        s++;
    return wave_records(w, s)[m - s->members].steps_done;
}

covey_status wave_finish(wave *w)
{
    int64_t start = w->starts[SECTION_BOTH];
    TRY(synchronize(w));
    TRY(fetch(w, w->card->workspace.address + (uint64_t)start, w->ends[SECTION_OUT] - start));
    TRY(CUDA(&w->card->cuda, cuStreamSynchronize, w->card->lanes[0]));
    for (const loan *l = w->loans; l < w->loans + w->loan_count; l++)
        memcpy(l->home, w->image + l->offset,
               (size_t)(l->bytes * (l->owner ? steps_done(w, l->owner) : 1)));
    return COVEY_OK;
}

void wave_close(wave *w)
{
    region_free(&w->memory);
}
