/* Turns counters and strides into the expressions that address an element. */
#include "gpu/codegen/writer.h"

#include "graph/ops/row_mask.h"

#include <stdlib.h>

counter counter_of(const char *name, const covey_shape *shape, unsigned mask,
                   const int64_t *strides)
{
    int64_t row_major[COVEY_MAX_RANK] = {0};
    shape_row_major(row_major, shape);
    axis_order order = order_of_strides(strides ? strides : row_major, shape);
    counter c = {.name = name, .size = 1};
    for (int at = 0; at < shape->rank; at++) {
        int axis = order.axes[at];
        if (mask >> axis & 1 && shape->dims[axis] > 1) {
            c.axes[c.rank] = axis;
            c.size *= c.dims[c.rank++] = shape->dims[axis];
        }
    }
    return c;
}

static const char *digit(writer *w, const counter *c, int64_t step, int64_t size)
{
    if (step * size < c->size)
        return text(w, "digit(%s, %" PRId64 ", %" PRId64 ")", c->name, step, size);
    return step == 1 ? c->name : text(w, "quotient(%s, %" PRId64 ")", c->name, step);
}

const char *coordinate(writer *w, const counter *c, int axis)
{
    int64_t step = 1;
    for (int at = c->rank - 1; at >= 0; step *= c->dims[at--])
        if (c->axes[at] == axis)
            return digit(w, c, step, c->dims[at]);
    return "0";
}

int64_t finest_step(const counter *c, const int64_t *strides)
{
    int64_t step = c->rank ? llabs(strides[c->axes[c->rank - 1]]) : 0;
    return step ? step : INT64_MAX;
}

/* Neighbouring axes that the strides cross evenly make one term. */
static const char *add_terms(writer *w, const char *sum, const counter *c, const int64_t *strides)
{
    int64_t step = 1;
    for (int at = c->rank - 1; at >= 0;) {
        int64_t stride = strides[c->axes[at]], size = c->dims[at--];
        while (at >= 0 && strides[c->axes[at]] == stride * size)
            size *= c->dims[at--];
        if (stride)
            sum = text(w, "%s%s%s * %" PRId64, sum, *sum ? " + " : "", digit(w, c, step, size),
                       stride);
        step *= size;
    }
    return sum;
}

const char *offset_at(writer *w, const position *at, const int64_t *strides)
{
    const char *sum = "";
    for (int i = 0; i < 3; i++)
        sum = add_terms(w, sum, &at->parts[i], strides);
    return *sum ? sum : "0";
}

const char *element_at(writer *w, const node *n, const covey_shape *shape, const position *at)
{
    const node *storage = node_of(w->s->graph, n->place.storage);
    if (may_be_code(storage) && floats_in(storage) == 1)
        return literal(w, *storage->attr.data);
    const placement place = broadcast_placement(n, shape);
    const char *name = pointer_to(w, n);
    return typed(w, &place, text(w, "%s[%s]", name, offset_at(w, at, place.strides)));
}

const char *line_entry(writer *w, const node *n, const counter *line, int axis, const char *entry)
{
    const char *name = pointer_to(w, n);
    const char *start = offset_at(w, &(position){{*line}}, n->place.strides);
    return typed(w, &n->place,
                 text(w, "%s[%s + %s * %" PRId64 "]", name, start, entry, n->place.strides[axis]));
}
