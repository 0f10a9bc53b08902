/* A permutation that is computed, not stored, so a thousand members can each have their own:
 * a Feistel network over the next power of two, applied again until it lands inside the range. */
#include "base/error.h"
#include "base/hash.h"

#include <inttypes.h>

enum {
    ROUNDS = 6,
    MIN_BITS = 8, /* narrower networks favour some permutations */
    BLOCK = 32,   /* positions in flight, to hide the multiplies' latency */
};

typedef struct network {
    uint32_t keys[ROUNDS];
    int high_bits, low_bits;
} network;

static void permute(uint64_t *values, int count, const network *net)
{
    uint32_t high[BLOCK], low[BLOCK];
    uint32_t high_mask = (uint32_t)((UINT64_C(1) << net->high_bits) - 1);
    uint32_t low_mask = (uint32_t)((UINT64_C(1) << net->low_bits) - 1);
    for (int i = 0; i < count; i++) {
        high[i] = (uint32_t)(values[i] >> net->low_bits);
        low[i] = (uint32_t)values[i] & low_mask;
    }
    for (int round = 0; round < ROUNDS; round += 2)
        for (int i = 0; i < count; i++) {
            high[i] = (high[i] + hash32(low[i] ^ net->keys[round])) & high_mask;
            low[i] = (low[i] + hash32(high[i] ^ net->keys[round + 1])) & low_mask;
        }
    for (int i = 0; i < count; i++)
        values[i] = (uint64_t)high[i] << net->low_bits | low[i];
}

static void shuffle_block(int64_t *order, int64_t first, int count, int64_t rows,
                          const network *net)
{
    uint64_t values[BLOCK];
    int slots[BLOCK];
    for (int i = 0; i < count; i++) {
        values[i] = (uint64_t)(first + i);
        slots[i] = i;
    }
    while (count > 0) {
        permute(values, count, net);
        int outside = 0;
        for (int i = 0; i < count; i++) {
            order[slots[i]] = (int64_t)values[i];
            values[outside] = values[i];
            slots[outside] = slots[i];
            outside += values[i] >= (uint64_t)rows;
        }
        count = outside;
    }
}

covey_status covey_shuffle(int64_t *order, int64_t first, int64_t count, int64_t rows,
                           uint64_t seed, uint64_t epoch)
{
    if (first < 0 || count < 0 || rows < first || count > rows - first)
        return FAIL(COVEY_INVALID,
                    "shuffle: %" PRId64 " positions from %" PRId64 " do not fit %" PRId64 " rows",
                    count, first, rows);
    int bits = MIN_BITS;
    while (UINT64_C(1) << bits < (uint64_t)rows)
        bits++;
    network net = {.high_bits = bits / 2, .low_bits = bits - bits / 2};
    uint64_t key = hash64(hash64(seed, UINT64_MAX - 1), epoch);
    for (int round = 0; round < ROUNDS; round++)
        net.keys[round] = (uint32_t)hash64(key, (uint64_t)round);
    for (int64_t done = 0; done < count; done += BLOCK)
        shuffle_block(order + done, first + done,
                      count - done < BLOCK ? (int)(count - done) : BLOCK, rows, &net);
    return COVEY_OK;
}
