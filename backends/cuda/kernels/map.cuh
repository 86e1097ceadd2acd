// Runs a Body over its fixed and looped positions. A thread keeps one fixed position, so that whatever depends on
// that alone is computed once, and loads BATCH looped positions before it computes any.
//
// Given: Body, offset, BATCH, LOOP_IS_FASTEST, ENTRY_ARGS, and ENTRY_SIZES if the launch runs several maps.
enum { FIXED, LOOPED, COLUMNS, ROWS, GROUPS, SPLITS, SPAN, JUMP, ADVANCE, REACH, REDUCED };

KERNEL(Body::REDUCES ? 2 : 1) {
    u32 block = blockIdx.x;
#ifdef ENTRY_SIZES
    const auto place = address<const Vec<u32, 2>>(words.at[TABLE])[block];
    const i64 *stored = address<const i64>(words.at[TABLE]) + gridDim.x + place.at(0) * ENTRY_SIZES;
    i64 sizes[ENTRY_SIZES];
    EACH(i, ENTRY_SIZES) sizes[i] = stored[i];
    Body body{words.at + place.at(0) * ENTRY_ARGS, sizes, words.at};
    block = place.at(1);
#else
    const i64 *sizes = words.at + SIZES;
    Body body{words.at, sizes, words.at};
#endif
    const u32 columns = sizes[COLUMNS], rows = sizes[ROWS], groups = sizes[GROUPS];
    const u32 group = Body::HAS_FIXED ? block % groups : 0, split = Body::HAS_FIXED ? block / groups : block;
    const u32 column = !Body::HAS_FIXED ? 0 : LOOP_IS_FASTEST ? threadIdx.x / rows : threadIdx.x % columns;
    const u32 row = !Body::HAS_FIXED ? threadIdx.x : LOOP_IS_FASTEST ? threadIdx.x % rows : threadIdx.x / columns;
    const offset fixed = offset(group) * columns + column, looped = sizes[LOOPED], span = sizes[SPAN];
    offset first = offset(split) * offset(sizes[JUMP]);
    const offset end = min(looped, first + offset(sizes[REACH]));
    body.locate(fixed);
    await_turn();

    if (row < rows && fixed < offset(sizes[FIXED]) && first + offset(row) < end) {
        Body::Loaded batch[BATCH];
        int left;
        const auto load = [&] {
            left = min(span, end - first) - offset(row);
            EACH(i, BATCH) if (i == 0 || int(i * rows) < left) {
                const offset at = first + offset(row + i * rows);
                // The end of what the last kernel wrote is still in the cache, as the start will be for the next.
                body.load(batch[i], Body::REDUCES ? looped - 1 - at : at);
            }
        };
        load();
        body.start();
        while (true) {
            body.centre();
            EACH(i, BATCH) if (i == 0 || int(i * rows) < left) body.apply(batch[i]);
            if (offset(sizes[ADVANCE]) + offset(row) >= end - first)
                break;
            first += offset(sizes[ADVANCE]);
            load();
        }
    }
    body.finish(Fold{int(rows), int(columns), int(row), int(column), group, split, u32(sizes[SPLITS]), words.at},
                sizes[FIXED], sizes[REDUCED]);
}
