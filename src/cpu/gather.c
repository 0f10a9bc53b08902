/* Gathering and its gradient, a line of the picked values at a time. */
#include "cpu/lower.h"

#include <string.h>

typedef struct gathering {
    const cpu_kernels *kernels;
    const node *n;
    indexing v; /* its axes from outermost to innermost, and the last of size 1 */
    int64_t length;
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
        run_line(p, element_in(c, &v->picked, at, v->shape.rank),
                 element_in(c, &v->table, at, v->shape.rank),
                 element_in(c, &v->indices, at, v->shape.rank));
    while (index_next(at, &v->shape));
}

void lower_gather(lowering *l, group *g)
{
    const node *n = node_of(l->s->graph, g->nodes[0]);
    const indexing given = indexing_of(l->s->graph, n);
    axis_order order = order_of_strides(given.picked.strides, &given.shape);
    gathering p = {l->kernels, n, given, 1};
    for (int at = 0; at < given.shape.rank; at++) {
        int axis = order.axes[at];
        p.length = given.shape.dims[axis];
        p.v.shape.dims[at] = at + 1 < given.shape.rank ? p.length : 1;
        p.v.picked.strides[at] = given.picked.strides[axis];
        p.v.table.strides[at] = given.table.strides[axis];
        p.v.indices.strides[at] = given.indices.strides[axis];
    }
    double work = (double)shape_size(&given.shape) * 4 * ELEMENT_WORK;
    gathering *arguments = add_pass(l, run_gathering, sizeof p, 1, work);
    if (arguments)
        *arguments = p;
}
