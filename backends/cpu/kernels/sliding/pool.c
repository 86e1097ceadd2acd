// Max pooling and its gradient. The gradient gathers, so that each element is written once and by one task.
#include <math.h>
#include <stdio.h>

#include "backends/cpu/kernels/sliding.h"
#include "backends/cpu/kernels/sliding/walk.h"

enum { STRIP = 4 }; // vectors of channels at once

typedef struct {
    Walk walk;
    DType tap_type; // 0 without taps
} PoolKernel;

typedef struct {
    WalkRun run;
    DType tap_type;
    char *taps;
    LineOperation operation;
} Call;

ALWAYS_INLINE vec_mask load_taps(const char *from, DType type, int lanes) {
    vec_mask taps = {0};
#if defined(__AVX512F__) && REAL_BITS == 32
    if (type == BK_U8)
        return (vec_mask)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1U << lanes) - 1, from));
#elif defined(__AVX2__) && REAL_BITS == 32
    if (type == BK_U8 && lanes == LANES)
        return (vec_mask)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
#endif
    for (int lane = 0; lane < lanes; lane++)
        taps[lane] = type == BK_U8 ? ((const uint8_t *)from)[lane] : ((const int32_t *)from)[lane];
    return taps;
}

ALWAYS_INLINE void store_taps(char *to, vec_mask taps, DType type, int lanes) {
#if defined(__AVX512F__) && REAL_BITS == 32
    if (type == BK_U8) {
        _mm_mask_storeu_epi8(to, (1U << lanes) - 1, _mm512_cvtepi32_epi8((__m512i)taps));
        return;
    }
#elif defined(__AVX2__) && REAL_BITS == 32
    if (type == BK_U8 && lanes == LANES) {
        const __m128i pairs =
            _mm_packs_epi32(_mm256_castsi256_si128((__m256i)taps), _mm256_extracti128_si256((__m256i)taps, 1));
        _mm_storel_epi64((void *)to, _mm_packus_epi16(pairs, pairs));
        return;
    }
#endif
    for (int lane = 0; lane < lanes; lane++) {
        if (type == BK_U8)
            ((uint8_t *)to)[lane] = (uint8_t)taps[lane];
        else
            ((int32_t *)to)[lane] = (int32_t)taps[lane];
    }
}

// The taps of one target that are not padding, in each row.
typedef struct {
    int64_t source, number, count;
} Reach;

ALWAYS_INLINE Reach reach_of(const Line *line, int64_t target) {
    const Phase *phase = &line->phase;
    Reach reach = {phase->first + target * phase->step, phase->number, phase->taps};
    for (; reach.count > 0 && reach.source < 0; reach.count--, reach.number += phase->number_step)
        reach.source += phase->tap_step;
    while (reach.count > 0 && reach.source + (reach.count - 1) * phase->tap_step >= line->width)
        reach.count--;
    return reach;
}

// Some vectors of one target's channels. Only a lone vector may have fewer lanes.
typedef struct {
    int vectors, lanes;
    int64_t channels[STRIP];
} Strip;

#define FOR_VECTORS(v) UNROLLED for (int v = 0; v < strip.vectors; v++)

ALWAYS_INLINE vec load(const real *from, int lanes) {
    return lanes == LANES ? vec_load(from) : vec_load_first(from, lanes);
}

ALWAYS_INLINE void store(real *to, vec value, int lanes) {
    if (lanes == LANES)
        vec_store(to, value);
    else
        vec_store_first(to, value, lanes);
}

ALWAYS_INLINE void find_maxima(const Line *line, const Call *call, DType tap_type, int64_t target, Strip strip) {
    const Reach reach = reach_of(line, target);
    const int64_t tap_stride = line->phase.tap_step * line->source_stride;
    vec best[STRIP];
    vec_mask taps[STRIP];
    FOR_VECTORS(v) {
        best[v] = vec_splat(-INFINITY);
        taps[v] = (vec_mask){0} + (real_bits)(line->row_count && reach.count ? line->rows->number + reach.number : 0);
    }
    for (const SourceRow *row = line->rows; row < line->rows + line->row_count; row++) {
        const real *source = row->at + reach.source * line->source_stride;
        for (int64_t t = 0; t < reach.count; t++, source += tap_stride) {
            const vec_mask number = (vec_mask){0} + (real_bits)(row->number + reach.number + t);
            FOR_VECTORS(v) {
                const vec value = load(source + strip.channels[v], strip.lanes);
                const vec_mask wins = (value > best[v]) | (value != value);
                best[v] = vec_select(wins, value, best[v]);
                taps[v] = (vec_mask)vec_select(wins, (vec)number, (vec)taps[v]);
            }
        }
    }
    const int64_t element = (line->pixel + target) * call->run.walk->channels + line->channel;
    FOR_VECTORS(v) {
        store(line->target + target * line->target_stride + strip.channels[v], best[v], strip.lanes);
        if (tap_type)
            store_taps(call->taps + (element + strip.channels[v]) * dtype_size(tap_type), taps[v], tap_type,
                       strip.lanes);
    }
}

ALWAYS_INLINE void gather_gradients(const Line *line, const Call *call, DType tap_type, int64_t target, Strip strip) {
    const Reach reach = reach_of(line, target);
    const int64_t size = dtype_size(tap_type), channels = call->run.walk->channels, tap_step = line->phase.tap_step;
    vec sums[STRIP];
    FOR_VECTORS(v) sums[v] = (vec){0};
    for (const SourceRow *row = line->rows; row < line->rows + line->row_count; row++) {
        const real *source = row->at + reach.source * line->source_stride;
        const char *taps = call->taps + ((row->pixel + reach.source) * channels + line->channel) * size;
        for (int64_t t = 0; t < reach.count;
             t++, source += tap_step * line->source_stride, taps += tap_step * channels * size) {
            const real_bits number = (real_bits)(row->number + reach.number + t * line->phase.number_step);
            FOR_VECTORS(v) {
                const vec_mask won = load_taps(taps + strip.channels[v] * size, tap_type, strip.lanes) == number;
                sums[v] += vec_select(won, load(source + strip.channels[v], strip.lanes), (vec){0});
            }
        }
    }
    FOR_VECTORS(v) store(line->target + target * line->target_stride + strip.channels[v], sums[v], strip.lanes);
}

ALWAYS_INLINE void run_strip(const Line *line, const Call *call, bool gradient, DType tap_type, int64_t first,
                             int vectors, int lanes) {
    Strip strip = {vectors, lanes};
    FOR_VECTORS(v) strip.channels[v] = vector_start(line->channels, first + v);
    for (int64_t target = 0; target < line->count; target++)
        (gradient ? gather_gradients : find_maxima)(line, call, tap_type, target, strip);
}

ALWAYS_INLINE void run_line(const Line *shared, const Call *shared_call, bool gradient, DType tap_type) {
    const Line line = *shared; // copies, which no store can change
    const Call call = *shared_call;
    const int64_t vectors = divide_up(line.channels, LANES);
    if (line.channels <= LANES || tap_type == BK_I32) {
        for (int64_t first = 0; first < vectors; first++)
            run_strip(&line, &call, gradient, tap_type, first, 1, (int)MIN(line.channels, LANES));
        return;
    }
    for (int64_t first = 0; first < vectors; first += STRIP) {
        if (vectors - first > STRIP / 2)
            run_strip(&line, &call, gradient, tap_type, first, STRIP, LANES);
        else
            run_strip(&line, &call, gradient, tap_type, first, STRIP / 2, LANES);
    }
}

static void pool_line(const Line *line, void *call) { run_line(line, call, false, 0); }
static void pool_line_u8(const Line *line, void *call) { run_line(line, call, false, BK_U8); }
static void pool_line_i32(const Line *line, void *call) { run_line(line, call, false, BK_I32); }
static void gradient_line_u8(const Line *line, void *call) { run_line(line, call, true, BK_U8); }
static void gradient_line_i32(const Line *line, void *call) { run_line(line, call, true, BK_I32); }

static void run_task(void *context, int64_t task, int worker) {
    Call *call = context;
    walk_task(&call->run, task, worker, call->operation, call);
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const PoolKernel *self = (const PoolKernel *)kernel;
    const bool gradient = self->walk.request.transposed;
    Call call = {walk_begin(&self->walk, launch), self->tap_type, NULL, pool_line};
    if (self->tap_type)
        call.taps = launch->args[gradient ? 1 : 2].pointer;
    if (self->tap_type == BK_U8)
        call.operation = gradient ? gradient_line_u8 : pool_line_u8;
    else if (self->tap_type == BK_I32)
        call.operation = gradient ? gradient_line_i32 : pool_line_i32;
    parallel_for(self->walk.threads, self->walk.parts * self->walk.blocks, run_task, &call);
    fusion_end(call.run.offers[EPILOGUE]);
    return NULL;
}

bk_error *prepare_max_pool(const Job *job, Kernel **kernel) {
    const bool gradient = job->kind == JOB_MAX_POOL_GRAD;
    const WalkRequest request = {.transposed = gradient,
                                 .target = gradient ? 2 : 1,
                                 .vector_cycles =
                                     gradient ? 6 : 2 * shape_product(job->window.size, job->views[0].rank - 2),
                                 .kernel_bytes = sizeof(PoolKernel)};
    Walk *walk;
    TRY(walk_new(job, &request, &walk));
    if (!walk)
        return NULL;
    ((PoolKernel *)walk)->tap_type = job->view_count == 3 ? job->views[gradient ? 1 : 2].dtype : 0;
    walk->base.run = run;
    snprintf(walk->base.algorithm, sizeof walk->base.algorithm, gradient ? "max pool gradient" : "max pool");
    *kernel = &walk->base;
    return NULL;
}
