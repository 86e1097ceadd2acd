// A convolution as a matrix product on tensor cores, between a dense matrix and the patches of an image, which are
// gathered as they are needed. A patch has a column for each tap and channel.
//
//   forward          y (pixels, outputs) = patches of x (pixels, K) times w (outputs, K)
//   data gradient    dx (pixels, inputs) = patches of dy (pixels, K) times w (K, inputs)
//   weight gradient  dw (outputs, K) = dy (pixels, outputs) times patches of x (pixels, K), summed in parts
//
// gemm.c gives the geometry and the tiling. Tiles pass through a ring of STAGES buffers in shared memory.
constexpr bool SUMS_PIXELS = DIRECTION == WEIGHT_GRAD;
constexpr offset PATCH_WIDTH = TAPS * CHANNELS;
enum { CHUNK = 16 / sizeof(T), DEPTH = 2 * CHUNK }; // elements in 16 bytes, and along K in one instruction

// An element is at the sum of its row's and its column's offsets. It exists if the row has all of the column's bits.
struct Line {
    offset at;
    u32 bits;
};
constexpr u32 IN_RANGE = 1, NEVER = 2;

struct Patches {
    enum { LANES = PATCH_LANES, ARG = PATCH_ARG, REREAD = TAPS > 1 };
    static INLINE Line row(offset pixel, offset pixels) {
        // A row beyond the end is never stored. If it repeats the last, most gathers need no test, and compile sooner.
        constexpr bool REPEATS_LAST = LANES == 1 && !SUMS_PIXELS;
        Line line = {0, REPEATS_LAST || pixel < pixels ? IN_RANGE : 0};
        if (REPEATS_LAST)
            pixel = min(pixel, pixels - 1);
        int bit = 2;
        EACH(i, SPATIAL) {
            const int axis = SPATIAL - 1 - i;
            const offset first = peel(pixel, narrow_extent(axis)) * stride(axis) - padding(axis);
            line.at += first * step(axis);
            if (is_padded(axis))
                EACH(tap, size(axis))
                line.bits |= u32(wide(first + tap * dilation(axis)) < wide(wide_extent(axis))) << bit++;
        }
        line.at += pixel * BATCH_STEP;
        return line;
    }
    static INLINE Line column(offset k) {
        Line line = {0, k < PATCH_WIDTH ? IN_RANGE : NEVER};
        line.at = peel(k, CHANNELS) * CHANNEL_STEP;
        int bit = 2;
        EACH(i, SPATIAL) {
            const int axis = SPATIAL - 1 - i, tap = peel(k, size(axis));
            line.at += tap * dilation(axis) * step(axis);
            if (is_padded(axis))
                line.bits |= 1 << (bit + tap), bit += size(axis);
        }
        return line;
    }
    // How many of the LANES columns from `k` on are read. The others are zeros.
    static INLINE int read_lanes(offset k) {
        if constexpr (offset(READ_CHANNELS) == CHANNELS)
            return LANES;
        else
            return min(int(LANES), int(READ_CHANNELS) - int(k % CHANNELS));
    }
};

struct Dense {
    enum { LANES = DENSE_LANES, ARG = DENSE_ARG, REREAD = false };
    static INLINE Line row(offset i, offset rows) {
        const u32 bits = i < rows ? IN_RANGE : 0;
        if (DIRECTION != DATA_GRAD)
            return {i * DENSE_STEP, bits};
        const offset channel = peel(i, CHANNELS);
        return {channel * DENSE_STEP + i * DENSE_WIDTH, bits};
    }
    static INLINE Line column(offset i) { return {i, i < DENSE_WIDTH ? IN_RANGE : NEVER}; }
    static INLINE int read_lanes(offset) { return LANES; }
};

// ROWS by COLUMNS of a source in shared memory, with K along the columns unless DEEP_ROWS.
template <class Source, int ROWS, int COLUMNS, int PITCH, bool DEEP_ROWS> struct Tile {
    enum { LANES = Source::LANES, CHUNKS = COLUMNS / CHUNK, ELEMENTS = ROWS * PITCH };
    // Neighbouring threads share a row's chunks, unless they gather single elements: then each keeps to a row, and
    // its columns are known at compile time.
    static constexpr int ACROSS = LANES == 1 && ROWS >= THREADS ? 1 : CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2;
    static constexpr int DOWN = THREADS / ACROSS, OWN_ROWS = (ROWS + DOWN - 1) / DOWN;
    Line rows[OWN_ROWS];

    INLINE void aim(offset first, offset count) {
        EACH(r, OWN_ROWS) rows[r] = Source::row(first + offset(threadIdx.x / ACROSS) + r * DOWN, count);
    }

    INLINE void fetch(T *tile, const i64 *args, offset first_column) const {
        const T *source = address<T>(args[Source::ARG]);
        EACH(c, (CHUNKS + ACROSS - 1) / ACROSS) {
            const int chunk = c * ACROSS + threadIdx.x % ACROSS;
            Line columns[CHUNK / LANES];
            EACH(i, CHUNK / LANES) columns[i] = Source::column(first_column + chunk * CHUNK + i * LANES);
            EACH(r, OWN_ROWS) {
                const int row = threadIdx.x / ACROSS + r * DOWN;
                if ((CHUNKS % ACROSS && chunk >= CHUNKS) || (ROWS % DOWN && row >= ROWS))
                    continue;
                T *to = tile + row * PITCH + chunk * CHUNK;
                const T *line = source + rows[r].at;
                Vec<T, CHUNK> gathered;
                EACH(i, CHUNK / LANES) {
                    const bool present = !(columns[i].bits & ~rows[r].bits);
                    if constexpr (LANES == 1)
                        gathered.put(i, present ? line[columns[i].at] : T{});
                    else
                        copy_async<LANES * sizeof(T), Source::REREAD>(
                            to + i * LANES, line + columns[i].at, present,
                            Source::read_lanes(first_column + chunk * CHUNK + i * LANES) * int(sizeof(T)));
                }
                if (LANES == 1)
                    gathered.store(to);
            }
        }
    }

    // Blocks of 8 by DEPTH / 2, from (`outer`, `k`). They go down the outer axis first for A, and along K for B.
    template <bool IS_A> static INLINE void fragments(u32 (&r)[4], const T *tile, int outer, int k, bool both) {
        const int lane = threadIdx.x % 32;
        const auto block_outer = [&](int block) { return outer + (both ? 8 * (IS_A ? block % 2 : block / 2) : 0); };
        const auto block_k = [&](int block) { return k + CHUNK * (IS_A ? block / 2 : block % 2); };
        if constexpr (!DEEP_ROWS)
            load_blocks<false>(r, tile + (block_outer(lane / 8) + lane % 8) * PITCH + block_k(lane / 8));
        else if constexpr (is_half<T>)
            load_blocks<true>(r, tile + (block_k(lane / 8) + lane % 8) * PITCH + block_outer(lane / 8));
        else
            EACH(i, 4) r[i] = ((const u32 *)tile)[(block_k(i) + lane % 4) * PITCH + block_outer(i) + lane / 4];
        if constexpr (!is_half<T> && !IN_PARTS)
            EACH(i, 4) r[i] = round_to_tf32(r[i]);
    }
};

typedef Either<SUMS_PIXELS, Tile<Dense, BLOCK_K, BLOCK_M, A_PITCH, true>,
               Tile<Patches, BLOCK_M, BLOCK_K, A_PITCH, false>>::Type A;
typedef Either<DIRECTION == FORWARD, Tile<Dense, BLOCK_N, BLOCK_K, B_PITCH, false>,
               Tile<Either<SUMS_PIXELS, Patches, Dense>::Type, BLOCK_K, BLOCK_N, B_PITCH, true>>::Type B;
enum { TILES_M = BLOCK_M / WARPS_M / 16, TILES_N = BLOCK_N / WARPS_N / 8 };

struct Warp {
    const int number = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int m = number % WARPS_M * TILES_M * 16, n = number / WARPS_M % WARPS_N * TILES_N * 8;
    const int part = WARPS_K > 1 ? number / (WARPS_M * WARPS_N) : 0;
    f32 sums[TILES_M][TILES_N][4];

    INLINE void clear() { EACH(i, TILES_M) EACH(j, TILES_N) EACH(e, 4) sums[i][j][e] = 0; }

    INLINE void multiply(const T *a_tile, const T *b_tile) {
        EACH(step, BLOCK_K / DEPTH / WARPS_K) {
            const int k = (step * WARPS_K + part) * DEPTH;
            u32 a[TILES_M][4], b[(TILES_N + 1) / 2][4];
            EACH(i, TILES_M) A::fragments<true>(a[i], a_tile, m + 16 * i, k, true);
            EACH(j, (TILES_N + 1) / 2) B::fragments<false>(b[j], b_tile, n + 16 * j, k, 2 * j + 1 < TILES_N);
            EACH(j, TILES_N) EACH(i, TILES_M) {
                if constexpr (IN_PARTS)
                    multiply_add_in_parts(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
                else
                    multiply_add<T>(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
            }
        }
    }

    // Calls visit(row, column, pair) for each two neighbouring sums.
    template <class Visit> INLINE void each_pair(Visit visit) const {
        EACH(i, TILES_M) EACH(j, TILES_N) EACH(half, 2) {
            const f32 pair[2] = {sums[i][j][2 * half], sums[i][j][2 * half + 1]};
            visit(m + 16 * i + 8 * half + lane / 4, n + 8 * j + lane % 4 * 2, pair);
        }
    }
};

// Calls fetch(stage) `count` times, as far ahead of the matching use(stage) as the ring allows.
template <class Fetch, class Use> INLINE void pipeline(int count, Fetch fetch, Use use) {
    int fetch_stage = 0, use_stage = 0;
#pragma unroll 1
    for (int i = 1 - STAGES; i < count; i++) {
        if (i >= 0) {
            await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
            __syncthreads();
        }
        if (i + STAGES - 1 < count)
            fetch(fetch_stage);
        commit_copies();
        fetch_stage = fetch_stage + 1 == STAGES ? 0 : fetch_stage + 1;
        if (STAGES == 1) {
            await_copies<0>();
            __syncthreads();
        }
        if (i >= 0) {
            use(use_stage);
            use_stage = use_stage + 1 == STAGES ? 0 : use_stage + 1;
        }
    }
}

#if !SPLITS_SUM
// A block keeps its outputs, and takes every gridDim.x-th tile of pixels. With KEEPS_B, weights are fetched once.
enum { STEPS = (PATCH_WIDTH + BLOCK_K - 1) / BLOCK_K, LANES = Epilogue::LANES, COLUMNS = BLOCK_N / LANES };
enum { ROWS = THREADS / COLUMNS, PASSES = (BLOCK_M + ROWS - 1) / ROWS, BATCH = PASSES < 4 ? PASSES : 4 };

KERNEL(RESIDENT) {
    T *a_ring = (T *)shared_memory, *b_ring = a_ring + STAGES * A::ELEMENTS;
    T *result = b_ring + (KEEPS_B ? STEPS : STAGES) * B::ELEMENTS;
    const offset pixels = words.at[SIZES], first_output = blockIdx.y * BLOCK_N, jump = gridDim.x * BLOCK_M;
    const int column = threadIdx.x % COLUMNS, row = threadIdx.x / COLUMNS;
    const bool stores = row < ROWS && first_output + column * LANES < OUTPUTS;
    offset fetch_pixel = blockIdx.x * BLOCK_M, use_pixel = fetch_pixel;
    int fetch_step = 0, use_step = 0;
    A a;
    B b;
    Warp warp;
    Epilogue epilogue{words.at, nullptr, words.at};
    epilogue.locate(blockIdx.y * COLUMNS + column);
    if (DIRECTION == FORWARD)
        b.aim(first_output, OUTPUTS);
    warp.clear();
    await_turn();
    if (stores)
        epilogue.start();

    const auto fetch = [&](int stage) {
        if (fetch_step == 0)
            a.aim(fetch_pixel, pixels);
        const offset k = STEPS == 1 ? 0 : fetch_step * BLOCK_K;
        if (!KEEPS_B || fetch_pixel < jump) {
            if (DIRECTION == DATA_GRAD)
                b.aim(k, PATCH_WIDTH);
            b.fetch(b_ring + (KEEPS_B ? fetch_step : stage) * B::ELEMENTS, words.at, DIRECTION == FORWARD ? k : first_output);
        }
        a.fetch(a_ring + stage * A::ELEMENTS, words.at, k);
        if (STEPS == 1 || ++fetch_step == STEPS)
            fetch_step = 0, fetch_pixel += jump;
    };
    const auto use = [&](int stage) {
        warp.multiply(a_ring + stage * A::ELEMENTS, b_ring + (KEEPS_B ? use_step : stage) * B::ELEMENTS);
        if (STEPS > 1 && ++use_step < STEPS)
            return;
        warp.each_pair([&](int m, int n, const f32(&pair)[2]) {
            Vec<T, 2> rounded;
            rounded.set(pair);
            rounded.store(result + m * RESULT_PITCH + n);
        });
        warp.clear();
        __syncthreads();
        const int height = stores ? min(offset(BLOCK_M), pixels - use_pixel) : 0;
#pragma unroll 1
        for (int m = row; m < height; m += BATCH * ROWS) {
            epilogue.centre();
            Epilogue::Loaded out[BATCH];
            EACH(i, BATCH) if (i == 0 || m + i * ROWS < height) {
                epilogue.load(out[i], use_pixel + m + i * ROWS);
                out[i].x0.load(result + (m + i * ROWS) * RESULT_PITCH + column * LANES);
            }
            EACH(i, BATCH) if (i == 0 || m + i * ROWS < height) epilogue.apply(out[i]);
        }
        use_step = 0, use_pixel += jump;
    };
    pipeline((pixels - use_pixel + jump - 1) / jump * STEPS, fetch, use);
    epilogue.finish(Fold{ROWS, COLUMNS, row, column, blockIdx.y, blockIdx.x, gridDim.x, words.at}, OUTPUTS / LANES,
                    pixels);
}
#else
// A block keeps its tile of the weights, and takes every gridDim.x-th run of pixels. Each part of K stores its sums.
KERNEL(RESIDENT) {
    T *a_ring = (T *)shared_memory, *b_ring = a_ring + STAGES * A::ELEMENTS;
    const offset pixels = words.at[SIZES], jump = gridDim.x * BLOCK_K;
    const offset first_m = blockIdx.z * BLOCK_M, first_n = PATCH_WIDTH <= BLOCK_N ? 0 : blockIdx.y * BLOCK_N;
    offset pixel = blockIdx.x * BLOCK_K;
    A a;
    B b;
    Warp warp;
    warp.clear();
    await_turn();
    const auto fetch = [&](int stage) {
        a.aim(pixel, pixels);
        b.aim(pixel, pixels);
        a.fetch(a_ring + stage * A::ELEMENTS, words.at, first_m);
        b.fetch(b_ring + stage * B::ELEMENTS, words.at, first_n);
        pixel += jump;
    };
    pipeline((pixels - pixel + jump - 1) / jump, fetch,
             [&](int stage) { warp.multiply(a_ring + stage * A::ELEMENTS, b_ring + stage * B::ELEMENTS); });
    Part *part = address<Part>(words.at[2]) + wide(blockIdx.x * WARPS_K + warp.part) * DENSE_WIDTH * PATCH_WIDTH;
    warp.each_pair([&](int m, int n, const f32(&pair)[2]) {
        if (first_m + m >= DENSE_WIDTH || first_n + n >= PATCH_WIDTH)
            return;
        Vec<Part, 2> rounded;
        rounded.set(pair);
        Part *to = part + (first_m + m) * PATCH_WIDTH + first_n + n;
        if (PATCH_WIDTH % 2)
            rounded.scatter(to, 1, PATCH_WIDTH - first_n - n);
        else
            rounded.store(to);
    });
}
#endif
