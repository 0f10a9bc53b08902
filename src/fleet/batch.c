#include "fleet/batch.h"

#include <inttypes.h>
#include <string.h>

enum { CHUNK = 32 }; /* rows gathered together */

static int64_t rows_in(const covey_feed *feed, int column)
{
    return feed->rows ? feed->row_count : feed->columns[column].shape.dims[0];
}

static covey_status check_column(const covey_feed *feed, int i, const covey_shape *batch,
                                 int64_t steps)
{
    const covey_column *column = &feed->columns[i];
    if (!column->data || (unsigned)column->dtype > COVEY_UINT8)
        return FAIL(COVEY_INVALID, "column %d has no data, or an unknown dtype", i);
    covey_shape rows = *batch;
    rows.dims[0] = column->shape.dims[0];
    if (!shape_is_valid(&column->shape) || !shape_equal(&rows, &column->shape))
        return FAIL(COVEY_INVALID, "column %d is %s, but the plan takes batches of %s", i,
                    SHOW(&column->shape), SHOW(batch));
    if (feed->first < 0 || rows_in(feed, i) < feed->first ||
        steps > (rows_in(feed, i) - feed->first) / batch->dims[0])
        return FAIL(COVEY_INVALID,
                    "column %d has %" PRId64 " rows: too few for %" PRId64 " batches of %" PRId64
                    " from row %" PRId64,
                    i, rows_in(feed, i), steps, batch->dims[0], feed->first);
    if ((feed->shuffle || feed->rows) && rows.dims[0] != feed->columns[0].shape.dims[0])
        return FAIL(COVEY_INVALID, "columns 0 and %d differ in length: %" PRId64 " and %" PRId64, i,
                    feed->columns[0].shape.dims[0], rows.dims[0]);
    return COVEY_OK;
}

covey_status check_feed(const covey_plan *plan, const covey_feed *feed, int64_t steps)
{
    int inputs = plan->graph->input_count;
    if (feed->column_count != inputs || (inputs && !feed->columns))
        return FAIL(COVEY_INVALID, "the feed has %d columns, but the plan has %d inputs",
                    feed->columns ? feed->column_count : 0, inputs);
    covey_status status = COVEY_OK;
    for (int i = 0; i < inputs && status == COVEY_OK; i++)
        status = check_column(feed, i, &plan->inputs[i].n->shape, steps);
    return status;
}

covey_status check_rows(const covey_feed *feed, const covey_feed *checked)
{
    if (!feed->rows || !feed->column_count)
        return COVEY_OK;
    int64_t length = feed->columns[0].shape.dims[0];
    if (checked && checked->rows == feed->rows && checked->row_count == feed->row_count &&
        checked->column_count && checked->columns[0].shape.dims[0] == length)
        return COVEY_OK;
    for (int64_t i = 0; i < feed->row_count; i++)
        if (feed->rows[i] < 0 || feed->rows[i] >= length)
            return FAIL(COVEY_INVALID, "the feed names row %" PRId64 " of %" PRId64, feed->rows[i],
                        length);
    return COVEY_OK;
}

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
        if (plain_floats && to_row == 1 && !kernels->reference)
            kernels->interleave(line, w.to_step, pointers, count, from, w.length);
        else if (plain_floats && w.to_step == 1)
            for (int64_t i = 0; i < count; i++)
                memcpy(line + i * to_row, pointers[i] + from, sizeof *line * (size_t)w.length);
        else
            convert_lines(line, to_row, column, from, &w, starts, count);
    } while (index_next(index, &w.lines));
}

static void find_rows(int64_t *rows, const covey_feed *feed, int64_t position, int64_t count)
{
    for (int64_t k = 0; k < count; k++)
        rows[k] = position + k;
    if (feed->shuffle)
        covey_shuffle(rows, position, count, rows_in(feed, 0), feed->seed, feed->epoch);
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
            int64_t position = feed->first + step * batch + done;
            if (position != known_position || count != known_count)
                find_rows(rows, feed, position, count);
            known_position = position;
            known_count = count;
            gather_rows(staged + input->offset + done * input->n->place.strides[0], plan->kernels,
                        input->n, &feed->columns[i], rows, count);
        }
}
