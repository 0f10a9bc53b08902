#include "gpu/codegen/loop_values.h"

_Static_assert(MAX_GROUP <= 64, "a node_set has a bit for each node");

const char *for_strips(const loop_values *v, const char *code)
{
    const loop_schedule *l = v->l;
    if (!*code)
        return "";
    return text(v->w,
                "UNROLL for (int k = 0; k < %d; k++) {\nconst int r = first + k * %d;\n"
                "if (%s) {\n%s}\n}\n",
                l->strips, l->team * (l->is_across ? 1 : l->width),
                v->has_strip ? v->has_strip : "true", code);
}

static extent extent_of_operand(const loop_values *v, const node *x)
{
    const unsigned axes = moving_axes(x, v->l->stages.shape);
    return axes & v->l->row_axes ? PER_ELEMENT : axes ? PER_ROW : PER_LOOP;
}

static int number_of_operand(const loop_values *v, const node *x)
{
    int j = 0;
    while (j < v->operand_count && v->operands[j] != x)
        j++;
    return j;
}

const char *value_of(const loop_values *v, const node *x)
{
    const int j = place_in_group(v->g, x);
    const extent own = j < 0 ? extent_of_operand(v, x) : v->l->stages.extents[j];
    const char *index = own == PER_ELEMENT                    ? "[k][e]"
                        : own == PER_ROW && v->rows.width > 1 ? "[e]"
                                                              : "[0]";
    return text(v->w, "%c%d%s", j < 0 ? 'x' : 't', j < 0 ? number_of_operand(v, x) : j, index);
}

/* What has no strip is zeros, so that nothing is read that was never set. */
static const char *declare(const loop_values *v, const node *n, const char *name, extent own)
{
    if (own == PER_ELEMENT)
        return text(v->w, "%s %s[%d][%d]%s;\n", type_name(n->dtype), name, v->l->strips,
                    v->each.width, v->has_strip ? " = {{0}}" : "");
    return text(v->w, "%s %s[%d] = {0};\n", type_name(n->dtype), name,
                own == PER_ROW ? v->rows.width : 1);
}

static const char *load_operand(const loop_values *v, const node *x, const char *name)
{
    writer *w = v->w;
    const covey_shape *shape = v->l->stages.shape;
    const extent own = extent_of_operand(v, x);
    if (own == PER_ELEMENT)
        return text(w, "%s\n", read_strip(w, text(w, "%s[k]", name), x, shape, &v->at, v->each));
    if (own == PER_ROW)
        return text(w, "if (has_row) { %s}\n", read_strip(w, name, x, shape, &v->at, v->rows));
    return text(w, "%s[0] = %s;\n", name, element_at(w, x, &x->shape, &(position){0}));
}

const char *load_operands(loop_values *v, node_set nodes, bool along_rows)
{
    writer *w = v->w;
    const char *arrays = "", *loads = "";
    bool is_loaded[3 * MAX_GROUP] = {false};
    for (int j = 0; j < v->g->count; j++) {
        const node *n = node_in(w, v->g, j);
        for (int i = 0; i < n->input_count && has_node(nodes, j); i++) {
            const node *x = input_of(w->s->graph, n, i);
            if (looks_up(n, i) || place_in_group(v->g, x) >= 0 ||
                (extent_of_operand(v, x) == PER_ELEMENT) != along_rows)
                continue;
            const int number = number_of_operand(v, x);
            if (is_loaded[number])
                continue;
            is_loaded[number] = true;
            /* A row that is not held is read once more. */
            if (number < v->operand_count && along_rows && !w->program->is_resident)
                w->program->moved_bytes +=
                    4 * min64(floats_in(x), floats_in(node_of(w->s->graph, x->place.storage)));
            v->operands[number] = x;
            v->operand_count += number == v->operand_count;
            const char *name = text(w, "x%d", number);
            arrays = text(w, "%s%s", arrays, declare(v, x, name, extent_of_operand(v, x)));
            loads = text(w, "%s%s", loads, load_operand(v, x, name));
        }
    }
    return text(w, "%s%s", arrays, along_rows ? for_strips(v, loads) : loads);
}

static const char *formula_in(const loop_values *v, const node *n)
{
    const char *operands[3] = {"0", "0", "0"};
    for (int i = 0; i < n->input_count; i++)
        operands[i] = value_of(v, input_of(v->w->s->graph, n, i));
    return formula_of(v->w, n, operands, &v->at, v->each);
}

const char *compute_by_row(const loop_values *v, node_set nodes)
{
    writer *w = v->w;
    const char *code = "";
    for (int j = 0; j < v->g->count; j++) {
        const extent own = v->l->stages.extents[j];
        const node *n = node_in(w, v->g, j);
        if (has_node(nodes, j))
            code =
                text(w, "%s%sEACH(%d) t%d[e] = %s;\n", code, declare(v, n, text(w, "t%d", j), own),
                     own == PER_ROW ? v->rows.width : 1, j, formula_in(v, n));
    }
    return code;
}

static const char *gather_strip(const loop_values *v, int j)
{
    writer *w = v->w;
    const node *n = node_in(w, v->g, j), *indices = input_of(w->s->graph, n, 1);
    const indexing x = indexing_of(w->s->graph, n);
    const char *from = text(
        w, "%s[%s + safe_index(%s, %s) * %" PRId64 "]", pointer(w, &x.table, shape_size(&n->shape)),
        offset_in_strip(w, &v->at, v->each, x.table.strides), value_of(v, indices),
        argument(w, input_of(w->s->graph, n, 0)->shape.dims[n->attr.axis]), x.entry);
    if (is_vector(w, &x.table, &n->shape, v->each) && x.entry % v->each.width == 0 &&
        !x.indices.strides[v->each.axis])
        return text(w, "EACH(1) load_vector(t%d[k], &%s, %d);\n", j, from, v->each.width);
    return text(w, "EACH(%d) t%d[k][e] = %s;\n", v->each.width, j, typed(w, &x.table, from));
}

static const char *scatter_strip(const loop_values *v, int j)
{
    writer *w = v->w;
    const node *n = node_in(w, v->g, j), *part = input_of(w->s->graph, n, 0);
    const slicing *slice = &n->attr.slice;
    int64_t along[COVEY_MAX_RANK] = {0};
    along[slice->axis] = 1;
    placement others = broadcast_placement(part, &part->shape);
    others.strides[slice->axis] = 0;
    const char *from =
        text(w, "%s[%s + taken * %" PRId64 "]", pointer_to(w, part),
             offset_in_strip(w, &v->at, v->each, others.strides), part->place.strides[slice->axis]);
    return text(
        w,
        "EACH(%d) {\nconst int past = %s - %" PRId64 ", taken = past / %" PRId64 ";\n"
        "t%d[k][e] = past == taken * %" PRId64 " && is_inside(taken, %" PRId64 ") ? %s : 0;\n}\n",
        v->each.width, offset_in_strip(w, &v->at, v->each, along), slice->start, slice->step, j,
        slice->step, part->shape.dims[slice->axis], typed(w, &others, from));
}

const char *compute_by_element(const loop_values *v, node_set nodes)
{
    writer *w = v->w;
    const char *arrays = "", *code = "";
    for (int j = 0; j < v->g->count; j++) {
        if (!has_node(nodes, j))
            continue;
        const node *n = node_in(w, v->g, j);
        arrays = text(w, "%s%s", arrays, declare(v, n, text(w, "t%d", j), PER_ELEMENT));
        const char *own = n->op == &op_gather    ? gather_strip(v, j)
                          : n->op == &op_scatter ? scatter_strip(v, j)
                                                 : text(w, "EACH(%d) t%d[k][e] = %s;\n",
                                                        v->each.width, j, formula_in(v, n));
        code = text(w, "%s%s", code, own);
    }
    return text(w, "%s%s", arrays, for_strips(v, code));
}

const char *store_values(const loop_values *v, int j, const char *array)
{
    const node *n = node_in(v->w, v->g, j);
    const extent own = v->l->stages.extents[j];
    const strip single = {0, 1};
    if (shape_size(&n->shape) == 1)
        return write_strip(v->w, array, n, &n->shape, &(position){0}, single);
    const strip s = own == PER_ROW                         ? v->rows
                    : own == PER_COLUMN && v->l->is_across ? single
                                                           : v->each;
    return write_strip(v->w, array, n, v->l->stages.shape, &v->at, s);
}
