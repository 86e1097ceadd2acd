// Copies dense matrices of ROWS by COLUMNS into ones of PADDED_ROWS by VECTORS vectors, and fills those up with zeros.
enum { LANES = 16 / sizeof(T) };

KERNEL(1) {
    const offset count = words.at[SIZES], first = offset(blockIdx.x) * THREADS * EACH_TAKES + threadIdx.x;
    Vec<T, LANES> values[EACH_TAKES];
    await_turn();
    EACH(i, EACH_TAKES) {
        offset rest = first + i * THREADS;
        const bool exists = rest < count;
        const offset column = peel(rest, VECTORS) * LANES, row = peel(rest, PADDED_ROWS);
        const T *from = address<T>(words.at[0]) + ((rest * ROWS + row) * COLUMNS + column);
        values[i].gather(from, 1, exists && row < ROWS ? int(COLUMNS - column) : 0);
    }
    EACH(i, EACH_TAKES) if (first + i * THREADS < count)
        values[i].store(address<T>(words.at[1]) + (first + i * THREADS) * LANES);
}
