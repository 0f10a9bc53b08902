/* Large copies between two orders, either of which has only a short axis innermost, as a
 * convolution's weights do. A few axes that adjoin in the source stand in for one long axis, and
 * likewise in the result; the copy is then a transposition, through tables of offsets. */
#include "cpu/lower.h"

#include <stdlib.h>

enum {
    LEAST_SIZE = 1 << 10,
    SHORT_AXIS = 16,
    LONG_RUN = 64,
    BLOCK = 64, /* of each run */
};

/* Floats that adjoin on one side, and where each lies on the other. */
typedef struct run {
    int64_t length;
    int64_t *offsets;
    int axes[COVEY_MAX_RANK], axis_count;
} run;

typedef struct permutation {
    const cpu_kernels *kernels;
    placement to, from;
    covey_shape rest; /* the runs' axes have size 1 */
    run written, read;
    int64_t blocks; /* along `written`, for each index of the rest */
    int parts;
} permutation;

static void move_block(const permutation *p, float *to, const float *from, int64_t first)
{
    _Alignas(64) float turned[BLOCK][BLOCK];
    const float *rows[BLOCK];
    int64_t count = min64(BLOCK, p->written.length - first);
    for (int64_t i = 0; i < count; i++)
        rows[i] = from + p->written.offsets[first + i];
    for (int64_t at = 0; at < p->read.length; at += BLOCK) {
        int64_t length = min64(BLOCK, p->read.length - at);
        p->kernels->interleave(turned[0], BLOCK, rows, count, at, length);
        for (int64_t j = 0; j < length; j++)
            p->kernels->map[FUNCTION_COPY](to + p->read.offsets[at + j] + first, turned[j], NULL,
                                           NULL, count);
    }
}

static void run_permutation(const void *arguments, const call *c, int first, int end)
{
    const permutation *p = arguments;
    int64_t total = p->blocks * shape_size(&p->rest), stop = part_start(total, p->parts, end);
    for (int64_t i = part_start(total, p->parts, first); i < stop && !is_cancelled(c); i++) {
        int64_t index[COVEY_MAX_RANK] = {0}, left = i / p->blocks;
        for (int axis = p->rest.rank - 1; axis >= 0 && left; left /= p->rest.dims[axis--])
            index[axis] = left % p->rest.dims[axis];
        move_block(p, element_in(c, &p->to, index, p->rest.rank),
                   element_in(c, &p->from, index, p->rest.rank), i % p->blocks * BLOCK);
    }
}

/* Takes from the rest the axis that continues the run on its side, if there is one. */
static bool extend(run *r, covey_shape *rest, const placement *side)
{
    for (int axis = 0; axis < rest->rank && r->length < LONG_RUN; axis++)
        if (rest->dims[axis] > 1 && llabs(side->strides[axis]) == r->length) {
            r->axes[r->axis_count++] = axis;
            r->length *= rest->dims[axis];
            rest->dims[axis] = 1;
            return true;
        }
    return false;
}

static void reverse(placement *place, int axis, int64_t size)
{
    place->offset += (size - 1) * place->strides[axis];
    place->strides[axis] = -place->strides[axis];
}

static void list_offsets(run *r, covey_graph *graph, const covey_shape *shape, placement *side,
                         placement *other)
{
    r->offsets = graph_allocate(graph, (size_t)r->length, sizeof *r->offsets);
    int64_t known = 1;
    for (const int *axis = r->axes; r->offsets && axis < r->axes + r->axis_count; axis++) {
        if (side->strides[*axis] < 0) {
            reverse(side, *axis, shape->dims[*axis]);
            reverse(other, *axis, shape->dims[*axis]);
        }
        for (int64_t i = known; i < known * shape->dims[*axis]; i++)
            r->offsets[i] = r->offsets[i - known] + other->strides[*axis];
        known *= shape->dims[*axis];
    }
}

bool lower_permutation(lowering *l, const covey_shape *shape, const placement *to,
                       const placement *from)
{
    permutation p = {l->kernels, *to, *from, *shape, {.length = 1}, .read = {.length = 1}};
    if (shape_size(shape) < LEAST_SIZE || !extend(&p.written, &p.rest, to) ||
        !extend(&p.read, &p.rest, from) || min64(p.written.length, p.read.length) >= SHORT_AXIS)
        return false;
    while (extend(&p.read, &p.rest, from))
        ;
    while (extend(&p.written, &p.rest, to))
        ;
    if (p.written.length * p.read.length < LONG_RUN)
        return false;
    list_offsets(&p.written, l->s->graph, shape, &p.to, &p.from);
    list_offsets(&p.read, l->s->graph, shape, &p.from, &p.to);
    double work = (double)shape_size(shape) * 2 * ELEMENT_WORK;
    p.blocks = ceil_div(p.written.length, BLOCK);
    p.parts = parts_for(work, p.blocks * shape_size(&p.rest));
    permutation *arguments = add_pass(l, run_permutation, sizeof p, p.parts, work);
    if (arguments)
        *arguments = p;
    return true;
}
