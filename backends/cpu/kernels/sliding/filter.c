// Depthwise convolution of fewer channels than fill a vector, such as a blur of an RGB image. Vectors run along the
// image's rows instead, over several pixels and their channels. A box of the source is first copied with its padding.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/sliding.h"

enum { BOX_ROWS = 32, BOX_ROW_ELEMENTS = 768, MOST_BOX_BYTES = 1 << 20, LEAST_TASK_CYCLES = 6000 };
enum { STRIP = VEC_REGISTERS / 4, SUMMED_TAPS = 64 };

// Target i reads the sources i - pad + t * dilation, for each t below `taps`.
typedef struct {
    int64_t sources, targets, taps, dilation, pad;
    int64_t source_stride;
    int64_t boxes; // that the targets are cut into
} Axis;

typedef struct {
    Kernel base;
    Axis down, across;
    int64_t images, image_stride, channels, channel_stride;
    int64_t pitch; // of a box's rows of sources, in elements
    DType source_type;
    bool is_flipped; // a data gradient takes the taps backwards
    bool is_dense, converts_target;
    Spread spread;
    Fusion *prologue, *epilogue;
    size_t prologue_at, epilogue_at, taps_at, workers_at, worker_bytes, results_at;
} Filter;

typedef struct {
    vec weights;    // lane i has that of channel i % channels
    int64_t offset; // in the box
} Tap;

typedef struct {
    const Filter *kernel;
    const Arg *args;
    const Tap *taps;
    const FusionRun *prologue, *epilogue;
    Scratch scratch;
} Call;

typedef struct {
    int64_t first, count;
} Range;

static Range box_targets(const Axis *axis, int64_t box) {
    const int64_t first = part_start(axis->targets, axis->boxes, box);
    return (Range){first, part_start(axis->targets, axis->boxes, box + 1) - first};
}

static Range sources_of(const Axis *axis, Range targets) {
    return (Range){targets.first - axis->pad, targets.count + (axis->taps - 1) * axis->dilation};
}

static void copy_pixels(const Call *call, real *to, int64_t image, int64_t row, Range pixels) {
    const Filter *self = call->kernel;
    const int64_t channels = self->channels, step = self->across.source_stride;
    if (call->prologue) {
        const int64_t pixel = (image * self->down.sources + row) * self->across.sources + pixels.first;
        fusion_tile(call->prologue, &(Tile){to, channels, pixel, pixels.count, 1, 0, channels});
        return;
    }
    const void *source = call->args[0].pointer;
    int64_t at = image * self->image_stride + row * self->down.source_stride + pixels.first * step;
    if (self->is_dense) {
        memcpy(to, (const real *)source + at, (size_t)(pixels.count * channels) * sizeof(real));
        return;
    }
    for (int64_t channel = 0; channel < channels; channel++, at += self->channel_stride)
        for (int64_t i = 0; i < pixels.count; i++)
            to[i * channels + channel] = self->source_type == REAL_DTYPE
                                             ? ((const real *)source)[at + i * step]
                                             : (real)load_float(source, self->source_type, at + i * step);
}

static void fill_box(const Call *call, real *box, int64_t image, Range rows, Range columns) {
    const Filter *self = call->kernel;
    const int64_t first = MAX(columns.first, 0);
    const Range inside = {first, MIN(columns.first + columns.count, self->across.sources) - first};
    memset(box, 0, (size_t)(rows.count * self->pitch) * sizeof(real));
    for (int64_t row = MAX(rows.first, 0); inside.count > 0 && row < MIN(rows.first + rows.count, self->down.sources);
         row++)
        copy_pixels(call, box + (row - rows.first) * self->pitch + (first - columns.first) * self->channels, image, row,
                    inside);
}

// Long sums go in two steps, so that they do not drift.
ALWAYS_INLINE void filter_strip(const Tap *tap, const Tap *end, real *to, const real *from, int64_t step, int vectors) {
    vec totals[STRIP];
    UNROLLED for (int v = 0; v < vectors; v++) totals[v] = (vec){0};
    while (tap < end) {
        vec sums[STRIP];
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] = (vec){0};
        for (const Tap *pause = tap + MIN(end - tap, SUMMED_TAPS); tap < pause; tap++) {
            const real *source = from + tap->offset;
            UNROLLED for (int v = 0; v < vectors; v++) sums[v] += tap->weights * vec_load(source + v * step);
        }
        UNROLLED for (int v = 0; v < vectors; v++) totals[v] += sums[v];
    }
    UNROLLED for (int v = 0; v < vectors; v++) vec_store(to + v * step, totals[v]);
}

// Each vector starts at a pixel, so neighbours may overlap. The last reads and writes up to a vector too far.
static void filter_row(const Call *call, real *to, const real *from, int64_t length) {
    const Filter *self = call->kernel;
    const Tap *end = call->taps + self->down.taps * self->across.taps;
    const int64_t step = LANES - LANES % self->channels;
    int64_t done = 0;
    UNROLLED for (int vectors = STRIP; vectors; vectors /= 2) {
        for (; done + (vectors - 1) * step < length; done += vectors * step)
            filter_strip(call->taps, end, to + done, from + done, step, vectors);
    }
}

static void run_box(const Call *call, int64_t number, int64_t task, char *scratch) {
    const Filter *self = call->kernel;
    const int64_t band = number / self->across.boxes, image = band / self->down.boxes, channels = self->channels;
    const Range rows = box_targets(&self->down, band % self->down.boxes);
    const Range columns = box_targets(&self->across, number % self->across.boxes);
    real *box = (real *)scratch, *results = (real *)(scratch + self->results_at);
    fill_box(call, box, image, sources_of(&self->down, rows), sources_of(&self->across, columns));
    const int64_t length = columns.count * channels;
    const int64_t together = self->across.boxes == 1 ? rows.count : 1; // whole rows follow each other in the view
    for (int64_t row = 0; row < rows.count; row += together) {
        for (int64_t i = 0; i < together; i++)
            filter_row(call, results + i * length, box + (row + i) * self->pitch, length);
        const int64_t pixel = (image * self->down.targets + rows.first + row) * self->across.targets + columns.first;
        real *finished = results;
        if (!self->converts_target)
            finished = memcpy((real *)call->args[2].pointer + pixel * channels, results,
                              (size_t)(together * length) * sizeof(real));
        fusion_tile(call->epilogue, &(Tile){finished, channels, pixel, together * columns.count, 1, 0, channels, task});
    }
}

static int64_t box_count(const Filter *self) { return self->images * self->down.boxes * self->across.boxes; }

static void run_task(void *context, int64_t task, int worker) {
    const Call *call = context;
    const int64_t boxes = box_count(call->kernel), tasks = call->kernel->spread.tasks;
    for (int64_t number = part_start(boxes, tasks, task); number < part_start(boxes, tasks, task + 1); number++)
        run_box(call, number, task, scratch_of_worker(call->scratch, worker));
}

static void list_taps(const Filter *self, const real *weights, Tap *taps) {
    const int64_t width = self->across.taps, count = self->down.taps * width;
    for (int64_t t = 0; t < count; t++) {
        taps[t].offset =
            t / width * self->down.dilation * self->pitch + t % width * self->across.dilation * self->channels;
        for (int lane = 0; lane < LANES; lane++)
            taps[t].weights[lane] = lane < self->channels
                                        ? weights[lane * count + (self->is_flipped ? count - 1 - t : t)]
                                        : taps[t].weights[lane - self->channels];
    }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Filter *self = (const Filter *)kernel;
    char *workspace = launch->workspace;
    Tap *taps = (Tap *)(workspace + self->taps_at);
    list_taps(self, launch->args[1].pointer, taps);
    Call call = {self,
                 launch->args,
                 taps,
                 fusion_begin(self->prologue, launch->args, workspace + self->prologue_at),
                 fusion_begin(self->epilogue, launch->args, workspace + self->epilogue_at),
                 scratch_borrow(self->spread.threads, self->worker_bytes, workspace + self->workers_at)};
    parallel_for(self->spread.threads, self->spread.tasks, run_task, &call);
    scratch_return(call.scratch);
    fusion_end(call.epilogue);
    return NULL;
}

// ---- Planning ----

// Counted from the last axis. A signal is an image of one row.
static Axis describe_axis(const Job *job, int from_last, int64_t box_length) {
    const View *source = &job->views[0];
    const int axis = source->rank - 1 - from_last, own = axis - 2;
    if (own < 0)
        return (Axis){.sources = 1, .targets = 1, .taps = 1, .boxes = 1};
    const Window *window = &job->window;
    const int64_t targets = job->views[2].shape[axis], reach = (window->size[own] - 1) * window->dilation[own];
    return (Axis){source->shape[axis],
                  targets,
                  window->size[own],
                  window->dilation[own],
                  job->kind == JOB_CONV ? window->pad_before[own] : reach - window->pad_before[own],
                  source->strides[axis],
                  divide_up(targets, box_length)};
}

static int64_t longest_box(const Axis *axis) { return divide_up(axis->targets, axis->boxes); }
static int64_t most_sources(const Axis *axis) { return sources_of(axis, (Range){0, longest_box(axis)}).count; }

bool is_filter(const Job *job) {
    const View *source = &job->views[0], *weights = &job->views[1];
    const int64_t channels = job->window.groups;
    if (job->kind == JOB_CONV_WEIGHT_GRAD || source->rank > 4 || weights->shape[0] != channels ||
        weights->shape[1] > 1 || channels > LANES * 3 / 4 || job->prologues[1] || spread_stride(job) ||
        !has_unit_strides(job))
        return false;
    const bool fills_a_vector = job->views[2].shape[source->rank - 1] * channels >= LANES;
    return fills_a_vector && (is_channels_last(source) || (!job->prologues[0] && dtype_is_float(source->dtype)));
}

static bk_error *lay_out_workspace(Filter *self, const Job *job) {
    size_t *total = &self->base.workspace_bytes, *own = &self->worker_bytes;
    if (self->is_dense)
        TRY(fusion_new(job, 0, self->spread.tasks, &self->prologue));
    TRY(fusion_new(job, EPILOGUE, self->spread.tasks, &self->epilogue));
    self->prologue_at = reserve_bytes(total, fusion_workspace_bytes(self->prologue));
    self->epilogue_at = reserve_bytes(total, fusion_workspace_bytes(self->epilogue));
    self->taps_at = reserve_bytes(total, (size_t)(self->down.taps * self->across.taps) * sizeof(Tap));
    reserve_bytes(own, (size_t)(most_sources(&self->down) * self->pitch) * sizeof(real));
    const int64_t results = longest_box(&self->down) * longest_box(&self->across) * self->channels;
    self->results_at = reserve_bytes(own, (size_t)(results + LANES) * sizeof(real));
    self->workers_at = reserve_bytes(total, *own * (size_t)self->spread.threads);
    return NULL;
}

static void destroy(void *object) {
    Filter *self = object;
    fusion_free(self->prologue);
    fusion_free(self->epilogue);
    free(self);
}

bk_error *prepare_filter(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    const View *source = &job->views[0];
    const int64_t channels = source->shape[1];
    const Axis across = describe_axis(job, 0, BOX_ROW_ELEMENTS / channels);
    const int64_t least_bands = divide_up(MAX(job->modes.threads, 1), source->shape[0] * across.boxes);
    const Axis down = describe_axis(job, 1, MIN(divide_up(job->views[2].shape[2], least_bands), BOX_ROWS));
    const int64_t pitch = most_sources(&across) * channels + LANES;
    if (most_sources(&down) > MOST_BOX_BYTES / (int64_t)sizeof(real) / pitch)
        return NULL;
    Filter *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    *self = (Filter){self->base,
                     down,
                     across,
                     source->shape[0],
                     source->strides[0],
                     channels,
                     source->strides[1],
                     pitch,
                     source->dtype,
                     .is_flipped = job->kind == JOB_CONV_DATA_GRAD,
                     .is_dense = is_channels_last(source),
                     .converts_target = is_converted(job, EPILOGUE)};
    const int64_t vectors = self->images * down.targets * divide_up(across.targets * channels, LANES);
    self->spread = spread_work(job->modes.threads, vectors * (4 + down.taps * across.taps), LEAST_TASK_CYCLES);
    self->spread.tasks = MIN(self->spread.tasks, box_count(self));
    self->spread.threads = (int)MIN(self->spread.threads, self->spread.tasks);
    self->base.run = run;
    snprintf(self->base.algorithm, sizeof self->base.algorithm, "filter");
    return deliver(&self->base, lay_out_workspace(self, job), kernel);
}
