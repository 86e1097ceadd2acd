// A convolution as a matrix product on tensor cores, between a dense matrix and the patches of an image, which are
// gathered as they are needed. A patch has a column for each tap and channel.
//
//   forward          y (pixels, outputs) = patches of x (pixels, K) times w (outputs, K)
//   data gradient    dx (pixels, inputs) = patches of dy (pixels, K) times w (K, inputs)
//   weight gradient  dw (outputs, K) = dy (pixels, outputs) times patches of x (pixels, K), summed in parts
//
// gemm.c gives the geometry and the tiling. The tiles of gemm_tiles.cuh pass through a ring of STAGES buffers in shared
// memory.
template <int ROWS, int COLUMNS, int PITCH>
using PatchTile = typename Either<(STRIP > 0), Strips<ROWS, PITCH>, Tile<Patches, ROWS, COLUMNS, PITCH>>::Type;
constexpr bool DEEP_A = SUMS_PIXELS, DEEP_B = SUMS_PIXELS || (DIRECTION == DATA_GRAD && !STRIP); // K runs down the rows
#if HAS_PROLOGUE
typedef Computed<Prologue> A;
#else
typedef Either<SUMS_PIXELS, Tile<Dense, BLOCK_K, BLOCK_M, A_PITCH>, PatchTile<BLOCK_M, BLOCK_K, A_PITCH>>::Type A;
#endif
typedef Either<SUMS_PIXELS, PatchTile<BLOCK_K, BLOCK_N, B_PITCH>,
               Tile<Dense, DEEP_B ? BLOCK_K : BLOCK_N, DEEP_B ? BLOCK_N : BLOCK_K, B_PITCH>>::Type B;

// Blocks of 8 by DEPTH / 2, from (`outer`, `k`). They go down the outer axis first for A, and along K for B.
template <bool IS_A> INLINE void fragments(u32 (&r)[4], const T *tile, offset first, int outer, int k, bool both) {
    typedef typename Either<IS_A, A, B>::Type Factor;
    const int lane = threadIdx.x % 32;
    const auto block_outer = [&](int block) { return outer + (both ? 8 * (IS_A ? block % 2 : block / 2) : 0); };
    const auto block_k = [&](int block) { return k + CHUNK * (IS_A ? block / 2 : block % 2); };
    if constexpr (!(IS_A ? DEEP_A : DEEP_B))
        load_blocks<false>(r, Factor::at(tile, first, block_outer(lane / 8) + lane % 8, block_k(lane / 8)));
    else if constexpr (is_half<T>)
        load_blocks<true>(r, Factor::at(tile, first, block_k(lane / 8) + lane % 8, block_outer(lane / 8)));
    else
        EACH(i, 4) r[i] = *(const u32 *)Factor::at(tile, first, block_k(i) + lane % 4, block_outer(i) + lane / 4);
    if constexpr (!is_half<T> && !IN_PARTS)
        EACH(i, 4) r[i] = round_to_tf32(r[i]);
}

constexpr bool IS_ONE_BLOCK = (STRIP ? STRIPS_WIDTH : PATCH_WIDTH) <= BLOCK_N; // across a weight gradient's columns
enum { TILES_M = BLOCK_M / WARPS_M / 16, TILES_N = BLOCK_N / WARPS_N / 8 };

struct Warp {
    const int number = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int m = number % WARPS_M * TILES_M * 16, n = number / WARPS_M % WARPS_N * TILES_N * 8;
    const int part = WARPS_K > 1 ? number / (WARPS_M * WARPS_N) : 0;
    f32 sums[TILES_M][TILES_N][4];

    INLINE void clear() { EACH(i, TILES_M) EACH(j, TILES_N) EACH(e, 4) sums[i][j][e] = 0; }

    // The patches are those of the pixels from `first` on.
    INLINE void multiply(const T *a_tile, const T *b_tile, offset first) {
        const int b_column = n + (SUMS_PIXELS && STRIP && !IS_ONE_BLOCK ? blockIdx.y * BLOCK_N : 0); // strips have all
        EACH(step, BLOCK_K / DEPTH / WARPS_K) {
            const int k = (step * WARPS_K + part) * DEPTH;
            u32 a[TILES_M][4], b[(TILES_N + 1) / 2][4];
            EACH(i, TILES_M) fragments<true>(a[i], a_tile, first, m + 16 * i, k, true);
            EACH(j, (TILES_N + 1) / 2) fragments<false>(b[j], b_tile, first, b_column + 16 * j, k, 2 * j + 1 < TILES_N);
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

// Calls fetch(stage) and settle(stage) `count` times, as far ahead of the matching use(stage) as the ring allows.
template <class Fetch, class Settle, class Use> INLINE void pipeline(int count, Fetch fetch, Settle settle, Use use) {
    int fetch_stage = 0, use_stage = 0;
#pragma unroll 1
    for (int i = 1 - STAGES; i < count; i++) {
        if (i >= 0) {
            await_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
            __syncthreads();
        }
        const bool fetches = STAGES == 1 || i + STAGES - 1 < count;
        if (fetches)
            fetch(fetch_stage);
        commit_copies();
        if (STAGES == 1) {
            settle(0);
            await_copies<0>();
            __syncthreads();
        }
        if (i >= 0) {
            use(use_stage);
            use_stage = use_stage + 1 == STAGES ? 0 : use_stage + 1;
        }
        if (STAGES > 1 && fetches)
            settle(fetch_stage);
        fetch_stage = fetch_stage + 1 == STAGES ? 0 : fetch_stage + 1;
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
    await_turn();
    if (stores)
        epilogue.start();
#if POOL > 1
    Link link{words.at, nullptr, words.at};
    link.locate(blockIdx.y * COLUMNS + column);
    if (stores)
        link.start();
#endif
    if constexpr (STRIP > 0)
        gather_weights_by_strips(b_ring, words.at, first_output);
    warp.clear();

    const auto fetch = [&](int stage) {
        if (fetch_step == 0)
            a.aim(fetch_pixel, pixels);
        const offset k = STEPS == 1 ? 0 : fetch_step * BLOCK_K;
        if (!STRIP && (!KEEPS_B || fetch_pixel < jump)) {
            if (DIRECTION == DATA_GRAD)
                b.aim(k, PATCH_WIDTH);
            b.fetch(b_ring + (KEEPS_B ? fetch_step : stage) * B::ELEMENTS, words.at, DIRECTION == FORWARD ? k : first_output);
        }
        a.fetch(a_ring + stage * A::ELEMENTS, words.at, k);
        if (STEPS == 1 || ++fetch_step == STEPS)
            fetch_step = 0, fetch_pixel += jump;
    };
    const auto use = [&](int stage) {
        if (STEPS == 1) // so that the sums take no registers while the next tile is gathered
            warp.clear();
        warp.multiply(a_ring + stage * A::ELEMENTS, b_ring + (KEEPS_B ? use_step : stage) * B::ELEMENTS, use_pixel);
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
#if POOL > 1
#pragma unroll 1
        for (int m = row; m * POOL < height; m += ROWS) {
            const offset pooled = use_pixel / POOL + m;
            epilogue.centre();
            Epilogue::Loaded out;
            epilogue.load(out, pooled);
            Maxima<T, LANES> maxima;
            EACH(tap, POOL) {
                Link::Loaded in;
                in.x0.load(result + (m * POOL + tap) * RESULT_PITCH + column * LANES);
                maxima.add(link.apply(in), tap);
            }
            out.x0.set(maxima.values);
            epilogue.apply(out);
            if (TAPS_ARG)
                maxima.store_taps(address<u8>(words.at[TAPS_ARG]) + pooled * OUTPUTS + first_output + column * LANES);
        }
#else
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
#endif
        use_step = 0, use_pixel += jump;
    };
    pipeline((pixels - use_pixel + jump - 1) / jump * STEPS, fetch,
             [&](int stage) { a.settle(a_ring + stage * A::ELEMENTS); }, use);
    epilogue.finish(Fold{ROWS, COLUMNS, row, column, blockIdx.y, blockIdx.x, gridDim.x, words.at}, OUTPUTS / LANES,
                    pixels / POOL);
}
#else
// A block keeps its tile of the weights, and takes every gridDim.x-th run of pixels. Each part of K stores its sums.
KERNEL(RESIDENT) {
    T *a_ring = (T *)shared_memory, *b_ring = a_ring + STAGES * A::ELEMENTS;
    const offset pixels = words.at[SIZES], jump = gridDim.x * BLOCK_K;
    const offset first_m = blockIdx.z * BLOCK_M, first_n = IS_ONE_BLOCK ? 0 : blockIdx.y * BLOCK_N;
    offset pixel = blockIdx.x * BLOCK_K, use_pixel = pixel;
    A a;
    B b;
    Warp warp;
    warp.clear();
    await_turn();
#if HAS_PROLOGUE
    a.start(words.at);
#endif
    const auto fetch = [&](int stage) {
        a.aim(pixel, pixels);
        b.aim(pixel, pixels);
        a.fetch(a_ring + stage * A::ELEMENTS, words.at, first_m);
        b.fetch(b_ring + stage * B::ELEMENTS, words.at, first_n);
        pixel += jump;
    };
    const auto settle = [&](int stage) {
        b.settle(b_ring + stage * B::ELEMENTS);
        a.settle(a_ring + stage * A::ELEMENTS);
    };
    const auto use = [&](int stage) {
        warp.multiply(a_ring + stage * A::ELEMENTS, b_ring + stage * B::ELEMENTS, use_pixel);
        use_pixel += jump;
    };
    pipeline((pixels - pixel + jump - 1) / jump, fetch, settle, use);
    Part *part = address<Part>(words.at[2]) + wide(blockIdx.x * WARPS_K + warp.part) * DENSE_WIDTH * PATCH_WIDTH;
    warp.each_pair([&](int m, int n, const f32(&pair)[2]) {
        const int left = column_in_patch(first_n + n), right = column_in_patch(first_n + n + 1);
        if (first_m + m >= DENSE_WIDTH || left < 0)
            return;
        Vec<Part, 2> rounded;
        rounded.set(pair);
        Part *to = part + (first_m + m) * PATCH_WIDTH + left;
        if (STRIP || PATCH_WIDTH % 2)
            rounded.scatter(to, right - left, right < 0 ? 1 : 2);
        else
            rounded.store(to);
    });
}
#endif
