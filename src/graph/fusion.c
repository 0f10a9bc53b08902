/* Groups nodes into kernels. Going backwards, each element-wise node sinks into the kernel of its
 * first reader if that iterates over the same shape, and is stored only if others read it too. */
#include "graph/ops.h"
#include "graph/schedule.h"

#include <limits.h>

/* How many kernels ahead a reduction looks for one that reads its operand anyway. */
enum { REACH = 16 };

/* Groups are numbered as they are made, so a higher number runs earlier. */
enum { AFTER_ALL = -1 };

typedef struct readers {
    int count;       /* known in advance */
    int first, last; /* groups */
    int first_apart; /* the first that needs all of it finished, or reads it through a view */
} readers;

typedef struct fusion {
    schedule *s;
    readers *readers; /* by storage node */
    bool *grouped;    /* by node */
} fusion;

static void note_read(readers *r, int reader, bool in_step)
{
    r->first = reader > r->first ? reader : r->first;
    r->last = reader < r->last ? reader : r->last;
    if (!in_step && reader > r->first_apart)
        r->first_apart = reader;
}

static void join(fusion *f, const node *n, int number)
{
    const covey_graph *graph = f->s->graph;
    group *g = &f->s->groups[number];
    for (int i = g->count++; i > 0; i--)
        g->nodes[i] = g->nodes[i - 1];
    g->nodes[0] = n->id;
    f->grouped[n->id] = true;
    f->s->stored[n->id] = f->readers[n->id].last < number;
    for (int i = 0; i < n->input_count; i++) {
        const node *x = input_of(graph, n, i);
        bool in_step =
            is_loop(n) && x->place.storage == x->id && shape_equal(&x->shape, loop_shape(graph, n));
        note_read(&f->readers[x->place.storage], number, in_step);
    }
}

static bool has_room_for(const fusion *f, int number, const node *n)
{
    const covey_graph *graph = f->s->graph;
    const group *g = &f->s->groups[number];
    const node *head = node_of(graph, g->nodes[0]);
    return g->count < MAX_GROUP && is_loop(head) &&
           shape_equal(loop_shape(graph, head), loop_shape(graph, n));
}

static bool reads(const fusion *f, int number, covey_value value)
{
    const group *g = &f->s->groups[number];
    for (int at = 0; at < g->count; at++) {
        const node *n = node_of(f->s->graph, g->nodes[at]);
        for (int i = 0; i < n->input_count; i++)
            if (n->inputs[i] == value)
                return true;
    }
    return false;
}

/* Whether the group reduces to any shape but this one, which may be NULL. */
static bool reduces_otherwise(const fusion *f, int number, const covey_shape *shape)
{
    const group *g = &f->s->groups[number];
    for (int at = 0; at < g->count; at++) {
        const node *n = node_of(f->s->graph, g->nodes[at]);
        if (n->op->kind == KIND_REDUCTION && !(shape && shape_equal(&n->shape, shape)))
            return true;
    }
    return false;
}

/* The group that n can join, or -1. */
static int find_host(const fusion *f, const node *n)
{
    const readers *r = &f->readers[n->id];
    bool can_sink = r->first > r->first_apart && has_room_for(f, r->first, n);
    if (n->op->kind == KIND_ELEMENTWISE)
        return can_sink ? r->first : -1;
    if (f->s->for_gpu && n->op->has_epilogue)
        return can_sink && !reduces_otherwise(f, r->first, NULL) ? r->first : -1;
    if (n->op->kind == KIND_REDUCTION) {
        int next = f->s->group_count - 1;
        for (int number = next; number > r->first && number > next - REACH; number--)
            if (has_room_for(f, number, n) && reads(f, number, n->inputs[0]) &&
                !(f->s->for_gpu && reduces_otherwise(f, number, &n->shape)))
                return number;
    }
    return -1;
}

bool laid_out_alike(const node *a, const node *b)
{
    if (!shape_equal(&a->shape, &b->shape))
        return false;
    for (int axis = 0; axis < a->shape.rank; axis++)
        if (a->shape.dims[axis] > 1 && a->place.strides[axis] != b->place.strides[axis])
            return false;
    return true;
}

static bool is_epilogue(const fusion *f, const node *n)
{
    if (n->op != &elementwise_ops[COVEY_RELU] && n->op != &elementwise_ops[FUNCTION_GATE])
        return false;
    for (int i = 0; i < n->input_count; i++)
        if (!laid_out_alike(n, input_of(f->s->graph, n, i)))
            return false;
    return input_of(f->s->graph, n, 0)->op->has_epilogue && f->readers[n->inputs[0]].count == 1;
}

static void assign_group(fusion *f, const node *n)
{
    schedule *s = f->s;
    bool epilogue = !s->plain && is_epilogue(f, n);
    int host = s->plain || epilogue ? -1 : find_host(f, n);
    int number = host >= 0 ? host : s->group_count++;
    join(f, n, number);
    if (epilogue)
        join(f, input_of(s->graph, n, 0), number);
}

static void count_readers(fusion *f)
{
    const schedule *s = f->s;
    for (int id = 0; id < s->graph->count; id++)
        f->readers[id] = (readers){.first = AFTER_ALL, .last = INT_MAX, .first_apart = AFTER_ALL};
    for (int at = 0; at < s->order_count; at++) {
        const node *n = node_of(s->graph, s->order[at]);
        for (int i = 0; i < n->input_count; i++)
            f->readers[input_of(s->graph, n, i)->place.storage].count++;
    }
    for (int i = 0; i < s->result_count; i++) {
        readers *r = &f->readers[node_of(s->graph, s->results[i])->place.storage];
        r->count++;
        note_read(r, AFTER_ALL, false);
    }
}

void fuse(schedule *s)
{
    size_t count = (size_t)s->graph->count;
    fusion f = {s, graph_allocate(s->graph, count, sizeof *f.readers),
                graph_allocate(s->graph, count, sizeof *f.grouped)};
    s->stored = graph_allocate(s->graph, count, sizeof *s->stored);
    s->groups = graph_allocate(s->graph, (size_t)s->order_count, sizeof *s->groups);
    if (!f.readers || !f.grouped || !s->stored || !s->groups)
        return;
    count_readers(&f);
    for (int at = s->order_count - 1; at >= 0; at--) {
        const node *n = node_of(s->graph, s->order[at]);
        if (is_computed(n) && !f.grouped[n->id])
            assign_group(&f, n);
    }
    for (int low = 0, high = s->group_count - 1; low < high; low++, high--) {
        group swapped = s->groups[low];
        s->groups[low] = s->groups[high];
        s->groups[high] = swapped;
    }
}
