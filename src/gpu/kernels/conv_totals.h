/* A pass that adds up the PARTIAL_TOTALS of conv_result.h, with LANES threads to a channel. KEEP
 * takes its `totals`, of which the last is the squared deviations from `mean`. */
enum { TOTALS = SUMS + 3 * MOMENTS, STEP = GROUPS * OUTPUTS * PARTS };
const int channel = quotient(block * THREADS + THREAD, LANES), first = THREAD % LANES;
const float *partials = PARTIAL_TOTALS + min_int(channel, GROUPS *OUTPUTS - 1) * PARTS + first;
float totals[TOTALS + 3] = {0};
for (int part = 0; part < PARTS; part += LANES)
    if (is_before(first + part, PARTS, LANES))
        EACH(TOTALS) totals[e] += partials[e * STEP + part];
reduce_lanes(REDUCE_add, totals, TOTALS - MOMENTS, LANES - 1);
const float mean = totals[SUMS + 1] / ((float)real_samples * ROWS * COLUMNS);
if (MOMENTS) {
    for (int part = 0; part < PARTS; part += LANES)
        if (is_before(first + part, PARTS, LANES))
            totals[SUMS + 2] += squares_between(partials[SUMS * STEP + part],
                                                partials[(SUMS + 1) * STEP + part], mean);
    reduce_lanes(REDUCE_add, totals + SUMS + 2, 1, LANES - 1);
}
if (first == 0 && channel < GROUPS * OUTPUTS) {
    KEEP;
}
#undef KEEP
#undef PARTIAL_TOTALS
