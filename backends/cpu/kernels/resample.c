// A sparse matrix along the middle axis of (outer, length, inner), with vectors along the inner axis. Where that is
// too short, groups of outer lines are transposed so that they lie side by side.
#include "backends/cpu/kernels/resample.h"

#include <stdlib.h>

#include "backends/common/taps.h"
#include "backends/cpu/kernels/conversions.h"
#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/gemm.h"

enum { STRIP = 4, SUMMED_TAPS = 128, LEAST_TASK_VECTORS = 3000, MAX_TURNED_BYTES = 1 << 20, FINISHED_BYTES = 16 << 10 };

typedef struct {
    Kernel base;
    Taps taps;
    real *weights;
    DType dtype; // of both views: the lane's own, or a half type
    int64_t outer, x_length, y_length, inner;
    Spread spread;
    size_t turned_bytes; // for each worker, or 0 if lines stay as they are
    Fusion *epilogue;
    int64_t channels; // of the epilogue
} Resampler;

typedef struct {
    const Resampler *kernel;
    const Launch *launch;
    const FusionRun *epilogue;
} Call;

// `vectors` side by side, or one with fewer `lanes`. Long sums go in two steps, so that they do not drift.
ALWAYS_INLINE void mix_strip(const Resampler *self, DType dtype, char *y, const char *x, int64_t row_bytes,
                             int64_t position, int vectors, int lanes) {
    const int64_t end = self->taps.starts[position + 1], step = (int64_t)LANES * dtype_size(dtype);
    const bool alternates = dtype == BK_BF16 && vectors % 2 == 0;
    vec totals[STRIP];
    UNROLLED for (int v = 0; v < vectors; v++) totals[v] = (vec){0};
    for (int64_t tap = self->taps.starts[position], first = tap; tap < end;) {
        vec sums[STRIP];
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] = -(vec){0}; // keeps the sign of a zero that is only copied
        const bool is_first = tap == first;
        for (const int64_t pause = MIN(tap + SUMMED_TAPS, end); tap < pause; tap++) {
            const char *source = x + self->taps.sources[tap] * row_bytes;
            UNROLLED for (int v = 0; v < vectors; v++) sums[v] +=
                self->weights[tap] * (alternates ? load_alternate_bf16(source + (v & ~1) * step, v % 2)
                                                 : load_as(REAL_DTYPE, source + v * step, lanes, dtype));
        }
        UNROLLED for (int v = 0; v < vectors; v++) totals[v] = is_first ? sums[v] : totals[v] + sums[v];
    }
    UNROLLED for (int v = 0; v < vectors; v += 1 + alternates) {
        if (alternates)
            store_alternate_bf16(y + v * step, totals[v], totals[v + 1]);
        else
            store_as(dtype, y + v * step, totals[v], lanes);
    }
}

ALWAYS_INLINE void mix_as(const Resampler *self, DType dtype, char *y, const char *x, int64_t inner, int64_t first,
                          int64_t end) {
    const int64_t step = (int64_t)LANES * dtype_size(dtype), bytes = inner * dtype_size(dtype);
    for (int64_t position = first; position < end; position++) {
        char *to = y + position * bytes;
        int64_t done = 0;
        for (; done + STRIP * step <= bytes; done += STRIP * step)
            mix_strip(self, dtype, to + done, x + done, bytes, position, STRIP, LANES);
        for (; done + 2 * step <= bytes; done += 2 * step)
            mix_strip(self, dtype, to + done, x + done, bytes, position, 2, LANES);
        for (; done + step <= bytes; done += step)
            mix_strip(self, dtype, to + done, x + done, bytes, position, 1, LANES);
        if (done < bytes)
            mix_strip(self, dtype, to + done, x + done, bytes, position, 1, (int)(inner % LANES));
    }
}

// Positions `first` up to `end` of one outer line.
static void mix(const Resampler *self, void *y, const void *x, int64_t inner, int64_t first, int64_t end) {
    if (REAL_BITS == 32 && self->dtype == BK_BF16)
        mix_as(self, BK_BF16, y, x, inner, first, end);
    else if (REAL_BITS == 32 && self->dtype == BK_F16)
        mix_as(self, BK_F16, y, x, inner, first, end);
    else
        mix_as(self, REAL_DTYPE, y, x, inner, first, end);
}

static void run_lines(void *context, int64_t task, int worker) {
    (void)worker;
    const Call *call = context;
    const Resampler *self = call->kernel;
    const char *x = call->launch->args[0].pointer;
    char *y = call->launch->args[1].pointer;
    const int64_t inner = self->inner, bytes = inner * dtype_size(self->dtype), rows = self->outer * self->y_length;
    const int64_t end = part_start(rows, self->spread.tasks, task + 1);
    const int64_t most = MAX(FINISHED_BYTES / bytes, 1);
    for (int64_t row = part_start(rows, self->spread.tasks, task), count; row < end; row += count) {
        const int64_t line = row / self->y_length, first = row % self->y_length;
        count = MIN(MIN(end - row, self->y_length - first), most);
        mix(self, y + line * self->y_length * bytes, x + line * self->x_length * bytes, inner, first, first + count);
        if (call->epilogue) {
            const int64_t pixels = inner / self->channels;
            fusion_tile(call->epilogue, &(Tile){(real *)(y + row * bytes), self->channels, row * pixels, count * pixels,
                                                1, 0, self->channels, task});
        }
    }
}

static void run_turned(void *context, int64_t task, int worker) {
    const Call *call = context;
    const Resampler *self = call->kernel;
    const int64_t x_line = self->x_length * self->inner, y_line = self->y_length * self->inner;
    real *x = (real *)((char *)call->launch->workspace + (size_t)worker * self->turned_bytes), *y = x + x_line * LANES;
    const int64_t groups = divide_up(self->outer, LANES), end = part_start(groups, self->spread.tasks, task + 1);
    for (int64_t group = part_start(groups, self->spread.tasks, task); group < end; group++) {
        const int64_t line = group * LANES, count = MIN(LANES, self->outer - line);
        if (count < LANES)
            memset(x, 0, (size_t)x_line * sizeof(vec));
        transpose_block(x, LANES, (const real *)call->launch->args[0].pointer + line * x_line, x_line, count, x_line);
        mix(self, y, x, self->inner * LANES, 0, self->y_length);
        transpose_block((real *)call->launch->args[1].pointer + line * y_line, y_line, y, LANES, y_line, count);
    }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Resampler *self = (const Resampler *)kernel;
    Call call = {self, launch, fusion_begin(self->epilogue, launch->args, launch->workspace)};
    parallel_for(self->spread.threads, self->spread.tasks, self->turned_bytes ? run_turned : run_lines, &call);
    fusion_end(call.epilogue);
    return NULL;
}

static size_t turned_bytes(const Job *job) {
    const int64_t *x = job->views[0].shape, *y = job->views[1].shape;
    const int64_t bytes = round_up((x[1] + y[1]) * x[2] * VEC_BYTES, CACHE_LINE);
    return !job->epilogue && x[2] <= LANES / 4 && x[0] >= 3 && bytes <= MAX_TURNED_BYTES ? (size_t)bytes : 0;
}

static bk_error *plan(Resampler *self, const Job *job) {
    self->dtype = job->views[0].dtype;
    self->outer = job->views[0].shape[0];
    self->x_length = job->views[0].shape[1];
    self->y_length = job->views[1].shape[1];
    self->inner = job->views[0].shape[2];
    TRY(taps_new(&job->resample, self->x_length, self->y_length, &self->taps));
    const int64_t count = self->taps.starts[self->y_length];
    if (!(self->weights = malloc((size_t)MAX(count, 1) * sizeof(real))))
        return out_of_memory();
    for (int64_t i = 0; i < count; i++)
        self->weights[i] = (real)self->taps.weights[i];

    const int64_t vectors = self->outer * (count + self->y_length) * divide_up(self->inner, LANES);
    self->turned_bytes = turned_bytes(job);
    const bool turns = self->turned_bytes;
    self->spread = spread_work(job->modes.threads, turns ? vectors / 4 : vectors, LEAST_TASK_VECTORS);
    self->channels = job->epilogue ? job->epilogue->shape[1] : 0;
    if (job->epilogue)
        TRY(fusion_new(job, EPILOGUE, self->spread.tasks, &self->epilogue));
    self->base.workspace_bytes =
        fusion_workspace_bytes(self->epilogue) + self->turned_bytes * (size_t)self->spread.threads;
    strcpy(self->base.algorithm, turns ? "resample, transposed" : "resample");
    return NULL;
}

static void destroy(void *object) {
    Resampler *self = object;
    taps_free(&self->taps);
    fusion_free(self->epilogue);
    free(self->weights);
    free(self);
}

bk_error *prepare_resample(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    const int64_t inner = job->views[0].shape[2];
    if (job->prologues[0] || (job->epilogue && (inner % job->epilogue->shape[1] || inner < LANES)))
        return NULL;
    if ((job->epilogue || turned_bytes(job)) && (job->views[0].dtype != REAL_DTYPE || is_converted(job, EPILOGUE)))
        return NULL; // both work on reals
    Resampler *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->base.run = run;
    return deliver(&self->base, plan(self, job), kernel);
}
