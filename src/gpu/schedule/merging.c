/* Going forwards, each loop takes in earlier ones that it reads, or that read what it does, while
 * schedule_loop accepts the whole. Groups in between that need the earlier loop move behind. */
#include "gpu/schedule/groups.h"
#include "gpu/schedule/loops.h"
#include "gpu/schedule/regrouping.h"
#include "gpu/schedule/values.h"
#include "graph/ops.h"

#include <string.h>

enum { REACH = 64 };   /* groups, counting those that merging has emptied */
enum { SMALL = 1024 }; /* elements */

typedef struct merging {
    schedule *s;
    const covey_graph *graph;
    bool takes_numbers; /* whether groups of single numbers take part yet */
    /* By node. */
    int *reads, *common_reads; /* the latter by nodes that members might share */
    bool *is_own;
    int *origins; /* which of fuse's groups it was in */
    int *marks, mark;
} merging;

static int64_t size_of(const merging *m, const group *g)
{
    int64_t size = 1;
    for (int j = 0; j < g->count; j++) {
        const int64_t own = shape_size(loop_shape(m->graph, node_of(m->graph, g->nodes[j])));
        size = own > size ? own : size;
    }
    return size;
}

static void mark_nodes(merging *m, const group *g)
{
    for (int j = 0; j < g->count; j++)
        m->marks[g->nodes[j]] = m->mark;
}

/* Whether it reads at least so many elements of something that is marked. */
static bool reads_marked(const merging *m, const group *g, int64_t size)
{
    for (int j = 0; j < g->count; j++) {
        const node *n = node_of(m->graph, g->nodes[j]);
        for (int i = 0; i < n->input_count; i++) {
            const node *storage = node_of(m->graph, input_of(m->graph, n, i)->place.storage);
            if (m->marks[storage->id] == m->mark && shape_size(&storage->shape) >= size &&
                shape_size(&input_of(m->graph, n, i)->shape) >= size)
                return true;
        }
    }
    return false;
}

/* By groups other than a and b; b may be NULL. */
static bool is_read_by_others(const merging *m, const group *a, const group *b, const int *reads)
{
    for (int j = 0; j < a->count; j++)
        if (reads[a->nodes[j]] > reads_in_group(m->graph, a, a->nodes[j]) +
                                     (b ? reads_in_group(m->graph, b, a->nodes[j]) : 0))
            return true;
    return false;
}

static bool has_reduction(const merging *m, const group *g)
{
    for (int j = 0; j < g->count; j++)
        if (node_of(m->graph, g->nodes[j])->op->kind == KIND_REDUCTION)
            return true;
    return false;
}

/* Whether no group waits for it. */
static bool is_unread(const merging *m, group *g)
{
    for (int j = 0; j < g->count; j++)
        if (next_reader(m->s, g, g->nodes[j]))
            return false;
    return true;
}

static bool would_gain(merging *m, group *a, group *b)
{
    const int64_t early = size_of(m, a), late = size_of(m, b);
    if (!m->takes_numbers && (early == 1 || late == 1))
        return false;
    /* Members share a group only if all of it is common to them. */
    const bool is_own[] = {m->is_own[a->nodes[0]], m->is_own[b->nodes[0]]};
    if (is_own[0] != is_own[1] && is_read_by_others(m, is_own[0] ? b : a, NULL, m->common_reads))
        return false;
    /* A count of labels is ready long before the loss, which then needs no barrier for it. */
    if (!is_own[0] && is_own[1] && early < late && has_reduction(m, a))
        return false;
    m->mark++;
    mark_nodes(m, a);
    if (reads_marked(m, b, 1))
        /* Others should not have to wait for a large loop, to get what a small one gave them. */
        return early >= late || !is_read_by_others(m, a, b, m->reads);
    if (early != late || late == 1)
        return early == late && m->origins[a->nodes[0]] == m->origins[b->nodes[0]];
    for (int j = 0; j < a->count; j++) {
        const node *n = node_of(m->graph, a->nodes[j]);
        for (int i = 0; i < n->input_count; i++)
            m->marks[input_of(m->graph, n, i)->place.storage] = m->mark;
    }
    /* Small ones, such as batch norm's two running averages, are mostly a pass's overhead. */
    return reads_marked(m, b, late) ||
           (late <= SMALL && reads_marked(m, b, 1) && is_unread(m, a) && is_unread(m, b));
}

/* Finds the groups between that depend on `first`. False if `last` needs one, or one is a check,
 * since checks keep their order. */
static bool find_followers(merging *m, bool *follows, const group *first, const group *last)
{
    m->mark++;
    mark_nodes(m, first);
    for (const group *g = first + 1; g < last; g++) {
        follows[g - first] = reads_marked(m, g, 1);
        if (follows[g - first] && node_of(m->graph, g->nodes[0])->op == &op_check)
            return false;
        if (follows[g - first])
            mark_nodes(m, g);
    }
    for (int j = 0; j < first->count; j++)
        m->marks[first->nodes[j]] = 0;
    return !reads_marked(m, last, 1);
}

static bool is_one_pass(const merging *m, const group *g)
{
    loop_schedule l;
    return schedule_loop(&l, m->graph, g, false);
}

/* Where b finishes what a has reduced, the reductions that b adds along other axes are left out. */
static bool combine(const merging *m, group *whole, group *rest, const group *a, const group *b)
{
    if (a->count + b->count > MAX_GROUP)
        return false;
    *whole = *a;
    memcpy(whole->nodes + a->count, b->nodes, sizeof *b->nodes * (size_t)b->count);
    whole->count += b->count;
    if (is_one_pass(m, whole))
        return true;
    whole->count = a->count;
    for (int j = 0; j < b->count; j++) {
        const bool is_left_out = node_of(m->graph, b->nodes[j])->op->kind == KIND_REDUCTION &&
                                 !reads_in_group(m->graph, b, b->nodes[j]);
        group *to = is_left_out ? rest : whole;
        to->nodes[to->count++] = b->nodes[j];
    }
    loop_schedule l;
    if (!rest->count || !schedule_loop(&l, m->graph, whole, false) || !is_one_pass(m, rest))
        return false;
    for (int j = a->count; j < whole->count; j++)
        if (l.stages.stages[j] && l.stages.extents[j] == PER_ELEMENT)
            return true;
    return false;
}

/* Gives the merged group, or NULL. */
static group *try_merge(merging *m, group *a, group *b)
{
    bool follows[REACH + 1];
    group whole, rest = {.count = 0}, followers[REACH];
    if (!is_plain_loop(m->graph, a) || !would_gain(m, a, b) || !find_followers(m, follows, a, b) ||
        !combine(m, &whole, &rest, a, b))
        return NULL;
    const bool is_own = m->is_own[a->nodes[0]] || m->is_own[b->nodes[0]];
    for (int j = 0; j < whole.count; j++)
        m->is_own[whole.nodes[j]] = is_own;
    group *to = a;
    int count = 0;
    if (!rest.count)
        *to++ = rest;
    for (const group *g = a + 1; g < b; g++)
        *(follows[g - a] ? &followers[count++] : to++) = *g;
    group *merged = to++;
    *merged = whole;
    if (rest.count)
        *to++ = rest;
    memcpy(to, followers, sizeof *to * (size_t)count);
    return merged;
}

static bool merge_all(merging *m)
{
    bool has_merged = false;
    for (int number = 1; number < m->s->group_count; number++) {
        group *b = &m->s->groups[number];
        for (int back = 1; back <= REACH && back <= b - m->s->groups && is_plain_loop(m->graph, b);
             back++) {
            group *merged = try_merge(m, b - back, b);
            has_merged |= merged != NULL;
            back = merged ? 0 : back;
            b = merged ? merged : b;
        }
    }
    drop_empty_groups(m->s);
    return has_merged;
}

static bool finishes_a_reduction(const merging *m, const group *g)
{
    for (int j = 0; j < g->count; j++) {
        const node *n = node_of(m->graph, g->nodes[j]);
        for (int i = 0; i < n->input_count; i++)
            if (node_of(m->graph, input_of(m->graph, n, i)->place.storage)->op->kind ==
                KIND_REDUCTION)
                return is_plain_loop(m->graph, g) && size_of(m, g) == 1;
    }
    return false;
}

/* A loss's count of labels shares a group with its mean, which would make its slope wait for the
 * mean. So such numbers part, and each goes where it belongs. */
static void part_numbers(merging *m)
{
    schedule *s = m->s;
    size_t nodes = 0;
    for (int number = 0; number < s->group_count; number++)
        nodes += (size_t)s->groups[number].count;
    group *parted = graph_allocate(s->graph, nodes, sizeof *parted), *to = parted;
    for (int number = 0; number < s->group_count && parted; number++) {
        const group *g = &s->groups[number];
        const bool parts = finishes_a_reduction(m, g);
        for (int j = 0; j < g->count; j++) {
            m->origins[g->nodes[j]] = number;
            if (parts)
                *to++ = (group){{g->nodes[j]}, .count = 1};
        }
        if (!parts)
            *to++ = *g;
    }
    s->group_count = parted ? (int)(to - parted) : 0;
    s->groups = parted;
}

static void count_common_reads(merging *m)
{
    for (const group *g = m->s->groups; g < m->s->groups + m->s->group_count; g++)
        for (int j = 0; j < g->count && !m->is_own[g->nodes[0]]; j++) {
            const node *n = node_of(m->graph, g->nodes[j]);
            for (int i = 0; i < n->input_count; i++)
                m->common_reads[input_of(m->graph, n, i)->place.storage]++;
        }
}

/* Such as a count of labels, which would otherwise stand between a product and its loss. */
static void bring_forward(merging *m, group *g)
{
    const group moved = *g;
    for (int step = 0; step < REACH && g > m->s->groups && m->is_own[g[-1].nodes[0]]; step++, g--)
        g[0] = g[-1];
    *g = moved;
}

void merge_loops(schedule *s)
{
    const size_t count = (size_t)s->graph->count;
    merging m = {s,
                 s->graph,
                 .reads = count_reads(s, count),
                 .common_reads = graph_allocate(s->graph, count, sizeof *m.common_reads),
                 .origins = graph_allocate(s->graph, count, sizeof *m.origins),
                 .marks = graph_allocate(s->graph, count, sizeof *m.marks)};
    if (s->graph->status == COVEY_OK)
        part_numbers(&m);
    m.is_own = find_own_values(s);
    if (s->graph->status != COVEY_OK)
        return;
    count_common_reads(&m);
    while (merge_all(&m))
        continue;
    m.takes_numbers = true;
    while (merge_all(&m))
        continue;
    for (group *g = s->groups; g < s->groups + s->group_count; g++)
        if (is_plain_loop(s->graph, g) && !m.is_own[g->nodes[0]] && has_reduction(&m, g))
            bring_forward(&m, g);
    for (const group *g = s->groups; g < s->groups + s->group_count; g++)
        for (int j = 0; j < g->count && is_plain_loop(s->graph, g); j++)
            s->stored[g->nodes[j]] =
                m.reads[g->nodes[j]] > reads_in_group(s->graph, g, g->nodes[j]);
}
