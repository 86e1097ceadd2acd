// A row is cut into runs, and a block finds the first places of each: a few one at a time, and many by a bitonic sort.
// Then each launch merges pairs of runs, with a thread for each element, which searches for its place in the other run.
// No run keeps more than the places that are wanted. The Args are the job's, then the runs that are read and written.
//
// Given: T, LARGEST, STEP.
enum { LENGTH, PLACES, RUN, KEPT, RUNS, ITEMS }; // RUN elements of the row are behind each run, which has room for KEPT
enum { SELECT, SORT, MERGE };

// An element's place in a total order, which starts with the smallest key.
struct Rank {
    typedef Rank Total;
    wide key;
    i64 index;
    INLINE bool operator<(Rank b) const { return key < b.key || (key == b.key && index < b.index); }
    static INLINE Rank merge(Rank a, Rank b) { return a < b ? a : b; }
};
constexpr wide SIGN = 1ULL << 63;
#define LAST (Rank{~0ULL, i64(~SIGN)})

INLINE Rank rank_of(const T *row, i64 index) {
    wide key = wide(convert<i64>(row[index])) ^ SIGN;
    if constexpr (is_float<T>) {
        const f64 value = convert<f64>(row[index]);
        const wide bits = value == 0 ? 0 : __double_as_longlong(value);
        key = value != value ? ~0ULL : bits & SIGN ? ~bits : bits | SIGN;
    }
    return {LARGEST ? ~key : key, index};
}

KERNEL(1) {
    const i64 *sizes = words.at + SIZES;
    const i64 length = sizes[LENGTH], places = sizes[PLACES], run = sizes[RUN], kept = sizes[KEPT], runs = sizes[RUNS];
    i64 row = STEP == MERGE ? i64(blockIdx.x) * THREADS + threadIdx.x : blockIdx.x;
    await_turn();
    if (row >= sizes[ITEMS])
        return;
    const i64 own_place = STEP == MERGE ? peel(row, kept) : 0, number = peel(row, runs);
    const T *x = address<T>(words.at[0]) + row * length;
    const i64 start = number * run, count = min(run, length - start);

    // What this launch writes.
    const i64 new_runs = STEP == MERGE ? (runs + 1) / 2 : runs, new_number = STEP == MERGE ? number / 2 : number;
    const i64 new_kept = STEP == MERGE ? min(2 * run, places) : kept;
    const auto put = [&](i64 place, Rank rank) {
        if (new_runs > 1) {
            address<Rank>(words.at[4])[(row * new_runs + new_number) * new_kept + place] = rank;
        } else {
            address<T>(words.at[1])[row * places + place] = x[rank.index];
            address<i64>(words.at[2])[row * places + place] = rank.index;
        }
    };
    if constexpr (STEP == MERGE) {
        if (own_place >= count)
            return;
        const Rank *ranks = address<Rank>(words.at[3]) + row * runs * kept, *others = ranks + (number ^ 1) * kept;
        const Rank own = ranks[number * kept + own_place];
        i64 low = 0;
        for (i64 high = min(kept, length - (number ^ 1) * run); low < high;) {
            const i64 middle = (low + high) / 2;
            if (others[middle] < own)
                low = middle + 1;
            else
                high = middle;
        }
        if (own_place + low < new_kept)
            put(own_place + low, own);
    } else if constexpr (STEP == SORT) { // `run` is a power of two
        Rank *ranks = (Rank *)shared_memory;
        for (int i = threadIdx.x; i < run; i += THREADS)
            ranks[i] = i < count ? rank_of(x, start + i) : LAST;
        __syncthreads();
        for (int sorted = 2; sorted <= run; sorted *= 2)
            for (int gap = sorted / 2; gap; gap /= 2) {
                for (int pair = threadIdx.x; pair < run / 2; pair += THREADS) {
                    const int low = 2 * pair - (pair & (gap - 1));
                    const Rank a = ranks[low], b = ranks[low + gap];
                    if (low & sorted ? a < b : b < a)
                        ranks[low] = b, ranks[low + gap] = a;
                }
                __syncthreads();
            }
        for (int place = threadIdx.x; place < min(kept, count); place += THREADS)
            put(place, ranks[place]);
    } else {
        Rank previous = {0, -1};
        for (i64 place = 0; place < min(kept, count); place++) {
            Rank best[1] = {LAST};
            for (i64 i = threadIdx.x; i < count; i += THREADS)
                if (const Rank rank = rank_of(x, start + i); previous < rank && rank < best[0])
                    best[0] = rank;
            previous = Fold::across<Rank>(best, THREADS, 1, threadIdx.x, true);
            if (threadIdx.x == 0)
                put(place, previous);
        }
    }
}
