// Dense layers and convolutions on Hopper's warpgroup tensor cores, fed by its copy engine. They take any
// epilogue, and hide it behind the next tile's product. See kernels/linear.cuh.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum { LANES = 8, GROUP_M = 64, GROUP_THREADS = 128, BLOCK_K = 64, PANEL_BYTES = 64 * 128, BARRIER_BYTES = 512 };
enum { MOST_TAPS = 25, LONGEST_REACH = 127, LONGEST_STRIDE = 8 }; // the last two are the copy engine's limits
enum { FEWEST_STAGES = 3, MOST_STAGES = 12 };

// A thread's registers.
enum {
    LOOP_REGISTERS = 32, // in the main loop, beside its sums
    REDUCTION_REGISTERS = 24,
    EPILOGUE_REGISTERS = 56,
    STREAM_REGISTERS = 8, // for each vector that the epilogue has loaded ahead
};

// The cost model, in cycles of one processor, fitted to timings of transformers' layers. It only has to rank the
// tilings of one job.
#define X_BYTES_PER_CYCLE 35.0       // from the second-level cache
#define WEIGHT_BYTES_PER_CYCLE 96.0  // more, since many blocks ask for the same at once
#define MEMORY_LATENCY_CYCLES 1340.0 // shared among the stages that are in flight
#define INSTRUCTION_CYCLES 2.1       // that each of the epilogue's instructions takes, for 128 elements
#define STAGING_INSTRUCTIONS 4       // that pass a result through shared memory, and store it
#define SPLIT_LINE_FACTOR 1.05       // when two blocks write parts of one cache line
#define BATCH_LATENCY_CYCLES 690.0   // for each round of the epilogue's loads
#define LONE_WARP_SLOWDOWN 2.0       // of an epilogue with no other warps to fill its stalls
#define UNHIDDEN_SHARE 0.75          // of the lesser of multiplying and the epilogue, which adds to the greater

typedef struct {
    Boxes x;
    int64_t rows, outputs, weight_step;
    bool deep_weights; // they lie as (channels, outputs)
    // Windows: how many there are, how many pixels each gives and their extent, along (height, width).
    int64_t grid[2], phases[2], extent[2];
    // The taps in the order of the phases: where each is in the weights and in a window, and where each phase's start.
    int64_t slice[MOST_TAPS], shift[2][MOST_TAPS], first_tap[MOST_TAPS + 1];
    int taps;
    int streams, instructions;
    bool reduces;
} Problem;

typedef struct {
    int teams, team_size, n, stages, batch, shared_bytes;
    bool keeps_weights;
    int64_t groups, splits;
    double cycles;
} Tiling;

static Problem plain_product(int64_t rows, int64_t channels, int64_t x_step, int64_t outputs, int64_t weight_step,
                             bool deep_weights) {
    return (Problem){{0, rows, channels, x_step}, rows,     outputs, weight_step, deep_weights, {1, 1}, {1, 1},
                     .first_tap = {0, 1},         .taps = 1};
}

static bool describe_matmul(const Job *job, Problem *p) {
    const View *a = &job->views[0], *b = &job->views[1];
    const bool deep = b->strides[2] == 1;
    *p = plain_product(a->shape[1], a->shape[2], a->strides[1], b->shape[2], b->strides[deep ? 1 : 2], deep);
    return a->shape[0] == 1 && a->strides[2] == 1 && a->strides[1] >= a->shape[2] &&
           p->weight_step >= b->shape[deep ? 2 : 1];
}

// Which pixel of the input a tap reads along an axis, for the first window. False if it serves another phase.
static bool find_source(const Job *job, int axis, int64_t phase, int64_t tap, int64_t *source) {
    const int64_t at = tap * job->window.dilation[axis] - job->window.pad_before[axis];
    *source = job->kind == JOB_CONV ? at : (phase - at) / job->window.stride[axis];
    return job->kind == JOB_CONV || (phase - at) % job->window.stride[axis] == 0;
}

// False if a phase has no tap.
static bool list_taps(const Job *job, Problem *p) {
    const int64_t *size = job->window.size;
    p->taps = 0;
    for (int64_t phase = 0; phase < p->phases[0] * p->phases[1]; phase++) {
        for (int64_t tap = 0, down, right; tap < size[0] * size[1]; tap++)
            if (find_source(job, 0, phase / p->phases[1], tap / size[1], &down) &&
                find_source(job, 1, phase % p->phases[1], tap % size[1], &right)) {
                p->shift[0][p->taps] = down;
                p->shift[1][p->taps] = right;
                p->slice[p->taps++] = tap;
            }
        if (p->taps == p->first_tap[phase])
            return false;
        p->first_tap[phase + 1] = p->taps;
    }
    return true;
}

static bool describe_windows(const Job *job, Problem *p) {
    const View *x = &job->views[0], *y = &job->views[2];
    for (int axis = 0; axis < 2; axis++) {
        p->phases[axis] = job->kind == JOB_CONV ? 1 : job->window.stride[axis];
        p->extent[axis] = y->shape[axis + 2];
        p->grid[axis] = divide_up(p->extent[axis], p->phases[axis]);
    }
    p->rows = y->shape[0] * p->grid[0] * p->grid[1];
    p->x.height = x->shape[2];
    p->x.width = x->shape[3];
    bool fits = x->shape[1] % BLOCK_K == 0 && shape_product(job->window.size, 2) <= MOST_TAPS && list_taps(job, p);
    for (int axis = 0; axis < 2 && fits; axis++) {
        const int64_t stride = job->window.stride[axis] / p->phases[axis];
        int64_t first = p->shift[axis][0];
        for (int tap = 0; tap < p->taps; tap++)
            first = MIN(first, p->shift[axis][tap]);
        for (int tap = 0; tap < p->taps; tap++)
            fits &= (p->shift[axis][tap] -= first) <= LONGEST_REACH;
        const int64_t last = first + (p->grid[axis] - 1) * stride;
        fits &= llabs(first) <= LONGEST_REACH && llabs(last - x->shape[axis + 2]) < LONGEST_REACH &&
                stride <= LONGEST_STRIDE;
        p->x.first[axis] = (int)first, p->x.last[axis] = (int)last, p->x.stride[axis] = (int)stride;
    }
    return fits;
}

static bool describe_convolution(const Job *job, Problem *p) {
    const View *x = &job->views[0], *w = &job->views[1], *y = &job->views[2];
    if (job->kind == JOB_CONV_WEIGHT_GRAD || job->window.groups > 1)
        return false;
    *p = plain_product(view_elements(x) / x->shape[1], x->shape[1], x->shape[1], y->shape[1],
                       view_elements(w) / w->shape[0], job->kind == JOB_CONV_DATA_GRAD);
    bool is_pointwise = true;
    for (int axis = 0; axis < x->rank - 2; axis++)
        is_pointwise &= job->window.size[axis] == 1 && job->window.stride[axis] == 1 && !job->window.pad_before[axis] &&
                        x->shape[axis + 2] == y->shape[axis + 2];
    return is_pointwise || (x->rank == 4 && describe_windows(job, p));
}

static bool describe_problem(const Gpu *gpu, const Job *job, Problem *p) {
    if (gpu->architecture != 90 || dtype_size(job->views[0].dtype) != 2 || job_has_prologue(job) ||
        MIN(job->views[0].alignment, job->views[1].alignment) < 16 ||
        !(job->kind == JOB_MATMUL ? describe_matmul(job, p) : describe_convolution(job, p)))
        return false;
    p->streams = loaded_streams(job->epilogue) - 1;
    p->instructions = job->epilogue ? job->epilogue->length : 1;
    p->reduces = job->epilogue && map_reduces(job->epilogue);
    return (p->outputs | p->x.row_stride | p->weight_step) % LANES == 0 && MAX(p->rows, p->x.rows) < 1 << 30 &&
           p->outputs < 1 << 20 && p->x.columns < 1 << 16;
}

static double overlapped(double a, double b) { return fmax(a, b) + UNHIDDEN_SHARE * fmin(a, b); }

// Completes a tiling whose teams, width and place for the weights are set, and estimates its time. False unless it
// fits.
static bool complete(const Gpu *gpu, const Problem *p, Tiling *t) {
    const int count = t->teams * t->team_size, m = GROUP_M * t->team_size;
    // Each quarter of a processor has its own registers, and one quarter also holds the warp that fetches.
    const int registers = PROCESSOR_REGISTERS / GROUP_THREADS / (count + 1) / 8 * 8;
    const int64_t steps = p->taps * divide_up(p->x.columns, BLOCK_K), tiles = divide_up(p->rows, m);
    const int64_t phases = p->phases[0] * p->phases[1];
    const int x_bytes = t->team_size * PANEL_BYTES;
    const int weight_bytes = p->deep_weights ? (int)divide_up(t->n, 64) * PANEL_BYTES : t->n * BLOCK_K * 2;
    const int stage_bytes = x_bytes + (t->keeps_weights ? 0 : weight_bytes);
    const int64_t fixed_bytes =
        BARRIER_BYTES + count * GROUP_M * (t->n + LANES) * 2 + (t->keeps_weights ? steps * weight_bytes : 0);
    t->groups = divide_up(p->outputs, t->n);
    const int64_t rounds = divide_up(tiles, MAX(1, gpu->processors / t->groups));
    t->splits = divide_up(tiles, rounds);
    t->stages = (int)MIN((gpu->shared_bytes - fixed_bytes) / stage_bytes, MOST_STAGES);
    const bool folds_all =
        !p->reduces || t->n <= count * GROUP_THREADS; // a reduction ends with a thread for each output
    if (t->n / 2 + LOOP_REGISTERS > registers || !folds_all || t->stages < FEWEST_STAGES ||
        t->teams > rounds * phases || (t->keeps_weights && rounds == 1))
        return false;
    t->stages = (int)MIN(t->stages, MAX(rounds * steps, 2));
    t->shared_bytes = (int)fixed_bytes + t->stages * stage_bytes;
    const int64_t passes = divide_up(GROUP_M, GROUP_THREADS / (t->n / LANES));
    const int ahead = p->streams ? (registers - EPILOGUE_REGISTERS - REDUCTION_REGISTERS * p->reduces) /
                                       (STREAM_REGISTERS * p->streams)
                                 : 2;
    const int64_t batches = divide_up(passes, MAX(1, MIN(ahead, 8)));
    t->batch = (int)divide_up(passes, batches);

    const double products = (double)(t->team_size * divide_up(p->taps * p->x.columns, 16));
    const double fetched = (double)steps * stage_bytes;
    const double fetching_x = (double)steps * x_bytes / X_BYTES_PER_CYCLE;
    const double fetching_all = fetching_x + (double)steps * weight_bytes / WEIGHT_BYTES_PER_CYCLE;
    const double reading = products * (GROUP_M + t->n) / 4 + (fetched + 4.0 * m * t->n) / SHARED_BYTES_PER_CYCLE;
    const double multiplying =
        fmax(fmax(products * t->n / 2, reading), fmax(t->keeps_weights ? fetching_x : fetching_all,
                                                      (double)steps * MEMORY_LATENCY_CYCLES / (t->stages - 1)));
    const double issuing = INSTRUCTION_CYCLES * (double)phases * (p->instructions + STAGING_INSTRUCTIONS) *
                           (double)(passes * LANES * t->team_size) *
                           (t->groups > 1 && t->n % 64 ? SPLIT_LINE_FACTOR : 1);
    const double finishing = issuing * (t->team_size > 1 ? 1 : LONE_WARP_SLOWDOWN) +
                             BATCH_LATENCY_CYCLES * (double)(phases * (p->streams ? batches : 1));
    const double each = fmax(overlapped(multiplying, issuing), (multiplying + finishing) / t->teams);
    t->cycles = (double)divide_up(t->groups, gpu->processors) *
                ((double)(rounds - 1) * each + fmax(multiplying, fetching_all) + finishing);
    return true;
}

static int by_cycles(const void *a, const void *b) {
    const double difference = ((const Tiling *)a)->cycles - ((const Tiling *)b)->cycles;
    return (difference > 0) - (difference < 0);
}

// The configs are the best tilings with each arrangement of teams.
static bool find_tiling(const Gpu *gpu, const Problem *p, int config, Tiling *tiling) {
    static const int arrangements[][2] = {{1, 1}, {2, 1}, {3, 1}, {4, 1}, {1, 2}, {2, 2}, {1, 3}};
    Tiling best[COUNT_OF(arrangements)];
    for (int i = 0; i < COUNT_OF(arrangements); i++) {
        best[i].cycles = INFINITY;
        for (int n = 16; n <= 256; n += 16)
            for (int keeps = 0; keeps < 2; keeps++) {
                Tiling t = {arrangements[i][0], arrangements[i][1], n, .keeps_weights = keeps};
                const bool is_tight = round_up(divide_up(p->outputs, divide_up(p->outputs, n)), 16) == n;
                if (is_tight && complete(gpu, p, &t) && t.cycles < best[i].cycles)
                    best[i] = t;
            }
    }
    qsort(best, COUNT_OF(best), sizeof *best, by_cycles);
    if (config >= COUNT_OF(best) || isinf(best[config].cycles))
        return false;
    *tiling = best[config];
    return true;
}

static void emit_windows(Text *text, const Problem *p) {
    text_add(text, "enum { WINDOWED = %d, TAPS = %d };\n", p->x.height > 0, p->taps);
    emit_axes(text, "grid", p->grid, 2);
    emit_axes(text, "phases", p->phases, 2);
    emit_axes(text, "extent", p->extent, 2);
    emit_axes(text, "first_corner", (int64_t[]){p->x.first[0], p->x.first[1]}, 2);
    emit_axes(text, "stride", (int64_t[]){p->x.stride[0], p->x.stride[1]}, 2);
    emit_axes(text, "tap_slice", p->slice, p->taps);
    emit_axes(text, "tap_down", p->shift[0], p->taps);
    emit_axes(text, "tap_right", p->shift[1], p->taps);
    emit_axes(text, "first_tap", p->first_tap, (int)(p->phases[0] * p->phases[1]) + 1);
}

bk_error *gpu_prepare_linear(Gpu *gpu, const Job *job, int config, Kernel **kernel) {
    Problem p;
    Tiling t;
    if (!describe_problem(gpu, job, &p) || !find_tiling(gpu, &p, config, &t))
        return NULL;
    Recipe recipe =
        job_recipe(job, "linear", source_linear, (unsigned)(GROUP_THREADS * t.teams * t.team_size + WARP_THREADS));
    Text *text = &recipe.definitions;
    emit_warpgroup_product(text, job->views[0].dtype, t.n, false, p.deep_weights);
    text_add(text, "%senum { CHANNELS = %" PRId64 ", OUTPUTS = %" PRId64 ", DEEP_WEIGHTS = %d };\n", source_tensor_core,
             p.x.columns, p.outputs, p.deep_weights);
    emit_windows(text, &p);
    text_add(text, "enum { TEAMS = %d, TEAM_SIZE = %d, BLOCK_N = %d, STAGES = %d, KEEPS_WEIGHTS = %d, BATCH = %d };\n",
             t.teams, t.team_size, t.n, t.stages, t.keeps_weights, t.batch);
    add_size(&recipe.sizes, p.rows);
    add_size(&recipe.sizes, view_elements(job_output(job)) / p.outputs);
    recipe.boxes[0] = p.x;
    recipe.boxes[0].box_rows = GROUP_M * t.team_size;
    recipe.boxes[1] = p.deep_weights ? (Boxes){1, p.x.columns, p.taps * p.outputs, p.weight_step, BLOCK_K}
                                     : (Boxes){1, p.outputs, p.taps * p.x.columns, p.weight_step, t.n};
    recipe.grid[0] = (unsigned)t.splits;
    recipe.grid[1] = (unsigned)t.groups;
    recipe.shared_bytes = (unsigned)t.shared_bytes;
    emit_epilogue(&recipe, job, LANES, t.n / LANES, t.groups, t.splits);
    TRY(generated_new(gpu, &recipe, kernel));
    snprintf((*kernel)->algorithm, sizeof(*kernel)->algorithm, "linear %dx%d, %d teams%s", GROUP_M * t.team_size, t.n,
             t.teams, t.keeps_weights ? ", kept" : "");
    return NULL;
}
