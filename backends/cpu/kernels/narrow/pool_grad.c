// The gradient of max pooling on halves as they are, where windows do not overlap: it then only moves values.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/narrow/pool.h"

enum { HALF = sizeof(uint16_t), FINISHED_BYTES = 8 << 10 }; // that an epilogue gets at once, from the first cache

typedef struct {
    Kernel base;
    Axis axes[AXES];
    int64_t lines, channels; // of the result
    Spread spread;
    Fusion *epilogue;
} PoolGrad;

typedef struct {
    const PoolGrad *self;
    const char *gradient, *winners;
    char *result;
    const FusionRun *epilogue;
} Call;

// The window that a position lies in, and its tap there. False if there is none.
static bool find_window(const Axis *axis, int64_t position, int64_t *window, int64_t *tap) {
    *window = (position + axis->pad) / axis->stride;
    *tap = (position + axis->pad) % axis->stride;
    return *window < axis->targets && *tap < axis->size;
}

// The windows from pixel `first` of the gradient on, at their taps from `number` on.
ALWAYS_INLINE void spread_row(bool is_short, const Call *call, int64_t first, int64_t number, char *to) {
    const Axis across = call->self->axes[AXES - 1];
    const int64_t bytes = call->self->channels * HALF;
    const int in_vector = is_short ? (int)bytes : VEC_BYTES;
    const char *gradient = call->gradient + first * bytes, *winners = call->winners + first * bytes / HALF;
    for (int64_t window = 0; window < across.targets; window++, gradient += bytes, winners += bytes / HALF) {
        const int64_t start = window * across.stride - across.pad;
        const int64_t first_tap = MAX(0, -start), end_tap = MIN(across.size, across.sources - start);
        FOR_VECTORS(at, bytes, is_short) {
            const Shorts values = (Shorts)load_packed(gradient + at, in_vector, 1);
            Shorts taps_left = load_winners(winners + at / HALF, in_vector / HALF) - (int16_t)(number + first_tap);
            for (int64_t tap = first_tap; tap < end_tap; tap++, taps_left -= 1)
                store_packed(to + (start + tap) * bytes + at, (vec)(values & (taps_left == 0)), in_vector, 1);
        }
    }
}

static void make_line(const Call *call, int64_t line) {
    const Axis *deep = call->self->axes, *down = deep + 1, *across = deep + 2;
    const int64_t bytes = call->self->channels * HALF, plane = line / down->sources;
    char *to = call->result + line * across->sources * bytes;
    int64_t deep_window, deep_tap, down_window, down_tap;
    const bool is_read = find_window(deep, plane % deep->sources, &deep_window, &deep_tap) &&
                         find_window(down, line % down->sources, &down_window, &down_tap);
    const bool has_gaps =
        across->size < across->stride || across->targets * across->stride - across->pad < across->sources;
    if (!is_read || has_gaps)
        memset(to, 0, (size_t)(across->sources * bytes));
    if (!is_read)
        return;
    const int64_t row = (plane / deep->sources * deep->targets + deep_window) * down->targets + down_window;
    const int64_t number = (deep_tap * down->size + down_tap) * across->size;
    if (VEC_BYTES == 64 && bytes < VEC_BYTES)
        spread_row(true, call, row * across->targets, number, to);
    else
        spread_row(false, call, row * across->targets, number, to);
}

static void run_task(void *context, int64_t task, int worker) {
    (void)worker;
    const Call *call = context;
    const PoolGrad *self = call->self;
    const int64_t width = self->axes[AXES - 1].sources, line_bytes = width * self->channels * HALF;
    const int64_t end = part_start(self->lines, self->spread.tasks, task + 1);
    for (int64_t line = part_start(self->lines, self->spread.tasks, task), finished = line; line < end;) {
        make_line(call, line++);
        if (line < end && (line - finished) * line_bytes < FINISHED_BYTES)
            continue;
        fusion_tile(call->epilogue,
                    &(Tile){(real *)(call->result + finished * line_bytes), self->channels, finished * width,
                            (line - finished) * width, .channels = self->channels, .slot = task});
        finished = line;
    }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const PoolGrad *self = (const PoolGrad *)kernel;
    const Arg *args = launch->args;
    Call call = {self, args[0].pointer, args[1].pointer, args[2].pointer,
                 fusion_begin(self->epilogue, args, launch->workspace)};
    parallel_for(self->spread.threads, self->spread.tasks, run_task, &call);
    fusion_end(call.epilogue);
    return NULL;
}

static void destroy(void *object) {
    fusion_free(((PoolGrad *)object)->epilogue);
    free(object);
}

// An epilogue with inputs of its own outweighs the pooling, and is faster on tiles of f32.
static bool suits(const Job *job) {
    const View *dy = &job->views[0], *dx = &job->views[2];
    const Map *epilogue = job->epilogue;
    if (picked_type(job) != dx->dtype || dtype_size(dy->dtype) != HALF || job->views[1].dtype != BK_U8 ||
        job_has_prologue(job) ||
        (epilogue && (epilogue->input_count > 1 || epilogue->operands[0].dtype != dx->dtype)) || dx->rank - 2 > AXES ||
        !suits_vectors(dx->shape[1] * HALF))
        return false;
    for (int i = 0; i < dx->rank - 2; i++)
        if (job->window.dilation[i] != 1 || job->window.pad_before[i] < 0)
            return false;
    return true;
}

bk_error *prepare_narrow_pool_grad(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    if (!suits(job))
        return NULL;
    PoolGrad *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    const View *dy = &job->views[0], *dx = &job->views[2];
    describe_axes(&job->window, dx, dy, self->axes);
    self->lines = dx->shape[0] * self->axes[0].sources * self->axes[1].sources;
    self->channels = dx->shape[1];
    const int64_t vector_cycles = job->epilogue ? 8 : 4;
    self->spread = spread_work(job->modes.threads, vector_cycles * view_bytes(dx) / VEC_BYTES, LEAST_TASK_CYCLES);
    self->spread.tasks = MIN(self->spread.tasks, self->lines);
    bk_error *error = fusion_new_typed(job, EPILOGUE, self->spread.tasks, dx->dtype, false, &self->epilogue);
    self->base.workspace_bytes = fusion_workspace_bytes(self->epilogue);
    self->base.run = run;
    snprintf(self->base.algorithm, sizeof self->base.algorithm, "max pool gradient");
    return deliver(&self->base, error, kernel);
}
