/* The end of a step: all that changes a member. The plan gives RESIDENT, STATE_COUNT, ARENA_SIZE,
 * LOSS, PARTIALS, PARTIAL_COUNT, and where each kind of chunk ends in its table. */

typedef struct place {
    GLOBAL gpu_member *member;
    GLOBAL const gpu_slot *slots;
    GLOBAL const gpu_chunk *chunks;
    SPACE float *arena;
} place;

static inline bool commits(GLOBAL const gpu_member *member)
{
    return member->step < member->steps && !member->failed_check;
}

static inline GLOBAL const gpu_setting *setting_of(GLOBAL const gpu_member *member, int group)
{
    return AT(const gpu_setting, member->settings) + member->step * member->settings_per_step +
           group;
}

static inline bool counts_updates(GLOBAL const gpu_setting *setting)
{
    return setting->algorithm != GPU_SGD || setting->uses_momentum;
}

/* The setting for this step's update. 1 - beta^n comes from expm1, which float32 gets right. */
static inline gpu_setting rule_for(GLOBAL const gpu_member *member, GLOBAL const gpu_slot *slot)
{
    GLOBAL const gpu_setting *setting = setting_of(member, slot->group);
    const float number = counts_updates(setting) ? *AT(const float, slot->updates) + 1 : 0;
    gpu_setting rule = *setting;
    if (rule.algorithm == GPU_ADAM) {
        rule.step_size /= -expm1f(number * rule.log_momentum);
        rule.root_scale = 1 / sqrtf(-expm1f(number * rule.log_decay));
    } else if (rule.algorithm == GPU_SGD && number == 1) {
        rule.momentum_intake = 1;
    }
    return rule;
}

/* One parameter, ready to be updated. */
typedef struct trained {
    gpu_setting rule;
    SPACE float *data, *momentum, *squares;
    GLOBAL float *extra, *gradient;
} trained;

static inline SPACE float *data_of(place at, int state, int home)
{
#if RESIDENT
    return at.arena + home;
#else
    return AT(float, at.slots[state].data);
#endif
}

static inline trained trained_state(place at, int state, int home, int size)
{
    GLOBAL const gpu_slot *slot = &at.slots[state];
    trained t;
    t.rule = rule_for(at.member, slot);
    t.data = data_of(at, state, home);
#if RESIDENT
    t.momentum = t.data + size;
    t.squares = t.momentum + size;
#else
    t.momentum = AT(float, slot->momentum);
    t.squares = AT(float, slot->squares);
#endif
    t.extra = AT(float, slot->extra);
    t.gradient = AT(float, slot->gradient);
    return t;
}

/* src/cpu/reference.c has the same. */
static inline float direction_of(const trained *t, int i, float g)
{
    const gpu_setting u = t->rule;
    float divisor = 1;
    if (u.algorithm != GPU_SGD) {
        float squares = t->squares[i] = fmaf(u.decay, t->squares[i], u.decay_intake * g * g);
        if (u.has_variant && u.algorithm == GPU_ADAM) {
            squares = t->extra[i] = scalar_maximum(t->extra[i], squares, 0);
        } else if (u.has_variant) {
            const float mean = t->extra[i] = fmaf(u.decay, t->extra[i], u.decay_intake * g);
            squares -= mean * mean;
        }
        divisor = fmaf(sqrtf(squares), u.root_scale, u.eps);
    }
    if (u.algorithm == GPU_RMSPROP)
        g /= divisor;
    if (!u.uses_momentum)
        return g;
    const float moved = t->momentum[i] = fmaf(u.momentum, t->momentum[i], u.momentum_intake * g);
    if (u.algorithm == GPU_ADAM)
        return moved / divisor;
    return u.algorithm == GPU_SGD && u.has_variant ? fmaf(u.momentum, moved, g) : moved;
}

static inline void update(const trained *t, int i, float gradient)
{
    if (t->gradient)
        t->gradient[i] = gradient;
    const float weight = t->data[i];
    float g = gradient * t->rule.gradient_scale;
    if (t->rule.decay_into_gradient != 0)
        g = fmaf(t->rule.decay_into_gradient, weight, g);
    t->data[i] = fmaf(-t->rule.step_size, direction_of(t, i, g), weight * t->rule.shrink);
}

/* One of the PARTIAL_COUNT parts of the gradients' sum of squares. */
static inline void sum_squares(place at, LOCAL float *shared, int part)
{
    float sum = 0;
    for (int n = ASSIGNED_END + part; n < FUSED_END && at.member->clip_norm != 0;
         n += PARTIAL_COUNT) {
        const gpu_chunk chunk = at.chunks[n];
        for (int i = chunk.start + LANE; i < least(chunk.size, chunk.start + CHUNK_SIZE);
             i += THREADS)
            sum = fmaf(at.arena[chunk.from + i], at.arena[chunk.from + i], sum);
    }
    sum = fold_lanes(FOLD_add, sum, shared, THREADS, 1);
    if (LANE == 0)
        at.arena[PARTIALS + part] = sum;
}

static inline float clipping_factor(place at)
{
    if (at.member->clip_norm == 0)
        return 1;
    float squares = 0;
    for (int part = 0; part < PARTIAL_COUNT; part++)
        squares += at.arena[PARTIALS + part];
    const float factor = at.member->clip_norm / (sqrtf(squares) + 1e-6F);
    return factor > 1 ? 1 : factor;
}

static inline void commit_chunk(place at, int number)
{
    const gpu_chunk chunk = at.chunks[number];
    const int first = chunk.start + LANE, end = least(chunk.size, chunk.start + CHUNK_SIZE);
    SPACE const float *from = at.arena + chunk.from;
    if (first >= end || !commits(at.member))
        return;
    if (chunk.kind == CHUNK_OUTPUT) {
        GLOBAL float *to = AT(float, AT(const uint64_t, at.member->outputs)[chunk.index]);
        for (int i = first; i < end; i += THREADS)
            to[at.member->step * chunk.size + i] = from[i];
    } else if (chunk.kind == CHUNK_ASSIGNED) {
        for (int i = first; i < end; i += THREADS)
            data_of(at, chunk.index, chunk.home)[i] = from[i];
    } else if (chunk.kind == CHUNK_TRAINED || at.member->clip_norm != 0) {
        trained t = trained_state(at, chunk.index, chunk.home, chunk.size);
        t.rule.gradient_scale *= clipping_factor(at);
        for (int i = first; i < end; i += THREADS)
            update(&t, i, from[i]);
    }
}

/* For one block, after every update. */
static inline void finish_step(place at)
{
    const bool is_taken = commits(at.member);
    for (int state = LANE; is_taken && state < STATE_COUNT; state += THREADS) {
        GLOBAL const gpu_slot *slot = &at.slots[state];
        if (slot->is_trained && counts_updates(setting_of(at.member, slot->group)))
            *AT(float, slot->updates) += 1;
    }
    BARRIER();
    if (LANE == 0) {
        at.member->step++;
        at.member->steps_done += is_taken;
        if (is_taken && LOSS >= 0)
            at.member->loss_sum += at.arena[LOSS];
    }
}

#if RESIDENT
static inline void move_chunk(SPACE float *home, uint64_t address, gpu_chunk chunk, bool inwards)
{
    const int end = address ? least(chunk.size, chunk.start + CHUNK_SIZE) : 0;
    for (int i = chunk.start + LANE; i < end; i += THREADS)
        if (inwards)
            home[i] = AT(const float, address)[i];
        else
            AT(float, address)[i] = home[i];
}

/* Between the member's own memory and the chip. */
static inline void move_states(place at, bool inwards)
{
    for (int n = OUTPUT_END; n < (inwards ? FIXED_END : FUSED_END); n++) {
        const gpu_chunk chunk = at.chunks[n];
        GLOBAL const gpu_slot *slot = &at.slots[chunk.index];
        move_chunk(at.arena + chunk.home, slot->data, chunk, inwards);
        if (chunk.kind == CHUNK_TRAINED) {
            move_chunk(at.arena + chunk.home + chunk.size, slot->momentum, chunk, inwards);
            move_chunk(at.arena + chunk.home + 2 * chunk.size, slot->squares, chunk, inwards);
        }
    }
}
#define ARENA (shared + THREADS)
#define BATCH (at.arena + ARENA_SIZE)
#else
#define ARENA (AT(float, given.arenas) + (int64_t)MEMBER * ARENA_SIZE)
#define BATCH AT(float, at.member->batch)
#endif

/* What every kernel begins with. */
#define ENTER                                                                                      \
    DECLARE_SHARED;                                                                                \
    const place at = {AT(gpu_member, given.members) + MEMBER,                                      \
                      AT(const gpu_slot, given.slots) + (int64_t)MEMBER * STATE_COUNT,             \
                      AT(const gpu_chunk, given.constants), ARENA}
