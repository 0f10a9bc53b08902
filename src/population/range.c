/* Saved runs match jobs by their values, so these draws must stay as they are. */
#include "base/error.h"
#include "base/hash.h"
#include "population/population.h"

#include <math.h>

covey_status covey_range_check(covey_scale scale, double low, double high)
{
    if (!isfinite(high - low))
        return FAIL(COVEY_INVALID, "both ends must be finite");
    if (low > high)
        return FAIL(COVEY_INVALID, "the lower end comes first");
    if ((scale == COVEY_LOG_UNIFORM || scale == COVEY_LOG_INTEGER) && low <= 0)
        return FAIL(COVEY_INVALID, "both ends must be above zero; they are values, not exponents");
    if ((scale == COVEY_INTEGER || scale == COVEY_LOG_INTEGER) && fmax(-low, high) >= 0x1p52)
        return FAIL(COVEY_INVALID, "both ends must be within 2**52 of zero");
    return COVEY_OK;
}

double covey_range_draw(covey_scale scale, double low, double high, uint64_t seed, const char *name,
                        int64_t index)
{
    uint64_t stream = hash64(seed, 0);
    for (; *name; name++)
        stream = hash64(stream, (unsigned char)*name);
    uint64_t bits = hash64(stream, (uint64_t)index);
    if (scale == COVEY_INTEGER)
        return low + (double)(bits % ((uint64_t)(high - low) + 1));
    double fraction = (double)(bits >> 11) * 0x1p-53;
    if (scale == COVEY_LOG_INTEGER) /* each number stands for all up to the next */
        return fmin(floor(low * exp(fraction * log((high + 1) / low))), high);
    double value = scale == COVEY_UNIFORM ? low + fraction * (high - low)
                                          : exp(log(low) + fraction * (log(high) - log(low)));
    return fmin(fmax(value, low), high);
}
