/* A resident member fetches the batches of several steps at once, so that it seldom waits for
 * global memory. */
#include "gpu/codegen/chip.h"
#include "gpu/codegen/elements.h"

static int64_t rows_of(const covey_plan *plan, int input)
{
    return plan->inputs[input].used ? plan->inputs[input].n->shape.dims[0] : 0;
}

/* The first input with as many rows. */
static int first_alike(const covey_plan *plan, int input)
{
    int first = 0;
    while (rows_of(plan, first) != rows_of(plan, input))
        first++;
    return first;
}

static int64_t rows_before(const covey_plan *plan, int input)
{
    int64_t rows = 0;
    for (int i = 0; i < input; i++)
        rows += first_alike(plan, i) == i ? rows_of(plan, i) : 0;
    return rows;
}

int64_t rows_in_a_step(const covey_plan *plan)
{
    return rows_before(plan, plan->graph->input_count);
}

/* Begins a loop over the elements of `count` batches, so many at a time. */
static const char *for_elements(writer *w, int width)
{
    return text(w,
                "ROLLED for (int i = THREAD * %d; i < count * ROWS * WIDTH; i += THREADS * %d) {\n"
                "const int ahead = quotient(i, ROWS * WIDTH), row = digit(i, WIDTH, ROWS), "
                "j = digit(i, 1, WIDTH);\n",
                width, width);
}

static void load_input(writer *w, const node *n)
{
    const int last = n->shape.rank - 1;
    const position at = {
        {counter_of("row", &n->shape, 1, NULL), counter_of("j", &n->shape, ~1U, NULL)}};
    const char *from = "rows[quotient(i, WIDTH)] * column.strides[0]";
    for (int axis = 1; axis <= last; axis++)
        from =
            text(w, "%s + %s * column.strides[%d]", from, coordinate(w, &at.parts[1], axis), axis);
    const char *to = text(w, "ON_CHIP(float, BATCHES_AT)[ahead * BATCH_SIZE + %" PRId64 " + %s]",
                          w->chip->r.values[n->id].offset, offset_at(w, &at, n->place.strides));
    const char *copy = text(w, "(&%s, AT(const float, column.data) + (%s), true);", to, from);
    const bool has_vectors = last > 0 && n->shape.dims[last] % 4 == 0 &&
                             is_vector(w, &n->place, &n->shape, (strip){last, 4});
    EMIT(w,
         "{\nenum { ROWS = %" PRId64 ", WIDTH = %" PRId64 " };\n"
         "const gpu_column column = columns[%d];\n"
         "const int64_t *rows = ON_CHIP(const int64_t, ROWS_AT) + SPAN * %" PRId64 ";\n",
         n->shape.dims[0], at.parts[1].size, n->attr.index,
         rows_before(w->plan, first_alike(w->plan, n->attr.index)));
    if (has_vectors)
        EMIT(w, "if (holds_vectors(&column, %d)) %scopy16%s\n} else ", last, for_elements(w, 4),
             copy);
    if (!is_wide(n))
        EMIT(w, "if (column.dtype == GPU_FLOAT32) %scopy4%s\n} else ", for_elements(w, 1), copy);
    EMIT(w, "%s%s = column_%s(&column, %s);\n}\n}\n", for_elements(w, 1), typed(w, &n->place, to),
         type_name(n->dtype), from);
    w->program->moved_bytes += 4 * floats_in(n);
    w->chip->cost += 20 * ceil_div(shape_size(&n->shape), has_vectors ? 4 * THREADS : THREADS);
}

void write_chip_load(writer *w)
{
    const covey_plan *plan = w->plan;
    EMIT(w, "/* pass: the batch */\nfetch_settings(at, step, count);\n");
    for (int i = 0; i < plan->graph->input_count; i++)
        if (rows_of(plan, i) && first_alike(plan, i) == i)
            EMIT(w, "find_rows(at, SPAN * %" PRId64 ", step, count, %" PRId64 ", %s);\n",
                 rows_before(plan, i), rows_of(plan, i), rows_to_take(w, plan->inputs[i].n));
    if (plan->has_updates)
        EMIT(w, "find_rules(at, step, count);\n");
    if (rows_in_a_step(plan))
        EMIT(w, "BARRIER();\nconst gpu_column *columns = "
                "AT(const gpu_column, AT(const gpu_feed, at.member->feed)->columns);\n");
    for (int i = 0; i < plan->graph->input_count; i++)
        if (rows_of(plan, i))
            load_input(w, plan->inputs[i].n);
    EMIT(w, "COPY_COMMIT();\nCOPY_WAIT(0);\nMEMBER_BARRIER();\n");
}
