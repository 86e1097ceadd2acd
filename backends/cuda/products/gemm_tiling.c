// The tilings of the gemm kernel, and their cost model.
#include <math.h>
#include <stdlib.h>

#include "backends/cuda/emit/offers.h"
#include "backends/cuda/products/gemm.h"

enum {
    WIDEST_SURPLUS = 256,         // by how many a weight gradient's block may have more columns than threads
    KEPT_WEIGHT_BYTES = 48 << 10, // the most that stay in shared memory
    MOST_RESIDENT = 4,            // blocks on one processor
};

// A thread's registers beside its sums.
enum { BASE_REGISTERS = 64, GATHERING_REGISTERS = 96, SPLIT_F32_REGISTERS = 48, PREFETCHED_ELEMENTS = 48 };

// The cost model, in cycles of one processor. It only has to rank the tilings of one job.
#define UNROLLED_GATHER_CYCLES 0.06 // for each element gathered singly, from columns that are known at compile time
#define GATHER_CYCLES 0.2           // the same from other columns
#define FETCH_CYCLES_PER_BYTE 0.015 // of a vector copy to shared memory
#define FETCH_CYCLES_PER_VECTOR 0.1 // to find its address
#define STORE_CYCLES_PER_BYTE 0.05  // of the result
#define PARTIAL_SUM_CYCLES 0.3      // for each element of a weight gradient's part, stored and later added
#define FIRST_FETCH_CYCLES 0.1      // for each weight of a block's first step, which nothing overlaps
enum {
    PRODUCT_RATE = 3000,          // multiply-adds times the bytes of an element, in each cycle
    SPLIT_F32_PRODUCT_RATE = 900, // the same when each takes three products
    PIPELINED_WAIT_CYCLES = 200,  // in each step, with more than two stages
    WAIT_CYCLES = 600,            // with fewer
    WARPS_THAT_HIDE_STALLS = 6,
};

// A row's length in shared memory, so that what is read at once lies in different banks.
static int pitch(const Problem *p, int columns, bool read_by_words) {
    const int unit = (read_by_words && p->element_bytes == 4 ? 32 : 16) / p->element_bytes;
    return (columns / unit | 1) * unit;
}

static int strip_phases(const Problem *p) { return (int)p->window.stride[p->image.rank - 3]; }

// The places that strips have for a tile of `pixels`, at each phase.
static int strip_places(const Problem *p, int pixels) {
    const int last = p->image.rank - 3;
    const int64_t line = p->grid.shape[last + 2];
    const int64_t extra = (p->window.size[last] - 1) * llabs(p->window.dilation[last]) / strip_phases(p);
    return pixels + (int)(extra * ((pixels + line - 2) / line + 1));
}

static int shared_bytes(const Problem *p, Tiling *t) {
    const bool deep_a = p->direction == WEIGHT_GRAD, deep_b = deep_a || (p->direction == DATA_GRAD && !p->strip);
    t->a_pitch = pitch(p, deep_a ? t->m : t->k, deep_a);
    t->b_pitch = pitch(p, deep_b ? t->n : t->k, deep_b);
    t->result_pitch = deep_a ? 0 : pitch(p, t->n, true);
    int a_elements = (deep_a ? t->k : t->m) * t->a_pitch, b_elements = (deep_b ? t->k : t->n) * t->b_pitch;
    if (p->strip) { // the planes of two phases start half of the banks apart
        const int places = (int)round_up(strip_places(p, deep_a ? t->k : t->m) - 4, 8) + 4;
        *(deep_a ? &t->b_pitch : &t->a_pitch) = places;
        *(deep_a ? &b_elements : &a_elements) = p->strip * strip_phases(p) * places + 16 / p->element_bytes;
    }
    const int b_stages = t->keeps_b ? (int)divide_up(p->columns, t->k) : t->stages;
    return p->element_bytes * (t->stages * a_elements + b_stages * b_elements + t->m * t->result_pitch);
}

static int choose_depth(const Problem *p, const Tiling *t, int threads) {
    const int unit = 32 / p->element_bytes * t->warps_k, line = 128 / p->element_bytes;
    const int usual = MAX(unit, t->m + t->n <= 96 ? 2 * line : line);
    if (p->strip && p->direction != WEIGHT_GRAD)
        return (int)round_up(p->columns, unit);
    if (p->strip) { // as many pixels as the threads can hold the strips of
        const int rounds = !p->prologue && 2 * p->strip <= PREFETCHED_ELEMENTS ? 2 : 1;
        int pixels = unit * (int)divide_up(line / 2, unit);
        while (pixels < 2 * line && strip_places(p, pixels + unit) * strip_phases(p) <= rounds * threads)
            pixels += unit;
        return pixels;
    }
    if (p->direction == WEIGHT_GRAD)
        return p->patch_lanes == 1 && p->patch_width <= MIN(t->n, WIDEST_GATHER) ? threads : usual;
    const bool fits = p->patch_width <= (p->patch_lanes == 1 ? WIDEST_GATHER : 3 * line);
    return (int)round_up(fits ? p->patch_width : divide_up(p->patch_width, divide_up(p->patch_width, usual)),
                         fits ? unit : 2 * unit);
}

// Completes a tiling whose block and warps are set, and estimates its time. False if it does not fit.
static bool complete(const Gpu *gpu, const Problem *p, Tiling *t) {
    const bool sums_pixels = p->direction == WEIGHT_GRAD, gathers = p->patch_lanes == 1;
    const int threads = WARP_THREADS * t->warps_m * t->warps_n * t->warps_k, size = p->element_bytes;
    t->k = choose_depth(p, t, threads);
    t->groups_m = sums_pixels ? divide_up(p->outputs, t->m) : 1;
    t->groups_n = divide_up(sums_pixels ? p->columns : p->outputs, t->n);
    const int64_t groups = t->groups_m * t->groups_n, runs = divide_up(p->pixels, sums_pixels ? t->k : t->m);
    const int64_t steps = sums_pixels ? 1 : divide_up(p->columns, t->k);
    const bool is_crowded = groups * runs > gpu->processors;
    t->keeps_b =
        !sums_pixels &&
        (steps == 1 || (groups * runs > 4LL * gpu->processors && steps * t->k * t->n * size <= KEPT_WEIGHT_BYTES));
    t->stages = gathers ? 1 : (int)MIN(steps == 1 ? 3 : 4, 1 + (is_crowded || sums_pixels ? 3 : steps - 1));
    while (t->stages > 2 && shared_bytes(p, t) > gpu->shared_bytes / (is_crowded ? 2 : 1) - RESERVED_SHARED_BYTES)
        t->stages--;
    const bool prefetches =
        sums_pixels && p->strip && p->strip <= PREFETCHED_ELEMENTS; // the next strips, as it multiplies
    if (prefetches || (p->prologue && !gathers))
        t->stages = 2;
    t->shared_bytes = shared_bytes(p, t);
    const int registers = t->m * t->n * t->warps_k / threads + (gathers ? GATHERING_REGISTERS : BASE_REGISTERS) +
                          SPLIT_F32_REGISTERS * p->in_parts + PREFETCHED_ELEMENTS * prefetches;
    t->resident = MIN(resident_blocks(gpu, t->shared_bytes, threads * registers), MOST_RESIDENT);
    if (!t->resident || t->n > threads + (sums_pixels && (!gathers || p->strip) ? WIDEST_SURPLUS : 0))
        return false;
    t->splits = MAX(1, MIN(sums_pixels ? runs / 4 : runs, (int64_t)t->resident * gpu->processors / groups));
    t->splits = divide_up(runs, divide_up(runs, t->splits));

    // Fetching, reading shared memory and multiplying overlap so little that their times are added.
    const bool is_unrolled = sums_pixels ? p->patch_width <= t->n : steps == 1 && t->m >= threads;
    const int patch_rows = gathers && t->m > threads ? (int)round_up(t->m, threads) : t->m;
    const double patch = (sums_pixels ? t->n : patch_rows) * t->k, dense = (sums_pixels ? t->m : t->n) * t->k;
    const double gathering = is_unrolled ? UNROLLED_GATHER_CYCLES : GATHER_CYCLES;
    const int strips = p->strip ? strip_places(p, sums_pixels ? t->k : t->m) * strip_phases(p) : 0;
    const double fetching =
        (p->strip ? (double)round_up(strips, WARP_THREADS) * p->strip * UNROLLED_GATHER_CYCLES
                  : patch * (gathers ? gathering
                                     : FETCH_CYCLES_PER_BYTE * size + FETCH_CYCLES_PER_VECTOR / p->patch_lanes)) +
        (t->keeps_b ? 0 : dense * (FETCH_CYCLES_PER_BYTE * size + FETCH_CYCLES_PER_VECTOR / p->dense_lanes));
    const double reading = (double)(t->m * t->warps_n + t->n * t->warps_m) * t->k * size / SHARED_BYTES_PER_CYCLE;
    const double step =
        fetching + reading + (double)t->m * t->n * t->k * size / (p->in_parts ? SPLIT_F32_PRODUCT_RATE : PRODUCT_RATE);
    const double run = (double)steps * step + (sums_pixels ? 0 : STORE_CYCLES_PER_BYTE * t->m * t->n * size);
    const double blocks = (double)divide_up(t->splits * groups, gpu->processors),
                 each = (double)divide_up(runs, t->splits);
    const double waiting =
        (double)steps * (t->stages > 2 ? PIPELINED_WAIT_CYCLES : WAIT_CYCLES) / fmin(blocks, t->resident);
    const double warps = fmin(blocks, t->resident) * threads / WARP_THREADS,
                 stalling = fmax(1, WARPS_THAT_HIDE_STALLS / warps);
    const double parts = sums_pixels ? PARTIAL_SUM_CYCLES * t->m * t->n * t->warps_k : FIRST_FETCH_CYCLES * dense;
    t->cycles = blocks * (each * (run * stalling + waiting) + parts);
    return true;
}

// Keeps the best few tilings in order, each with a block of its own shape.
static void rank_tiling(Tiling *best, int *count, const Tiling *tiling) {
    int at = 0;
    while (at < *count && (best[at].m != tiling->m || best[at].n != tiling->n))
        at++;
    if (at == *count && *count < RANKED_TILINGS)
        ++*count;
    else if (best[at = MIN(at, *count - 1)].cycles <= tiling->cycles)
        return;
    for (; at > 0 && best[at - 1].cycles > tiling->cycles; at--)
        best[at] = best[at - 1];
    best[at] = *tiling;
}

int find_gemm_tilings(const Gpu *gpu, const Problem *p, Tiling best[RANKED_TILINGS]) {
    static const int warps[][3] = {{4, 1, 1}, {2, 2, 1}, {4, 2, 1}, {2, 4, 1},
                                   {1, 4, 1}, {1, 2, 2}, {2, 1, 2}, {1, 1, 4}};
    const bool sums_pixels = p->direction == WEIGHT_GRAD;
    const int64_t m = sums_pixels ? p->outputs : p->pixels, n = sums_pixels ? p->columns : p->outputs;
    int count = 0;
    for (int w = 0; w < COUNT_OF(warps) && (sums_pixels || warps[w][2] == 1); w++)
        for (int down = 1; down <= 4; down++)
            for (int across = 1; across <= 12 && down * across <= (p->in_parts   ? 16
                                                                   : sums_pixels ? 32
                                                                                 : 20);
                 across++) {
                const int unit_m = 16 * warps[w][0], unit_n = 8 * warps[w][1];
                Tiling t = {unit_m * down, unit_n * across, 0, warps[w][0], warps[w][1], warps[w][2]};
                // Skip a block if a smaller one covers the matrix in as few blocks.
                const bool is_tight = round_up(divide_up(n, divide_up(n, t.n)), unit_n) == t.n &&
                                      (down == 1 || divide_up(m, t.m - unit_m) > divide_up(m, t.m));
                if (is_tight && (t.n >= n || t.n % 16 == 0) && complete(gpu, p, &t))
                    rank_tiling(best, &count, &t);
            }
    return count;
}
