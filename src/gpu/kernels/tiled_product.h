/* A block's tile of a product, up to its sums in shared memory. Slices of LEFT and RIGHT go round
 * STAGES buffers, so that the next are on their way while one is multiplied. The warps divide the
 * tile's rows, its columns, and a slice's planes. */
enum {
    ROW_TILES = (ROWS + TILE_ROWS - 1) / TILE_ROWS,
    COLUMN_TILES = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS,
    TILES = ROW_TILES * COLUMN_TILES,
    MATRIX_BLOCKS = SPLITS * TILES,
    ROW_WARPS = TILE_ROWS / (8 * OWN_ROWS),
    COLUMN_WARPS = TILE_COLUMNS / (8 * OWN_COLUMNS),
    TILE_WARPS = ROW_WARPS * COLUMN_WARPS,
    DEPTH_WARPS = THREADS / 32 / TILE_WARPS,
    SLICE = 16 * PLANES,
    STAGE = PLANES * (LEFT_PLANE + RIGHT_PLANE),
    ROW_STRIPS = TILE_COLUMNS / WIDTH,
    /* The largest warp tiles take half of their rows at a time, for lack of registers. */
    HELD_ROWS = TERMS * OWN_ROWS * OWN_COLUMNS >= 32 && OWN_ROWS > 2 ? OWN_ROWS / 2 : OWN_ROWS,
    LEFT_SIDES = TILE_ROWS,
    RIGHT_SIDES = TILE_COLUMNS,
    STRIPS = (TILE_ROWS * ROW_STRIPS + THREADS - 1) / THREADS,
};
const slice_form left = {LEFT_IS_DEEP, LEFT_WIDTH, TILE_ROWS, HELD_ROWS, LEFT_PITCH, LEFT_PLANE};
const slice_form right = {RIGHT_IS_DEEP, RIGHT_WIDTH, TILE_COLUMNS,
                          OWN_COLUMNS,   RIGHT_PITCH, RIGHT_PLANE};
const int thread = digit(THREAD, 1, THREADS), warp = quotient(thread, 32);
/* By FMA, lanes that read the same 16 bytes are 1 or 2 apart, which halves the time of a read. */
const int group = TERMS ? digit(thread, 4, 8) : digit(thread, 8, 4) * 2 + digit(thread, 2, 2);
const int quad = TERMS ? digit(thread, 1, 4) : digit(thread, 4, 2) * 2 + digit(thread, 1, 2);
const int warp_row = digit(warp, 1, ROW_WARPS) * 8 * OWN_ROWS;
const int warp_column = digit(warp, ROW_WARPS, COLUMN_WARPS) * 8 * OWN_COLUMNS;
const int warp_plane = quotient(warp, TILE_WARPS);
const int first_column = digit(block, 1, COLUMN_TILES) * TILE_COLUMNS;
const int first_row = digit(block, COLUMN_TILES, ROW_TILES) * TILE_ROWS;
const int split = digit(block, TILES, SPLITS), z = digit(block, MATRIX_BLOCKS, MATRICES);

#define HAS_ROW(row) (ROWS % TILE_ROWS == 0 || (row) < ROWS)
#define HAS_COLUMN(column) (COLUMNS % TILE_COLUMNS == 0 || (column) < COLUMNS)
/* The sums lie by their lanes' numbers for rows, which spreads them over the banks. */
#define LOCATE(turn)                                                                               \
    const int slot = quotient((turn)*THREADS + thread, ROW_STRIPS);                                \
    const int in_row = digit((turn)*THREADS + thread, 1, ROW_STRIPS) * WIDTH;                      \
    const int row = first_row + own_side(left, quotient(slot, 8), digit(slot, 1, 8));              \
    const int column = first_column + in_row;                                                      \
    const bool exists = (TILE_ROWS * ROW_STRIPS >= THREADS || slot < TILE_ROWS) && HAS_ROW(row) && \
                        HAS_COLUMN(column);                                                        \
    NAME_STRIP(exists ? row : 0, exists ? column : 0)
#define ADD_UP(to)                                                                                 \
    load_vector(to, shared + slot * SUM_PITCH + in_row, WIDTH);                                    \
    UNROLL                                                                                         \
    for (int part = 1; part < DEPTH_WARPS; part++) {                                               \
        float more[WIDTH];                                                                         \
        load_vector(more, shared + (part * TILE_ROWS + slot) * SUM_PITCH + in_row, WIDTH);         \
        EACH(WIDTH) to[e] += more[e];                                                              \
    }

const int own_matrix = z;
PREPARE_COPIES(LEFT, left, first_row, shared);
PREPARE_COPIES(RIGHT, right, first_column, shared + PLANES * LEFT_PLANE);
ROLLED
for (int slice = 0; slice < STAGES - 1; slice++) {
    START_COPIES(LEFT, left, slice, HAS_ROW);
    START_COPIES(RIGHT, right, slice, HAS_COLUMN);
    FINISH_COPIES(left);
    FINISH_COPIES(right);
    COPY_COMMIT();
    to_left += STAGE, to_right += STAGE;
}
#if UPDATES
/* The weights come from further away than the factors, and are needed last. With `at` here, its
 * pointers would wait in registers until the update. */
const member_view early = VIEW_OF(OPAQUE_TRUE ? own_member : 0);
if (early.member->clip_norm == 0 && commits(early)) {
    const update_state trained = trained_state(early, UPDATED_STATE);
    ROLLED
    for (int turn = 0; turn < STRIPS; turn++) {
        LOCATE(turn);
        prefetch(trained.data + RESULT_OFFSET);
        if (trained.momentum)
            prefetch(trained.momentum + RESULT_OFFSET);
        if (trained.squares)
            prefetch(trained.squares + RESULT_OFFSET);
    }
}
#endif

/* The blocks along one edge also add up a factor, in which each warp takes other rows. */
enum { TOTAL_SIDES = TOTALS == 1 ? TILE_ROWS : TILE_COLUMNS, OWN_TOTALS = (TOTAL_SIDES + 63) / 64 };
slice_form totalled = TOTALS == 1 ? left : right;
totalled.own = OWN_TOTALS;
const bool adds_totals =
    TOTALS && (TOTALS == 1 ? first_column : first_row) == 0 && warp * 8 * OWN_TOTALS < TOTAL_SIDES;
float sums[OWN_ROWS / 2 * OWN_COLUMNS][4] = {{0}}, totals[OWN_TOTALS] = {0};
/* By FMA a lane has the sums that mma would give it, so it needs two groups' columns at all k. */
const float *lefts = shared + slice_place(left, warp_row, 16 * warp_plane) +
                     fragment_place(left, group, TERMS ? quad : 0);
const float *rights = shared + PLANES * LEFT_PLANE +
                      slice_place(right, warp_column, 16 * warp_plane) +
                      fragment_place(right, TERMS ? group : 2 * quad, TERMS ? quad : 0);
ROLLED
for (int slice = 0, stage = 0; slice < SLICES; slice++) {
    COPY_WAIT(STAGES - 2);
    BARRIER();
    const int ahead = slice + STAGES - 1;
    if (ahead < SLICES) {
        START_COPIES(LEFT, left, ahead, HAS_ROW);
        START_COPIES(RIGHT, right, ahead, HAS_COLUMN);
    }
    COPY_COMMIT();
    UNROLL
    for (int plane = 0; plane < PLANES; plane += DEPTH_WARPS) {
        float a[HELD_ROWS][4], b[OWN_COLUMNS][4];
#if TERMS
        load_fragment(b, right, rights + plane * RIGHT_PLANE);
        UNROLL
        for (int r = 0; r < OWN_ROWS; r += HELD_ROWS) {
            if (r == 0 || OPAQUE_TRUE) {
                load_fragment(a, left, lefts + plane * LEFT_PLANE + slice_place(left, 8 * r, 0));
                multiply_plane(sums + r / 2 * OWN_COLUMNS, TERMS, a, HELD_ROWS, b, OWN_COLUMNS);
            }
        }
#else
        UNROLL
        for (int part = 0; part < 8; part++) {
            if (part % 2 == 0)
                load_fragment(a, left,
                              lefts + plane * LEFT_PLANE + fragment_place(left, 0, part / 2));
            load_fragment(b, right,
                          rights + plane * RIGHT_PLANE + fragment_place(right, part % 2, part / 2));
            multiply_quad(sums, part % 2, a, OWN_ROWS, b, OWN_COLUMNS);
        }
#endif
    }
    ROLLED
    for (int plane = 0; adds_totals && plane < PLANES; plane++) {
        float x[OWN_TOTALS][4];
        const float *from = shared + stage * STAGE + (TOTALS == 1 ? 0 : PLANES * LEFT_PLANE) +
                            slice_place(totalled, warp * 8 * OWN_TOTALS, 0);
        load_fragment(x, totalled,
                      from + plane * totalled.plane + fragment_place(totalled, group, quad));
        EACH(OWN_TOTALS) totals[e] += (x[e][0] + x[e][1]) + (x[e][2] + x[e][3]);
    }
    if (ahead < SLICES) {
        FINISH_COPIES(left);
        FINISH_COPIES(right);
    }
    /* The next copies go to the buffer that was just read. */
    const int refill = stage == 0 ? (1 - STAGES) * STAGE : STAGE;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    const int next = stage == 0 ? (1 - STAGES) * STAGE : STAGE;
    to_left += refill, to_right += refill, lefts += next, rights += next;
}

UNROLL
for (int r = 0; r < OWN_TOTALS; r++) {
    if (!adds_totals)
        continue;
    totals[r] += shuffle_xor(totals[r], 1);
    totals[r] += shuffle_xor(totals[r], TERMS ? 2 : 4);
    const int m = (TOTALS == 1 ? first_row : first_column) + warp * 8 * OWN_TOTALS +
                  own_side(totalled, r, group);
    const int n = m;
    if (quad == 0 && m < (TOTALS == 1 ? ROWS : COLUMNS))
        STORE_TOTAL(totals[r]);
}

BARRIER();
UNROLL
for (int r = 0; r < OWN_ROWS; r++) {
    float *row = shared + (warp_plane * TILE_ROWS + warp_row + 8 * r + group) * SUM_PITCH;
    const int run = neighbours(right);
    UNROLL
    for (int j = 0; j < OWN_COLUMNS; j += run) {
        /* The lane's two columns of each of `run` fragments are all neighbours. */
        float found[8], *to = row + warp_column + own_side(right, j, 2 * quad);
        EACH(2 * run) found[e] = sums[r / 2 * OWN_COLUMNS + j + e % run][r % 2 * 2 + e / run];
        EACH((run + 1) / 2) store_vector(to + 4 * e, found + 4 * e, min_int(2 * run, 4));
    }
}
#define AWAIT_SUMS BARRIER()
