// A convolution, or a data gradient of stride 1, on the warpgroup tensor cores of compute capability 9.0.
//
// The whole batch, with its padding, is one line of positions, on which a tap is a constant shift. A block therefore
// fetches a tile of positions and its halo once, and multiplies the weights of each tap with a shifted view of it.
// Positions that are no output pixel are computed and dropped. The product is (outputs, K) times (K, positions).
//
// That holds along the last SHARED_AXES axes. The others have no halo and may have a stride, and each of their taps
// fetches a slab of its own. A slab is BLOCK_K channels deep, and a step is one of its SHARING taps.
//
// halo.c gives the frame of positions and the tiling.
enum { BLOCK_M = 64 * GROUPS_M, BLOCK_N = GROUP_N * GROUPS_N, AHEAD = STAGES - 2 };
enum { CHANNEL_BLOCKS = (CHANNELS + BLOCK_K - 1) / BLOCK_K, STEPS = CHANNEL_BLOCKS * TAPS };
enum { LANES = 8, COLUMNS = BLOCK_M / LANES, ROWS = THREADS / COLUMNS, RESULT_PITCH = BLOCK_M + LANES };

INLINE offset shift_of(int tap) {
    offset shift = 0, step = 1;
    EACH(i, SHARED_AXES) {
        const int axis = SPATIAL - 1 - i;
        shift += peel(tap, size(axis)) * dilation(axis) * step;
        step *= frame(axis);
    }
    return shift;
}

// The pixel of the image (or else of the output) at a position, or -1.
template <bool IS_IMAGE> INLINE offset pixel_at(offset position, offset batch, int outer_tap = 0) {
    offset pixel = 0, step = 1;
    bool inside = true;
    EACH(i, SPATIAL) {
        const int axis = SPATIAL - 1 - i;
        const offset extent = IS_IMAGE ? wide_extent(axis) : narrow_extent(axis);
        offset at = peel(position, frame(axis));
        if (IS_IMAGE)
            at = at * stride(axis) + (i < SHARED_AXES ? 0 : peel(outer_tap, size(axis)) * dilation(axis)) - padding(axis);
        inside &= at >= 0 && at < extent;
        pixel += at * step;
        step *= extent;
    }
    return inside && position < batch ? pixel + position * step : -1;
}

// Rows of CHUNKS times 16 bytes in shared memory, swizzled as the tensor cores expect.
template <int CHUNKS> struct Panel {
    static INLINE u32 place(u32 row, u32 chunk) {
        const u32 plain = (row * CHUNKS + chunk) * 16;
        return plain ^ (plain >> 3 & (CHUNKS - 1) * 16);
    }
    static INLINE wide descriptor(u32 panel, u32 row, u32 chunk) {
        constexpr wide MODE = CHUNKS == 8 ? 1 : CHUNKS == 4 ? 2 : 3;
        return (MODE << 62 | wide(8 * CHUNKS) << 32) | (1 << 16 | (panel / 16 + row * CHUNKS + chunk));
    }
};

struct Slabs {
    enum { CHUNKS = BLOCK_K / LANES, HEIGHT = BLOCK_N + HALO, PIECES = (HEIGHT + THREADS - 1) / THREADS };
    typedef Panel<CHUNKS> Layout;
    const T *image;
    offset batch, first;

    static INLINE u8 *memory(int slab) { return shared_memory + STAGES * WEIGHT_BYTES + slab % SLAB_STAGES * SLAB_BYTES; }

    // Each lane finds one row's pixel, and the warp then copies whole rows.
    INLINE void fetch(int slab, int piece) const {
        const int lane = threadIdx.x % 32, top = piece * THREADS + threadIdx.x - lane, chunk = lane % CHUNKS;
        if (top >= HEIGHT)
            return;
        const offset pixel = pixel_at<true>(first + top + lane, batch, u32(slab) / CHANNEL_BLOCKS);
        const int channel = u32(slab) % CHANNEL_BLOCKS * BLOCK_K + chunk * LANES;
        EACH(i, CHUNKS) {
            const int row = i * (32 / CHUNKS) + lane / CHUNKS;
            const offset source = __shfl_sync(~0u, pixel, row);
            if (top + row < HEIGHT)
                copy_async<16, false>(memory(slab) + Layout::place(top + row, chunk), image + (source * CHANNELS + channel),
                                      source >= 0 && (CHANNELS % BLOCK_K == 0 || channel < CHANNELS));
        }
    }

    // A slab must be under way by its first step, and is spread over the EARLY steps before that.
    INLINE void fetch_for(u32 step) const {
        const int slab = (step + SHARING - 1) / SHARING, early = slab * SHARING - step;
        if (slab * SHARING >= STEPS || early > EARLY)
            return;
        const int end = PIECES - early;
#pragma unroll 1
        for (int piece = step == 0 || early == EARLY ? 0 : end - 1; piece < end; piece++)
            fetch(slab, piece);
    }
};

// A panel for each 64 outputs. For a data gradient its rows run along K, and the tensor cores transpose it.
struct Weights {
    enum { CHUNKS = (BACKWARDS ? 64 : BLOCK_K) / LANES, HEIGHT = BACKWARDS ? BLOCK_K : 64 };
    enum { DOWN = THREADS / CHUNKS, WIDTH = BACKWARDS ? OUTPUTS : CHANNELS };
    typedef Panel<CHUNKS> Layout;
    const T *weights;

    static INLINE u8 *memory(u32 step, int panel) {
        return shared_memory + step % STAGES * WEIGHT_BYTES + panel * (WEIGHT_BYTES / GROUPS_M);
    }

    INLINE void fetch(u32 step) const {
        const int slab = step / SHARING, tap = u32(slab) / CHANNEL_BLOCKS * SHARING + step % SHARING;
        const int chunk = threadIdx.x % CHUNKS, first_channel = u32(slab) % CHANNEL_BLOCKS * BLOCK_K;
        EACH(panel, GROUPS_M) EACH(i, (HEIGHT + DOWN - 1) / DOWN) {
            const int row = i * DOWN + threadIdx.x / CHUNKS;
            const int output = blockIdx.y * BLOCK_M + panel * 64 + (BACKWARDS ? chunk * LANES : row);
            const int channel = first_channel + (BACKWARDS ? row : chunk * LANES);
            const offset at = BACKWARDS ? (offset(channel) * TAPS + TAPS - 1 - tap) * OUTPUTS + output
                                        : (offset(output) * TAPS + tap) * CHANNELS + channel;
            if (HEIGHT % DOWN == 0 || row < HEIGHT)
                copy_async<16, false>(memory(step, panel) + Layout::place(row, chunk), weights + at,
                                      (OUTPUTS % BLOCK_M == 0 || output < OUTPUTS) &&
                                          (CHANNELS % BLOCK_K == 0 || channel < CHANNELS));
        }
    }
};

struct Warpgroup {
    const int number = __shfl_sync(~0u, threadIdx.x / 128, 0), m = number % GROUPS_M, n = number / GROUPS_M * GROUP_N;
    f32 sums[GROUP_N / 2];

    template <int unfinished> INLINE void await() {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(unfinished) : "memory");
        if (!unfinished)
            EACH(i, GROUP_N / 2) asm volatile("" : "+f"(sums[i])::"memory");
    }

    INLINE void multiply(u32 step) {
        const u32 weights = shared_address(Weights::memory(step, GROUPS_M > 1 ? m : 0));
        const u32 slab = shared_address(Slabs::memory(step / SHARING));
        const u32 row = (GROUPS_N > 1 ? n : 0) + shift_of(step % SHARING);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        EACH(k, BLOCK_K / 16)
        multiply_add_group(sums, Weights::Layout::descriptor(weights, BACKWARDS ? 16 * k : 0, BACKWARDS ? 0 : 2 * k),
                           Slabs::Layout::descriptor(slab, row, 2 * k), step || k);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    // Transposed, to (positions, outputs).
    INLINE void store(T *result) const {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        T *corner = result + (n + lane / 16 * 8 + lane % 8) * RESULT_PITCH + 64 * m + 16 * warp + lane / 8 % 2 * 8;
        store_sums<true>(corner, 16 * RESULT_PITCH, sums);
    }
};

KERNEL(RESIDENT) {
    enum { PASSES = BLOCK_N / ROWS, BATCH = (PASSES + TRIPS - 1) / TRIPS };
    constexpr bool IS_CROWDED = RESIDENT * THREADS > 256; // too few registers to keep the epilogue's constants
    const offset batch = words.at[SIZES], positions = words.at[SIZES + 1];
    const int column = threadIdx.x % COLUMNS, row = threadIdx.x / COLUMNS;
    const bool stores = OUTPUTS % BLOCK_M == 0 || blockIdx.y * BLOCK_M + column * LANES < OUTPUTS;
    Slabs slabs = {address<T>(words.at[0]), batch, offset(blockIdx.x) * BLOCK_N};
    const Weights weights = {address<T>(words.at[1])};
    Epilogue epilogue{words.at, nullptr, words.at};
    epilogue.locate(blockIdx.y * COLUMNS + column);
    await_turn();

#pragma unroll 1
    for (; slabs.first < positions; slabs.first += gridDim.x * BLOCK_N) {
        Warpgroup group;
        // One loop also fills the ring, since a second copy of the fetching would slow the compiler.
#pragma unroll 1
        for (int step = -AHEAD; step < STEPS; step++) {
            if (step >= 0) {
                await_copies<AHEAD - 1>();
                asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                __syncthreads(); // this step has arrived, and the last but one is finished
                group.multiply(step);
            }
            if (step + AHEAD < STEPS) {
                weights.fetch(step + AHEAD);
                slabs.fetch_for(step + AHEAD);
            }
            commit_copies();
            if (!IS_CROWDED && stores && step == -1)
                epilogue.start();
            group.await<1>();
        }
        group.await<0>();
        __syncthreads();
        T *result = (T *)shared_memory;
        group.store(result);
        if (IS_CROWDED && stores)
            epilogue.start();
        __syncthreads();
#pragma unroll 1
        for (int n = row; n < BLOCK_N && stores; n += BATCH * ROWS) {
            epilogue.centre();
            Epilogue::Loaded out[BATCH];
            offset pixels[BATCH];
            EACH(i, BATCH) {
                const bool is_in_tile = PASSES % BATCH == 0 || n + i * ROWS < BLOCK_N;
                if ((pixels[i] = is_in_tile ? pixel_at<false>(slabs.first + n + i * ROWS, batch) : -1) >= 0)
                    epilogue.load(out[i], pixels[i]);
            }
            EACH(i, BATCH) if (pixels[i] >= 0) {
                out[i].x0.load(result + (n + i * ROWS) * RESULT_PITCH + column * LANES);
                epilogue.apply(out[i]);
            }
        }
        __syncthreads();
    }
    epilogue.finish(Fold{ROWS, COLUMNS, row, column, blockIdx.y, blockIdx.x, gridDim.x, words.at}, OUTPUTS / LANES,
                    words.at[SIZES + 2]);
}
