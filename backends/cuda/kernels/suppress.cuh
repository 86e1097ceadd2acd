// Non-maximum suppression, with a thread for each box and no table of all pairs. A block compares its boxes with the
// kept ones of each earlier block as soon as that has finished, and then settles its own. Blocks draw their numbers
// when they start, so those that one waits for are already running.
//
// Given: T, GROUPED.
enum { COUNT };
enum { STARTED, FINISHED }; // the counters
enum { WORDS = THREADS / 32 };

struct Box {
    T left, top, right, bottom, area;
    i64 group;

    INLINE bool overlaps(const Box &other, T threshold) const {
        const T width = max(min(right, other.right) - max(left, other.left), T(0));
        const T height = max(min(bottom, other.bottom) - max(top, other.top), T(0));
        const T shared = max(width * height, T(0)); // the maximum keeps this product out of an FMA
        return shared / (area + other.area - shared) > threshold;
    }
};

KERNEL(1) {
    __shared__ Box boxes[THREADS];
    __shared__ u32 victims[THREADS][WORDS + 1], kept_bits[WORDS], number;
    __shared__ int rival_count;
    const i64 count = words.at[SIZES + COUNT], limit = words.at[3], *groups = address<i64>(words.at[1]);
    const f64 exact = __longlong_as_double(words.at[2]);
    const T threshold = same<T, f32> ? T(__double2float_rd(exact)) : T(exact);
    volatile u8 *kept = address<u8>(words.at[4]);
    u32 *counters = address<u32>(words.at[COUNTERS]);
    const int me = threadIdx.x, lane = me % 32;
    const auto load = [&](i64 index) {
        const T *at = address<T>(words.at[0]) + 4 * index;
        return Box{at[0], at[1], at[2], at[3], (at[2] - at[0]) * (at[3] - at[1]), GROUPED ? groups[index] : 0};
    };
    const auto await_blocks = [&](u32 finished) {
        while (me == 0 && *(volatile u32 *)(counters + FINISHED) < finished)
            continue;
        __threadfence();
        __syncthreads();
    };
    await_turn();
    if (me == 0)
        number = atomicAdd(counters + STARTED, 1);
    __syncthreads();
    const i64 first = i64(number) * THREADS;
    bool is_alive = first + me < count;
    boxes[me] = load(min(first + me, count - 1));
    __syncthreads();
    const Box box = boxes[me];

    // The later boxes of this block that mine would suppress, and the earlier ones of its group.
    int group_start = me;
    for (int word = 0; word < WORDS; word++) {
        u32 bits = 0;
        for (int bit = 0; bit < 32; bit++) {
            const int other = word * 32 + bit;
            const bool is_rival = boxes[other].group == box.group;
            group_start = is_rival ? min(group_start, other) : group_start;
            bits |= u32(is_rival && other > me && box.overlaps(boxes[other], threshold)) << bit;
        }
        victims[me][word] = bits;
    }

    i64 low = 0, kept_before = 0; // `low` becomes the first box of this block's first group
    for (i64 high = first; GROUPED && low < high;) {
        const i64 middle = (low + high) / 2;
        if (groups[middle] < groups[first])
            low = middle + 1;
        else
            high = middle;
    }
    for (u32 block = low / THREADS; block < number; block++) {
        __syncthreads();
        if (me == 0)
            rival_count = 0;
        await_blocks(block + 1);
        if (kept[i64(block) * THREADS + me])
            boxes[atomicAdd(&rival_count, 1)] = load(i64(block) * THREADS + me);
        __syncthreads();
        for (int i = 0; is_alive && i < rival_count; i++)
            if (boxes[i].group == box.group)
                is_alive = ++kept_before < limit && !boxes[i].overlaps(box, threshold);
    }

    const u32 alive_in_warp = __ballot_sync(~0u, is_alive);
    if (lane == 0)
        kept_bits[me / 32] = alive_in_warp;
    __syncthreads();
    if (me < 32) { // lane i holds word i
        u32 bits = lane < WORDS ? kept_bits[lane] : 0;
        for (int i = 0; i < THREADS; i++) {
            const u32 lost = lane < WORDS ? victims[i][lane] : 0;
            bits &= __shfl_sync(~0u, bits, i / 32) >> i % 32 & 1 ? ~lost : ~0u;
        }
        if (lane < WORDS)
            kept_bits[lane] = bits;
    }
    __syncthreads();
    const auto count_below = [&](int end) {
        int total = __popc(kept_bits[end / 32] & ((1u << end % 32) - 1));
        EACH(word, WORDS) total += word < end / 32 ? __popc(kept_bits[word]) : 0;
        return total;
    };
    if (first + me < count)
        kept[first + me] = kept_bits[me / 32] >> lane & 1 && kept_before + count_below(me) - count_below(group_start) < limit;

    await_blocks(number);
    if (me == 0) {
        __threadfence();
        const bool is_last = number + 1 == gridDim.x;
        if (is_last)
            counters[STARTED] = 0;
        atomicExch(counters + FINISHED, is_last ? 0 : number + 1);
    }
}
