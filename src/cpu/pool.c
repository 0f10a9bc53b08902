/* Pooling and its gradients. A part is a slice of every pixel's channels and batch, so that
 * overlapping windows never have two threads add to one element. */
#include "cpu/image.h"
#include "cpu/lower.h"

#include <string.h>

enum { SLICE_UNIT = 32 };

typedef struct pooling {
    const cpu_kernels *kernels;
    const node *n;
    image x, y; /* going backward, their gradients */
    const node *values;
    bool backward;
    bool alone, covers; /* each input pixel is in at most, and at least, one window */
    int parts;
} pooling;

static void run_window(const pooling *p, const call *c, const window *w, int64_t x_offset,
                       int64_t y_offset, float divisor)
{
    float *x = address(c, p->x.place) + x_offset, *y = address(c, p->y.place) + y_offset;
    if (p->n->op == &op_max_pool)
        p->kernels->max_pool(y, x, w);
    else if (p->n->op == &op_avg_pool)
        p->kernels->avg_pool(y, x, w, divisor);
    else if (p->n->op == &op_max_pool_gradient)
        p->kernels->max_unpool(x, y, address(c, &p->values->place) + x_offset, w, p->alone);
    else
        p->kernels->avg_unpool(x, y, w, divisor, p->alone);
}

static int64_t span_count(const span *s)
{
    return s->step == 1 ? s->end - s->first : ceil_div(s->end - s->first, s->step);
}

static void run_pooling(const void *arguments, const call *c, int first, int end)
{
    const pooling *p = arguments;
    const covey_pool *pool = &p->n->attr.pool;
    int64_t units = ceil_div(p->x.pixel, SLICE_UNIT);
    int64_t start = part_start(units, p->parts, first) * SLICE_UNIT;
    int64_t length = min64(p->x.pixel, part_start(units, p->parts, end) * SLICE_UNIT) - start;
    if (p->backward && !(p->alone && p->covers))
        for (int64_t at = start; at < p->x.height * p->x.row; at += p->x.pixel)
            memset(address(c, p->x.place) + at, 0, sizeof(float) * (size_t)length);

    for (int64_t row = 0; row < p->y.height && !is_cancelled(c); row++) {
        span rows = pool_span(pool, 0, p->x.height, row);
        for (int64_t column = 0; column < p->y.width; column++) {
            span columns = pool_span(pool, 1, p->x.width, column);
            window w = {span_count(&rows), span_count(&columns), rows.step * p->x.row,
                        columns.step * p->x.pixel, length};
            run_window(p, c, &w, pixel_offset(&p->x, rows.first, columns.first) + start,
                       pixel_offset(&p->y, row, column) + start,
                       pool_divisor(pool, &rows, &columns));
        }
    }
}

/* Returns how many pixels the windows along this axis read in all. */
static int64_t survey_axis(pooling *p, int axis, int64_t input_size, int64_t output_size)
{
    int64_t reached = 0, read = 0;
    for (int64_t position = 0; position < output_size; position++) {
        span s = pool_span(&p->n->attr.pool, axis, input_size, position);
        p->alone &= s.first >= reached;
        reached = max64(reached, s.end);
        read += span_count(&s);
    }
    p->covers &= read == input_size;
    return read;
}

void lower_pool(lowering *l, group *g)
{
    const node *n = node_of(l->s->graph, g->nodes[0]), *operand = input_of(l->s->graph, n, 0);
    bool backward = n->op == &op_max_pool_gradient || n->op == &op_avg_pool_gradient;
    pooling p = {.kernels = l->kernels,
                 .n = n,
                 .x = image_of(backward ? n : operand),
                 .y = image_of(backward ? operand : n),
                 .values = input_of(l->s->graph, n, 1),
                 .backward = backward,
                 .alone = true,
                 .covers = true};
    double work = (double)survey_axis(&p, 0, p.x.height, p.y.height) * (double)p.x.pixel;
    work *= (double)survey_axis(&p, 1, p.x.width, p.y.width) * ELEMENT_WORK;
    p.parts = parts_for(work, ceil_div(p.x.pixel, SLICE_UNIT));
    pooling *arguments = add_pass(l, run_pooling, sizeof p, p.parts, work);
    if (arguments)
        *arguments = p;
}
