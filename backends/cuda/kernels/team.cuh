// A team of threads that holds one row in registers. Each thread has PARTS vectors of WIDTH elements, which are its
// lanes. Neighbouring threads have neighbouring vectors, and the last part may lie beyond the row.
//
// Given: LENGTH, TEAM (a power of two), PARTS and WIDTH, which divides LENGTH.
enum { LANES = PARTS * WIDTH, TEAMS = THREADS / TEAM, WARP = 32 };

INLINE int team_rank() { return threadIdx.x % TEAM; }
INLINE int column_of(int lane) { return (lane / WIDTH * TEAM + team_rank()) * WIDTH + lane % WIDTH; }
INLINE bool is_in_row(int lane) { return (lane / WIDTH + 1) * TEAM * WIDTH <= LENGTH || column_of(lane) < LENGTH; }

// A thread's share of a row. Unless `aligned`, it is moved an element at a time.
template <class T, bool aligned> struct Share {
    Vec<T, WIDTH> parts[PARTS];

    template <class L> INLINE L get(int lane) const { return parts[lane / WIDTH].template get<L>(lane % WIDTH); }
    INLINE void load(const T *row) {
        EACH(part, PARTS) {
            if (!is_in_row(part * WIDTH))
                parts[part] = {};
            else if (aligned)
                parts[part].load(row + column_of(part * WIDTH));
            else
                parts[part].gather(row + column_of(part * WIDTH), 1, WIDTH);
        }
    }
    template <class L> static INLINE void store(T *row, const L (&values)[LANES]) {
        EACH(part, PARTS) if (is_in_row(part * WIDTH)) {
            L some[WIDTH];
            EACH(i, WIDTH) some[i] = values[part * WIDTH + i];
            Vec<T, WIDTH> vector;
            vector.set(some);
            if (aligned)
                vector.store(row + column_of(part * WIDTH));
            else
                vector.scatter(row + column_of(part * WIDTH), 1, WIDTH);
        }
    }
};

// Reduces `term(lane)` over the row with the accumulator A, for every thread. The whole block must call it.
template <template <class> class A, class Term> INLINE auto across_row(Term term) {
    typedef decltype(term(0)) L;
    A<L> own;
    EACH(lane, LANES) if (is_in_row(lane)) own.add(term(lane));
    L total = own.total(0);
    UNROLL for (int distance = (TEAM < WARP ? TEAM : WARP) / 2; distance; distance /= 2)
        total = A<L>::merge(total, __shfl_xor_sync(~0u, total, distance));
    if constexpr (TEAM > WARP) {
        L *cells = (L *)shared_memory;
        __syncthreads();
        if (threadIdx.x % WARP == 0)
            cells[threadIdx.x / WARP] = total;
        __syncthreads();
        cells += threadIdx.x / TEAM * (TEAM / WARP);
        total = cells[0];
        EACH(i, TEAM / WARP - 1) total = A<L>::merge(total, cells[i + 1]);
    }
    return total;
}

template <class L> struct RowMoments {
    L mean, variance;
};

// Deviations are taken from a first estimate of the mean, and their own mean then corrects it.
template <bool with_variance, class Term> INLINE auto row_moments(Term term) {
    typedef decltype(term(0)) L;
    const L estimate = across_row<Sum>([&](int lane) { return term(lane) * L(1.0 / LENGTH); });
    const L excess = across_row<Sum>([&](int lane) { return term(lane) - estimate; }) / L(LENGTH);
    RowMoments<L> moments{estimate - estimate == 0 && excess - excess == 0 ? estimate + excess : estimate, 0};
    if constexpr (with_variance) {
        const L squares = across_row<Sum>([&](int lane) { return (term(lane) - estimate) * (term(lane) - estimate); });
        const L variance = squares / L(LENGTH) - excess * excess;
        moments.variance = variance < 0 ? 0 : variance;
    }
    return moments;
}

// Adds up the teams' sums of each column, into this block's row of `sums`. The whole block must call it.
template <class L> INLINE void store_column_sums(L *sums, const L (&own)[LANES]) {
    enum { SPAN = TEAM * WIDTH };
    L *cells = (L *)shared_memory;
    EACH(part, PARTS) {
        __syncthreads();
        EACH(i, WIDTH) cells[threadIdx.x * WIDTH + i] = own[part * WIDTH + i];
        __syncthreads();
#pragma unroll 1
        for (int column = threadIdx.x; column < SPAN && part * SPAN + column < LENGTH; column += THREADS) {
            L total = 0;
#pragma unroll 4
            for (int team = 0; team < TEAMS; team++)
                total += cells[team * SPAN + column];
            sums[wide(blockIdx.x) * LENGTH + part * SPAN + column] = total;
        }
    }
}
