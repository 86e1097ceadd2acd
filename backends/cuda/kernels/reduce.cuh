// Reductions. A thread's accumulator gives a Total, and totals are merged across the block. The blocks of a group then
// either hand theirs over to the last to finish, which merges them in a fixed order, or pool them with atomics.

// The unrounded sum of two doubles: to f64 what f64 is to f32.
struct Double2 {
    f64 high, low;
    INLINE Double2(f64 high = 0, f64 low = 0) : high(high), low(low) {}
    INLINE explicit operator f64() const { return high - high == 0 && low == low ? high + low : high; }
    INLINE Double2 operator+(Double2 b) const {
        const f64 sum = __dadd_rn(high, b.high), part = __dadd_rn(sum, -high);
        return {sum, low + b.low + (__dadd_rn(high, -__dadd_rn(sum, -part)) + __dadd_rn(b.high, -part))};
    }
    INLINE Double2 operator-(Double2 b) const { return *this + Double2(-b.high, -b.low); }
    INLINE Double2 operator*(Double2 b) const {
        const f64 product = __dmul_rn(high, b.high);
        return {product, fma(high, b.high, -product) + high * b.low + low * b.high};
    }
    INLINE Double2 operator/(f64 b) const {
        const f64 quotient = high / b;
        return {quotient, (fma(-quotient, b, high) + low) / b};
    }
};

template <class L> struct Sum {
    typedef L Total;
    L value = 0;
    INLINE void begin(L) {}
    INLINE void add(L x) { value = merge(value, x); }
    INLINE Total total(int) const { return value; }
    static INLINE Total merge(L a, L b) { return same<L, i64> ? L(wide(a) + wide(b)) : a + b; }
};

template <class L, bool largest> struct Extreme {
    typedef L Total;
    L value = same<L, i64> ? L(0x7fffffffffffffffULL + largest) : L(__uint_as_float(largest ? 0xff800000 : 0x7f800000));
    INLINE void begin(L) {}
    INLINE void add(L x) { value = merge(value, x); }
    INLINE Total total(int) const { return value; }
    static INLINE Total merge(L a, L b) { return (largest ? a > b : a < b) || a != a ? a : b; }
};
template <class L> using Max = Extreme<L, true>;
template <class L> using Min = Extreme<L, false>;

// Max pooling of a vector of channels: the first of equal values wins, and the last NaN.
template <class T, int N> struct Maxima {
    Lane<T> values[N];
    int taps[N] = {};
    bool is_empty = true;
    INLINE Maxima() { EACH(i, N) values[i] = Max<Lane<T>>().value; }
    INLINE void add(const Vec<T, N> &x, int tap) {
        EACH(i, N) if (const auto value = x.get(i); is_empty || value > values[i] || value != value)
            values[i] = value, taps[i] = tap;
        is_empty = false;
    }
    template <class Tap> INLINE void store_taps(Tap *to) const {
        Vec<Tap, N> narrow;
        narrow.set(taps);
        narrow.store(to);
    }
};

// Whether to centre an accumulator that has taken `count` values, and was last centred after `centred`. Its shift stays
// the mean of about an eighth of its values or more, so no outlier makes the deviations much larger than they need be.
INLINE bool is_due_for_centring(int count, int centred) { return count >= 8 && count >= min(8 * centred, centred + 64); }

// A thread sums deviations from a shift, which a large mean cannot swamp, and totals are twice as precise.
// The shift starts as the first value, and `centre` moves it to the mean so far.
template <class L> struct Mean {
    typedef typename Either<same<L, f32>, f64, Double2>::Type Precise;
    typedef Precise Total;
    L shift = 0, sum = 0;
    INLINE void begin(L x) { shift = x - x == 0 ? x : 0; }
    INLINE void add(L x) { sum += x - shift; }
    struct Move {
        L step, sums; // of the shift; the old sum plus the new
    };
    INLINE Move centre(int count) {
        const L moved = shift + sum * L(__fdividef(1, count)), step = moved - shift; // any shift is valid, so be quick
        const L rest = fma(-step, L(count), sum), sums = sum + rest;
        if (sums - sums != 0) // not finite
            return {0, 0};
        shift = moved;
        sum = rest;
        return {step, sums};
    }
    INLINE Total total(int count) const { return Precise(shift) * Precise(count) + Precise(sum); }
    static INLINE Total merge(Total a, Total b) { return a + b; }
    static INLINE f64 mean(Total total, f64 count) { return f64(total / count); }
};

template <class L> struct Moments : Mean<L> {
    typedef typename Mean<L>::Precise Precise;
    struct alignas(16) Total {
        Precise sum, squares;
    };
    L squares = 0;
    INLINE void add(L x) {
        Mean<L>::add(x);
        squares += (x - this->shift) * (x - this->shift);
    }
    INLINE void centre(int count) {
        const auto move = Mean<L>::centre(count);
        squares = fma(-move.step, move.sums, squares);
    }
    INLINE Total total(int count) const {
        const Precise sum = Mean<L>::total(count);
        return {sum, Precise(this->shift) * (sum + Precise(this->sum)) + Precise(squares)};
    }
    static INLINE Total merge(Total a, Total b) { return {a.sum + b.sum, a.squares + b.squares}; }
    static INLINE f64 mean(Total total, f64 count) { return f64(total.sum / count); }
    static INLINE f64 variance(Total total, f64 count) {
        const Precise mean = total.sum / count, square = mean * mean;
        const f64 difference = f64(total.squares / count - square);
        return difference < f64(square) * (same<L, f32> ? 0x1p-49 : 0x1p-100) ? 0 : difference; // rounding noise
    }
};

// A thread's place in a reduction. Its block is `rows` by `columns` threads, each with N totals, and the blocks
// of a group share those columns.
struct Fold {
    int rows, columns, row, column;
    u32 group, split, splits;
    const i64 *words;

    // Thread i gets the total of lane i % N of column i / N.
    template <class A, int N> INLINE typename A::Total across_block(const typename A::Total (&mine)[N]) const {
        return across<A>(mine, rows, columns, row * columns + column, row < rows);
    }

    // Counts this block in. The last one sees all that the others wrote before, and leaves the counter zero.
    INLINE bool is_last(u32 *counter) const {
        u32 before = ~0u;
        __syncthreads();
        if (threadIdx.x == 0) {
#if ARCHITECTURE >= 70
            asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(splits - 1) : "memory");
#else
            __threadfence();
            before = atomicInc(counter, splits - 1);
            __threadfence();
#endif
        }
        return __syncthreads_or(before == splits - 1);
    }

    // Whether this block is the last of its group. If so, `totals` become the group's. The pool has several copies of
    // each sum, since atomics on one address take turns.
    template <int N, class Totals> INLINE bool pool(Totals &totals) const {
        enum { COPIES = 4, HEADER = 4 };
        const int width = columns * N, copy = Totals::SUMS * width;
        f64 *start = address<f64>(words[COUNTERS]) + group * (HEADER + COPIES * copy), *mine = start + HEADER + threadIdx.x;
        if (threadIdx.x < width)
            totals.each_sum([&](int i, f64 sum) { atomicAdd(mine + split % COPIES * copy + i * width, sum); });
        if (!is_last((u32 *)start))
            return false;
        if (threadIdx.x < width) {
            totals.each_sum([&](int i, auto &sum) {
                f64 total = 0;
                EACH(c, COPIES) total += mine[c * copy + i * width];
                sum = total;
            });
            EACH(i, COPIES * Totals::SUMS) mine[i * width] = 0;
        }
        return true;
    }

    // Whether this block is the last of its group. If so, each thread's `totals` become a share of the group's.
    template <int N, class Totals> INLINE bool hand_over(Totals &totals) const {
        const int width = columns * N, parts = THREADS / width;
        Totals *stored = address<Totals>(words[WORKSPACE]) + wide(group) * splits * width;
        if (threadIdx.x < width)
            stored[split * width + threadIdx.x] = totals;
        if (!is_last(address<u32>(words[COUNTERS]) + group))
            return false;
        if (threadIdx.x < min(u32(parts), splits) * width) {
            totals = stored[threadIdx.x];
#pragma unroll 8
            for (u32 i = threadIdx.x + parts * width; i < splits * width; i += parts * width)
                totals.merge(stored[i]);
        }
        return true;
    }

    template <class A, int N> INLINE typename A::Total across_shares(typename A::Total share) const {
        const typename A::Total mine[1] = {share};
        const int width = columns * N, parts = min(u32(THREADS / width), splits);
        return across<A>(mine, parts, width, threadIdx.x, threadIdx.x < parts * width);
    }

    template <class A, int N>
    static INLINE typename A::Total across(const typename A::Total (&mine)[N], int rows, int columns, int place,
                                           bool active) {
        enum { RADIX = 8, TEAM = THREADS / N };
        auto *cells = (typename A::Total *)shared_memory;
        __syncthreads();
        if (active)
            EACH(i, N) cells[i * THREADS + place] = mine[i];
        __syncthreads();
        auto *slab = cells + threadIdx.x / TEAM * THREADS;
#pragma unroll 1
        while (rows > 1) {
            const int count = rows * columns;
            rows = (rows + RADIX - 1) / RADIX;
            const int step = rows * columns;
#pragma unroll 1
            for (int i = threadIdx.x % TEAM; i < step; i += TEAM) {
                auto total = slab[i];
                EACH(j, RADIX - 1) if (i + (j + 1) * step < count) total = A::merge(total, slab[i + (j + 1) * step]);
                slab[i] = total;
            }
            __syncthreads();
        }
        return cells[threadIdx.x % N * THREADS + min(int(threadIdx.x / N), columns - 1)];
    }
};
