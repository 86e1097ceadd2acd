// Max pooling of bytes and of bf16 as they are: a vector holds four or two times as many as it would in f32.
#include "backends/cpu/kernels/narrow/pool.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/kernels/sliding.h"

enum { BF16_INFINITY = 0x7f80 };

typedef enum { OF_BYTES, OF_HALVES, WITH_TAPS } Manner;

typedef struct {
    Kernel base;
    Axis axes[AXES];
    int64_t lines, pixel_bytes;
    Spread spread;
    Manner manner;
} Pool;

typedef struct {
    const Pool *pool;
    const char *source;
    char *target, *winners;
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

// The taps of a window that lie inside the image.
typedef struct {
    int count;
    int64_t offsets[MOST_TAPS];
    int16_t numbers[MOST_TAPS];
} Taps;

ALWAYS_INLINE vec largest_bytes(const char *from, const Taps *taps, int bytes) {
    Bytes best = {0};
    for (int t = 0; t < taps->count; t++)
        best = larger_bytes(best, (Bytes)load_packed(from + taps->offsets[t], bytes, 1));
    return (vec)best;
}

ALWAYS_INLINE vec largest_halves(const char *from, const Taps *taps, int bytes) {
    Shorts best = ordered((Shorts){0} + (INT16_MIN | BF16_INFINITY)), magnitude = {0};
    for (int t = 0; t < taps->count; t++) {
        const Shorts bits = (Shorts)load_packed(from + taps->offsets[t], bytes, 1);
        best = larger_shorts(best, ordered(bits));
        magnitude = larger_shorts(magnitude, bits & INT16_MAX);
    }
    return (vec)select_shorts(magnitude > BF16_INFINITY, magnitude, ordered(best));
}

// The first of equals wins, or the last NaN. The two zeros are equal.
ALWAYS_INLINE vec winning_halves(const char *from, const Taps *taps, int bytes, char *winners) {
    Shorts best = (Shorts){0} + INT16_MIN, value = (Shorts){0} + (INT16_MIN | BF16_INFINITY), winner = {0};
    for (int t = 0; t < taps->count; t++) {
        const Shorts bits = (Shorts)load_packed(from + taps->offsets[t], bytes, 1), magnitude = bits & INT16_MAX;
        const Shorts sign = bits >> 15, is_nan = magnitude > BF16_INFINITY;
        const Shorts rank = select_shorts(is_nan, (Shorts){0} + INT16_MAX, (magnitude ^ sign) - sign);
        const Shorts wins = (rank > best) | is_nan;
        value = select_shorts(wins, bits, value);
        winner = select_shorts(wins, (Shorts){0} + taps->numbers[t], winner);
        best = larger_shorts(best, rank);
    }
    store_winners(winners, winner, bytes / 2);
    return (vec)value;
}

// Replaces each tap by those that a window has inside the image along one more axis, which varies fastest.
static void spread_taps(const Axis *axis, int64_t target, int64_t step, const Taps *from, Taps *to) {
    to->count = 0;
    for (int i = 0; i < from->count; i++)
        for (int64_t tap = 0, at = target * axis->stride - axis->pad; tap < axis->size; tap++, at += axis->dilation)
            if (at >= 0 && at < axis->sources) {
                to->offsets[to->count] = from->offsets[i] + at * step;
                to->numbers[to->count++] = (int16_t)(from->numbers[i] * axis->size + tap);
            }
}

ALWAYS_INLINE void pool_line(Manner manner, bool is_short, const Call *call, int64_t line) {
    const Axis *deep = call->pool->axes, *down = deep + 1, across = deep[2];
    const int64_t bytes = call->pool->pixel_bytes, row_bytes = across.sources * bytes, plane = line / down->targets;
    const int in_vector = is_short ? (int)bytes : VEC_BYTES;
    Taps rows, taps;
    rows.count = 1;
    rows.offsets[0] = plane / deep->targets * deep->sources * down->sources * row_bytes;
    rows.numbers[0] = 0;
    spread_taps(deep, plane % deep->targets, down->sources * row_bytes, &rows, &taps);
    spread_taps(down, line % down->targets, row_bytes, &taps, &rows);
    const char *from = call->source;
    char *target = call->target, *winners = call->winners;
    for (int64_t x = 0, to = line * across.targets * bytes; x < across.targets; x++, to += bytes) {
        const int64_t start = x * across.stride - across.pad;
        if (x && start >= across.stride && start + (across.size - 1) * across.dilation < across.sources) {
            from += across.stride * bytes; // this window and the last lie wholly inside
        } else {
            from = call->source;
            spread_taps(&across, x, bytes, &rows, &taps);
        }
        FOR_VECTORS(at, bytes, is_short) {
            const vec result = manner == OF_BYTES ? largest_bytes(from + at, &taps, in_vector)
                               : manner == OF_HALVES
                                   ? largest_halves(from + at, &taps, in_vector)
                                   : winning_halves(from + at, &taps, in_vector, winners + (to + at) / 2);
            store_packed(target + to + at, result, in_vector, 1);
        }
    }
}

ALWAYS_INLINE void pool_lines(Manner manner, const Call *call, int64_t task) {
    const Pool *pool = call->pool;
    const int64_t end = part_start(pool->lines, pool->spread.tasks, task + 1);
    for (int64_t line = part_start(pool->lines, pool->spread.tasks, task); line < end; line++)
        if (VEC_BYTES == 64 && pool->pixel_bytes < VEC_BYTES)
            pool_line(manner, true, call, line);
        else
            pool_line(manner, false, call, line);
}

static void run_task(void *context, int64_t task, int worker) {
    (void)worker;
    const Call *call = context;
    if (call->pool->manner == OF_BYTES)
        pool_lines(OF_BYTES, call, task);
    else if (call->pool->manner == OF_HALVES)
        pool_lines(OF_HALVES, call, task);
    else
        pool_lines(WITH_TAPS, call, task);
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Pool *pool = (const Pool *)kernel;
    parallel_for(pool->spread.threads, pool->spread.tasks, run_task,
                 &(Call){pool, launch->args[0].pointer, launch->args[1].pointer,
                         pool->manner == WITH_TAPS ? launch->args[2].pointer : NULL});
    return NULL;
}

bk_error *prepare_narrow_pool(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", free};
    const View *x = &job->views[0], *y = &job->views[1];
    const Window *window = &job->window;
    const int64_t pixel_bytes = x->shape[1] * dtype_size(x->dtype), taps = shape_product(window->size, x->rank - 2);
    const bool has_taps = job->view_count > 2;
    const bool suits_type =
        has_taps ? x->dtype == BK_BF16 && job->views[2].dtype == BK_U8 : x->dtype == BK_U8 || x->dtype == BK_BF16;
    if (!suits_type || job_has_offer(job) || y->dtype != x->dtype || x->rank - 2 > AXES ||
        !suits_vectors(pixel_bytes) || taps > MOST_TAPS)
        return NULL;
    Pool *pool = object_new(&kind, sizeof *pool);
    if (!pool)
        return out_of_memory();
    describe_axes(window, x, y, pool->axes);
    pool->lines = y->shape[0] * pool->axes[0].targets * pool->axes[1].targets;
    pool->pixel_bytes = pixel_bytes;
    pool->manner = has_taps ? WITH_TAPS : x->dtype == BK_U8 ? OF_BYTES : OF_HALVES;
    pool->spread = spread_work(job->modes.threads, 2 * taps * view_bytes(y) / VEC_BYTES, LEAST_TASK_CYCLES);
    pool->spread.tasks = MIN(pool->spread.tasks, pool->lines);
    pool->base.run = run;
    snprintf(pool->base.algorithm, sizeof pool->base.algorithm, "max pool");
    *kernel = &pool->base;
    return NULL;
}
