// Max pooling and its gradient. The gradient gathers, so that each element is written once and by one task.
#include <math.h>
#include <stdio.h>

#include "backends/cpu/kernels/shuffles.h"
#include "backends/cpu/kernels/sliding.h"
#include "backends/cpu/kernels/sliding/walk.h"

enum { ANY = 0, MOST_KNOWN_TAPS = 9 };

typedef struct {
    Walk walk;
    DType tap_type;             // 0 without taps
    size_t taps_at, taps_bytes; // each worker's list of Taps
} PoolKernel;

typedef struct {
    WalkRun run;
    DType tap_type;
    char *winners; // the job's taps
} Call;

// Taps come in the order of their numbers, so the later of two winners has the larger.
ALWAYS_INLINE vec_mask raise_tap(vec_mask tap, vec_mask wins, vec_mask number) {
#if VEC_BYTES == 32
    return (vec_mask)_mm256_max_epi32((__m256i)tap, (__m256i)(wins & number));
#else
    return (wins & number) | (~wins & tap);
#endif
}

ALWAYS_INLINE vec load(const real *from, int lanes) {
    return lanes == LANES ? vec_load(from) : vec_load_first(from, lanes);
}

ALWAYS_INLINE vec_mask load_taps(const char *from, DType type, int lanes) {
    vec_mask taps = {0};
    if (REAL_BITS == 32 && type == BK_I32)
        return (vec_mask)load((const real *)from, lanes);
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
    if (REAL_BITS == 32 && type == BK_I32 && lanes == LANES) {
        vec_store((real *)to, (vec)taps);
        return;
    }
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

// One tap of a run of targets, at the first of them.
typedef struct {
    const real *source;
    const char *winners; // of that source, in a gradient
    real_bits number;
} Tap;

typedef struct {
    const Call *call;
    Tap *taps;
} Worker;

// Neighbouring targets whose windows meet the same padding. Each tap moves by `source_step` from one to the next.
typedef struct {
    const Line *line;
    const Tap *taps;
    int64_t tap_count, first, end;
    int64_t source_step, winner_step; // in elements
    char *winners;                    // of the first target, going forwards
} Stretch;

// What is known at compile time.
typedef struct {
    bool gradient, is_narrow;
    DType tap_type;
    int tap_count; // or ANY
} Manner;

#define FOR_TAPS(t) _Pragma("GCC unroll 9") for (int64_t t = 0; t < count; t++)

ALWAYS_INLINE vec_mask splat_bits(real_bits bits) { return (vec_mask){0} + bits; }

typedef struct {
    vec value;
    vec_mask tap;
} Maximum;

static __attribute__((noinline, cold)) Maximum find_with_nan(const Tap *taps, int64_t count, int64_t offset,
                                                             int lanes) {
    Maximum best = {load(taps->source + offset, lanes), splat_bits(taps->number)};
    for (const Tap *tap = taps + 1; tap < taps + count; tap++) {
        const vec value = load(tap->source + offset, lanes);
        const vec_mask wins = (value > best.value) | (value != value);
        best.value = vec_select(wins, value, best.value);
        best.tap = (wins & tap->number) | (~wins & best.tap);
    }
    return best;
}

// The sum is the cheapest way to notice a NaN.
ALWAYS_INLINE Maximum find_maximum(const Tap *taps, const vec_mask *numbers, int64_t count, int64_t offset, int lanes,
                                   const Tap *all) {
    Maximum best = {load(taps->source + offset, lanes), numbers ? numbers[0] : splat_bits(taps->number)};
    vec sum = best.value;
    FOR_TAPS(t) {
        if (t == 0)
            continue;
        const vec value = in_register(load(taps[t].source + offset, lanes));
        best.tap = raise_tap(best.tap, value > best.value, numbers ? numbers[t] : splat_bits(taps[t].number));
        best.value = vec_at_least(best.value, value);
        sum += value;
    }
    return any_lane(sum != sum) ? find_with_nan(all, count, offset, lanes) : best;
}

ALWAYS_INLINE void run_stretch(const Stretch *shared, Manner manner) {
    const Stretch stretch = *shared; // copies, which no store can change
    const Line *line = stretch.line;
    const int64_t count = manner.tap_count ? manner.tap_count : stretch.tap_count, channels = line->channels;
    const int64_t size = manner.tap_type ? dtype_size(manner.tap_type) : 0, target_stride = line->target_stride;
    const int lanes = manner.is_narrow ? (int)channels : LANES;
    const int64_t last = channels - lanes;
    Tap own[MOST_KNOWN_TAPS];
    vec_mask numbers[MOST_KNOWN_TAPS];
    UNROLLED for (int t = 0; t < manner.tap_count; t++) {
        own[t] = stretch.taps[t];
        numbers[t] = splat_bits(own[t].number);
    }
    const Tap *taps = manner.tap_count ? own : stretch.taps;
    real *target = line->target + stretch.first * target_stride;
    for (int64_t i = 0; i < stretch.end - stretch.first; i++, target += target_stride) {
        fetch_ahead(line, (stretch.first + i) * channels, channels);
        for (int64_t next = 0; next < channels; next += LANES) {
            const int64_t channel = MIN(next, last), offset = i * stretch.source_step + channel;
            const int64_t winner = (i * stretch.winner_step + channel) * size;
            vec result = {0};
            if (manner.gradient) {
                FOR_TAPS(t) {
                    const vec_mask won = load_taps(taps[t].winners + winner, manner.tap_type, lanes) ==
                                         (manner.tap_count ? numbers[t] : splat_bits(taps[t].number));
                    const vec share = (vec)(won & (vec_mask)load(taps[t].source + offset, lanes));
                    result = t ? result + share : share;
                }
            } else {
                const Maximum best =
                    count ? find_maximum(taps, manner.tap_count ? numbers : NULL, count, offset, lanes, stretch.taps)
                          : (Maximum){vec_splat(-INFINITY)};
                result = best.value;
                if (manner.tap_type)
                    store_taps(stretch.winners + winner, best.tap, manner.tap_type, lanes);
            }
            if (manner.is_narrow)
                vec_store_first(target + channel, result, lanes);
            else
                vec_store(target + channel, result);
        }
    }
}

#define KNOWN(gradient, tap_type, count)                                                                               \
    case count:                                                                                                        \
        run_stretch(stretch, (Manner){gradient, false, tap_type, count});                                              \
        return

ALWAYS_INLINE void pool_stretch(const Stretch *stretch, DType tap_type) {
    switch (stretch->tap_count) {
        KNOWN(false, tap_type, 2);
        KNOWN(false, tap_type, 4);
        KNOWN(false, tap_type, 8);
        KNOWN(false, tap_type, 9);
    default:
        run_stretch(stretch, (Manner){false, false, tap_type, ANY});
    }
}

static void gradient_stretch(const Stretch *stretch) {
    switch (stretch->tap_count) {
        KNOWN(true, BK_U8, 1);
        KNOWN(true, BK_U8, 2);
        KNOWN(true, BK_U8, 4);
    default:
        run_stretch(stretch, (Manner){true, false, BK_U8, ANY});
    }
}

static void dispatch(const Stretch *stretch, bool gradient, DType tap_type) {
    const bool is_narrow = stretch->line->channels < LANES;
    if (is_narrow)
        run_stretch(stretch, (Manner){gradient, true, tap_type, ANY});
    else if (tap_type == BK_I32)
        run_stretch(stretch, (Manner){gradient, false, BK_I32, ANY});
    else if (gradient)
        gradient_stretch(stretch);
    else if (tap_type)
        pool_stretch(stretch, BK_U8);
    else
        pool_stretch(stretch, 0);
}

static void run_line(const Line *line, void *context) {
    const Worker *worker = context;
    const Call *call = worker->call;
    const Phase *phase = &line->phase;
    const bool gradient = call->run.walk->request.transposed;
    const int64_t channels = call->run.walk->channels, size = call->tap_type ? dtype_size(call->tap_type) : 0;
    Stretch stretch = {line, worker->taps, .source_step = phase->step * line->source_stride, .winner_step = channels};
    const int64_t room = line->width - (phase->taps - 1) * phase->tap_step - phase->first;
    const int64_t inner_end = MIN(phase->step == 1 ? room : divide_up(MAX(room, 0), phase->step), line->count);
    for (; stretch.first < line->count; stretch.first = stretch.end) {
        const int64_t start = phase->first + stretch.first * phase->step;
        stretch.end = MAX(start < 0 ? 0 : inner_end, stretch.first + 1);
        stretch.tap_count = 0;
        for (const SourceRow *row = line->rows; row < line->rows + line->row_count; row++)
            for (int64_t t = 0, at = start; t < phase->taps; t++, at += phase->tap_step)
                if (at >= 0 && at < line->width)
                    worker->taps[stretch.tap_count++] =
                        (Tap){row->at + at * line->source_stride,
                              gradient ? call->winners + ((row->pixel + at) * channels + line->channel) * size : NULL,
                              (real_bits)(row->number + phase->number + t * phase->number_step)};
        if (size && !gradient)
            stretch.winners = call->winners + ((line->pixel + stretch.first) * channels + line->channel) * size;
        dispatch(&stretch, gradient, call->tap_type);
    }
}

static void run_task(void *context, int64_t task, int worker) {
    const Call *call = context;
    const PoolKernel *self = (const PoolKernel *)call->run.walk;
    char *taps = (char *)call->run.launch->workspace + self->taps_at + (size_t)worker * self->taps_bytes;
    walk_task(&call->run, task, worker, run_line, &(Worker){call, (Tap *)taps});
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const PoolKernel *self = (const PoolKernel *)kernel;
    Call call = {walk_begin(&self->walk, launch), self->tap_type};
    if (self->tap_type)
        call.winners = launch->args[self->walk.request.transposed ? 1 : 2].pointer;
    parallel_for(self->walk.threads, self->walk.parts * self->walk.blocks, run_task, &call);
    walk_end(&call.run);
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
    PoolKernel *self = (PoolKernel *)walk;
    self->tap_type = job->view_count == 3 ? job->views[gradient ? 1 : 2].dtype : 0;
    reserve_bytes(&self->taps_bytes, (size_t)walk->taps * sizeof(Tap));
    self->taps_at = reserve_bytes(&walk->base.workspace_bytes, (size_t)walk->threads * self->taps_bytes);
    walk->base.run = run;
    snprintf(walk->base.algorithm, sizeof walk->base.algorithm, gradient ? "max pool gradient" : "max pool");
    *kernel = &walk->base;
    return NULL;
}
