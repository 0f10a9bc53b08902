/* Decides whether a plan is resident, and puts its kernels, tables and launches together. */
#include "gpu/compile/writer.h"
#include "gpu/device_text.h"

#include <string.h>

enum {
    MOST_ELEMENTS = 1 << 30, /* kernels index with int, and may step a little past the end */
    MOST_RESIDENT_GROUPS = 128,
};

#define MOST_RESIDENT_FLOPS 4e6 /* one block would take longer than launches would */

static const struct {
    const op *op;
    void (*write)(writer *w, group *g);
} writers[] = {
    {&op_matmul, write_product},
    {&op_lane_matmul, write_product},
    {&op_conv, write_product},
    {&op_conv_input_gradient, write_product},
    {&op_conv_weight_gradient, write_product},
    {&op_max_pool, write_pool},
    {&op_max_pool_gradient, write_pool},
    {&op_avg_pool, write_pool},
    {&op_avg_pool_gradient, write_pool},
    {&op_gather, write_gather},
    {&op_gather_gradient, write_gather_gradient},
    {&op_cat, write_cat},
    {&op_scatter, write_scatter},
    {&op_uniform, write_uniform},
    {&op_check, write_check},
};

static void write_group(writer *w, group *g)
{
    const node *head = node_in(w, g, 0);
    if (is_loop(head)) {
        write_loop(w, g);
        return;
    }
    for (size_t i = 0; i < sizeof writers / sizeof *writers; i++)
        if (writers[i].op == head->op) {
            writers[i].write(w, g);
            return;
        }
    graph_fail(w->s->graph, "%s has no GPU kernel", head->op->name);
}

typedef struct chunk_table {
    gpu_chunk *chunks; /* NULL to count them only */
    int count, ends[CHUNK_KINDS];
} chunk_table;

static int64_t place_in_arena(const writer *w, const node *n)
{
    return n && w->s->offsets ? w->s->offsets[n->place.storage] + n->place.offset : -1;
}

static void add_chunks(chunk_table *t, gpu_chunk whole)
{
    for (; whole.start < whole.size; whole.start += CHUNK_SIZE, t->count++)
        if (t->chunks)
            t->chunks[t->count] = whole;
}

static int chunk_kind(const writer *w, int i)
{
    const plan_state *state = &w->plan->states[i];
    if (state->gradient)
        return w->fused[i] ? CHUNK_FUSED : CHUNK_TRAINED;
    if (state->assigned)
        return CHUNK_ASSIGNED;
    return w->program->is_resident && state->n->place.storage ? CHUNK_FIXED : CHUNK_KINDS;
}

static chunk_table list_chunks(const writer *w, gpu_chunk *chunks)
{
    const covey_plan *plan = w->plan;
    chunk_table t = {.chunks = chunks};
    for (int i = 0; i < plan->output_count; i++)
        add_chunks(&t, (gpu_chunk){CHUNK_OUTPUT, i, 0, (int)shape_size(&plan->outputs[i]->shape),
                                   (int)place_in_arena(w, plan->outputs[i]), 0});
    for (int kind = 0; kind < CHUNK_KINDS; t.ends[kind++] = t.count)
        for (int i = 0; i < plan->graph->state_count; i++) {
            const plan_state *state = &plan->states[i];
            const node *from = state->gradient ? state->gradient : state->assigned;
            if (chunk_kind(w, i) == kind)
                add_chunks(&t,
                           (gpu_chunk){kind, i, 0, (int)state->size, (int)place_in_arena(w, from),
                                       (int)w->homes[state->n->id]});
        }
    return t;
}

/* Gives the floats that a resident block needs: scratch, arena, batch and states. */
static int64_t find_homes(writer *w)
{
    gpu_program *p = w->program;
    const covey_graph *graph = w->s->graph;
    int64_t floats = p->arena_size + w->plan->batch_size;
    for (int i = 0; i < graph->state_count && p->is_resident; i++) {
        const plan_state *state = &w->plan->states[i];
        w->homes[state->n->id] = floats;
        floats += chunk_kind(w, i) == CHUNK_KINDS ? 0 : (state->gradient ? 3 : 1) * state->size;
    }
    p->constant_bytes = list_chunks(w, NULL).count * (int64_t)sizeof(gpu_chunk);
    for (const plan_binding *b = w->plan->bindings; b < w->plan->bindings + w->plan->binding_count;
         b++)
        if (b->constant) {
            w->homes[b->id] = p->constant_bytes / 4;
            p->constant_bytes += 4 * shape_size(shape_of(graph, b->id));
        }
    return THREADS + floats;
}

static int partial_count(const writer *w, const chunk_table *t)
{
    int chunks = t->ends[CHUNK_FUSED] - t->ends[CHUNK_ASSIGNED];
    return w->program->is_resident ? 1 : (int)clamp64(chunks, 1, MOST_PARTIALS);
}

static void write_commit(writer *w)
{
    const chunk_table t = list_chunks(w, NULL);
    if (w->plan->loss) {
        begin_pass(w, partial_count(w, &t), THREADS, HEAVY);
        EMIT(w, "sum_squares(at, shared, block);\n");
        w->launch.blocks[0] = w->program->is_resident;
        end_pass(w);
    }
    if (t.ends[CHUNK_FUSED]) {
        begin_pass(w, t.ends[CHUNK_FUSED], 0, HEAVY);
        EMIT(w, "commit_chunk(at, block);\n");
        w->launch.blocks[0] = t.ends[CHUNK_TRAINED];
        end_pass(w);
    }
    begin_pass(w, 1, 0, HEAVY);
    EMIT(w, "finish_step(at);\n");
    end_pass(w);
    for (int i = 0; i < w->s->graph->state_count && !w->program->is_resident; i++)
        if (chunk_kind(w, i) == CHUNK_TRAINED)
            w->program->moved_bytes += 3 * (int64_t)sizeof(float) * w->plan->states[i].size;
}

static void write_step(writer *w, bool is_resident)
{
    gpu_program *p = w->program;
    p->is_resident = is_resident;
    p->arena_size = w->s->arena_size + MOST_PARTIALS;
    p->launch_count = p->kernel_count = w->check_count = 0;
    p->flops = p->moved_bytes = 0;
    w->kernels.length = 0;
    memset(w->fused, 0, sizeof *w->fused * (size_t)w->s->graph->state_count);
    int64_t floats = find_homes(w);
    if (is_resident)
        EMIT(w, "move_states(at, true);\n"
                "ROLLED for (int turn = 0; turn < given.steps; turn++) {\nBARRIER();\n");
    write_load(w);
    for (int i = 0; i < w->s->group_count && w->s->graph->status == COVEY_OK; i++)
        write_group(w, &w->s->groups[i]);
    write_commit(w);
    if (is_resident) {
        EMIT(w, "}\nBARRIER();\nmove_states(at, false);\n");
        w->shared_floats = (int)floats;
    }
    end_kernel(w);
}

static void assemble(writer *w)
{
    gpu_program *p = w->program;
    covey_graph *graph = w->s->graph;
    p->constants = graph_allocate(graph, (size_t)p->constant_bytes, 1);
    if (!p->constants)
        return;
    const chunk_table t = list_chunks(w, p->constants);
    for (const plan_binding *b = w->plan->bindings; b < w->plan->bindings + w->plan->binding_count;
         b++)
        if (b->constant)
            memcpy((float *)p->constants + w->homes[b->id], b->constant,
                   sizeof(float) * (size_t)shape_size(shape_of(graph, b->id)));

    script source = {0};
    append(w, &source, "%s%s%s%s%s", dialect_text, hash_text, network_text, records_text,
           scalar_text);
    for (const op *o = elementwise_ops; o < elementwise_ops + FUNCTION_COUNT; o++)
        append(w, &source,
               "static inline float scalar_%s(float a, float b, float c) { return %s; }\n", o->name,
               o->formula);
    append(w, &source,
           "#define RESIDENT %d\n#define SPACE %s\nenum { STATE_COUNT = %d, ARENA_SIZE = %" PRId64
           ", LOSS = %" PRId64 ", PARTIALS = ARENA_SIZE - MOST_PARTIALS, PARTIAL_COUNT = %d,\n"
           "OUTPUT_END = %d, ASSIGNED_END = %d, FUSED_END = %d, FIXED_END = %d };\n",
           p->is_resident, p->is_resident ? "LOCAL" : "GLOBAL", graph->state_count, p->arena_size,
           place_in_arena(w, w->plan->loss), partial_count(w, &t), t.ends[CHUNK_OUTPUT],
           t.ends[CHUNK_ASSIGNED], t.ends[CHUNK_FUSED], t.ends[CHUNK_FIXED]);
    append(w, &source, "%s%s%s%s", basics_text, windows_text, commit_text, w->kernels.text);
    char *kept = graph_allocate(graph, source.length + 1, 1);
    if (kept && graph->status == COVEY_OK)
        p->source = memcpy(kept, source.text, source.length);
}

static bool fits_in_int(const writer *w)
{
    int64_t largest = max64(w->s->arena_size, w->plan->batch_size);
    for (covey_value id = 1; id < w->s->graph->count; id++) {
        const node *n = node_of(w->s->graph, id);
        if (n->place.storage)
            largest = max64(largest, shape_size(&n->shape));
    }
    if (largest > MOST_ELEMENTS)
        graph_fail(w->s->graph, "a GPU plan takes up to %d values for a member, not %" PRId64,
                   MOST_ELEMENTS, largest);
    return w->s->graph->status == COVEY_OK;
}

static bool try_resident(writer *w)
{
    w->program->is_resident = true;
    w->program->arena_size = w->s->arena_size + MOST_PARTIALS;
    if (w->s->group_count > MOST_RESIDENT_GROUPS || find_homes(w) * 4 > MOST_SHARED_BYTES)
        return false;
    write_step(w, true);
    return (double)w->program->flops <= MOST_RESIDENT_FLOPS;
}

/* The first time finds the workspaces, and the second has their addresses. */
static void write_launches(writer *w)
{
    memset(w->homes, 0, sizeof *w->homes * (size_t)w->s->graph->count);
    w->s->offsets = NULL;
    write_step(w, false);
    plan_memory(w->s);
    if (fits_in_int(w))
        write_step(w, false);
}

const gpu_program *gpu_compile(const covey_plan *plan, schedule *s, bool may_reside)
{
    static atomic_uint_fast64_t programs_made;
    covey_graph *graph = s->graph;
    size_t passes = 4; /* a node takes at most two, or one per operand */
    for (int at = 0; at < s->order_count; at++)
        passes += 2 + (size_t)node_of(graph, s->order[at])->input_count;
    gpu_program *p = graph_allocate(graph, 1, sizeof *p);
    if (!p)
        return NULL;
    *p = (gpu_program){.serial = ++programs_made,
                       .launches = graph_allocate(graph, passes, sizeof *p->launches),
                       .shared_bytes = graph_allocate(graph, passes, sizeof *p->shared_bytes),
                       .checks = graph_allocate(graph, passes, sizeof(bounds *))};
    writer w = {plan,
                s,
                p,
                .homes = graph_allocate(graph, (size_t)graph->count, sizeof *w.homes),
                .fused = graph_allocate(graph, (size_t)graph->state_count, sizeof *w.fused),
                .bodies = graph_allocate(graph, passes, sizeof(char *))};
    if (fits_in_int(&w) && !(may_reside && try_resident(&w)) && graph->status == COVEY_OK)
        write_launches(&w);
    if (graph->status == COVEY_OK)
        assemble(&w);
    region_free(&w.scratch);
    return graph->status == COVEY_OK ? p : NULL;
}
