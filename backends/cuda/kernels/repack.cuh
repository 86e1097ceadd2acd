// Copies an image of few channels and any strides to a dense one of four channels, with its padding written out.
//
// Given: the window (wide is the source, narrow the copy), step(axis), T, CHANNELS, CHANNEL_STEP, BATCH_STEP,
// and EACH_TAKES, the pixels of one thread.
KERNEL(1) {
    const offset pixels = words.at[SIZES], first = offset(blockIdx.x) * THREADS * EACH_TAKES + threadIdx.x;
    Vec<T, 4> values[EACH_TAKES];
    await_turn();
    EACH(p, EACH_TAKES) {
        offset rest = first + p * THREADS, source = 0;
        bool inside = rest < pixels;
        EACH(i, SPATIAL) {
            const int axis = SPATIAL - 1 - i;
            const offset at = peel(rest, narrow_extent(axis)) - padding(axis);
            inside &= at >= 0 && at < wide_extent(axis);
            source += at * step(axis);
        }
        values[p].gather(address<T>(words.at[0]) + (source + rest * BATCH_STEP), CHANNEL_STEP, inside ? CHANNELS : 0);
    }
    EACH(p, EACH_TAKES) if (first + p * THREADS < pixels)
        values[p].store(address<T>(words.at[1]) + (first + p * THREADS) * 4);
}
