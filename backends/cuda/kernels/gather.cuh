// Given: T, RANK. The sizes are these, and then for each axis its extent and the strides of x, the index and y.
enum { COUNT, LIMIT, INDEXED_STRIDE, AXES };

KERNEL(1) {
    const i64 *sizes = words.at + SIZES;
    offset rest = offset(blockIdx.x) * THREADS + threadIdx.x, at[3] = {};
    await_turn();
    if (rest >= sizes[COUNT])
        return;
    EACH(axis, RANK) {
        const offset coordinate = peel(rest, offset(sizes[AXES + 4 * axis]));
        EACH(i, 3) at[i] += coordinate * offset(sizes[AXES + 4 * axis + 1 + i]);
    }
    const offset position = checked(address<i64>(words.at[1])[at[1]], sizes[LIMIT], words.at[FAULT]);
    address<T>(words.at[2])[at[2]] = address<T>(words.at[0])[at[0] + position * offset(sizes[INDEXED_STRIDE])];
}
