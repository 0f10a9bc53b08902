/* Gathers the step's batch from the data's columns. Each input has blocks of its own. */
#include "gpu/codegen/writer.h"
#include "gpu/kernel_text.h"

enum { TILE_SIZE = 4 * THREADS, LINE = 32 };

typedef struct load_tile {
    int64_t rows, columns, count, shared_floats;
    bool is_turned;
} load_tile;

static load_tile tile_for(const node *n)
{
    const int64_t rows = n->shape.dims[0], width = shape_size(&n->shape) / rows;
    load_tile t = {1, 1,
                   .is_turned = rows > 1 && width > 1 && n->place.strides[0] == width_of(n->dtype)};
    const int64_t least_rows = t.is_turned ? min64(rows, LINE) : 1;
    while (t.columns < width && 2 * t.columns * least_rows <= TILE_SIZE)
        t.columns *= 2;
    while (t.rows < min64(rows, THREADS) && t.rows * t.columns < TILE_SIZE)
        t.rows *= 2;
    t.count = ceil_div(rows, t.rows) * ceil_div(width, t.columns);
    t.shared_floats = 2 * t.rows + t.is_turned * t.rows * (t.columns + 1) * width_of(n->dtype);
    return t;
}

const char *rows_to_take(writer *w, const node *input)
{
    return is_padded(w->plan, input) ? "arguments.real_rows"
                                     : text(w, "%" PRId64, input->shape.dims[0]);
}

static void load_input(writer *w, const node *n, int64_t first_block)
{
    const load_tile t = tile_for(n);
    const position at = {
        {counter_of("row", &n->shape, 1, NULL), counter_of("j", &n->shape, ~1U, NULL)}};
    const char *from = "0", *type = type_name(n->dtype), *to = element_at(w, n, &n->shape, &at);
    for (int axis = 1; axis < n->shape.rank; axis++)
        from =
            text(w, "%s + %s * column.strides[%d]", from, coordinate(w, &at.parts[1], axis), axis);
    w->program->moved_bytes += 4 * shape_size(&n->shape);
    EMIT(w,
         "if (is_loading && is_inside(block - %" PRId64 ", %" PRId64 ")) {\n"
         "const int tile = block - %" PRId64 ";\n"
         "enum { INPUT = %d, ROWS = %" PRId64 ", WIDTH = %" PRId64 ", TILE_ROWS = %" PRId64
         ", TILE_COLUMNS = %" PRId64 ", IS_TURNED = %d };\n"
         "const int real_rows = %s;\n"
         "#define TYPE %s\n#define FROM_FLOAT %s\n#define FROM (%s)\n#define TO %s\n%s}\n",
         first_block, t.count, first_block, n->attr.index, n->shape.dims[0], at.parts[1].size,
         t.rows, t.columns, t.is_turned, rows_to_take(w, n), type,
         n->dtype == COVEY_INT64 ? "to_int64" : "(TYPE)", from, to, load_text);
}

void write_load(writer *w)
{
    const plan_input *inputs = w->plan->inputs, *end = inputs + w->s->graph->input_count;
    int64_t blocks = 0, shared_floats = 0;
    for (const plan_input *input = inputs; input < end; input++) {
        const load_tile t = input->used ? tile_for(input->n) : (load_tile){0};
        blocks += t.count;
        shared_floats = max64(shared_floats, t.shared_floats);
    }
    if (!blocks)
        return;
    begin_pass(w, blocks, shared_floats, HEAVY);
    EMIT(w, "const gpu_feed *feed = AT(const gpu_feed, at.member->feed);\nconst bool is_loading = "
            "at.progress->step < at.member->steps;\n");
    blocks = 0;
    for (const plan_input *input = inputs; input < end; input++)
        if (input->used) {
            load_input(w, input->n, blocks);
            blocks += tile_for(input->n).count;
        }
    end_pass(w);
}
