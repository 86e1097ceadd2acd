// y (rows, OUTPUTS) = x (rows, TAPS * CHANNELS) times the weights, on compute capability 9.0. If WINDOWED, a row of x
// is a window of an image, which the copy engine gathers. A data gradient with a stride has several PHASES: each row
// then gives that many pixels, and each of those has a run of the taps to itself.
//
// A block keeps BLOCK_N outputs, and takes every gridDim.x-th tile of rows. Its last warp has the copy engine fill a
// ring of STAGES buffers. The others are TEAMS teams of TEAM_SIZE warpgroups, which take tiles in turn, so that one
// team's epilogue runs while another multiplies. With KEEPS_WEIGHTS, those are fetched once and stay.
//
// linear.c gives the tiling, and describes x and the weights to the copy engine.
enum { GROUPS = TEAMS * TEAM_SIZE, BLOCK_M = 64 * TEAM_SIZE, BLOCK_K = 64 };
enum { TAP_STEPS = (CHANNELS + BLOCK_K - 1) / BLOCK_K, STEPS = TAPS * TAP_STEPS, PHASES = phases(0) * phases(1) };
enum { PANELS = (BLOCK_N + 63) / 64, PANEL_BYTES = 64 * 128, X_BYTES = TEAM_SIZE * PANEL_BYTES };
enum { WEIGHT_BYTES = DEEP_WEIGHTS ? PANELS * PANEL_BYTES : BLOCK_N * 128, WEIGHT_STAGES = KEEPS_WEIGHTS ? STEPS : STAGES };
enum { LANES = 8, COLUMNS = BLOCK_N / LANES, ROWS = 128 / COLUMNS, RESULT_PITCH = BLOCK_N + LANES };

// A barrier in shared memory. It opens when its count of arrivals, and any bytes that it expects, have come.
struct Barrier {
    wide state;
    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    // Waits until it has opened `times` times. It must have opened at least `times` - 1 times already.
    INLINE void await(u32 times) {
        asm volatile("{ .reg .pred open; WAIT: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; @!open bra WAIT; }"
                     ::"r"(shared_address(this)), "r"((times + 1) % 2) : "memory");
    }
};

struct Shared {
    u8 x[STAGES][X_BYTES], weights[WEIGHT_STAGES][WEIGHT_BYTES];
    T results[GROUPS][64 * RESULT_PITCH];
    Barrier filled[STAGES], emptied[STAGES], turn[TEAMS];
};

INLINE void copy_box(void *to, const Boxes &boxes, int column, int row, Barrier &done) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(&boxes), "r"(column), "r"(row), "r"(shared_address(&done)) : "memory");
}

// Where a row's window is in the grid of windows.
struct Spot {
    i32 h, w, image;
};
INLINE Spot spot_of(i32 row) {
    const i32 w = peel(row, i32(grid(1))), h = peel(row, i32(grid(0)));
    return {h, w, row};
}

// The pixel that a row gives in a phase, or -1.
INLINE offset pixel_of(offset row, int phase) {
    if constexpr (PHASES == 1)
        return row;
    const Spot spot = spot_of(row);
    const int h = spot.h * phases(0) + phase / phases(1), w = spot.w * phases(1) + phase % phases(1);
    return h < extent(0) && w < extent(1) ? (offset(spot.image) * extent(0) + h) * extent(1) + w : -1;
}

INLINE void copy_windows(void *to, const Boxes &boxes, int channel, const Spot &spot, int tap, Barrier &done) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                 ::"r"(shared_address(to)), "l"(&boxes), "r"(channel), "r"(i32(first_corner(1) + spot.w * stride(1))),
                 "r"(i32(first_corner(0) + spot.h * stride(0))), "r"(spot.image), "r"(shared_address(&done)),
                 "h"(u16(tap_right(tap))), "h"(u16(tap_down(tap))) : "memory");
}

INLINE void fill_ring(Shared &shared, const Boxes &x, const Boxes &weights, int tiles) {
    const int output = blockIdx.y * BLOCK_N;
    u32 stage = 0, lap = 0;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const bool with_weights = !KEEPS_WEIGHTS || tile == blockIdx.x;
        const Spot spot = spot_of(tile * BLOCK_M);
#pragma unroll 1
        for (int step = 0; step < STEPS; step++) {
            const int tap = u32(step) / TAP_STEPS, channel = u32(step) % TAP_STEPS * BLOCK_K, slice = tap_slice(tap);
            Barrier &filled = shared.filled[stage];
            u8 *to = shared.weights[KEEPS_WEIGHTS ? step : stage];
            shared.emptied[stage].await(lap);
            filled.arrive_expecting(X_BYTES + with_weights * WEIGHT_BYTES);
            if constexpr (WINDOWED)
                copy_windows(shared.x[stage], x, channel, spot, tap, filled);
            else
                copy_box(shared.x[stage], x, channel, tile * BLOCK_M, filled);
            if (with_weights && DEEP_WEIGHTS)
                EACH(i, PANELS) copy_box(to + i * PANEL_BYTES, weights, slice * OUTPUTS + output + 64 * i, channel, filled);
            else if (with_weights)
                copy_box(to, weights, slice * CHANNELS + channel, output, filled);
            if (++stage == STAGES)
                stage = 0, lap++;
        }
    }
}

// Rows of 128 swizzled bytes, as the tensor cores are told of them. Deep weights continue in the next panel.
INLINE wide descriptor(u32 address, bool deep) {
    return (1ULL << 62 | wide(1024 / 16) << 32) | ((deep ? PANEL_BYTES / 16 : 1) << 16 | address / 16);
}

struct Warpgroup {
    Shared &shared;
    const int number, team = number / TEAM_SIZE, member = number % TEAM_SIZE;
    f32 sums[BLOCK_N / 2] = {}; // left unset, they would seem to be in use during the epilogue too

    static INLINE void arrive(Barrier &barrier) {
        if (threadIdx.x % 32 == 0)
            barrier.arrive();
    }
    INLINE void synchronize() const { asm volatile("bar.sync %0, 128;" ::"r"(number + 1) : "memory"); }

    template <int depth> INLINE void start_step(u32 fetch, int step) {
        const u32 stage = fetch % STAGES;
        const u32 x = shared_address(shared.x[stage] + member * PANEL_BYTES);
        const u32 weights = shared_address(shared.weights[KEEPS_WEIGHTS ? step : stage]);
        shared.filled[stage].await(fetch / STAGES + 1);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        EACH(k, (depth + 15) / 16)
        multiply_add_group(sums, descriptor(x + 32 * k, false),
                           descriptor(weights + (DEEP_WEIGHTS ? 16 * 128 : 32) * k, DEEP_WEIGHTS), true);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    template <int unfinished> INLINE void free_stage(u32 fetch, bool exists) {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(unfinished) : "memory");
        if (exists)
            arrive(shared.emptied[fetch % STAGES]);
    }

    // The block's result number `count`: a phase of a tile. A team waits for its turn, since a barrier cannot tell
    // one lap from the next but one.
    INLINE void multiply(u32 count) {
        const int first = first_tap(count % PHASES) * TAP_STEPS, last = first_tap(count % PHASES + 1) * TAP_STEPS - 1;
        u32 fetch = count / PHASES * STEPS + first;
        if (TEAMS > 1)
            shared.turn[team].await(count / TEAMS + (team > 0));
#pragma unroll 1
        for (int step = first; step < last; step++, fetch++) {
            start_step<BLOCK_K>(fetch, step);
            free_stage<1>(fetch - 1, step > first);
        }
        start_step<CHANNELS - (TAP_STEPS - 1) * BLOCK_K>(fetch, last);
        if (TEAMS > 1)
            arrive(shared.turn[(team + 1) % TEAMS]);
        free_stage<1>(fetch - 1, last > first);
        free_stage<0>(fetch, true);
        EACH(i, BLOCK_N / 2) asm volatile("" : "+f"(sums[i])::"memory");
    }

    INLINE void store(T *result) const {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        T *corner = result + (16 * warp + lane % 16) * RESULT_PITCH + lane / 16 * 8;
        store_sums<false>(corner, 16, sums);
    }
};

KERNEL_WITH_BOXES(1, x, weights) {
    Shared &shared = *(Shared *)shared_memory;
    const offset rows = words.at[SIZES];
    const int tiles = (rows + BLOCK_M - 1) / BLOCK_M, number = __shfl_sync(~0u, threadIdx.x / 128, 0);
    const int column = threadIdx.x % 128 % COLUMNS, row = threadIdx.x % 128 / COLUMNS;
    const bool is_active = number < GROUPS && row < ROWS, stores = is_active && blockIdx.y * BLOCK_N + column * LANES < OUTPUTS;
    if (threadIdx.x == 128 * GROUPS) {
        asm volatile("prefetch.tensormap [%0];\n prefetch.tensormap [%1];" ::"l"(&x), "l"(&weights) : "memory");
        EACH(i, STAGES) shared.filled[i].init(1), shared.emptied[i].init(4 * TEAM_SIZE);
        EACH(i, TEAMS) shared.turn[i].init(4 * TEAM_SIZE);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    Epilogue epilogue{words.at, nullptr, words.at};
    epilogue.locate(blockIdx.y * COLUMNS + column);
    __syncthreads();
    await_turn();

    if (number == GROUPS) {
        if (threadIdx.x % 32 == 0)
            fill_ring(shared, x, weights, tiles);
        __syncwarp();
    } else {
#pragma unroll 1
        for (int count = number / TEAM_SIZE, tile; (tile = blockIdx.x + count / PHASES * gridDim.x) < tiles; count += TEAMS) {
            Warpgroup group{shared, number};
            T *result = shared.results[number];
            const offset first = offset(tile) * BLOCK_M + 64 * group.member;
            const int height = stores ? min(offset(64), rows - first) : 0;
            group.multiply(count);
            group.synchronize(); // the last tile's results have been read
            group.store(result);
            if (stores)
                epilogue.start();
            group.synchronize();
#pragma unroll 1
            for (int m = row; m < height; m += BATCH * ROWS) {
                epilogue.centre();
                Epilogue::Loaded out[BATCH];
                bool exists[BATCH];
                EACH(i, BATCH) {
                    const offset pixel = pixel_of(first + m + i * ROWS, count % PHASES);
                    if ((exists[i] = (i == 0 || m + i * ROWS < height) && (PHASES == 1 || pixel >= 0)))
                        epilogue.load(out[i], pixel);
                }
                EACH(i, BATCH) if (exists[i]) {
                    out[i].x0.load(result + (m + i * ROWS) * RESULT_PITCH + column * LANES);
                    epilogue.apply(out[i]);
                }
            }
        }
    }
    const int fold_row = is_active ? number * ROWS + row : GROUPS * ROWS;
    epilogue.finish(Fold{GROUPS * ROWS, COLUMNS, fold_row, column, blockIdx.y, blockIdx.x, gridDim.x, words.at},
                    OUTPUTS / LANES, words.at[SIZES + 1]);
}
