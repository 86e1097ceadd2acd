// The coordinates of a mask's true elements, in two launches. Each block counts those in its part of the mask, and then
// lists them after those of the blocks before. The Args are the mask, the coordinates and the blocks' counts.
//
// Given: LISTS, RANK.
enum { ELEMENTS, PART, PLACES, EXTENTS };
enum { WARPS = THREADS / 32 };

KERNEL(1) {
    __shared__ wide total;
    __shared__ int warp_counts[WARPS];
    const i64 *sizes = words.at + SIZES;
    const u8 *mask = address<u8>(words.at[0]);
    wide *counts = address<wide>(words.at[2]);
    const i64 start = blockIdx.x * sizes[PART], end = min(start + sizes[PART], sizes[ELEMENTS]);
    if (threadIdx.x == 0)
        total = 0;
    await_turn();
    wide sum = 0;
    if (LISTS)
        for (int block = threadIdx.x; block < blockIdx.x; block += THREADS)
            sum += counts[block];
    else
        for (i64 i = start + threadIdx.x; i < end; i += THREADS)
            sum += mask[i] != 0;
    UNROLL for (int gap = 16; gap; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    __syncthreads();
    if (threadIdx.x % 32 == 0)
        atomicAdd(&total, sum);
    __syncthreads();
    if (!LISTS) {
        if (threadIdx.x == 0)
            counts[blockIdx.x] = total;
        return;
    }
    for (i64 first = start, listed = total; first < end; first += THREADS) {
        const bool is_true = first + threadIdx.x < end && mask[first + threadIdx.x];
        const u32 in_warp = __ballot_sync(~0u, is_true);
        __syncthreads();
        if (threadIdx.x % 32 == 0)
            warp_counts[threadIdx.x / 32] = __popc(in_warp);
        __syncthreads();
        i64 place = listed + __popc(in_warp & ((1u << threadIdx.x % 32) - 1));
        EACH(warp, WARPS) {
            place += warp < threadIdx.x / 32 ? warp_counts[warp] : 0;
            listed += warp_counts[warp];
        }
        if (is_true && place < sizes[PLACES]) {
            i64 *coordinates = address<i64>(words.at[1]) + place * RANK;
            offset rest = first + threadIdx.x;
            UNROLL for (int axis = RANK - 1; axis; axis--) coordinates[axis] = peel(rest, offset(sizes[EXTENTS + axis]));
            coordinates[0] = rest;
        }
    }
}
