/* Gathering and its gradient, a line of the picked values at a time. */
#include "cpu/lower.h"

#include <string.h>

typedef struct gathering {
    const cpu_kernels *kernels;
    const node *n;
    indexing v; /* its axes from outermost to innermost, and the last of size 1 */
    int64_t length;
    /* An embedding's rows, where they run across the lines: their axis, also made size 1 in `v`. */
    int64_t row_length, row_stride;
} gathering;

static void run_line(const gathering *p, float *picked, float *table, const float *indices)
{
    const indexing *v = &p->v;
    int inner = v->shape.rank - 1;
    int64_t step = v->picked.strides[inner], table_step = v->table.strides[inner];
    int64_t index_step = v->indices.strides[inner], entry = v->entry;
    if (index_step == 0 && step == 1 && table_step == 1) {
        table += (int64_t)*indices * entry;
        if (v->adds)
            p->kernels->map[COVEY_ADD](table, table, picked, NULL, p->length);
        else
            memcpy(picked, table, sizeof *picked * (size_t)p->length);
    } else if (v->adds) {
        for (int64_t i = 0; i < p->length; i++)
            table[i * table_step + (int64_t)indices[i * index_step] * entry] += picked[i * step];
    } else {
        for (int64_t i = 0; i < p->length; i++)
            picked[i * step] = table[i * table_step + (int64_t)indices[i * index_step] * entry];
    }
}

static void run_rows(const gathering *p, float *picked, float *table, const float *indices)
{
    enum { ROWS = 16, COLUMNS = 64 };
    int64_t index_step = p->v.indices.strides[p->v.shape.rank - 1];
    for (int64_t first = 0; first < p->length; first += ROWS) {
        int64_t count = min64(ROWS, p->length - first);
        float *rows[ROWS], turned[ROWS][COLUMNS];
        for (int64_t i = 0; i < count; i++)
            rows[i] = table + (int64_t)indices[(first + i) * index_step] * p->v.entry;
        if (!p->v.adds)
            p->kernels->interleave(picked + first, p->row_stride, (const float *const *)rows, count,
                                   0, p->row_length);
        for (int64_t at = 0; p->v.adds && at < p->row_length; at += COLUMNS) {
            int64_t columns = min64(COLUMNS, p->row_length - at);
            p->kernels->gather(turned[0], COLUMNS, picked + first + at * p->row_stride, 1,
                               p->row_stride, count, columns);
            for (int64_t i = 0; i < count; i++)
                p->kernels->map[COVEY_ADD](rows[i] + at, rows[i] + at, turned[i], NULL, columns);
        }
    }
}

static void find_rows(gathering *p)
{
    indexing *v = &p->v;
    int inner = v->shape.rank - 1;
    if (v->picked.strides[inner] != 1 || v->table.strides[inner] != 0)
        return;
    for (int axis = 0; axis < inner && !p->row_length; axis++)
        if (v->shape.dims[axis] > 1 && v->table.strides[axis] == 1 &&
            v->indices.strides[axis] == 0) {
            p->row_length = v->shape.dims[axis];
            p->row_stride = v->picked.strides[axis];
            v->shape.dims[axis] = 1;
        }
}

/* One part, since two indices may name one entry. */
static void run_gathering(const void *arguments, const call *c, int first, int end)
{
    (void)first, (void)end;
    const gathering *p = arguments;
    const indexing *v = &p->v;
    if (v->adds)
        memset(address(c, &p->n->place), 0, sizeof(float) * (size_t)shape_size(&p->n->shape));
    int64_t at[COVEY_MAX_RANK] = {0};
    do
        (p->row_length ? run_rows : run_line)(p, element_in(c, &v->picked, at, v->shape.rank),
                                              element_in(c, &v->table, at, v->shape.rank),
                                              element_in(c, &v->indices, at, v->shape.rank));
    while (index_next(at, &v->shape));
}

void lower_gather(lowering *l, group *g)
{
    const node *n = node_of(l->s->graph, g->nodes[0]);
    const indexing given = indexing_of(l->s->graph, n);
    axis_order order = order_of_strides(given.picked.strides, &given.shape);
    gathering p = {l->kernels, n, given, .length = 1};
    for (int at = 0; at < given.shape.rank; at++) {
        int axis = order.axes[at];
        p.length = given.shape.dims[axis];
        p.v.shape.dims[at] = at + 1 < given.shape.rank ? p.length : 1;
        p.v.picked.strides[at] = given.picked.strides[axis];
        p.v.table.strides[at] = given.table.strides[axis];
        p.v.indices.strides[at] = given.indices.strides[axis];
    }
    find_rows(&p);
    double work = (double)shape_size(&given.shape) * 4 * ELEMENT_WORK;
    gathering *arguments = add_pass(l, run_gathering, sizeof p, 1, work);
    if (arguments)
        *arguments = p;
}
