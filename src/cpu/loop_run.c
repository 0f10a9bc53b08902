#include "cpu/loop.h"

/* The padding keeps scratch tiles from sharing cache sets. */
typedef float scratch_tile[TILE + 16];

typedef struct cursor {
    float *memory; /* the current tile's first element */
    float *tile;   /* where the program finds it */
    float *held;   /* the `memory` that the scratch tile stands for, or NULL */
} cursor;

typedef struct walk {
    const loop *p;
    int64_t rows, columns; /* of the current tile */
    cursor cursors[MAX_OPERANDS];
} walk;

static void fold_tile(const walk *w, const operand *o, float *into, const float *tile)
{
    w->p->kernels->fold(o->function, into, o->row_stride, o->column_stride, tile, w->rows,
                        w->columns);
}

/* Before the tile's size changes, and at the end. */
static void release_scratch(walk *w)
{
    for (int i = 0; i < w->p->operand_count; i++) {
        cursor *at = &w->cursors[i];
        if (at->held && w->p->operands[i].role == ROLE_FOLD)
            fold_tile(w, &w->p->operands[i], at->held, at->tile);
        at->held = NULL;
    }
}

static void fold_operand(const walk *w, const operand *o, cursor *at, const float *tile)
{
    const map_kernel *map = w->p->kernels->map;
    if (!o->accumulates) {
        fold_tile(w, o, at->memory, tile);
    } else if (at->held == at->memory) {
        map[o->function](at->tile, at->tile, tile, NULL, w->rows * w->columns);
    } else {
        if (at->held)
            fold_tile(w, o, at->held, at->tile);
        map[FUNCTION_COPY](at->tile, tile, NULL, NULL, w->rows * w->columns);
        at->held = at->memory;
    }
}

static void write_back(const walk *w, const operand *o, const cursor *at)
{
    if (o->column_stride == 1) {
        w->p->kernels->gather(at->memory, o->row_stride, at->tile, w->columns, 1, w->rows,
                              w->columns);
    } else if (o->row_stride == 1) {
        w->p->kernels->gather(at->memory, o->column_stride, at->tile, 1, w->columns, w->columns,
                              w->rows);
    } else {
        for (int64_t i = 0; i < w->rows; i++)
            for (int64_t j = 0; j < w->columns; j++)
                at->memory[i * o->row_stride + j * o->column_stride] = at->tile[i * w->columns + j];
    }
}

static void read_operand(const walk *w, const operand *o, cursor *at)
{
    if (o->row_stride == 0 && o->column_stride == 0)
        w->p->kernels->gather(at->tile, 0, at->memory, 0, 0, 1, w->rows * w->columns);
    else
        w->p->kernels->gather(at->tile, w->columns, at->memory, o->row_stride, o->column_stride,
                              w->rows, w->columns);
    at->held = at->memory;
}

static void run_tile(walk *w)
{
    const loop *p = w->p;
    for (int i = 0; i < p->operand_count; i++) {
        const operand *o = &p->operands[i];
        cursor *at = &w->cursors[i];
        if (o->in_place)
            at->tile = at->memory;
        else if (o->role == ROLE_READ && at->held != at->memory)
            read_operand(w, o, at);
    }
    int64_t count = w->rows * w->columns;
    for (const instruction *in = p->instructions; in < p->instructions + p->instruction_count;
         in++) {
        const operand *o = &p->operands[in->result];
        cursor *result = &w->cursors[in->result];
        const float *a = w->cursors[in->inputs[0]].tile, *b = w->cursors[in->inputs[1]].tile;
        const float *c = w->cursors[in->inputs[2]].tile;
        if (o->role == ROLE_FOLD)
            fold_operand(w, o, result, a);
        else if (in->vector)
            in->vector(result->tile, a, b, c, count);
        else
            for (int64_t i = 0; i < count; i++)
                result->tile[i] = in->scalar(a[i], b[i], c[i]);
        if (o->role == ROLE_WRITE && !o->in_place)
            write_back(w, o, result);
    }
}

static void start_walk(walk *w, scratch_tile *scratch, const call *c, int part,
                       const int64_t *index)
{
    const loop *p = w->p;
    for (int i = 0; i < p->operand_count; i++) {
        const operand *o = &p->operands[i];
        cursor *at = &w->cursors[i];
        *at = (cursor){.tile = scratch[o->scratch]};
        if (o->role == ROLE_TEMPORARY)
            continue;
        at->memory = c->frame[o->storage] + o->offset + part * o->size;
        if (o->role == ROLE_FOLD) {
            float identity = reduction_identity(o->function);
            p->kernels->gather(at->memory, 0, &identity, 0, 0, 1, o->size);
        }
        if (part > 0)
            at->memory += index_offset(index, o->wheel_strides, p->wheel_count);
    }
}

static void advance(walk *w, int64_t *index)
{
    const loop *p = w->p;
    for (int wheel = p->wheel_count - 1; wheel >= 0; wheel--) {
        int64_t turn = index[wheel] + 1 < p->wheels[wheel] ? 1 : -index[wheel];
        index[wheel] += turn;
        for (int i = 0; turn && i < p->operand_count; i++)
            if (p->operands[i].role != ROLE_TEMPORARY)
                w->cursors[i].memory += turn * p->operands[i].wheel_strides[wheel];
        if (turn == 1)
            return;
    }
}

static void run_part(const loop *p, const call *c, int part)
{
    _Alignas(64) scratch_tile scratch[MAX_OPERANDS];
    int64_t index[MAX_WHEELS] = {0}, left = p->tiles;
    if (p->parts > 1) {
        int64_t first = part_start(p->tiles, p->parts, part);
        left = part_start(p->tiles, p->parts, part + 1) - first;
        for (int wheel = p->wheel_count - 1; wheel >= 0; first /= p->wheels[wheel--])
            index[wheel] = first % p->wheels[wheel];
    }
    walk w;
    w.p = p;
    w.rows = w.columns = 0;
    start_walk(&w, scratch, c, part, index);
    for (;;) {
        int64_t rows = min64(p->tile_rows, p->rows - index[0] * p->tile_rows);
        int64_t columns = min64(p->tile_columns, p->columns - index[1] * p->tile_columns);
        if (w.rows && (rows != w.rows || columns != w.columns))
            release_scratch(&w);
        w.rows = rows;
        w.columns = columns;
        run_tile(&w);
        if (--left == 0 || is_cancelled(c))
            break;
        advance(&w, index);
    }
    release_scratch(&w);
}

void run_loop(const void *arguments, const call *c, int first, int end)
{
    for (int part = first; part < end; part++)
        run_part(arguments, c, part);
}
