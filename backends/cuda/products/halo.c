// Own convolutions on Hopper's warpgroup tensor cores. They take any epilogue. See kernels/halo.cuh.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum { LANES = 8, GROUP_M = 64, GROUP_THREADS = 128, PANEL_ALIGNMENT = 1024, FEWEST_OUTPUTS = 32, WIDEST_HALO = 2048 };

// A thread's registers.
enum {
    LOOP_REGISTERS = 48, // in the main loop, beside its sums
    EPILOGUE_REGISTERS = 80,
    STREAM_REGISTERS = 16, // more for each tensor that the epilogue loads
    REDUCTION_REGISTERS = 24,
};

// The cost model, in cycles of one processor. It only has to rank the tilings of one job.
enum {
    FETCH_BYTES_PER_CYCLE = 36, // from the second-level cache
    STEP_CYCLES = 120,          // the least that a step takes, for its barrier and its instructions
    TILE_CYCLES = 2500,         // to start and finish a tile
    STREAM_CYCLES = 3,          // for each position and each tensor that the epilogue loads
    REDUCTION_CYCLES = 4,       // for each position, if the epilogue reduces
};
#define ROW_FETCH_CYCLES 110.0      // for each row of a slab that one thread fetches
#define MEMORY_LATENCY_CYCLES 900.0 // shared among the stages that are in flight
#define FIRST_SLAB_BYTES_PER_CYCLE 48.0
#define EPILOGUE_CYCLES 8.0        // for each position
#define UNHIDDEN_SHARE 0.3         // of the lesser of latency and throughput, which adds to the greater
#define WARPGROUP_WAIT_FACTOR 1.08 // measured: warpgroups that wait for each other overlap less

// A data gradient is the convolution of dy with the flipped weights.
typedef struct {
    const View *image, *output;
    Window window;
    int spatial, block_k, streams;
    bool reduces;
} Problem;

typedef struct {
    int groups_m, groups_n, group_n, stages;
    int shared_axes; // the last ones, whose taps read the same slab
    int sharing, halo, early, slab_stages, slab_bytes, weight_bytes, shared_bytes, resident;
    int64_t frame[MAX_SPATIAL]; // positions along each axis
    int64_t positions;          // up to the last output pixel
    int64_t groups, splits;
    double cycles;
} Tiling;

static int64_t reach_of(const Window *window, int axis) { return (window->size[axis] - 1) * window->dilation[axis]; }

static bool describe_problem(const Gpu *gpu, const Job *job, Problem *p) {
    const View *image = &job->views[0], *output = &job->views[2];
    const int64_t channels = image->shape[1];
    if (gpu->architecture != 90 || (job->kind != JOB_CONV && job->kind != JOB_CONV_DATA_GRAD) ||
        dtype_size(image->dtype) != 2 || job->window.groups > 1 || job_has_prologue(job) || channels % LANES ||
        output->shape[1] % LANES || output->shape[1] < FEWEST_OUTPUTS ||
        MIN(image->alignment, job->views[1].alignment) < 16 || output->shape[1] >= 1 << 20)
        return false;
    *p = (Problem){image,
                   output,
                   job->window,
                   image->rank - 2,
                   64,
                   loaded_streams(job->epilogue) - 1,
                   job->epilogue && map_reduces(job->epilogue)};
    while (p->block_k > 16 && 4 * round_up(channels, p->block_k) > 5 * channels)
        p->block_k /= 2;
    for (int axis = 0; axis < p->spatial && job->kind == JOB_CONV_DATA_GRAD; axis++) {
        p->window.pad_before[axis] = reach_of(&p->window, axis) - p->window.pad_before[axis];
        if (p->window.stride[axis] != 1)
            return false;
    }
    return true;
}

static bool lay_out_frame(const Problem *p, Tiling *t) {
    int64_t halo = 0, step = 1;
    t->sharing = 1;
    t->positions = 1;
    for (int axis = p->spatial - 1; axis >= 0; step *= t->frame[axis--]) {
        const int64_t reach = reach_of(&p->window, axis), before = p->window.pad_before[axis];
        const int64_t extent = t->frame[axis] = p->output->shape[axis + 2];
        t->positions += (extent - 1) * step;
        if (axis < p->spatial - t->shared_axes)
            continue;
        if (p->window.stride[axis] != 1 || (halo += reach * step) > WIDEST_HALO)
            return false;
        t->sharing *= (int)p->window.size[axis];
        // The padding after one line may be the padding before the next.
        t->frame[axis] = MIN(extent + reach, MAX(before + p->image->shape[axis + 2], extent + MAX(reach - before, 0)));
    }
    t->halo = (int)halo;
    t->positions += (p->output->shape[0] - 1) * step;
    return t->positions < 1 << 29;
}

static int panel_bytes(int64_t rows, int columns) { return (int)round_up(rows * columns * 2, PANEL_ALIGNMENT); }

// Completes a tiling whose warpgroups, stages and shared axes are set, and estimates its time. False unless it fits.
static bool complete(const Gpu *gpu, const Problem *p, Tiling *t) {
    const int count = t->groups_m * t->groups_n, threads = GROUP_THREADS * count;
    const int m = GROUP_M * t->groups_m, n = t->group_n * t->groups_n, k = p->block_k;
    if (!lay_out_frame(p, t))
        return false;
    const int halo = t->halo, sharing = t->sharing;
    const int64_t steps = divide_up(p->image->shape[1], k) * shape_product(p->window.size, p->spatial);
    const int64_t slabs = steps / sharing, spare_slabs = divide_up(t->stages - 1, sharing);
    t->slab_stages = (int)MIN(slabs, 1 + spare_slabs);
    t->early = (int)MIN(spare_slabs * sharing - (t->stages - 1), divide_up(n + halo, threads) - 1);
    t->slab_bytes = panel_bytes(n + halo, k);
    t->weight_bytes = t->groups_m * panel_bytes(GROUP_M, k);
    t->shared_bytes = MAX(t->stages * t->weight_bytes + t->slab_stages * t->slab_bytes, n * (m + LANES) * 2);

    t->groups = divide_up(p->output->shape[1], m);
    const int64_t tiles = divide_up(t->positions, n), per_processor = divide_up(tiles * t->groups, gpu->processors);
    const int registers =
        (int)round_up(MAX(t->group_n / 2 + LOOP_REGISTERS, EPILOGUE_REGISTERS + STREAM_REGISTERS * p->streams) +
                          REDUCTION_REGISTERS * p->reduces,
                      8);
    t->resident = resident_blocks(gpu, t->shared_bytes, threads * registers);
    t->resident = (int)MIN(t->resident, per_processor);
    if (!t->resident)
        return false;
    t->splits = MAX(1, MIN(tiles, (int64_t)t->resident * gpu->processors / t->groups));

    // `busy` is a tile's use of its scarcest unit. `alone` adds the latencies, which only other blocks can hide.
    const double fetched = 2.0 * k * (double)(steps * m + slabs * (n + halo)),
                 products = (double)steps * count * k / 16;
    const double reading = products * (GROUP_M + t->group_n) / 4 + fetched / SHARED_BYTES_PER_CYCLE;
    const double busy = fmax(fmax(products * t->group_n / 2, reading), fetched / FETCH_BYTES_PER_CYCLE);
    const double step_latency =
        fmax(STEP_CYCLES + ROW_FETCH_CYCLES * (n + halo) / sharing / threads, MEMORY_LATENCY_CYCLES / (t->stages - 2));
    const double alone = fmax(busy, (double)steps * step_latency) + TILE_CYCLES +
                         t->slab_bytes / FIRST_SLAB_BYTES_PER_CYCLE +
                         (EPILOGUE_CYCLES + STREAM_CYCLES * p->streams + REDUCTION_CYCLES * p->reduces) * t->group_n;
    const double rounds = (double)divide_up(tiles, t->splits), together = (double)per_processor * busy;
    t->cycles = fmax(rounds * alone, together) + UNHIDDEN_SHARE * fmin(rounds * alone, together);
    t->cycles *= t->groups_n > 1 ? WARPGROUP_WAIT_FACTOR : 1;
    return true;
}

static int by_cycles(const void *a, const void *b) {
    const double difference = ((const Tiling *)a)->cycles - ((const Tiling *)b)->cycles;
    return (difference > 0) - (difference < 0);
}

// The configs are the best tilings with each arrangement of warpgroups.
static bool find_tiling(const Gpu *gpu, const Problem *p, int config, Tiling *tiling) {
    static const int arrangements[][2] = {{1, 1}, {2, 1}, {1, 2}};
    Tiling best[COUNT_OF(arrangements)];
    for (int i = 0; i < COUNT_OF(arrangements); i++) {
        best[i].cycles = INFINITY;
        for (int n = 32; n <= 256 && GROUP_M * (arrangements[i][0] - 1) < p->output->shape[1]; n += 16)
            for (int stages = 4; stages <= 8; stages++)
                for (int axes = 0; axes <= p->spatial; axes++) {
                    Tiling t = {arrangements[i][0], arrangements[i][1], n, stages, axes};
                    if (complete(gpu, p, &t) && t.cycles < best[i].cycles)
                        best[i] = t;
                }
    }
    qsort(best, COUNT_OF(best), sizeof *best, by_cycles);
    if (config >= COUNT_OF(best) || isinf(best[config].cycles))
        return false;
    *tiling = best[config];
    return true;
}

bk_error *gpu_prepare_halo(Gpu *gpu, const Job *job, int config, Kernel **kernel) {
    Problem p;
    Tiling t;
    if (!describe_problem(gpu, job, &p) || !find_tiling(gpu, &p, config, &t))
        return NULL;
    Recipe recipe = job_recipe(job, "halo", source_halo, (unsigned)(GROUP_THREADS * t.groups_m * t.groups_n));
    Text *text = &recipe.definitions;
    emit_window(text, &p.window, p.image, p.output);
    emit_axes(text, "frame", t.frame, p.spatial);
    emit_warpgroup_product(text, job->views[0].dtype, t.group_n, job->kind == JOB_CONV_DATA_GRAD, false);
    text_add(text, "%senum { BACKWARDS = %d, CHANNELS = %" PRId64 ", OUTPUTS = %" PRId64 " };\n", source_tensor_core,
             job->kind == JOB_CONV_DATA_GRAD, p.image->shape[1], p.output->shape[1]);
    text_add(text, "enum { GROUPS_M = %d, GROUPS_N = %d, GROUP_N = %d, BLOCK_K = %d, STAGES = %d, RESIDENT = %d };\n",
             t.groups_m, t.groups_n, t.group_n, p.block_k, t.stages, t.resident);
    text_add(text,
             "enum { SHARING = %d, HALO = %d, EARLY = %d, SLAB_STAGES = %d, SLAB_BYTES = %d, WEIGHT_BYTES = %d };\n",
             t.sharing, t.halo, t.early, t.slab_stages, t.slab_bytes, t.weight_bytes);
    const int passes = t.group_n / 16;
    text_add(text, "enum { SHARED_AXES = %d, TRIPS = %" PRId64 " };\n", t.shared_axes,
             divide_up(passes, p.streams > 1 ? 4 : 6));
    add_size(&recipe.sizes, p.image->shape[0]);
    add_size(&recipe.sizes, t.positions);
    add_size(&recipe.sizes, shape_product(p.output->shape, p.output->rank) / p.output->shape[1]);
    recipe.grid[0] = (unsigned)t.splits;
    recipe.grid[1] = (unsigned)t.groups;
    recipe.shared_bytes = (unsigned)t.shared_bytes;
    emit_epilogue(&recipe, job, LANES, GROUP_M * t.groups_m / LANES, t.groups, t.splits);
    TRY(generated_new(gpu, &recipe, kernel));
    snprintf((*kernel)->algorithm, sizeof(*kernel)->algorithm, "halo %dx%d", GROUP_M * t.groups_m,
             t.group_n * t.groups_n);
    return NULL;
}
