/* A pass for both gradients of a narrow convolution, in the words of the input's gradient. A block
 * stages the source that a patch meets, so each value of it is made once for all taps of both. A
 * warp then takes a pixel at a time. A lane gets one quad of two outputs there, which is also what
 * it needs of the forward convolution's source for the weight's gradient.
 *
 * LOAD_SOURCE, WEIGHT, BIAS, FINISH and the two results are as in the other kernels. FINISH also
 * leaves that piece of the forward source in `factor`. A piece is always a whole quad. */
enum {
    WARPS = THREADS / 32,
    TAPS = TAP_ROWS * TAP_COLUMNS,
    STAGED = STAGED_ROWS * STAGED_COLUMNS,
    STEP = 8 * 16, /* floats of a fragment of the weights, or of eight channels of a pixel */
    SWEEP = WARPS / STEPS, /* pixels staged at once. AHEAD sweeps load together */
    QUAD_PATCHES = (QUADS + 3) / 4,
    IN_ROW = TAP_COLUMNS * STEPS, /* fragments in a row of the kernel */
    OWN = 4 * IN_ROW,             /* a lane's sums for them */
};
/* How far what a row's fragment meets is from what the first does. */
#define MET_BY(row, f)                                                                             \
    (((f) % STEPS -                                                                                \
      ((row)*ROW_DILATION * STAGED_COLUMNS + (f) / STEPS * COLUMN_DILATION) * STEPS) *             \
     STEP)
const int lane = THREAD % 32, warp = quotient(THREAD, 32), g = lane / 4, t = lane % 4;
float *staged = shared + TAPS * STEPS * STEP;
if (THREAD < STEPS * STEP) {
    const int output = digit(THREAD, 16, 8) + THREAD % 2 * 8;
    const int channel = quotient(THREAD, STEP) * 8 + digit(THREAD, 4, 4) + digit(THREAD, 2, 2) * 4;
    UNROLL
    for (int i = 0; i < TAPS; i++) {
        const int group = 0, tap_column = i % TAP_COLUMNS;
        const tap_row tap = {channel, i / TAP_COLUMNS};
        shared[i * STEPS * STEP + THREAD] =
            to_stage(TERMS, channel < CHANNELS && output < OUTPUTS ? WEIGHT : 0);
    }
}
float sums[TAPS * STEPS][4] = {{0}}, both_totals[2][SUMS + 1] = {{0}};

ROLLED
for (int turn = 0; turn < TURNS && is_before(block * TURNS + turn, PATCHES, TURNS); turn++) {
    const int patch = block * TURNS + turn, quad = digit(patch, 1, QUAD_PATCHES) * 4 + t;
    const int left = digit(patch, QUAD_PATCHES, PATCHES_ACROSS) * PATCH_COLUMNS;
    const int top = quotient(patch, QUAD_PATCHES * PATCHES_ACROSS) * PATCH_ROWS;
    const bool has_quad = is_before(quad, QUADS, 4);
    if (turn)
        BARRIER();
    ROLLED
    for (int first = quotient(warp, STEPS); first < STAGED; first += AHEAD * SWEEP) {
        UNROLL
        for (int i = 0; i < AHEAD; i++) {
            const int pixel = first + i * SWEEP, channel = digit(THREAD, 4, 8 * STEPS);
            const int row =
                top + ROW_PADDING + PATCH_ROWS - STAGED_ROWS + quotient(pixel, STAGED_COLUMNS);
            const int first_column = left + COLUMN_PADDING + PATCH_COLUMNS - STAGED_COLUMNS +
                                     digit(pixel, 1, STAGED_COLUMNS);
            const int j = 0, in_quad = 0, sample = 4 * quad;
            const bool is_wanted = pixel < STAGED && has_quad && is_before(channel, CHANNELS, 8) &&
                                   is_inside(row, SOURCE_ROWS) &&
                                   is_inside(first_column, SOURCE_COLUMNS);
            float to[WIDTH];
            LOAD_SOURCE;
            EACH(WIDTH) to[e] = to_stage(TERMS, to[e]);
            if (pixel < STAGED)
                store_vector(staged + pixel * STEPS * STEP + in_stage(channel, 4 * t), to, WIDTH);
        }
    }
    BARRIER();
    ROLLED
    for (int pixel = warp; pixel < PATCH_ROWS * PATCH_COLUMNS; pixel += WARPS) {
        const int down = quotient(pixel, PATCH_COLUMNS), across = digit(pixel, 1, PATCH_COLUMNS);
        const int row = top + down, column = left + across;
        if (!is_before(row, ROWS, PATCH_ROWS) || !is_before(column, COLUMNS, PATCH_COLUMNS))
            continue;
        /* What the first tap meets. The others lie above it and to its left. */
        const float *met = staged + ((down + STAGED_ROWS - PATCH_ROWS) * STAGED_COLUMNS + across +
                                     STAGED_COLUMNS - PATCH_COLUMNS) *
                                        STEPS * STEP;
        /* The rows of these products are the outputs. One has the even samples, one the odd. */
        float results[2][4] = {{0}};
        ROLLED
        for (int tap = 0; tap < TAP_ROWS; tap++) {
            UNROLL
            for (int f = 0; f < IN_ROW; f++) {
                const float *from = met + MET_BY(tap, f) + in_stage(t, 2 * g);
                split_float a[4], upper[2], lower[2];
                load_staged(a, TERMS, shared + (tap * IN_ROW + f) * STEP + 4 * lane, 4);
                load_staged(upper, TERMS, from, 2);
                load_staged(lower, TERMS, from + STEP / 2, 2);
                UNROLL
                for (int odd = 0; odd < 2; odd++) {
                    const split_float b[] = {upper[odd], lower[odd]};
                    add_fragments(results[odd], TERMS, a, b);
                }
            }
        }
        split_float a[2][4];
        UNROLL
        for (int half = 0; half < 2; half++) {
            const int channel = g + half * 8, sample = 4 * quad;
            float t0[WIDTH], factor[WIDTH] = {0}, *totals = both_totals[half];
            if (has_quad && is_before(channel, OUTPUTS, 16)) {
                EACH(WIDTH) t0[e] = results[e % 2][half * 2 + e / 2] + BIAS;
                FINISH;
            }
            EACH(WIDTH) a[e / 2][e % 2 * 2 + half] = split_for(TERMS, factor[e]);
        }
        /* The depth of these is the samples. */
        UNROLL
        for (int f = 0; f < TAPS * STEPS; f++) {
            split_float b[4];
            load_staged(b, TERMS, met + MET_BY(f / IN_ROW, f % IN_ROW) + in_stage(g, 4 * t), 4);
            EACH(2) add_fragments(sums[f], TERMS, a[e], b + 2 * e);
        }
    }
}

/* The warps add up their sums in order, and each stores a share. The rows move up in turn, so that
 * this is compiled once. */
ROLLED
for (int row = 0; row < TAP_ROWS; row++) {
    BARRIER();
    EACH(OWN) shared[e * THREADS + THREAD] = sums[e / 4][e % 4];
    EACH((TAP_ROWS - 1) * OWN) sums[e / 4][e % 4] = sums[IN_ROW + e / 4][e % 4];
    EACH(2 * SUMS) shared[(OWN + e) * THREADS + THREAD] = both_totals[e % 2][e / 2];
    BARRIER();
    ROLLED
    for (int i = warp; i < OWN; i += WARPS) {
        const int output = g + digit(i, 2, 2) * 8, channel = digit(i, 4, STEPS) * 8 + 2 * t + i % 2;
        float sum = 0;
        EACH(WARPS) sum += shared[i * THREADS + e * 32 + lane];
        if (channel < CHANNELS && output < OUTPUTS)
            PARTIAL_SUMS[((block * CHANNELS + channel) * TAP_COLUMNS + quotient(i, 4 * STEPS)) *
                             OUTPUTS * TAP_ROWS +
                         index_of_tap_row(output, row, OUTPUTS, TAP_ROWS)] = sum;
    }
}
ROLLED
for (int i = warp; i < 2 * SUMS; i += WARPS) {
    const int output = g + i % 2 * 8;
    float total = 0;
    EACH(WARPS) total += shared[(OWN + i) * THREADS + e * 32 + lane];
    reduce_lanes(REDUCE_add, &total, 1, 3);
    if (t == 0 && output < OUTPUTS)
        PARTIAL_TOTALS[(i / 2 * OUTPUTS + output) * PARTS + block] = total;
}
#undef MET_BY
#undef LOAD_SOURCE
#undef WEIGHT
#undef BIAS
#undef FINISH
#undef PARTIAL_SUMS
#undef PARTIAL_TOTALS
