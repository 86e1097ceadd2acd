// Runs a Body over rows, with a team of threads for each. Where columns are summed, a team takes many rows, and loads
// the next while it works on one.
//
// Given: team.cuh, Body, offset, SUMS_COLUMNS and RESIDENT_BLOCKS. The first size is the number of rows.
KERNEL(RESIDENT_BLOCKS) {
    Body body{words.at, words.at + SIZES, words.at};
    const offset rows = words.at[SIZES], team = threadIdx.x / TEAM, advance = offset(gridDim.x) * TEAMS;
    // Rows are taken from the end, since what the last kernel wrote there is still in the cache. A team that has no
    // row left must still take part in shuffles and barriers, so it computes row 0 and stores nothing.
    const auto load = [&](Body::Loaded &in, offset first) {
        const offset row = rows - 1 - first - team;
        in.counts = row >= 0;
        body.load(in, row >= 0 ? row : 0);
    };
    offset first = offset(blockIdx.x) * TEAMS;
    Body::Loaded now;
    await_turn();
    load(now, first);
    body.start();
    if constexpr (SUMS_COLUMNS) {
#pragma unroll 1
        for (first += advance; first < rows; first += advance) {
            Body::Loaded next;
            load(next, first);
            body.apply(now);
            now = next;
        }
    }
    body.apply(now);
    body.finish();
}
