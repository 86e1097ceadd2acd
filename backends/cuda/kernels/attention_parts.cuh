// What the attention kernels share. A block owns 16 tokens for each of its warps: queries, or keys in the gradient of
// keys and values. The other side's tokens stream past in blocks of BLOCK, so scores only ever live in registers.
//
// An item is one head of one image. A block stays put on some of the three leading axes, and takes every `parts`-th
// item along the REPEATED others, so that it can keep a bias that they share, or sum its gradient.
//
// attention.c gives the tiling and fills in the Problem.
typedef Lane<T> L;
enum { Q, K, V, BIAS, KEY, OUT, STATISTICS, DOUT, DQ, DK, DV, DBIAS, NOTES };
enum { OWN = THREADS / 2, WIDEST = CHUNKS * (KEY_CHUNK > VALUE_CHUNK ? KEY_CHUNK : VALUE_CHUNK) };
enum { VECTOR = 16 / sizeof(T), PITCH = WIDEST + VECTOR };

struct Problem {
    i64 extents[3], queries, keys, sharing; // `sharing` query heads read one head of keys
    i64 own_blocks, places, repeats, parts;
    f64 scale, dropout;
    i64 strides[DBIAS][5];
};

// What the gradient of keys and values needs of a query: its statistics, and the dot product of its out and dout.
struct alignas(16) Note {
    L top, log_total, dot, unused;
};

#define MINUS_INFINITY L(__uint_as_float(0xff800000))
INLINE f32 exponential(f32 x) { return quick_exp2(x * 1.442695041f); }
INLINE f64 exponential(f64 x) { return exp(x); }

// A warp's sums are tiles of 16 rows by 8 columns. Element e of a thread is in the row 8 * (e / 2) + quad(), and in
// the column pair() + e % 2.
INLINE int lane() { return threadIdx.x % 32; }
INLINE int quad() { return lane() / 4; }
INLINE int pair() { return lane() % 4 * 2; }
INLINE L sum_of_quad(L x) {
    EACH(i, 2) x += __shfl_xor_sync(~0u, x, 1 << i);
    return x;
}

// ---- Tiles ----

template <class E, int N> INLINE void copy_to_shared(E *to, const E *from, bool present) {
    if constexpr (sizeof(E) * N >= 4)
        copy_async<sizeof(E) * N, false>(to, from, present);
    else
        *to = present ? *from : E{};
}

// Tokens of WIDTH features. If STAGED, they are read from a copy in shared memory. Beyond their ends they are zeros.
template <int WIDTH> struct Tile {
    T *staged, *first;
    offset step;
    int count;

    template <int ROWS> INLINE void fetch() const {
        enum { ACROSS = WIDEST / LANES, ALL = STAGED ? ROWS * ACROSS : 0 };
#pragma unroll 8
        for (int i = 0; i < (ALL + THREADS - 1) / THREADS; i++) {
            const u32 at = i * THREADS + threadIdx.x;
            const int row = at / ACROSS, column = at % ACROSS * LANES;
            if (ALL % THREADS == 0 || at < ALL)
                copy_to_shared<T, LANES>(staged + row * PITCH + column, first + (row * step + column),
                                         row < count && (WIDTH == WIDEST || column < WIDTH));
        }
    }
    INLINE Tile of_warp() const {
        const int row = threadIdx.x / 32 * 16;
        return {staged + row * PITCH, first + row * step, step, count - row};
    }
    template <int N> INLINE Vec<T, N> read(int row, int column) const {
        Vec<T, N> values;
        if constexpr (STAGED)
            values.load(staged + row * PITCH + column);
        else
            values.gather(first + (row * step + column), 1, row < count ? WIDTH - column : 0);
        return values;
    }

    // Stores a warp's chunk of features. They pass through its staged rows, to leave as whole vectors.
    template <int TILES> INLINE void store(const L (&sums)[TILES][4], L upper_scale, L lower_scale) const {
        enum { ACROSS = 8 * TILES / LANES };
        const int corner = CHUNKS > 1 ? blockIdx.y * 8 * TILES : 0;
        __syncwarp();
        EACH(j, TILES) EACH(half, 2) {
            const L scale = half ? lower_scale : upper_scale;
            const L scaled[2] = {sums[j][2 * half] * scale, sums[j][2 * half + 1] * scale};
            const int row = 8 * half + quad(), column = 8 * j + pair();
            Vec<T, 2> values;
            values.set(scaled);
            if constexpr (STAGED)
                values.store(staged + row * PITCH + column);
            else
                values.scatter(first + (row * step + corner + column), 1, row < count ? WIDTH - corner - column : 0);
        }
        __syncwarp();
#pragma unroll 8
        for (int i = 0; i < (STAGED ? ACROSS / 2 : 0); i++) {
            const int row = u32(32 * i + lane()) / ACROSS, column = u32(32 * i + lane()) % ACROSS * LANES;
            if (row < count && corner + column < WIDTH)
                read<LANES>(row, column).store(first + (row * step + corner + column));
        }
    }
};

// ---- Products ----

INLINE void multiply_tile(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (is_half<T>)
        multiply_add<T>(c, a, b0, b1);
    else if constexpr (IN_PARTS)
        multiply_add_in_parts(c, a, b0, b1);
    else
        multiply_add<f32>(c, {round_to_tf32(a[0]), round_to_tf32(a[1]), round_to_tf32(a[2]), round_to_tf32(a[3])},
                          round_to_tf32(b0), round_to_tf32(b1));
}

// c[i][j] = the dot product of the warp's row i of a, and row j of b.
template <int TILES, int WIDTH> INLINE void dot_rows(L (&c)[TILES][4], const Tile<WIDTH> &a, const Tile<WIDTH> &b) {
    EACH(j, TILES) EACH(e, 4) c[j][e] = 0;
    if constexpr (TENSOR_CORES) {
#pragma unroll(IN_PARTS ? 1 : 8)
        for (int k = 0; k < WIDTH; k += 2 * VECTOR) {
            u32 left[4], right[4];
            load_blocks<false>(left, a.staged + lane() % 16 * PITCH + k + lane() / 16 * VECTOR);
            EACH(j, TILES / 2) {
                const int row = 16 * j + lane() / 16 * 8 + lane() % 8;
                load_blocks<false>(right, b.staged + row * PITCH + k + lane() / 8 % 2 * VECTOR);
                EACH(i, 2) multiply_tile(c[2 * j + i], left, right[2 * i], right[2 * i + 1]);
            }
        }
    } else {
#pragma unroll 1
        for (int k = 0; k < WIDTH; k += VECTOR) {
            const Vec<T, VECTOR> left[2] = {a.template read<VECTOR>(quad(), k), a.template read<VECTOR>(8 + quad(), k)};
            EACH(j, TILES) EACH(column, 2) {
                const auto right = b.template read<VECTOR>(8 * j + pair() + column, k);
                EACH(i, VECTOR) EACH(half, 2) c[j][2 * half + column] += left[half].get(i) * right.get(i);
            }
        }
    }
}

// Adds to row i of c the rows j of b, weighted by p[i][j]. It takes the block's chunk of their features.
template <int TILES, int DEEP, int WIDTH> INLINE void mix_rows(L (&c)[TILES][4], const L (&p)[DEEP][4], const Tile<WIDTH> &b) {
    const int corner = CHUNKS > 1 ? blockIdx.y * 8 * TILES : 0;
    if constexpr (TENSOR_CORES && is_half<T>) {
        EACH(k, DEEP / 2) {
            u32 left[4], right[4];
            EACH(i, 4) left[i] = pack_halves<T>(p[2 * k + i / 2][i % 2 * 2], p[2 * k + i / 2][i % 2 * 2 + 1]);
            EACH(j, TILES / 2) {
                load_blocks<true>(right, b.staged + (16 * k + lane() % 16) * PITCH + corner + 16 * j + lane() / 16 * 8);
                EACH(i, 2) multiply_tile(c[2 * j + i], left, right[2 * i], right[2 * i + 1]);
            }
        }
    } else if constexpr (TENSOR_CORES) {
        // The order of a sum's terms is free, so each thread gives the two columns of p that it holds.
        EACH(k, DEEP) {
            const u32 left[4] = {__float_as_uint(p[k][0]), __float_as_uint(p[k][2]), __float_as_uint(p[k][1]),
                                 __float_as_uint(p[k][3])};
            const u32 *right = (const u32 *)b.staged + (8 * k + pair()) * PITCH + corner + quad();
            EACH(j, TILES) multiply_tile(c[j], left, right[8 * j], right[8 * j + PITCH]);
        }
    } else {
        EACH(k, DEEP) {
#pragma unroll 1
            for (int holder = 0; holder < 4; holder++)
                EACH(column, 2) {
                    const L left[2] = {__shfl_sync(~0u, p[k][column], holder, 4), __shfl_sync(~0u, p[k][2 + column], holder, 4)};
                    EACH(j, TILES) {
                        const auto right = b.template read<2>(8 * k + 2 * holder + column, corner + 8 * j + pair());
                        EACH(e, 4) c[j][e] += left[e / 2] * right.get(e % 2);
                    }
                }
        }
    }
}

// ---- A block's walk ----

struct Item {
    int at[3]; // the last is the head of the queries
};

struct Walk {
    const i64 *args;
    const Problem &problem;
    const int own_count = OWNS_KEYS ? problem.keys : problem.queries;
    const int other_count = OWNS_KEYS ? problem.queries : problem.keys;
    const int own_first = blockIdx.x % u32(problem.own_blocks) * OWN;
    const int share = blockIdx.x / u32(problem.own_blocks), place = share % u32(problem.places);
    const int part = share / u32(problem.places), warp_first = own_first + threadIdx.x / 32 * 16;
    const int blocks = SINGLE ? 1 : (other_count + BLOCK - 1) / BLOCK;
    L kept_bias[KEEPS_BIAS ? 2 * LAST_GROUPS : 1][4];

    INLINE int own_token(int half) const { return warp_first + 8 * half + quad(); }

    INLINE Item item(int repeat) const {
        Item found;
        int rest = place;
        EACH(i, 3) {
            const int axis = 2 - i;
            found.at[axis] = VARYING >> axis & 1 ? peel(REPEATED >> axis & 1 ? repeat : rest, i32(problem.extents[axis])) : 0;
        }
        if (GROUPED && OWNS_KEYS)
            found.at[2] *= problem.sharing;
        return found;
    }
    template <class E> INLINE E *start(int view, const Item &item) const {
        const bool is_shared = GROUPED && (view == K || view == V || view == DK || view == DV);
        const int head = is_shared ? item.at[2] / int(problem.sharing) : item.at[2];
        const i64 *strides = problem.strides[view];
        return address<E>(args[view]) +
               (item.at[0] * offset(strides[0]) + item.at[1] * offset(strides[1]) + head * offset(strides[2]));
    }
    // Of all the queries, in row-major order.
    INLINE i64 query_number(const Item &item, int query) const {
        const i64 heads = problem.extents[2] * (OWNS_KEYS ? problem.sharing : 1);
        return ((item.at[0] * problem.extents[1] + item.at[1]) * heads + item.at[2]) * problem.queries + query;
    }

    // Shared memory has the notes, then two tiles for each stage of the stream, then the block's own tiles.
    INLINE Note *notes(int stage) const { return (Note *)shared_memory + stage * BLOCK; }
    INLINE T *staged(int row) const { return (T *)notes(OWNS_KEYS ? STAGES : 0) + row * PITCH; }
    template <int WIDTH> INLINE Tile<WIDTH> tile(int view, const Item &item, int first, int count, int staged_row) const {
        const offset step = problem.strides[view][3];
        return {staged(staged_row), start<T>(view, item) + first * step, step, count - first};
    }
    template <int WIDTH> INLINE Tile<WIDTH> streamed(int view, const Item &item, int first, int stage, int which) const {
        return tile<WIDTH>(view, item, first, other_count, (2 * stage + which) * BLOCK);
    }
    template <int WIDTH> INLINE Tile<WIDTH> own(int view, const Item &item, int stage, int which) const {
        return tile<WIDTH>(view, item, own_first, own_count, 2 * STAGES * BLOCK + (OWN_TILES * stage + which) * OWN);
    }

    // The bias of the own tokens with those from `first` on. Tokens beyond the ends repeat the last.
    template <bool IS_LAST, int TILES> INLINE void load_bias(L (&bias)[TILES][4], const Item &item, int first) const {
        const offset steps[2] = {offset(problem.strides[BIAS][3]), BIAS_IS_DENSE ? 1 : offset(problem.strides[BIAS][4])};
        EACH(half, 2) {
            const Bias *row = start<Bias>(BIAS, item) + min(own_token(half), own_count - 1) * steps[OWNS_KEYS];
            EACH(j, TILES) EACH(column, 2) {
                const int other = first + 8 * j + pair() + column;
                const int at = IS_LAST && j >= TILES - 2 ? min(other, other_count - 1) : other;
                bias[j][2 * half + column] = convert<L>(row[at * steps[!OWNS_KEYS]]);
            }
        }
    }

    // The scores, scaled, biased and masked.
    template <bool IS_LAST, int TILES>
    INLINE void score(L (&s)[TILES][4], const Tile<FEATURES> &own, const Tile<FEATURES> &others, const Item &item, int first) const {
        L bias[TILES][4] = {};
        if constexpr (KEEPS_BIAS)
            EACH(j, TILES) EACH(e, 4) bias[j][e] = kept_bias[j][e];
        else if constexpr (HAS_BIAS)
            load_bias<IS_LAST>(bias, item, first);
        dot_rows(s, own, others);
        EACH(j, TILES) EACH(e, 4) {
            const int other = first + 8 * j + pair() + e % 2;
            const bool is_later = OWNS_KEYS ? own_token(e / 2) > other : other > own_token(e / 2);
            const bool is_masked = (IS_LAST && j >= TILES - 2 && other >= other_count) || (CAUSAL && is_later);
            s[j][e] = is_masked ? MINUS_INFINITY : fma(s[j][e], L(problem.scale), bias[j][e]);
        }
    }

    // What dropout multiplies element e of tile j by.
    INLINE L survival(const Item &item, int first, int j, int e) const {
        if constexpr (!DROPS)
            return 1;
        const int other = first + 8 * j + pair() + e % 2, own = own_token(e / 2);
        const i64 position = query_number(item, OWNS_KEYS ? other : own) * problem.keys + (OWNS_KEYS ? own : other);
        return uniform<f32>(args[KEY], position) < f32(problem.dropout) ? 0 : L(1 / (1 - problem.dropout));
    }

    // Walks the block's items, and for each the other side's blocks. Each is fetched while the one before is used.
    // Warps that own no token only fetch.
    template <class Head> INLINE void run(Head &head) {
        const int first_block = SKIPS && OWNS_KEYS ? min(own_first / BLOCK, blocks - 1) : 0;
        const int end_block = SKIPS && !OWNS_KEYS ? min((own_first + OWN - 1) / BLOCK + 1, blocks) : blocks;
        const int members = GROUPED && OWNS_KEYS ? problem.sharing : 1;
        const bool works = warp_first < own_count;
        Item now = item(part), next = now;
        await_turn();
        head.fetch_own(now, 0);
        head.fetch(now, first_block * BLOCK, 0);
        if constexpr (KEEPS_BIAS)
            load_bias<true>(kept_bias, now, 0);
        int stage = 0, own_stage = 0;
#pragma unroll 1
        for (int repeat = part;; repeat += problem.parts, own_stage ^= 1, now = next) {
            const bool goes_on = LOOPS && repeat + problem.parts < problem.repeats;
            if (works)
                head.begin(now, repeat == part);
#pragma unroll 1
            for (int member = 0; member < members; member++) {
#pragma unroll 1
                for (int block = first_block; block < end_block; block++, stage ^= 1) {
                    commit_copies();
                    await_copies<0>();
                    __syncthreads();
                    now = next;
                    const bool wraps = block + 1 == end_block, ends = wraps && member + 1 == members;
                    if (ends && goes_on)
                        head.fetch_own(next = item(repeat + problem.parts), own_stage ^ 1);
                    else if (wraps && !ends)
                        next.at[2]++;
                    if (!ends || goes_on)
                        head.fetch(next, (wraps ? first_block : block + 1) * BLOCK, stage ^ 1);
                    if (works && (SINGLE || block + 1 == blocks))
                        head.template use<true, 2 * LAST_GROUPS>(now, block * BLOCK, own_stage, stage);
                    else if constexpr (!SINGLE)
                        if (works)
                            head.template use<false, BLOCK / 8>(now, block * BLOCK, own_stage, stage);
                }
            }
            if (works)
                head.end(now, own_stage);
            if (!goes_on)
                return;
        }
    }
};
