// A block for each row. A few places are filled one at a time, and many by a bitonic sort in the workspace.
//
// Given: T, LARGEST, SORTS.
enum { LENGTH, PLACES, PADDED };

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
    const i64 length = sizes[LENGTH], places = sizes[PLACES], padded = sizes[PADDED];
    const T *row = address<T>(words.at[0]) + blockIdx.x * length;
    const auto put = [&](i64 place, i64 index) {
        address<T>(words.at[1])[blockIdx.x * places + place] = row[index];
        address<i64>(words.at[2])[blockIdx.x * places + place] = index;
    };
    await_turn();
    if constexpr (SORTS) {
        Rank *ranks = address<Rank>(words.at[WORKSPACE]) + blockIdx.x * padded;
        for (i64 i = threadIdx.x; i < padded; i += THREADS)
            ranks[i] = i < length ? rank_of(row, i) : LAST;
        __syncthreads();
        for (i64 run = 2; run <= padded; run *= 2)
            for (i64 gap = run / 2; gap; gap /= 2) {
                for (i64 pair = threadIdx.x; pair < padded / 2; pair += THREADS) {
                    const i64 low = 2 * pair - (pair & (gap - 1));
                    const Rank a = ranks[low], b = ranks[low + gap];
                    if (low & run ? a < b : b < a)
                        ranks[low] = b, ranks[low + gap] = a;
                }
                __syncthreads();
            }
        for (i64 place = threadIdx.x; place < places; place += THREADS)
            put(place, ranks[place].index);
    } else {
        Rank previous = {0, -1};
        for (i64 place = 0; place < places; place++) {
            Rank best[1] = {LAST};
            for (i64 i = threadIdx.x; i < length; i += THREADS)
                if (const Rank rank = rank_of(row, i); previous < rank && rank < best[0])
                    best[0] = rank;
            previous = Fold::across<Rank>(best, THREADS, 1, threadIdx.x, true);
            if (threadIdx.x == 0)
                put(place, previous.index);
        }
    }
}
