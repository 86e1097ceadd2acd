// Max pooling of bytes and of bf16 as they are: a vector holds four or two times as many as it would in f32.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/kernels/narrow/narrow.h"
#include "backends/cpu/kernels/sliding.h"

enum { AXES = 3, MOST_TAPS = 64, LEAST_TASK_CYCLES = 6000 };

typedef uint8_t Bytes __attribute__((vector_size(VEC_BYTES), aligned(1), may_alias));
typedef int16_t Shorts __attribute__((vector_size(VEC_BYTES), aligned(1), may_alias));

typedef struct {
    int64_t sources, targets, size, stride, dilation, pad;
} Axis;

typedef struct {
    Kernel base;
    Axis axes[AXES];
    int64_t lines, pixel_bytes;
    Spread spread;
    bool has_bytes;
} Pool;

typedef struct {
    const Pool *pool;
    const char *source;
    char *target;
} Call;

// The loops become single instructions.
ALWAYS_INLINE Bytes larger_bytes(Bytes a, Bytes b) {
    SIMD for (int i = 0; i < VEC_BYTES; i++) a[i] = MAX(a[i], b[i]);
    return a;
}

ALWAYS_INLINE Shorts larger_shorts(Shorts a, Shorts b) {
    SIMD for (int i = 0; i < VEC_BYTES / 2; i++) a[i] = MAX(a[i], b[i]);
    return a;
}

// Between the bits of a bf16 and an integer that has its place in the order. It is its own inverse.
ALWAYS_INLINE Shorts ordered(Shorts bits) { return bits ^ (bits >> 15 & INT16_MAX); }

ALWAYS_INLINE void pool_vector(bool has_bytes, char *to, const char *from, const int64_t *taps, int count) {
    enum { BF16_INFINITY = 0x7f80 };
    if (has_bytes) {
        Bytes best = {0};
        for (int t = 0; t < count; t++)
            best = larger_bytes(best, *(const Bytes *)(from + taps[t]));
        *(Bytes *)to = best;
        return;
    }
    Shorts best = ordered((Shorts){0} + (INT16_MIN | BF16_INFINITY)), magnitude = {0};
    for (int t = 0; t < count; t++) {
        const Shorts bits = *(const Shorts *)(from + taps[t]);
        best = larger_shorts(best, ordered(bits));
        magnitude = larger_shorts(magnitude, bits & INT16_MAX);
    }
    const Shorts is_nan = magnitude > BF16_INFINITY;
    *(Shorts *)to = (is_nan & magnitude) | (~is_nan & ordered(best));
}

// Replaces each of `count` offsets by those of the taps that a window has inside the image along one more axis.
static int spread_taps(const Axis *axis, int64_t target, int64_t step, const int64_t *from, int count, int64_t *to) {
    int made = 0;
    for (int64_t tap = 0, at = target * axis->stride - axis->pad; tap < axis->size; tap++, at += axis->dilation)
        for (int i = 0; i < count && at >= 0 && at < axis->sources; i++)
            to[made++] = from[i] + at * step;
    return made;
}

ALWAYS_INLINE void pool_line(bool has_bytes, const Call *call, int64_t line) {
    const Axis *deep = call->pool->axes, *down = deep + 1, across = deep[2];
    const int64_t bytes = call->pool->pixel_bytes, row_bytes = across.sources * bytes, plane = line / down->targets;
    const int64_t image = plane / deep->targets * deep->sources * down->sources * row_bytes;
    int64_t planes[MOST_TAPS], rows[MOST_TAPS], taps[MOST_TAPS];
    int row_count = spread_taps(deep, plane % deep->targets, down->sources * row_bytes, &image, 1, planes), count = 0;
    row_count = spread_taps(down, line % down->targets, row_bytes, planes, row_count, rows);
    const char *from = call->source;
    char *to = call->target + line * across.targets * bytes;
    for (int64_t x = 0; x < across.targets; x++, to += bytes) {
        const int64_t start = x * across.stride - across.pad;
        if (x && start >= across.stride && start + (across.size - 1) * across.dilation < across.sources) {
            from += across.stride * bytes; // this window and the last lie wholly inside
        } else {
            from = call->source;
            count = spread_taps(&across, x, bytes, rows, row_count, taps);
        }
        for (int64_t next = 0; next < bytes; next += VEC_BYTES)
            pool_vector(has_bytes, to + MIN(next, bytes - VEC_BYTES), from + MIN(next, bytes - VEC_BYTES), taps, count);
    }
}

static void run_task(void *context, int64_t task, int worker) {
    (void)worker;
    const Call *call = context;
    const Pool *pool = call->pool;
    const int64_t end = part_start(pool->lines, pool->spread.tasks, task + 1);
    for (int64_t line = part_start(pool->lines, pool->spread.tasks, task); line < end; line++)
        if (pool->has_bytes)
            pool_line(true, call, line);
        else
            pool_line(false, call, line);
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Pool *pool = (const Pool *)kernel;
    parallel_for(pool->spread.threads, pool->spread.tasks, run_task,
                 &(Call){pool, launch->args[0].pointer, launch->args[1].pointer});
    return NULL;
}

bk_error *prepare_narrow_pool(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", free};
    const View *x = &job->views[0], *y = &job->views[1];
    const Window *window = &job->window;
    const int64_t pixel_bytes = x->shape[1] * dtype_size(x->dtype), taps = shape_product(window->size, x->rank - 2);
    if (job->view_count > 2 || job_has_offer(job) || (x->dtype != BK_U8 && x->dtype != BK_BF16) ||
        y->dtype != x->dtype || x->rank - 2 > AXES || pixel_bytes < VEC_BYTES || taps > MOST_TAPS)
        return NULL;
    Pool *pool = object_new(&kind, sizeof *pool);
    if (!pool)
        return out_of_memory();
    for (int i = 0, own = x->rank - 2 - AXES; i < AXES; i++, own++) // missing axes are the first
        pool->axes[i] = own < 0 ? (Axis){1, 1, 1, 1, 1}
                                : (Axis){x->shape[own + 2],   y->shape[own + 2],     window->size[own],
                                         window->stride[own], window->dilation[own], window->pad_before[own]};
    pool->lines = y->shape[0] * pool->axes[0].targets * pool->axes[1].targets;
    pool->pixel_bytes = pixel_bytes;
    pool->has_bytes = x->dtype == BK_U8;
    pool->spread = spread_work(job->modes.threads, 2 * taps * view_bytes(y) / VEC_BYTES, LEAST_TASK_CYCLES);
    pool->spread.tasks = MIN(pool->spread.tasks, pool->lines);
    pool->base.run = run;
    snprintf(pool->base.algorithm, sizeof pool->base.algorithm, "max pool");
    *kernel = &pool->base;
    return NULL;
}
