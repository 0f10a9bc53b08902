/* Indexing, and folding across a block. SPACE is where a member's values lie: LOCAL for a resident
 * plan, and otherwise GLOBAL. */

/* Unsigned, because dividing those by a constant is cheaper. */
static inline int quotient(int index, int step)
{
    return (int)((unsigned)index / (unsigned)step);
}

static inline int digit(int index, int step, int size)
{
    return (int)((unsigned)index / (unsigned)step % (unsigned)size);
}

static inline bool is_inside(int index, int size)
{
    return (unsigned)index < (unsigned)size;
}

static inline int least(int a, int b)
{
    return a < b ? a : b;
}

static inline int most(int a, int b)
{
    return a > b ? a : b;
}

/* A step goes on after its check has failed, so a bad index must stay in bounds. */
static inline int safe_index(float index, int size)
{
    return index >= 0 && index <= (float)(size - 1) ? (int)index : 0;
}

enum { FOLD_add, FOLD_mul, FOLD_maximum };

static inline float fold(int function, float a, float b)
{
    return function == FOLD_add ? a + b : function == FOLD_mul ? a * b : scalar_maximum(a, b, 0);
}

/* Folds the values of `count` lanes that lie `step` apart, always in the same order. The first of
 * them gets the result. Every lane of the block must call it. */
static inline float fold_lanes(int function, float value, LOCAL float *shared, int count, int step)
{
    enum { FAN = 16 };
    const int rank = digit(LANE, step, count);
    shared[LANE] = value;
    BARRIER();
    if (rank < FAN && count > FAN) {
        for (int j = FAN; j < count; j += FAN)
            value = fold(function, value, shared[LANE + j * step]);
        shared[LANE] = value;
    }
    BARRIER();
    for (int j = 1; rank == 0 && j < least(count, FAN); j++)
        value = fold(function, value, shared[LANE + j * step]);
    BARRIER();
    return value;
}

static inline uint64_t draw_key(GLOBAL const gpu_member *member, int draw)
{
    return hash64(hash64(member->key, member->first_step + (uint64_t)member->step), (uint64_t)draw);
}

static inline int64_t row_at(GLOBAL const gpu_feed *feed, int64_t position)
{
    if (feed->shuffles) {
        const shuffle_network network = feed->network;
        position = network_walk(&network, position, feed->row_count);
    }
    return feed->rows ? AT(const int64_t, feed->rows)[position] : position;
}

static inline float column_value(GLOBAL const gpu_column *column, int64_t at)
{
    switch (column->dtype) {
    case GPU_FLOAT32:
        return AT(const float, column->data)[at];
    case GPU_FLOAT64:
        return (float)AT(const double, column->data)[at];
    case GPU_INT64:
        return (float)AT(const int64_t, column->data)[at];
    case GPU_INT32:
        return (float)AT(const int32_t, column->data)[at];
    default:
        return (float)AT(const unsigned char, column->data)[at];
    }
}
