// Decides whether a convolution and its pooling make a stem, cuts it into blocks, and runs them.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/extensions.h"
#include "backends/cpu/kernels/narrow/narrow.h"
#include "backends/cpu/kernels/stem.h"
#include "backends/cpu/kernels/stem/stem.h"

enum { BLOCK_BYTES = 64 << 10, MOST_BLOCK_BYTES = 1 << 20, BLOCKS_PER_THREAD = 4, LEAST_TASK_CYCLES = 8000 };

typedef struct {
    Kernel base;
    Stem stem;
    Fusion *activation, *epilogue; // the convolution's epilogue, and the pooling's
    int pool_arg;
    bool has_winners;
    int64_t blocks;
    Spread spread;
    size_t activation_at, epilogue_at, weights_at, workers_at, planes_at, worker_bytes;
} StemKernel;

typedef struct {
    const StemKernel *self;
    const Launch *launch;
    const Simple *simple;
    const FusionRun *epilogue;
    Scratch scratch;
} Run;

static int64_t blocks_in_plane(const Stem *stem) { return divide_up(stem->axes[HEIGHT].pooled, stem->rows); }

static void run_block(const Run *run, int64_t index, char *scratch) {
    const StemKernel *self = run->self;
    const Stem *stem = &self->stem;
    const StemAxis *axes = stem->axes;
    const Arg *args = run->launch->args, *results = args + self->pool_arg + 1;
    const int64_t plane = index / blocks_in_plane(stem), row = index % blocks_in_plane(stem) * stem->rows;
    const StemBlock block = {plane / axes[DEPTH].pooled, plane % axes[DEPTH].pooled, row,
                             MIN(stem->rows, axes[HEIGHT].pooled - row)};
    const int64_t pixel = (plane * axes[HEIGHT].pooled + row) * axes[WIDTH].pooled,
                  count = block.rows * axes[WIDTH].pooled;
    real *planes = (real *)(scratch + self->planes_at);
    const Windows windows = {(const real *)((char *)run->launch->workspace + self->weights_at), run->simple,
                             (char *)results[0].pointer + pixel * stem->outputs * dtype_size(stem->dtype),
                             self->has_winners ? (char *)results[1].pointer + pixel * stem->outputs : NULL};
    stage_planes(stem, args[0].pointer, block, scratch, planes);
    pool_windows(stem, planes, count, windows);
    fusion_tile(run->epilogue, &(Tile){(real *)windows.values, stem->outputs, pixel, count, .channels = stem->outputs});
}

static void run_task(void *context, int64_t task, int worker) {
    const Run *run = context;
    const StemKernel *self = run->self;
    char *scratch = scratch_of_worker(run->scratch, worker);
    memset(scratch, 0, (size_t)padded_bytes(&self->stem));
    const int64_t end = part_start(self->blocks, self->spread.tasks, task + 1);
    for (int64_t block = part_start(self->blocks, self->spread.tasks, task); block < end; block++)
        run_block(run, block, scratch);
}

// The weights are so few that they are packed on each call.
static bk_error *run(const Kernel *kernel, const Launch *launch) {
    static const Simple nothing;
    const StemKernel *self = (const StemKernel *)kernel;
    char *workspace = launch->workspace;
    const FusionRun *activation = fusion_begin(self->activation, launch->args, workspace + self->activation_at);
    Run call = {self, launch, activation ? &activation->simple : &nothing,
                fusion_begin(self->epilogue, launch->args + self->pool_arg, workspace + self->epilogue_at),
                scratch_borrow(self->spread.threads, self->worker_bytes, workspace + self->workers_at)};
    pack_stem_weights(&self->stem, launch->args[1].pointer, (real *)(workspace + self->weights_at));
    parallel_for(self->spread.threads, self->spread.tasks, run_task, &call);
    scratch_return(call.scratch);
    return NULL;
}

static bool has_one_type(const Job *conv, const Job *pool) {
    const DType dtype = conv->views[0].dtype;
    return dtype_is_float(dtype) && dtype != BK_F64 && conv->views[2].dtype == dtype && pool->views[1].dtype == dtype;
}

// False unless the convolution has no stride, and the pooling halves the height, the width and perhaps the depth.
static bool describe_axes(const Job *conv, const Job *pool, Stem *stem) {
    const View *x = &conv->views[0];
    const Window *filter = &conv->window, *window = &pool->window;
    stem->axes[DEPTH] = (StemAxis){.source = 1, .taps = 1, .pooled = 1};
    stem->window_depth = x->rank - 2 == AXES ? window->size[0] : 1;
    for (int i = 0, axis = AXES + 2 - x->rank; axis < AXES; i++, axis++) {
        const int64_t size = window->size[i], pooled = pool->views[1].shape[i + 2];
        if (filter->stride[i] != 1 || filter->dilation[i] != 1 || filter->pad_before[i] < 0 ||
            filter->pad_before[i] >= filter->size[i] || (size != 2 && (size != 1 || axis != DEPTH)) ||
            window->stride[i] != size || window->dilation[i] != 1 || window->pad_before[i] ||
            pooled * size > conv->views[2].shape[i + 2])
            return false;
        stem->axes[axis] =
            (StemAxis){x->shape[i + 2], x->strides[i + 2], filter->size[i], filter->pad_before[i], pooled};
    }
    return true;
}

// The blocks that take the least work: each stages rows that its neighbours do too, and may end in idle lanes.
static void choose_rows(Stem *stem, int64_t planes, int threads) {
    const StemAxis *height = &stem->axes[HEIGHT];
    int64_t best = 1, least = INT64_MAX;
    for (stem->rows = 1; stem->rows <= height->pooled && block_words(stem) * sizeof(real) <= BLOCK_BYTES;
         stem->rows++) {
        const int64_t blocks = blocks_in_plane(stem);
        const int64_t vectors = divide_up(stem->rows * stem->axes[WIDTH].pooled, LANES);
        const int64_t work =
            blocks * (vectors * stem->window_depth * stem_weight_words(stem) + block_words(stem) / LANES);
        if (work < least &&
            (stem->rows == 1 || threads == 1 || planes * blocks >= (int64_t)BLOCKS_PER_THREAD * threads))
            best = stem->rows, least = work;
    }
    stem->rows = best;
}

// With many taps, Winograd's algorithm saves more, unless it would leave lanes idle or products of pairs go unused.
static bool has_few_taps(const Stem *stem, const View *weights) {
    const bool gains_much = stem->arithmetic != IN_F32 || stem->outputs % LANES;
    return view_elements(weights) / stem->outputs <= (gains_much ? MOST_STEPS : MOST_STEPS / 2);
}

static bool describe(const Job *conv, const Job *pool, Stem *stem) {
    const View *x = &conv->views[0], *weights = &conv->views[1];
    const Microkernel *pairs = x->dtype == BK_BF16 ? vector_microkernel_for(BK_BF16) : NULL;
    *stem = (Stem){x->dtype,
                   !pairs                               ? IN_F32
                   : cpu_extensions() & EXTENSION_TWINS ? IN_TWIN_PAIRS
                                                        : IN_PAIRS,
                   .inputs = x->shape[1],
                   weights->shape[0],
                   x->strides[0],
                   x->strides[1],
                   .rows = 1};
    if (conv->kind != JOB_CONV || pool->kind != JOB_MAX_POOL || !has_one_type(conv, pool) || x->rank < 4 ||
        x->rank > 2 + AXES || conv->window.groups != 1 || stem->inputs > FEW_CHANNELS || stem->outputs > MOST_OUTPUTS ||
        !has_few_taps(stem, weights) || !describe_axes(conv, pool, stem) ||
        stem->axes[HEIGHT].pooled * stem->axes[WIDTH].pooled < 2 * (int64_t)LANES ||
        block_words(stem) * sizeof(real) > MOST_BLOCK_BYTES)
        return false;
    list_steps(stem); // for their count
    choose_rows(stem, x->shape[0] * stem->axes[DEPTH].pooled, conv->modes.threads);
    list_steps(stem);
    return true;
}

static void destroy(void *object) {
    StemKernel *self = object;
    fusion_free(self->activation);
    fusion_free(self->epilogue);
    free(self);
}

// Leaves `run` null if the convolution's epilogue is more than a bias and an activation.
static bk_error *complete(StemKernel *self, const Job *conv, const Job *pool) {
    const Stem *stem = &self->stem;
    if (conv->epilogue) {
        TRY(fusion_new_typed(conv, EPILOGUE, 1, REAL_DTYPE, true, &self->activation));
        if (conv->epilogue->output_count > 1 || !fusion_is_activation(self->activation))
            return NULL;
    }
    TRY(fusion_new_typed(pool, EPILOGUE, 1, stem->dtype, false, &self->epilogue));
    self->pool_arg = job_arg_count(conv);
    self->has_winners = pool->view_count > 2;
    self->blocks = conv->views[0].shape[0] * stem->axes[DEPTH].pooled * blocks_in_plane(stem);
    const int64_t cycles = view_elements(&conv->views[2]) * stem->step_count / (2 * (int64_t)LANES);
    self->spread = spread_work(conv->modes.threads, cycles, LEAST_TASK_CYCLES);
    self->spread.tasks = MIN(self->spread.tasks, self->blocks);
    reserve_bytes(&self->worker_bytes, (size_t)padded_bytes(stem));
    self->planes_at = reserve_bytes(&self->worker_bytes, (size_t)block_words(stem) * sizeof(real));
    size_t *total = &self->base.workspace_bytes;
    self->activation_at = reserve_bytes(total, fusion_workspace_bytes(self->activation));
    self->epilogue_at = reserve_bytes(total, fusion_workspace_bytes(self->epilogue));
    self->weights_at = reserve_bytes(total, (size_t)stem_weight_words(stem) * sizeof(real));
    self->workers_at = reserve_bytes(total, (size_t)self->spread.threads * self->worker_bytes);
    self->base.run = run;
    const bool in_pairs = stem->arithmetic != IN_F32;
    snprintf(self->base.algorithm, sizeof self->base.algorithm, "%s%sstem, %" PRId64 " blocks%s",
             in_pairs ? vector_microkernel_for(BK_BF16)->name : "", in_pairs ? " " : "", self->blocks,
             in_pairs || stem->dtype == BK_F32 ? "" : ", in f32");
    return NULL;
}

bk_error *prepare_stem(const Job *jobs, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    Stem stem;
    if (!describe(&jobs[0], &jobs[1], &stem))
        return NULL;
    StemKernel *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->stem = stem;
    bk_error *error = complete(self, &jobs[0], &jobs[1]);
    if (!error && !self->base.run) {
        release(self);
        return NULL;
    }
    return deliver(&self->base, error, kernel);
}
