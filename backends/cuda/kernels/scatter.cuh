// Each line along the indexed axis is shared by OWNERS threads. All read every index in order, and each handles those
// of its own residue, so equal indices meet in one thread and need no atomics.
//
// Given: T, RANK, ACCUMULATE. The sizes are these, and then for each other axis its extent and the strides of the
// source, the index and y.
enum { COUNT, LIMIT, Y_STRIDE, LENGTH, SOURCE_STRIDE, INDEX_STRIDE, OWNERS, AXES };
enum { BATCH = 8 };
enum { SCATTER_REPLACE, SCATTER_ADD, SCATTER_MUL, SCATTER_MAX, SCATTER_MIN }; // as in backends/scatter.h

template <class L> INLINE L combined(L a, L b) {
    if (int(ACCUMULATE) == SCATTER_ADD)
        return Sum<L>::merge(a, b);
    if (int(ACCUMULATE) == SCATTER_MUL)
        return same<L, i64> ? L(wide(a) * wide(b)) : a * b;
    return Extreme<L, int(ACCUMULATE) == SCATTER_MAX>::merge(a, b);
}

KERNEL(1) {
    const i64 *sizes = words.at + SIZES;
    i64 rest = i64(blockIdx.x) * THREADS + threadIdx.x;
    offset at[3] = {};
    await_turn();
    if (rest >= sizes[COUNT])
        return;
    EACH(axis, RANK) {
        const offset coordinate = peel(rest, sizes[AXES + 4 * axis]);
        EACH(i, 3) at[i] += coordinate * offset(sizes[AXES + 4 * axis + 1 + i]);
    }
    const T *source = address<T>(words.at[0]) + at[0];
    const i64 *index = address<i64>(words.at[1]) + at[1];
    T *y = address<T>(words.at[2]) + at[2];
    const offset length = sizes[LENGTH];
    for (offset first = 0; first < length; first += BATCH) {
        i64 positions[BATCH];
        EACH(i, BATCH) if (first + i < length) positions[i] = index[(first + i) * offset(sizes[INDEX_STRIDE])];
        EACH(i, BATCH) {
            if (first + i >= length || (positions[i] & (sizes[OWNERS] - 1)) != rest ||
                checked(positions[i], sizes[LIMIT], words.at[FAULT]) != positions[i])
                continue;
            const T value = source[(first + i) * offset(sizes[SOURCE_STRIDE])];
            T &target = y[offset(positions[i]) * offset(sizes[Y_STRIDE])];
            target = ACCUMULATE ? convert<T>(combined(convert<Lane<T>>(target), convert<Lane<T>>(value))) : value;
        }
    }
}
