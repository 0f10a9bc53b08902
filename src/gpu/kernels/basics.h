/* Indexing, and reading a batch. */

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

static inline int min_int(int a, int b)
{
    return a < b ? a : b;
}

static inline int max_int(int a, int b)
{
    return a > b ? a : b;
}

/* A thread's number with the bits of `left_out` taken out, which is a constant. */
INLINE int other_bits(int thread, int left_out)
{
    int packed = 0, gone = 0;
    UNROLL for (int bit = 1; bit < 32; bit *= 2)
    {
        packed |= left_out & bit ? 0 : (thread & bit) >> gone;
        gone += (left_out & bit) != 0;
    }
    return packed | (thread & ~31) >> gone;
}

#define EACH(count) UNROLL for (int e = 0; e < (count); e++)

/* Of 1, 2 or 4 floats, aligned to their size. */
INLINE void load_vector(float *to, const float *from, int width)
{
    if (width == 4) {
        const float4 v = *(const float4 *)from;
        to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
    } else if (width == 2) {
        const float2 v = *(const float2 *)from;
        to[0] = v.x, to[1] = v.y;
    } else {
        *to = *from;
    }
}

INLINE void store_vector(float *to, const float *from, int width)
{
    if (width == 4)
        *(float4 *)to = make_float4(from[0], from[1], from[2], from[3]);
    else if (width == 2)
        *(float2 *)to = make_float2(from[0], from[1]);
    else
        *to = *from;
}

/* For a mask of 0 or 1, as a dropout's. Elements can share the division, and none takes the slow
 * way that 0 / x has. */
INLINE float divide_mask(float mask, float divisor)
{
    const float inverse = 1 / divisor;
    return mask != 0 ? inverse : fabs(divisor) > 0 ? copysign(0.0F, divisor) : 0 * inverse;
}

/* A step goes on after its check has failed, so a bad index must stay in bounds. */
static inline int safe_index(float index, int size)
{
    return index >= 0 && index <= (float)(size - 1) ? (int)index : 0;
}

enum { REDUCE_add, REDUCE_mul, REDUCE_maximum };

typedef struct member_view {
    const gpu_member *member;
    gpu_progress *progress;
    const gpu_slot *slots;
    float *arena;
} member_view;

static inline uint64_t draw_key(member_view at, int draw)
{
    const uint64_t first = AT(const gpu_origin, at.member->origin)->first_step;
    const uint64_t step = first + at.member->first_step + (uint64_t)at.progress->step;
    return hash64(hash64(at.member->key, step), (uint64_t)draw);
}

/* Which row of the data a step's batch has there. Past `real_rows`, it repeats the last. */
static inline int64_t row_in_batch(member_view at, int64_t step, int row, int real_rows)
{
    const gpu_origin *origin = AT(const gpu_origin, at.member->origin);
    const gpu_feed *feed = AT(const gpu_feed, at.member->feed);
    int64_t position = origin->first + feed->first + step * real_rows + min_int(row, real_rows - 1);
    if (feed->shuffles) {
        const permutation order =
            permutation_for(feed->row_count, feed->seed, origin->epoch + feed->epoch);
        position = permutation_at(&order, position, feed->row_count);
    }
    return feed->rows ? AT(const int64_t, feed->rows)[position] : position;
}

#define COLUMN_READER(type, from_float)                                                            \
    static inline type column_##type(const gpu_column *column, int64_t at)                         \
    {                                                                                              \
        switch (column->dtype) {                                                                   \
        case GPU_FLOAT32:                                                                          \
            return from_float(AT(const float, column->data)[at]);                                  \
        case GPU_FLOAT64:                                                                          \
            return from_float(AT(const double, column->data)[at]);                                 \
        case GPU_INT64:                                                                            \
            return (type)AT(const int64_t, column->data)[at];                                      \
        case GPU_INT32:                                                                            \
            return (type)AT(const int32_t, column->data)[at];                                      \
        default:                                                                                   \
            return (type)AT(const unsigned char, column->data)[at];                                \
        }                                                                                          \
    }
COLUMN_READER(float, (float))
COLUMN_READER(double, (double))
COLUMN_READER(int64_t, to_int64)

/* What the optimizers' formula in graph/ops/update.h is written in. */
typedef float floats;
typedef struct update_state {
    update_rule rule;
    float *data, *momentum, *squares;
    float *extra, *gradient;
} update_state;
typedef int update_position;
#define LOAD(tensor, at) (tensor)[at]
#define STORE(tensor, at, x) (tensor)[at] = (x)
#define SPLAT(number) (number)
#define FMA fmaf
/* The exact instructions take a slow path for 0, which a dead unit's moments are. */
#define SQRT fast_sqrt
#define DIVIDE(a, b) ((a)*fast_reciprocal(b))
#define MAXIMUM(a, b) scalar_maximum(a, b, 0)
#define UPDATE_FUNCTION INLINE
