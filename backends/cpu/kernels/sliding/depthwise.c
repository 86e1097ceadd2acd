// Convolutions with one filter for each channel.
#include <stdio.h>

#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/sliding.h"
#include "backends/cpu/kernels/sliding/lines.h"
#include "base/hash.h"

enum { SUMMED_PIXELS = 4096 }; // a weight gradient adds about this many before it starts a new sum

typedef struct {
    Walk walk;
    size_t filters_at; // packed filters, or a weight gradient's sums for each part
    size_t recent_at;  // each worker's sums since they last joined those of its part
} DepthwiseKernel;

typedef struct {
    WalkRun run;
    vec *filters;
} Call;

// Blocks are whole vectors but for the last, so the vectors of all blocks are those of all channels.
static int64_t filter_vectors(const Walk *walk) { return divide_up(walk->channels, LANES) * walk->taps; }

static vec *block_filters(const Walk *walk, vec *filters, int64_t task) {
    return filters + task % walk->blocks * (walk->block_channels / LANES) * walk->taps;
}

static bk_error *pack(const Kernel *kernel, const void *weights, void *packed) {
    const Walk *walk = (const Walk *)kernel;
    if (walk->channels < LANES)
        memset(packed, 0, (size_t)walk->taps * sizeof(vec));
    for (int64_t vector = 0; vector < divide_up(walk->channels, LANES); vector++)
        transpose_block((real *)packed + vector * walk->taps * LANES, LANES,
                        (const real *)weights + vector_start(walk->channels, vector) * walk->taps, walk->taps,
                        MIN(walk->channels, LANES), walk->taps);
    return NULL;
}

static void convolve_task(void *context, int64_t task, int worker) {
    const Call *call = context;
    const Walk *walk = call->run.walk;
    const Simple *simple = fusion_is_simple(walk->offers[EPILOGUE]) ? &call->run.offers[EPILOGUE]->simple : NULL;
    Depthwise depthwise = {block_filters(walk, call->filters, task), walk->taps, simple};
    walk_task(&call->run, task, worker, convolve_line, &depthwise);
}

static bk_error *convolve(const Kernel *kernel, const Launch *launch) {
    const DepthwiseKernel *self = (const DepthwiseKernel *)kernel;
    vec *filters = (vec *)launch->packed;
    if (!kernel->packed_bytes)
        TRY(pack(kernel, launch->args[1].pointer, filters = (vec *)((char *)launch->workspace + self->filters_at)));
    Call call = {walk_begin(&self->walk, launch), filters};
    parallel_for(self->walk.threads, self->walk.parts * self->walk.blocks, convolve_task, &call);
    walk_end(&call.run);
    return NULL;
}

// Sums in two steps, so that they do not drift with the batch.
typedef struct {
    Depthwise recent;
    vec *totals;
    int64_t vectors, pixels;
} Sums;

static void carry_over(Sums *sums) {
    for (int64_t i = 0; i < sums->vectors; i++) {
        sums->totals[i] += sums->recent.filters[i];
        sums->recent.filters[i] = (vec){0};
    }
    sums->pixels = 0;
}

static void sum_line(const Line *line, void *context) {
    Sums *sums = context;
    correlate_line(line, &sums->recent);
    if ((sums->pixels += line->count) >= SUMMED_PIXELS)
        carry_over(sums);
}

static int64_t recent_vectors(const Walk *walk) { return divide_up(walk->ring_stride, LANES) * walk->taps; }

static void weight_grad_task(void *context, int64_t task, int worker) {
    const Call *call = context;
    const DepthwiseKernel *self = (const DepthwiseKernel *)call->run.walk;
    const Walk *walk = &self->walk;
    vec *recent = (vec *)((char *)call->run.launch->workspace + self->recent_at) + worker * recent_vectors(walk);
    Sums sums = {{recent, walk->taps},
                 block_filters(walk, call->filters + task / walk->blocks * filter_vectors(walk), task),
                 divide_up(block_width(walk, task % walk->blocks), LANES) * walk->taps};
    memset(recent, 0, (size_t)sums.vectors * sizeof(vec));
    memset(sums.totals, 0, (size_t)sums.vectors * sizeof(vec));
    walk_task(&call->run, task, worker, sum_line, &sums);
    carry_over(&sums);
}

static bk_error *weight_grad(const Kernel *kernel, const Launch *launch) {
    const DepthwiseKernel *self = (const DepthwiseKernel *)kernel;
    const Walk *walk = &self->walk;
    Call call = {walk_begin(walk, launch), (vec *)((char *)launch->workspace + self->filters_at)};
    parallel_for(walk->threads, walk->parts * walk->blocks, weight_grad_task, &call);
    walk_end(&call.run);
    const int64_t vectors = filter_vectors(walk);
    for (int64_t part = 1; part < walk->parts; part++)
        for (int64_t i = 0; i < vectors; i++)
            call.filters[i] += call.filters[part * vectors + i];
    for (int64_t vector = 0; vector < divide_up(walk->channels, LANES); vector++)
        transpose_block((real *)launch->args[2].pointer + vector_start(walk->channels, vector) * walk->taps, walk->taps,
                        (const real *)(call.filters + vector * walk->taps), LANES, walk->taps,
                        MIN(walk->channels, LANES));
    return NULL;
}

static const View *weights_of(const Job *job) { return &job->views[job->kind == JOB_CONV_WEIGHT_GRAD ? 2 : 1]; }

bool is_depthwise(const Job *job) {
    return job->window.groups > 1 && weights_of(job)->shape[0] == job->window.groups && weights_of(job)->shape[1] == 1;
}

bk_error *prepare_depthwise(const Job *job, Kernel **kernel) {
    const bool sums = job->kind == JOB_CONV_WEIGHT_GRAD;
    const View *weights = weights_of(job);
    const WalkRequest request = {.transposed = job->kind == JOB_CONV_DATA_GRAD,
                                 .source = sums ? 1 : 0,
                                 .target = sums ? 0 : 2,
                                 .reads_target = sums,
                                 .applies_simple = true,
                                 .vector_cycles = 3 + shape_product(weights->shape + 2, weights->rank - 2) / 2,
                                 .kernel_bytes = sizeof(DepthwiseKernel)};
    Walk *walk;
    TRY(walk_new(job, &request, &walk));
    if (!walk)
        return NULL;
    DepthwiseKernel *self = (DepthwiseKernel *)walk;
    Kernel *base = *kernel = &walk->base;
    const size_t filter_bytes = (size_t)filter_vectors(walk) * sizeof(vec);
    base->run = sums ? weight_grad : convolve;
    if (sums) {
        self->filters_at = reserve_bytes(&base->workspace_bytes, (size_t)walk->parts * filter_bytes);
        self->recent_at =
            reserve_bytes(&base->workspace_bytes, (size_t)(walk->threads * recent_vectors(walk)) * sizeof(vec));
    } else if (job->constant_weights) {
        base->pack = pack;
        base->packed_bytes = filter_bytes;
        base->packing = hash_bytes("depthwise", sizeof "depthwise", LANES);
    } else {
        self->filters_at = reserve_bytes(&base->workspace_bytes, filter_bytes);
    }
    snprintf(base->algorithm, sizeof base->algorithm, "depthwise");
    return NULL;
}
