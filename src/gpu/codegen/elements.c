#include "gpu/codegen/elements.h"

#include "gpu/kernel_text.h"
#include "gpu/schedule/values.h"
#include "graph/ops/row_mask.h"

bool is_vector(const writer *w, const placement *place, const covey_shape *shape, strip s)
{
    const node *storage = node_of(w->s->graph, place->storage);
    bool is_aligned = s.width > 1 && place->strides[s.axis] == 1 && place->offset % s.width == 0 &&
                      !is_wide(storage) && storage->op->kind != KIND_SETTING;
    for (int axis = 0; axis < shape->rank; axis++)
        is_aligned &=
            axis == s.axis || shape->dims[axis] == 1 || place->strides[axis] % s.width == 0;
    return is_aligned;
}

/* In elements of its own type. */
static int64_t step_along(const node *n, const placement *place, strip s)
{
    return s.width > 1 ? place->strides[s.axis] / width_of(n->dtype) : 0;
}

/* Whether it is the constant 0, 1, 2, ..., with which a loss compares its labels. */
static bool counts_up(const node *storage)
{
    const int64_t size = may_be_code(storage) && !is_wide(storage) ? floats_in(storage) : 0;
    for (int64_t i = 0; i < size; i++)
        if (storage->attr.data[i] != (float)i || signbit(storage->attr.data[i]))
            return false;
    return size > 1;
}

const char *read_strip(writer *w, const char *array, const node *n, const covey_shape *shape,
                       const position *at, strip s)
{
    const placement place = broadcast_placement(n, shape);
    if (counts_up(node_of(w->s->graph, place.storage)))
        return text(w, "EACH(%d) %s[e] = (float)(%" PRId64 " + %s); ", s.width, array, place.offset,
                    offset_in_strip(w, at, s, place.strides));
    const char *first = element_at(w, n, shape, at);
    if (is_vector(w, &place, shape, s))
        return text(w, "load_vector(%s, &%s, %d); ", array, first, s.width);
    const int64_t step = step_along(n, &place, s);
    const char *each = step ? text(w, "(&%s)[e * %" PRId64 "]", first, step) : first;
    return text(w, "EACH(%d) %s[e] = %s; ", s.width, array, each);
}

const char *write_strip(writer *w, const char *array, const node *n, const covey_shape *shape,
                        const position *at, strip s)
{
    const placement place = broadcast_placement(n, shape);
    const char *first = element_at(w, n, shape, at);
    if (is_vector(w, &place, shape, s))
        return text(w, "store_vector(&%s, %s, %d); ", first, array, s.width);
    return text(w, "EACH(%d) (&%s)[e * %" PRId64 "] = %s[e]; ", s.width, first,
                step_along(n, &place, s), array);
}

const char *load_strip(writer *w, const char *name, const node *n, const covey_shape *shape,
                       const position *at, strip s)
{
    return text(w, "%s %s[%d]; %s", type_name(n->dtype), name, s.width,
                read_strip(w, name, n, shape, at, s));
}

const char *store_strip(writer *w, const char *name, const node *n, const position *at, strip s)
{
    return write_strip(w, name, n, &n->shape, at, s);
}

const char *offset_in_strip(writer *w, const position *at, strip s, const int64_t *strides)
{
    const char *first = offset_at(w, at, strides);
    return s.width > 1 ? text(w, "%s + e * %" PRId64, first, strides[s.axis]) : first;
}

static const char *index_of_draw(writer *w, const node *n, const position *at, strip s)
{
    const node *first = first_shape_of_draw(w->s->graph, n);
    int64_t row_major[COVEY_MAX_RANK] = {0}, dense[COVEY_MAX_RANK] = {0}, step = 1;
    shape_row_major(row_major, first ? &first->shape : &n->shape);
    if (!first)
        return offset_in_strip(w, at, s, row_major);
    const counter own = counter_of(NULL, &n->shape, ~0U, n->place.strides);
    for (int i = own.rank - 1; i >= 0; step *= own.dims[i--])
        dense[own.axes[i]] = step;
    const char *place = text(w, "(%s)", offset_in_strip(w, at, s, dense));
    return offset_at(w, &(position){{counter_of(place, &first->shape, ~0U, first->place.strides)}},
                     row_major);
}

const char *formula_of(writer *w, const node *n, const char *const *operands, const position *at,
                       strip s)
{
    if (n->op == &op_uniform)
        return text(w, "hash_uniform(draw_key(at, %s), %s)", argument(w, n->attr.index),
                    index_of_draw(w, n, at, s));
    if (n->op == &elementwise_ops[COVEY_DIV] && !is_wide(n) &&
        input_of(w->s->graph, n, 0)->op == &elementwise_ops[COVEY_LESS])
        return text(w, "divide_mask(%s, %s)", operands[0], operands[1]);
    const covey_dtype dtype = input_of(w->s->graph, n, 0)->dtype;
    const char *value = text(w, "%sscalar_%s(%s, %s, %s)", type_prefix(dtype), n->op->name,
                             operands[0], operands[1], operands[2]);
    return converted(w, value, dtype, n->dtype);
}

/* What lies in memory is loaded once. */
typedef struct loads {
    covey_value values[3 * MAX_GROUP];
    int count;
    const char *code;
} loads;

static const char *operand_of(writer *w, const group *g, const node *x, const covey_shape *shape,
                              const position *at, strip s, loads *known)
{
    for (int j = 0; j < g->count; j++)
        if (g->nodes[j] == x->id)
            return text(w, "t%d[e]", j);
    int j = 0;
    while (j < known->count && known->values[j] != x->id)
        j++;
    if (j == known->count) {
        known->values[known->count++] = x->id;
        known->code =
            text(w, "%s%s", known->code, load_strip(w, text(w, "x%d", j), x, shape, at, s));
    }
    return text(w, "x%d[e]", j);
}

strip_code compute_strip(writer *w, const group *g, int first, const position *at, strip s)
{
    const covey_graph *graph = w->s->graph;
    loads known = {.code = ""};
    const char *work = "";
    for (int j = first; j < g->count; j++) {
        const node *n = node_in(w, g, j);
        if (n->op->kind != KIND_ELEMENTWISE && n->op != &op_uniform)
            continue;
        const char *operands[3] = {"0", "0", "0"}, *name = text(w, "t%d", j);
        for (int i = 0; i < n->input_count; i++)
            operands[i] = operand_of(w, g, input_of(graph, n, i), &n->shape, at, s, &known);
        w->program->flops += shape_size(&n->shape);
        const char *value = formula_of(w, n, operands, at, s);
        work = text(w, "%s%s %s[%d]; EACH(%d) %s[e] = %s; %s", work, type_name(n->dtype), name,
                    s.width, s.width, name, value,
                    w->s->stored[n->id] ? store_strip(w, name, n, at, s) : "");
    }
    return (strip_code){known.code, work};
}

const char *type_prefix(covey_dtype dtype)
{
    return dtype == COVEY_FLOAT32 ? "" : dtype == COVEY_FLOAT64 ? "float64_" : "int64_";
}

void define_functions(writer *w, text_buffer *source, covey_dtype dtype)
{
    const char *type = type_name(dtype);
    for (int function = 0; function < FUNCTION_COUNT; function++) {
        const op *o = &elementwise_ops[function];
        const char *formula = dtype == COVEY_INT64 ? integer_ops[function].formula : o->formula;
        if (formula)
            append(w, source,
                   "static inline %s %sscalar_%s(%s a, %s b, %s c) { typedef %s real; return "
                   "(real)(%s); }\n",
                   type, type_prefix(dtype), o->name, type, type, type, type, formula);
    }
    append(w, source,
           "#define TYPE %s\n#define TYPED(name) %s%sname\n%s%s#undef TYPE\n#undef TYPED\n", type,
           type_prefix(dtype), *type_prefix(dtype) ? "##" : "", reduction_text, sort_text);
}
