/* Pooling of one window, for a run of channels and rows at once. */
#pragma once

#include "cpu/simd/vector.h"

/* Runs a statement with `at` the offset of each of the window's pixels, in row order. */
#define FOR_PIXELS(w, ...)                                                                         \
    for (int64_t row = 0; row < (w).rows; row++)                                                   \
        for (int64_t column = 0; column < (w).columns; column++) {                                 \
            const int64_t at = row * (w).row_stride + column * (w).column_stride;                  \
            __VA_ARGS__;                                                                           \
        }

INLINE vec window_maximum(const float *x, window w, int64_t n)
{
    vec best = splat(-INFINITY);
    FOR_PIXELS(w, best = vec_maximum(best, load_n(x + at, n)))
    return best;
}

/* The first pixel that equals the maximum takes all of the gradient. */
INLINE void route_gradient(float *dx, vec gradient, const float *x, window w, bool alone, int64_t n)
{
    vec best = window_maximum(x, w, n);
    FOR_PIXELS(w, {
        vec pixel = load_n(x + at, n);
        ivec wins = (pixel == best) | is_nan(pixel);
        vec share = keep(wins, gradient);
        gradient = keep(~wins, gradient);
        store_n(dx + at, alone ? share : load_n(dx + at, n) + share, n);
    })
}

/* The usual window gets constant bounds, so that its loops unroll. */
#define WITH_WINDOW(given, ...)                                                                    \
    do {                                                                                           \
        window w = *(given);                                                                       \
        if (w.rows == 2 && w.columns == 2) {                                                       \
            w.rows = w.columns = 2;                                                                \
            __VA_ARGS__;                                                                           \
        } else {                                                                                   \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
    } while (0)

static void max_pool(float *y, const float *x, const window *given)
{
    WITH_WINDOW(given, FOR_VECTORS(0, w.length, store_n(y + i, window_maximum(x + i, w, n), n)));
}

static void max_unpool(float *dx, const float *dy, const float *x, const window *given, bool alone)
{
    WITH_WINDOW(given, FOR_VECTORS(0, w.length,
                                   route_gradient(dx + i, load_n(dy + i, n), x + i, w, alone, n)));
}

/* Pixel by pixel: a global average's window is far larger than the cache has ways. */
static void avg_pool(float *y, const float *x, const window *given, float divisor)
{
    const window w = *given;
    memset(y, 0, sizeof *y * (size_t)w.length);
    FOR_PIXELS(
        w, FOR_VECTORS(0, w.length, store_n(y + i, load_n(y + i, n) + load_n(x + at + i, n), n)))
    FOR_VECTORS(0, w.length, store_n(y + i, load_n(y + i, n) / divisor, n));
}

static void avg_unpool(float *dx, const float *dy, const window *given, float divisor, bool alone)
{
    const window w = *given;
    const float fraction = 1 / divisor;
    FOR_PIXELS(w, FOR_VECTORS(0, w.length, {
                   vec share = load_n(dy + i, n) * fraction;
                   store_n(dx + at + i, alone ? share : load_n(dx + at + i, n) + share, n);
               }))
}
