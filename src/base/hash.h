/* Randomness is hashed from counters and never carried as state, so a draw does not depend on
 * which thread makes it, or when. Saved fleets rely on these functions staying as they are. */
#pragma once

#include <stdint.h>

/* The output function of SplitMix64 (Steele, Lea and Flood), applied to a keyed counter. */
static inline uint64_t hash64(uint64_t key, uint64_t counter)
{
    uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

/* The multipliers are those of Chris Wellons's "lowbias32". */
static inline uint32_t hash32(uint32_t x)
{
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    return x ^ (x >> 16);
}

/* In [0, 1). All in 32 bits, which vectorises. */
static inline float hash_uniform(uint64_t key, uint32_t counter)
{
    uint32_t bits = hash32(hash32(counter + (uint32_t)key) ^ (uint32_t)(key >> 32));
    return (float)(int32_t)(bits >> 8) * 0x1p-24F;
}
