#include "plan/pieces.h"

#include "base/arithmetic.h"
#include "base/hash.h"
#include "graph/ops.h"

#include <string.h>

enum { ELEMENT_COST = 6 }; /* of an op on one element, in multiply-adds */

typedef struct listing {
    const covey_plan *plan;
    const covey_graph *graph;
    piece_list *list;
    int *numbers;  /* by storage node: its piece plus 1, or 0 */
    int *places;   /* by storage node: where in its group it stands */
    int *operands; /* room for the next piece's */
} listing;

static uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size)
{
    for (size_t at = 0; at < size; at += sizeof(uint32_t)) {
        uint32_t word = 0;
        memcpy(&word, (const char *)bytes + at, size - at < sizeof word ? size - at : sizeof word);
        hash = hash64(hash, word);
    }
    return hash;
}

static uint64_t hash_layout(uint64_t hash, const node *n)
{
    hash =
        hash64(hash64(hash64(hash, n->dtype), (uint64_t)n->shape.rank), (uint64_t)n->place.offset);
    for (int axis = 0; axis < n->shape.rank; axis++)
        hash =
            hash64(hash64(hash, (uint64_t)n->shape.dims[axis]), (uint64_t)n->place.strides[axis]);
    return hash;
}

static void add_leaf(listing *l, const node *n)
{
    uint64_t form = hash_layout(n->op->kind, n);
    if (n->op->kind == KIND_CONSTANT)
        form = hash_bytes(form, n->attr.data, sizeof(float) * (size_t)floats_in(n));
    else if (n->op->kind == KIND_INPUT)
        form = hash64(form, (uint64_t)rows_taken(l->plan, n));
    l->list->pieces[l->list->count++] =
        (piece){.leaf = n, .form = form, .is_worth_keeping = n->op->kind == KIND_INPUT};
    l->numbers[n->id] = l->list->count;
}

static void add_leaves(listing *l)
{
    for (covey_value id = 1; id < l->graph->count; id++) {
        const node *n = node_of(l->graph, id);
        if ((n->op->kind == KIND_INPUT || never_changes(&l->plan->schedule, n)) &&
            n->place.storage == id)
            add_leaf(l, n);
    }
}

static bool has_node(const group *g, covey_value id)
{
    for (int at = 0; at < g->count; at++)
        if (g->nodes[at] == id)
            return true;
    return false;
}

/* Gives whether all that the node reads is in the group, or is a piece. */
static bool add_operands(piece *p, listing *l, const node *n)
{
    bool reads_pieces = true;
    for (int i = 0; i < n->input_count; i++) {
        const node *x = input_of(l->graph, n, i);
        const covey_value storage = x->place.storage;
        const bool is_inside = has_node(p->group, storage);
        p->form = hash64(hash64(hash_layout(p->form, x), is_inside), (uint64_t)l->places[storage]);
        if (l->numbers[storage])
            l->operands[p->operand_count++] = l->numbers[storage] - 1;
        reads_pieces &= is_inside || l->numbers[storage] || !x->id;
    }
    return reads_pieces;
}

static void add_group(listing *l, const group *g)
{
    const schedule *s = &l->plan->schedule;
    const uint64_t form = hash64((uintptr_t)s->target.name, (uintptr_t)g->method);
    piece p = {.group = g, .form = form, .operands = l->operands};
    bool is_piece = true;
    for (int at = 0; at < g->count; at++) {
        const node *n = node_of(l->graph, g->nodes[at]);
        l->places[n->id] = at;
        p.form = hash_layout(hash64(hash64(p.form, (uintptr_t)n->op), s->stored[n->id]), n);
        p.form = hash_bytes(p.form, &n->attr, attribute_bytes(n));
        /* Only a draw has no operand. Each task makes its own checks. */
        is_piece &= add_operands(&p, l, n) && n->input_count > 0 && n->op != &op_check;
        p.size += s->stored[n->id] ? shared_size(n) : 0;
        p.work += (double)multiply_adds(l->graph, n) +
                  ELEMENT_COST * (double)shape_size(loop_shape(l->graph, n));
        p.is_worth_keeping |= multiply_adds(l->graph, n) > 0;
    }
    piece *pieces = l->list->pieces;
    for (int i = 0; i < p.operand_count; i++) {
        pieces[p.operands[i]].feeds_rest |= !is_piece;
        p.is_worth_keeping |= pieces[p.operands[i]].is_worth_keeping;
    }
    l->list->work += p.work;
    if (!is_piece)
        return;
    pieces[l->list->count++] = p;
    l->operands += p.operand_count;
    for (int at = 0; at < g->count; at++)
        l->numbers[g->nodes[at]] = l->list->count;
}

piece_list *list_pieces(const covey_plan *plan)
{
    covey_graph *graph = plan->graph;
    const schedule *s = &plan->schedule;
    size_t operands = 0, count = (size_t)graph->count;
    for (int at = 0; at < s->order_count; at++)
        operands += (size_t)node_of(graph, s->order[at])->input_count;
    piece *pieces = graph_allocate(graph, (size_t)s->order_count, sizeof *pieces);
    listing l = {plan,
                 graph,
                 graph_allocate(graph, 1, sizeof *l.list),
                 graph_allocate(graph, count, sizeof *l.numbers),
                 graph_allocate(graph, count, sizeof *l.places),
                 graph_allocate(graph, operands, sizeof *l.operands)};
    if (!pieces || !l.list || !l.numbers || !l.places || !l.operands)
        return NULL;
    l.list->pieces = pieces;
    add_leaves(&l);
    for (int number = 0; number < s->group_count; number++)
        add_group(&l, &s->groups[number]);
    for (int i = 0; i < s->result_count; i++) {
        int number = l.numbers[node_of(graph, s->results[i])->place.storage];
        if (number)
            pieces[number - 1].is_result = true;
    }
    double work = 0;
    for (int i = 0; i < l.list->count; i++)
        work += pieces[i].work;
    return work < LEAST_SHARED_WORK ? NULL : l.list;
}
