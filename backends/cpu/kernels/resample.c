// A sparse matrix along the middle axis of (outer, length, inner), with vectors along the inner axis. Where that is
// too short, groups of outer lines are transposed so that they lie side by side.
#include "backends/cpu/kernels/resample.h"

#include <stdlib.h>

#include "backends/common/taps.h"
#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/gemm.h"

enum { STRIP = 4, SUMMED_TAPS = 128, LEAST_TASK_VECTORS = 3000, MAX_TURNED_BYTES = 1 << 20, FINISHED_BYTES = 16 << 10 };

typedef struct {
    Kernel base;
    Taps taps;
    real *weights;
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
ALWAYS_INLINE void mix_strip(const Resampler *self, real *y, const real *x, int64_t inner, int64_t position,
                             int vectors, int lanes) {
    const int64_t end = self->taps.starts[position + 1];
    vec totals[STRIP];
    UNROLLED for (int v = 0; v < vectors; v++) totals[v] = (vec){0};
    for (int64_t tap = self->taps.starts[position], first = tap; tap < end;) {
        vec sums[STRIP];
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] = -(vec){0}; // keeps the sign of a zero that is only copied
        const bool is_first = tap == first;
        for (const int64_t pause = MIN(tap + SUMMED_TAPS, end); tap < pause; tap++) {
            const real *source = x + self->taps.sources[tap] * inner;
            UNROLLED for (int v = 0; v < vectors; v++) sums[v] +=
                self->weights[tap] * (lanes == LANES ? vec_load(source + v * LANES) : vec_load_first(source, lanes));
        }
        UNROLLED for (int v = 0; v < vectors; v++) totals[v] = is_first ? sums[v] : totals[v] + sums[v];
    }
    UNROLLED for (int v = 0; v < vectors; v++) {
        if (lanes == LANES)
            vec_store(y + v * LANES, totals[v]);
        else
            vec_store_first(y, totals[v], lanes);
    }
}

// Positions `first` up to `end` of one outer line.
static void mix(const Resampler *self, real *y, const real *x, int64_t inner, int64_t first, int64_t end) {
    for (int64_t position = first; position < end; position++) {
        real *to = y + position * inner;
        int64_t done = 0;
        for (; done + STRIP * LANES <= inner; done += STRIP * LANES)
            mix_strip(self, to + done, x + done, inner, position, STRIP, LANES);
        for (; done + LANES <= inner; done += LANES)
            mix_strip(self, to + done, x + done, inner, position, 1, LANES);
        if (done < inner)
            mix_strip(self, to + done, x + done, inner, position, 1, (int)(inner - done));
    }
}

static void run_lines(void *context, int64_t task, int worker) {
    (void)worker;
    const Call *call = context;
    const Resampler *self = call->kernel;
    const real *x = call->launch->args[0].pointer;
    real *y = call->launch->args[1].pointer;
    const int64_t inner = self->inner, rows = self->outer * self->y_length;
    const int64_t end = part_start(rows, self->spread.tasks, task + 1);
    const int64_t most = MAX(FINISHED_BYTES / (inner * (int64_t)sizeof(real)), 1);
    for (int64_t row = part_start(rows, self->spread.tasks, task), count; row < end; row += count) {
        const int64_t line = row / self->y_length, first = row % self->y_length;
        count = MIN(MIN(end - row, self->y_length - first), most);
        mix(self, y + line * self->y_length * inner, x + line * self->x_length * inner, inner, first, first + count);
        if (call->epilogue) {
            const int64_t pixels = inner / self->channels;
            fusion_tile(call->epilogue, &(Tile){y + row * inner, self->channels, row * pixels, count * pixels, 1, 0,
                                                self->channels, task});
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

static bk_error *plan(Resampler *self, const Job *job) {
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
    const size_t turned_bytes =
        (size_t)round_up((self->x_length + self->y_length) * self->inner * VEC_BYTES, CACHE_LINE);
    const bool turns =
        !job->epilogue && self->inner <= LANES / 4 && self->outer >= 3 && turned_bytes <= MAX_TURNED_BYTES;
    self->turned_bytes = turns ? turned_bytes : 0;
    self->spread = spread_work(job->modes.threads, turns ? vectors / 4 : vectors, LEAST_TASK_VECTORS);
    self->channels = job->epilogue ? job->epilogue->shape[1] : 0;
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
    if (job->prologues[0] || is_converted(job, EPILOGUE) ||
        (job->epilogue && (inner % job->epilogue->shape[1] || inner < LANES)))
        return NULL;
    Resampler *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->base.run = run;
    return deliver(&self->base, plan(self, job), kernel);
}
