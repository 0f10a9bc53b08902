/* What the kernels of convolutions share. A lane works on a quad: four samples of one pixel. */

/* `index` runs up to a multiple of `step`. Where that is `size`, no test is left. */
INLINE bool is_before(int index, int size, int step)
{
    return size % step == 0 || index < size;
}

/* `width` floats that lie `step` apart, or zeros. */
INLINE void load_if(bool is_wanted, float *to, const float *from, int width, int step,
                    bool is_vector)
{
    EACH(width) to[e] = 0;
    if (is_wanted && is_vector)
        load_vector(to, from, width);
    else if (is_wanted)
        EACH(width) to[e] = from[e * step];
}

/* A quad moves in pieces of `width` samples, and neighbouring quads have neighbouring pieces. */
INLINE int first_sample(int quad, int piece, int quads, int width)
{
    return (piece * quads + quad) * width;
}

/* A quad in each pixel of a strip, which is a few neighbouring columns of one row. */
typedef struct slot {
    int quad, row, strip;
} slot;

/* Slots run along a cache line of samples and then down the image, so that a block's warps read
 * the same rows. `together` rows alternate. Rows that are equal modulo `classes` follow each other,
 * since they meet the same taps. */
INLINE slot slot_at(int index, int quads, int rows, int together, int classes)
{
    const int near = quads % 8 ? quads : 8, in_class = (rows / together + classes - 1) / classes;
    const int lines = in_class * classes, line = digit(index, together * near, lines);
    const int row = digit(line, 1, in_class) * classes + quotient(line, in_class);
    const slot s = {
        digit(index, together * near * lines, quads / near) * near + digit(index, together, near),
        row * together + digit(index, 1, together), quotient(index, together * quads * lines)};
    return s;
}

/* One channel under one row of the kernel. Counting both together fills a fragment also where
 * channels are few. Past the last, the channel is out of range. */
typedef struct tap_row {
    int channel, row;
} tap_row;

INLINE tap_row tap_row_at(int index, int channels, int rows)
{
    const int run = channels % 8 ? channels : 8;
    const tap_row r = {quotient(index, run * rows) * run + digit(index, 1, run),
                       digit(index, run, rows)};
    return r;
}

INLINE int index_of_tap_row(int channel, int row, int channels, int rows)
{
    const int run = channels % 8 ? channels : 8;
    return (quotient(channel, run) * rows + row) * run + digit(channel, 1, run);
}

/* Whether `column` is in the image. It is known to lie from `least` to `most`. */
INLINE bool has_column(int column, int least, int most, int columns)
{
    return (least >= 0 && most < columns) || is_inside(column, columns);
}

/* What some values add to a larger set's squared deviations, besides their own. */
INLINE float squares_between(float count, float sum, float mean)
{
    const float excess = fmaf(-count, mean, sum);
    return excess * fast_reciprocal(fmaxf(count, 1)) * excess;
}

/* As max pooling has it: the first maximum, or the last NaN. */
INLINE bool wins(float candidate, float best)
{
    return candidate > best || isnan(candidate);
}

/* A quad's winners are one word, in which each sample has two bits for a pixel of its window. */
INLINE bool has_won(float winners, int sample, int row, int column)
{
    return (int)(bits_of_float(winners) >> 2 * sample & 3) == (row & 1) * 2 + (column & 1);
}

/* Where one of a channel's 16 samples lies in a staged pixel. Every other pair of channels has its
 * halves swapped, so that neither gradient's fragments meet in the banks. */
INLINE int in_stage(int channel, int sample)
{
    return channel * 16 + (sample ^ (channel & 2) * 4);
}

/* One term is rounded before it is staged, and three are split after. */
INLINE float to_stage(int terms, float x)
{
    return terms == 1 ? split_for(1, x).high : x;
}

INLINE void load_staged(split_float *to, int terms, const float *from, int width)
{
    float values[4];
    load_vector(values, from, width);
    UNROLL
    for (int e = 0; e < width; e++) {
        const split_float rounded = {values[e], 0};
        to[e] = terms == 1 ? rounded : split_for(terms, values[e]);
    }
}

#if ARCHITECTURE >= 80
/* sums += a b for the warp, from mma_tf32's fragments. */
INLINE void add_fragments(float *sums, int terms, const split_float *a, const split_float *b)
{
    float fresh[4] = {0, 0, 0, 0};
    if (terms == 3) {
        add_small_terms(fresh, a, b);
        add_large_term(fresh, a, b);
        EACH(4) sums[e] += fresh[e];
    } else {
        add_large_term(sums, a, b);
    }
}
#endif
