/* A pass that rounds or splits a convolution's weights, and lays them out as conv_product.h's lanes
 * read them, WIDTH floats to a thread. WEIGHT is the one for `group`, `output`, `tap` and
 * `tap_column`. */
const int first = (block * THREADS + THREAD) * WIDTH, fragment = quotient(first, 32 * HELD);
const int lane = digit(first, HELD_WIDTH, 32), tap_column = digit(fragment, 1, TAP_COLUMNS);
const int tile = quotient(fragment, TAP_COLUMNS *STEPS), step = digit(fragment, TAP_COLUMNS, STEPS);
const int group = quotient(tile, GROUP_TILES);
if (tile < TILES) {
    float values[WIDTH];
    UNROLL
    for (int e = 0; e < WIDTH; e++) {
        /* Of a lane's floats, the high terms come first. */
        const int held = digit(first, 32 * HELD_WIDTH, HELD / HELD_WIDTH) * HELD_WIDTH +
                         digit(first + e, 1, HELD_WIDTH);
        const tap_row tap = tap_row_at(8 * step + held % 2 * 4 + lane % 4, CHANNELS, TAP_ROWS);
        const int output =
            (digit(tile, 1, GROUP_TILES) * FRAGMENTS + digit(held, 2, FRAGMENTS)) * 8 + lane / 4;
        const split_float x =
            split_for(TERMS, tap.channel < CHANNELS && output < OUTPUTS ? WEIGHT : 0);
        values[e] = held < 2 * FRAGMENTS ? x.high : x.low;
    }
    store_vector(PACKED + first, values, WIDTH);
}
#undef WEIGHT
#undef PACKED
