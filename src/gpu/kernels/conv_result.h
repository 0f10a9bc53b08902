/* What follows conv_product.h. FINISH takes the piece t0 at `sample`, `channel`, `row` and
 * `column`, and adds to the first SUMS totals. With MOMENTS, three more are the count, sum and
 * squared deviations of t0. Each block leaves its channels' totals in PARTIAL_TOTALS. */
enum { TOTALS = SUMS + 3 * MOMENTS, PLACES = TILE_WARPS * 8 * FRAGMENTS };
/* This loop is much of the code, so it stays rolled and the sums move up to it. */
float waiting[2 * FRAGMENTS][4 * PIXELS];
UNROLL
for (int c = 0; c < 2 * FRAGMENTS; c++)
    EACH(4 * PIXELS) waiting[c][e] = sums[e / 4][c / 2][e % 4 / 2][e % 2 * 2 + c % 2];
ROLLED
for (int c = 0; c < min_int(2 * FRAGMENTS, OUTPUTS); c++) {
    const int place = c / 2 * 8 + quarter * 2 + c % 2, row = own.row;
    const int output = digit(tile, 1, GROUP_TILES) * 8 * FRAGMENTS + place;
    const int channel = group * OUTPUTS + output;
    const bool has_output = has_slot && is_before(output, OUTPUTS, 8 * FRAGMENTS);
    const float bias = has_output ? BIAS : -0.0F;
    float *values = waiting[0], totals[TOTALS + 3] = {0}, mean = 0;
    EACH(4 * PIXELS) values[e] = shuffle_from(values[e], holder) + bias;
    /* The deviations are from the warp's own mean, so they take a second round. */
    UNROLL
    for (int round = 0; round <= MOMENTS; round++) {
        UNROLL
        for (int i = 0; i < 4 * PIXELS; i += WIDTH) {
            const int column = own.strip * PIXELS + i / 4;
            const int sample = first_sample(own.quad, i % 4 / WIDTH, QUADS, WIDTH);
            if (!has_output || !is_before(column, COLUMNS, PIXELS) ||
                !is_before(sample, SAMPLES, 4))
                continue;
            const float *t0 = values + i;
            const int real = real_samples - sample;
            if (round == 0) {
                FINISH;
                totals[SUMS] += max_int(0, min_int(real, WIDTH));
                EACH(WIDTH) totals[SUMS + 1] += e < real ? t0[e] : 0;
            } else {
                EACH(WIDTH)
                {
                    const float apart = e < real ? t0[e] - mean : 0;
                    totals[SUMS + 2] = fmaf(apart, apart, totals[SUMS + 2]);
                }
            }
        }
        reduce_lanes(REDUCE_add, totals + round * (SUMS + 2), round ? 1 : TOTALS - MOMENTS, 7);
        mean = totals[SUMS + 1] * fast_reciprocal(fmaxf(totals[SUMS], 1));
    }
    float *kept = shared + slot_warp * PLACES + tile_warp * 8 * FRAGMENTS + place;
    if (lane % 8 == 0)
        EACH(TOTALS) kept[e * SLOT_WARPS * PLACES] = totals[e];
    UNROLL
    for (int next = 1; next < 2 * FRAGMENTS; next++)
        EACH(4 * PIXELS) waiting[next - 1][e] = waiting[next][e];
}
if (TOTALS > 0) {
    BARRIER();
    const int its_tile = first_tile + quotient(THREAD, 8 * FRAGMENTS);
    const int output = digit(its_tile, 1, GROUP_TILES) * 8 * FRAGMENTS + THREAD % (8 * FRAGMENTS);
    if (THREAD < PLACES && its_tile < TILES && output < OUTPUTS) {
        const int channel = quotient(its_tile, GROUP_TILES) * OUTPUTS + output;
        float totals[TOTALS + 3] = {0};
        ROLLED
        for (int w = 0; w < SLOT_WARPS; w++)
            EACH(TOTALS) totals[e] += shared[(e * SLOT_WARPS + w) * PLACES + THREAD];
        const float mean = totals[SUMS + 1] * fast_reciprocal(fmaxf(totals[SUMS], 1));
        const float *counts = shared + SUMS * SLOT_WARPS * PLACES + THREAD;
        ROLLED
        for (int w = 0; MOMENTS && w < SLOT_WARPS; w++)
            totals[SUMS + 2] +=
                squares_between(counts[w * PLACES], counts[(SLOT_WARPS + w) * PLACES], mean);
        EACH(TOTALS) PARTIAL_TOTALS[(e * GROUPS * OUTPUTS + channel) * PARTS + part] = totals[e];
    }
}
#undef BIAS
#undef FINISH
#undef PARTIAL_TOTALS
