/* What a resident kernel has in place of commit.h. The plan gives STATE_COUNT, and these:
 *
 *   CLUSTER                    blocks for each member
 *   SPAN                       steps whose batches and rules are fetched together
 *   CHIP_STATES, TRAINED       how many states the step uses, of which the trained come first
 *   ARENA_AT, HEADER_AT, STATES_AT, RULES_AT, ROWS_AT, BATCHES_AT
 *                              where those lie in shared memory, in floats
 *   BATCH_SIZE, SETTINGS       the floats of a batch, which begins with so many settings
 *   GRADIENT_DISTANCE          from a trained state to its gradient */

/* A pass that declares its own TURN starts at that warp, which leaves the others to other passes.
 */
INLINE int own_thread(void)
{
    return THREAD;
}
enum { TURN = 0 };
#undef THREAD
#define THREAD ((int)((unsigned)(own_thread() - 32 * TURN) % THREADS))

#if CLUSTER > 1
#define RANK BLOCK
#define MEMBER_BARRIER() CLUSTER_BARRIER()
#define of_rank in_cluster_block
#else
#define RANK 0
#define MEMBER_BARRIER() BARRIER()
#define of_rank(own, rank) (own)
#endif

#define ON_CHIP(type, offset) ((type *)(at.arena + ((offset)-ARENA_AT)))

/* A step that has begun is one of the member's. */
static inline bool commits(member_view at)
{
    return !at.progress->failed_check;
}

/* Copies floats that this thread has just stored to the cluster's other blocks. */
INLINE void spread(float *own, int width)
{
    float values[4];
    load_vector(values, own, width);
    UNROLL for (int other = 1; other < CLUSTER; other++)
        store_vector(of_rank(own, digit(RANK + other, 1, CLUSTER)), values, width);
}

INLINE int chip_index(chip_rows rows, int i)
{
    return rows.offset + i + quotient(i, rows.width) * (rows.pitch - rows.width);
}

INLINE chip_rows rows_at(int offset, int width, int pitch)
{
    const chip_rows rows = {offset, width, pitch};
    return rows;
}

/* Elements `first` onwards of a value to `size` elements of another. */
INLINE void copy_on_chip(member_view at, chip_rows to, chip_rows from, int first, int size)
{
    for (int i = THREAD; i < size; i += THREADS)
        at.arena[chip_index(to, i)] = at.arena[chip_index(from, first + i)];
}

INLINE void commit_output(member_view at, int output, int64_t step, chip_rows from, int first,
                          int size)
{
    float *to = AT(float, AT(const uint64_t, at.member->outputs)[output]) + step * size;
    for (int i = THREAD; i < size && RANK == 0; i += THREADS)
        to[i] = at.arena[chip_index(from, first + i)];
}

/* The thread that counts the steps. Its warp is the least likely to have a strip left. */
#define IS_COUNTER (THREAD == THREADS - 1)

INLINE void count_step(member_view at, float loss)
{
    at.progress->step++;
    at.progress->steps_done++;
    at.progress->loss_sum += loss;
}

INLINE chip_state layout_of(int index, chip_rows rows, int kind, int size, bool is_sharded,
                            int first_strip, int strips)
{
    const chip_state own = {{0}, index, rows, kind, size, is_sharded, first_strip, strips};
    return own;
}

/* The elements of a state that this block holds, and those that it updates, from `first` to `end`.
 * Element `base` lies at the state's offset. */
typedef struct state_part {
    int base, first, end;
} state_part;

INLINE state_part held_part(const chip_state *state)
{
    const int first = state->is_sharded ? 4 * RANK * state->strips : 0;
    const state_part part = {first, first,
                             state->is_sharded ? min_int(first + 4 * state->strips, state->size)
                                               : state->size};
    return part;
}

INLINE state_part own_part(const chip_state *state)
{
    state_part part = held_part(state);
    if (state->kind == STATE_TRAINED) {
        part.first = 4 * RANK * state->strips;
        part.end = min_int(part.first + 4 * state->strips, state->size);
    } else if (state->kind == STATE_FIXED || RANK != 0) {
        part.end = 0;
    }
    return part;
}

/* The copies are left pending. */
static inline void fetch_states(member_view at)
{
    ROLLED for (int number = 0; number < CHIP_STATES; number++)
    {
        const chip_state *state = ON_CHIP(const chip_state, STATES_AT) + number;
        const float *from = AT(const float, state->slot.data);
        const state_part part = held_part(state);
        ROLLED for (int i = part.first + THREAD; i < part.end; i += THREADS)
            copy4(at.arena + chip_index(state->rows, i - part.base), from + i, true);
    }
}

/* What lies in the states' places goes to `first`, and what lies in their gradients' to `second`.
 */
INLINE void return_part(member_view at, const chip_state *state, uint64_t first, uint64_t second)
{
    const state_part part = own_part(state);
    ROLLED for (int i = part.first + THREAD; i < part.end; i += THREADS)
    {
        const float *from = at.arena + chip_index(state->rows, i - part.base);
        if (first)
            AT(float, first)[i] = *from;
        if (second)
            AT(float, second)[i] = from[GRADIENT_DISTANCE];
    }
}

static inline void return_states(member_view at, gpu_progress *progress)
{
    const bool has_ended = at.progress->step == at.member->steps;
    ROLLED for (int number = 0; number < CHIP_STATES; number++)
    {
        const chip_state *state = ON_CHIP(const chip_state, STATES_AT) + number;
        return_part(at, state, state->slot.data, has_ended ? state->slot.gradient : 0);
    }
    if (RANK == 0 && THREAD == 0)
        *progress = *at.progress;
}

/* For so many steps from `step` on. */
static inline void fetch_settings(member_view at, int64_t step, int steps)
{
    enum { EACH_STEP = SETTINGS > 0 ? SETTINGS : 1 };
    for (int i = THREAD; i < steps * SETTINGS; i += THREADS) {
        const int ahead = quotient(i, EACH_STEP), setting = digit(i, 1, EACH_STEP);
        copy4(ON_CHIP(float, BATCHES_AT) + ahead * BATCH_SIZE + setting,
              AT(const float, at.member->settings) + (step + ahead) * at.member->settings_per_step +
                  setting,
              true);
    }
}

INLINE void find_rows(member_view at, int first, int64_t step, int count, int rows, int real_rows)
{
    ROLLED for (int i = THREAD; i < count * rows; i += THREADS)
        ON_CHIP(int64_t, ROWS_AT)[first + i] =
            row_in_batch(at, step + quotient(i, rows), digit(i, 1, rows), real_rows);
}

/* Whether each four floats along the column's last axis lie in 16 aligned bytes. */
INLINE bool holds_vectors(const gpu_column *column, int last)
{
    uint64_t bits = column->data / 4;
    EACH(last) bits |= (uint64_t)column->strides[e];
    return column->dtype == GPU_FLOAT32 && column->strides[last] == 1 && bits % 4 == 0;
}

/* A member that has ended or failed does nothing. */
#define ENTER_CHIP                                                                                 \
    DECLARE_SHARED;                                                                                \
    const gpu_member *member = AT(const gpu_member, arguments.members) + MEMBER;                   \
    gpu_progress *progress = AT(gpu_progress, arguments.progress) + MEMBER;                        \
    const int64_t first_step = progress->step, left = member->steps - first_step;                  \
    const int steps = left < arguments.steps ? (int)left : arguments.steps;                        \
    if (steps <= 0 || progress->failed_check)                                                      \
        return;                                                                                    \
    chip_header *header = (chip_header *)(shared + HEADER_AT);                                     \
    member_view at = {&header->member};                                                            \
    at.progress = &header->progress;                                                               \
    at.slots = AT(const gpu_slot, arguments.slots) + (int64_t)MEMBER * STATE_COUNT;                \
    at.arena = shared + ARENA_AT;                                                                  \
    if (IS_COUNTER)                                                                                \
    header->member = *member, header->progress = *progress
