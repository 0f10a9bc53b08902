/* A block loads TILE_ROWS rows of one input by TILE_COLUMNS of their elements, as TYPE. It finds
 * each row once, and reads along it. FROM is where element j lies in a row of the column, and TO is
 * element j of `row` in the batch. If IS_TURNED, rows are neighbours there, and the tile turns in
 * shared memory. */
{
    enum {
        OWN = (TILE_ROWS * TILE_COLUMNS + THREADS - 1) / THREADS,
        ACROSS = (WIDTH + TILE_COLUMNS - 1) / TILE_COLUMNS
    };
    const gpu_column column = AT(const gpu_column, feed->columns)[INPUT];
    const int first_row = quotient(tile, ACROSS) * TILE_ROWS;
    const int first_column = digit(tile, 1, ACROSS) * TILE_COLUMNS;
    const int rows = min_int(TILE_ROWS, ROWS - first_row);
    int64_t *starts = (int64_t *)shared;
    TYPE *turned = (TYPE *)(starts + TILE_ROWS);
    if (THREAD < rows)
        starts[THREAD] =
            row_in_batch(at, at.progress->step, first_row + THREAD, real_rows) * column.strides[0];
    BARRIER();

    /* Threads past the tile's edge read its first element, so that no load needs a branch. */
    int64_t offsets[OWN];
    EACH(OWN)
    {
        const int own = quotient(e * THREADS + THREAD, TILE_COLUMNS);
        const int wanted = first_column + digit(e * THREADS + THREAD, 1, TILE_COLUMNS);
        const int j = wanted < WIDTH ? wanted : first_column;
        offsets[e] = starts[own < rows ? own : 0] + FROM;
    }
    TYPE values[OWN];
    if (column.dtype == GPU_FLOAT32)
        EACH(OWN) values[e] = FROM_FLOAT(AT(const float, column.data)[offsets[e]]);
    else if (column.dtype == GPU_FLOAT64)
        EACH(OWN) values[e] = FROM_FLOAT(AT(const double, column.data)[offsets[e]]);
    else if (column.dtype == GPU_INT64)
        EACH(OWN) values[e] = (TYPE)AT(const int64_t, column.data)[offsets[e]];
    else if (column.dtype == GPU_INT32)
        EACH(OWN) values[e] = (TYPE)AT(const int32_t, column.data)[offsets[e]];
    else
        EACH(OWN) values[e] = (TYPE)AT(const unsigned char, column.data)[offsets[e]];

    if (IS_TURNED) {
        EACH(OWN)
        {
            const int i = e * THREADS + THREAD;
            if (i < TILE_ROWS * TILE_COLUMNS)
                turned[i + quotient(i, TILE_COLUMNS)] = values[e];
        }
        BARRIER();
    }
    EACH(OWN)
    {
        const int i = e * THREADS + THREAD;
        const int down = IS_TURNED ? digit(i, 1, TILE_ROWS) : quotient(i, TILE_COLUMNS);
        const int along = IS_TURNED ? quotient(i, TILE_ROWS) : digit(i, 1, TILE_COLUMNS);
        const int row = first_row + down, j = first_column + along;
        if (down < rows && along < TILE_COLUMNS && j < WIDTH)
            TO = IS_TURNED ? turned[down * (TILE_COLUMNS + 1) + along] : values[e];
    }
}
#undef TYPE
#undef FROM_FLOAT
#undef FROM
#undef TO
