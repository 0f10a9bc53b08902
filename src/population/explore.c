/* PBT's change to a value that it has copied. */
#include "base/hash.h"
#include "population/population.h"

#include <math.h>

static const double SMALLER = 0.8, LARGER = 1.2, REDRAW_CHANCE = 0.25;
/* No factor moves a zero, so it takes a step of this share of the range. */
static const double STEP_FROM_ZERO = 0.05;

static double step_within(double low, double high, double value, double step)
{
    return value + step < low || value + step > high ? value - step : value + step;
}

static double nudged(covey_scale scale, double low, double high, double value, bool grows)
{
    double sign = grows ? 1 : -1, scaled = value * (grows ? LARGER : SMALLER);
    bool is_whole = scale == COVEY_INTEGER || scale == COVEY_LOG_INTEGER;
    if (scale == COVEY_CHOICE || (is_whole && round(scaled) == round(value)))
        return step_within(low, high, round(value), value < 0 ? -sign : sign);
    if (value == 0 && scale == COVEY_UNIFORM)
        return step_within(low, high, 0, sign * STEP_FROM_ZERO * (high - low));
    return is_whole ? round(scaled) : scaled;
}

typedef enum move { REDRAW, SHRINK, GROW } move;

static move choose_move(double value, uint64_t seed, const char *name, int64_t index)
{
    double chance = covey_range_draw(COVEY_UNIFORM, 0, 1, hash64(seed, 1), name, index);
    if (isnan(value) || chance < REDRAW_CHANCE)
        return REDRAW;
    return chance >= (1 + REDRAW_CHANCE) / 2 ? GROW : SHRINK;
}

double covey_range_explore(covey_scale scale, double low, double high, double value, uint64_t seed,
                           const char *name, int64_t index)
{
    move chosen = choose_move(value, seed, name, index);
    if (chosen == REDRAW)
        return covey_range_draw(scale == COVEY_CHOICE ? COVEY_INTEGER : scale, low, high,
                                hash64(seed, 2), name, index);
    return fmin(fmax(nudged(scale, low, high, value, chosen == GROW), low), high);
}

double covey_range_explore_steps(double zero, double last, double position, uint64_t seed,
                                 const char *name, int64_t index)
{
    move chosen = choose_move(position, seed, name, index);
    if (chosen == REDRAW)
        return covey_range_draw(COVEY_INTEGER, 0, last, hash64(seed, 2), name, index);
    double scaled = zero + (position - zero) * (chosen == GROW ? LARGER : SMALLER);
    double moved = fmin(fmax(round(scaled), 0), last);
    if (moved == round(position))
        moved = step_within(0, last, moved, (chosen == GROW) == (position >= zero) ? 1 : -1);
    return fmin(fmax(moved, 0), last);
}
