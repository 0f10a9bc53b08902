/* A permutation that is computed, not stored, so a thousand members can each have their own:
 * a Feistel network over the next power of two, applied again until it lands inside the range.
 * GPUs compile this too. */
#pragma once

#include "base/hash.h"

enum {
    NETWORK_ROUNDS = 6,
    NETWORK_MIN_BITS = 8, /* narrower networks favour some permutations */
};

typedef struct shuffle_network {
    uint32_t keys[NETWORK_ROUNDS];
    int32_t high_bits, low_bits;
} shuffle_network;

static inline shuffle_network network_for(int64_t rows, uint64_t seed, uint64_t epoch)
{
    int bits = NETWORK_MIN_BITS;
    while ((uint64_t)1 << bits < (uint64_t)rows)
        bits++;
    shuffle_network net = {{0}, bits / 2, bits - bits / 2};
    uint64_t key = hash64(hash64(seed, ~(uint64_t)1), epoch);
    for (int round = 0; round < NETWORK_ROUNDS; round++)
        net.keys[round] = (uint32_t)hash64(key, (uint64_t)round);
    return net;
}

static inline uint32_t low_bits_of(uint64_t value, int bits)
{
    return (uint32_t)(value & (((uint64_t)1 << bits) - 1));
}

static inline void network_two_rounds(uint32_t *high, uint32_t *low, const shuffle_network *net,
                                      int round)
{
    *high = low_bits_of(*high + hash32(*low ^ net->keys[round]), net->high_bits);
    *low = low_bits_of(*low + hash32(*high ^ net->keys[round + 1]), net->low_bits);
}

static inline int64_t network_walk(const shuffle_network *net, int64_t position, int64_t rows)
{
    uint64_t value = (uint64_t)position;
    do {
        uint32_t high = (uint32_t)(value >> net->low_bits), low = low_bits_of(value, net->low_bits);
        for (int round = 0; round < NETWORK_ROUNDS; round += 2)
            network_two_rounds(&high, &low, net, round);
        value = (uint64_t)high << net->low_bits | low;
    } while (value >= (uint64_t)rows);
    return (int64_t)value;
}
