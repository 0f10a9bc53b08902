#include "cpu/run/batch.h"

#include <string.h>

enum { CHUNK = 32 }; /* rows gathered together */

/* A row's elements, as lines that are evenly spaced both in the column and in the batch. */
typedef struct row_walk {
    covey_shape lines;
    int64_t from[COVEY_MAX_RANK];
    int64_t length, from_step, to_step;
} row_walk;

static row_walk walk_of(const covey_column *column, const node *input)
{
    row_walk w = {.lines = input->shape, .length = 1, .from_step = 1, .to_step = 1};
    if (column->strides)
        memcpy(w.from, column->strides, sizeof *w.from * (size_t)column->shape.rank);
    else
        shape_row_major(w.from, &column->shape);
    const int64_t *to = input->place.strides;
    w.lines.dims[0] = 1;
    for (int axis = w.lines.rank - 1; axis > 0; axis--) {
        if (w.lines.dims[axis] == 1)
            continue;
        if (w.length == 1) {
            w.from_step = w.from[axis];
            w.to_step = to[axis];
        } else if (w.from[axis] != w.from_step * w.length || to[axis] != w.to_step * w.length) {
            break;
        }
        w.length *= w.lines.dims[axis];
        w.lines.dims[axis] = 1;
    }
    return w;
}

#define CONVERT(type)                                                                              \
    for (int64_t j = 0; j < w->length; j++)                                                        \
        for (int64_t i = 0; i < count; i++)                                                        \
    to[i * to_row + j * w->to_step] =                                                              \
        (float)((const type *)column->data)[starts[i] + from + j * w->from_step]

static void convert_lines(float *to, int64_t to_row, const covey_column *column, int64_t from,
                          const row_walk *w, const int64_t *starts, int64_t count)
{
    switch (column->dtype) {
    case COVEY_FLOAT32:
        CONVERT(float);
        break;
    case COVEY_FLOAT64:
        CONVERT(double);
        break;
    case COVEY_INT64:
        CONVERT(int64_t);
        break;
    case COVEY_INT32:
        CONVERT(int32_t);
        break;
    case COVEY_UINT8:
        CONVERT(uint8_t);
        break;
    }
}

static any_scalar column_value(const covey_column *column, int64_t at, covey_dtype dtype)
{
    if (column->dtype <= COVEY_INT64) {
        const float *from = (const float *)column->data + at * width_of(column->dtype);
        return convert_scalar(load_scalar(from, column->dtype), column->dtype, dtype);
    }
    int64_t whole = column->dtype == COVEY_INT32 ? ((const int32_t *)column->data)[at]
                                                 : ((const uint8_t *)column->data)[at];
    return convert_scalar((any_scalar){.int64 = whole}, COVEY_INT64, dtype);
}

static void gather_rows(float *to, const cpu_kernels *kernels, const node *input,
                        const covey_column *column, const int64_t *rows, int64_t count)
{
    row_walk w = walk_of(column, input);
    bool plain_floats = column->dtype == COVEY_FLOAT32 && w.from_step == 1;
    int64_t starts[CHUNK], to_row = input->place.strides[0], index[COVEY_MAX_RANK] = {0};
    const float *pointers[CHUNK];
    for (int64_t i = 0; i < count; i++) {
        starts[i] = rows[i] * w.from[0];
        pointers[i] = plain_floats ? (const float *)column->data + starts[i] : NULL;
    }
    do {
        float *line = to + index_offset(index, input->place.strides, w.lines.rank);
        int64_t from = index_offset(index, w.from, w.lines.rank);
        if (is_wide(input))
            for (int64_t i = 0; i < count; i++)
                for (int64_t j = 0; j < w.length; j++)
                    store_scalar(
                        line + i * to_row + j * w.to_step, input->dtype,
                        column_value(column, starts[i] + from + j * w.from_step, input->dtype));
        else if (plain_floats && to_row == 1 && !kernels->reference)
            kernels->interleave(line, w.to_step, pointers, count, from, w.length);
        else if (plain_floats && w.to_step == 1)
            for (int64_t i = 0; i < count; i++)
                memcpy(line + i * to_row, pointers[i] + from, sizeof *line * (size_t)w.length);
        else
            convert_lines(line, to_row, column, from, &w, starts, count);
    } while (index_next(index, &w.lines));
}

/* Past the real ones, a padded batch repeats the last. */
static void find_rows(int64_t *rows, const covey_feed *feed, int64_t position, int64_t real,
                      int64_t count)
{
    for (int64_t k = 0; k < count; k++)
        rows[k] = position + k;
    if (feed->shuffle)
        covey_shuffle(rows, position, real, rows_in(feed, 0), feed->seed, feed->epoch);
    for (int64_t k = max64(real, 1); k < count; k++)
        rows[k] = rows[k - 1];
    for (int64_t k = 0; feed->rows && k < count; k++)
        rows[k] = feed->rows[rows[k]];
}

void stage_batch(float *staged, const covey_plan *plan, const covey_feed *feed, int64_t step)
{
    int64_t rows[CHUNK], known_position = -1, known_count = 0;
    for (int64_t done = 0, longest = 1; done < longest; done += CHUNK)
        for (int i = 0; i < feed->column_count; i++) {
            const plan_input *input = &plan->inputs[i];
            int64_t batch = input->n->shape.dims[0], count = min64(CHUNK, batch - done);
            if (!input->used || count <= 0)
                continue;
            longest = max64(longest, batch);
            const int64_t taken = rows_taken(plan, input->n), first = min64(done, taken - 1);
            const int64_t position = feed->first + step * taken + first;
            const int64_t real = min64(count, taken - first);
            if (position != known_position || real != known_count || real < count)
                find_rows(rows, feed, position, real, count);
            known_position = position;
            known_count = real;
            gather_rows(staged + input->offset + done * input->n->place.strides[0],
                        cpu_program_of(plan)->kernels, input->n, &feed->columns[i], rows, count);
        }
}
