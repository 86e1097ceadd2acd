// Making the kernel for each kind of job. Those that may decline leave `*kernel` as it was.
#pragma once

#include "backends/cuda/kernel.h"

bk_error *gpu_prepare_maps(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_attention(Gpu *gpu, const Job *job, Kernel **kernel);
// Whether this view of an attention job is (outer, batch, heads, tokens, features).
static inline bool holds_tokens(int view) {
    return view != ATTENTION_BIAS && view != ATTENTION_KEY && view != ATTENTION_STATISTICS && view != ATTENTION_DBIAS;
}
// Declines what cuDNN has no fused kernel for.
bk_error *gpu_prepare_cudnn_attention(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_row_map(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_max_pool(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_resample(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_sampling(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_nonzero(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_suppression(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_indexing(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_fft(Gpu *gpu, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_top_k(Gpu *gpu, const Job *job, Kernel **kernel);

// The width, from `fewest` to `most` threads, that covers `count` columns with the fewest threads idle.
int64_t best_columns(int64_t count, int64_t fewest, int64_t most, int threads);

// Convolutions and matrix products.
bk_error *gpu_prepare_product(Gpu *gpu, const Job *job, Kernel **kernel);
// Does not ask cuDNN or cuBLASLt, whose engines take long to plan and time.
bk_error *gpu_accepts_product(Gpu *gpu, const Job *job, bool *accepted);
// A convolution and the job that takes its result. It declines unless one kernel for both is faster.
bk_error *gpu_prepare_pair(Gpu *gpu, const Job *job, const Job *next, Kernel **kernel);

// ---- The table of kinds ----

typedef struct {
    bk_error *(*prepare)(Gpu *gpu, const Job *job, Kernel **kernel);
    bool takes_offers;                                              // otherwise `prepare` never sees one
    bk_error *(*accepts)(Gpu *gpu, const Job *job, bool *accepted); // if null, `prepare` is asked
} GpuJob;

static inline GpuJob gpu_job(JobKind kind) {
    static const GpuJob by_kind[JOB_KIND_COUNT] = {
        [JOB_MAP] = {gpu_prepare_maps},
        [JOB_ROW_MAP] = {gpu_prepare_row_map},
        [JOB_CONV] = {gpu_prepare_product, true, gpu_accepts_product},
        [JOB_CONV_DATA_GRAD] = {gpu_prepare_product, true, gpu_accepts_product},
        [JOB_CONV_WEIGHT_GRAD] = {gpu_prepare_product, true, gpu_accepts_product},
        [JOB_MATMUL] = {gpu_prepare_product, true, gpu_accepts_product},
        [JOB_ATTENTION] = {gpu_prepare_attention},
        [JOB_ATTENTION_GRAD] = {gpu_prepare_attention},
        [JOB_MAX_POOL] = {gpu_prepare_max_pool, true},
        [JOB_MAX_POOL_GRAD] = {gpu_prepare_max_pool, true},
        [JOB_RESAMPLE] = {gpu_prepare_resample},
        [JOB_SAMPLE] = {gpu_prepare_sampling},
        [JOB_SAMPLE_DATA_GRAD] = {gpu_prepare_sampling},
        [JOB_SAMPLE_POINT_GRAD] = {gpu_prepare_sampling},
        [JOB_NONZERO] = {gpu_prepare_nonzero},
        [JOB_SUPPRESS] = {gpu_prepare_suppression},
        [JOB_GATHER] = {gpu_prepare_indexing},
        [JOB_SCATTER] = {gpu_prepare_indexing},
        [JOB_FFT] = {gpu_prepare_fft},
        [JOB_TOP_K] = {gpu_prepare_top_k},
    };
    return by_kind[kind];
}

// ---- The parts of convolutions and matrix products ----

static inline bool is_full_f32(const Job *job) { return job->views[0].dtype == BK_F32 && !job->modes.tf32; }

View as_channels_last(View view);
// Of the paddings that give the output's extent, the nearest to the padding before. It may be negative.
int64_t padding_after(const Job *job, int axis);

// An epilogue that the libraries have built in: relu?(x + bias? + residual?). Each is an Arg of the job, or 0.
typedef struct {
    int bias, residual;
    DType bias_dtype;
    bool relu;
} LibraryEpilogue;

// cuDNN or cuBLASLt, with copies before it and the epilogue after it where it needs them. Takes no prologue.
bk_error *gpu_prepare_library(Gpu *gpu, const Job *job, Kernel **kernel);
// The same convolution with more channels, as `gpu_prepare_product` makes it. Both x and y have over FEW_CHANNELS.
bk_error *gpu_prepare_padded(Gpu *gpu, const Job *job, Kernel **kernel);
bool library_knows_epilogue(const Job *job);

// Takes over `first`, and gives a kernel that moves on to the tuned job's if it is run often.
bk_error *warming_new(Gpu *gpu, const Job *job, Kernel *first, Kernel **kernel);

bk_error *cudnn_start(Gpu *gpu);
bk_error *cublas_start(Gpu *gpu);
bool cublas_can_read(const View *view);
// These decline if the library lacks the epilogue `fusion`, which may be null. They ignore the job's offers, and x is
// channels-last.
bk_error *gpu_prepare_cudnn(Gpu *gpu, const Job *job, const LibraryEpilogue *fusion, Kernel **kernel);
bk_error *gpu_prepare_cublas(Gpu *gpu, const Job *job, const LibraryEpilogue *fusion, Kernel **kernel);

// Briki's own kernels. `config` is the rank of a tiling by its cost model, 0 being the best. Each declines a job that
// it cannot do, or for which it has too few tilings.
bk_error *gpu_prepare_depthwise(Gpu *gpu, const Job *job, int config, Kernel **kernel);
bk_error *gpu_prepare_gemm(Gpu *gpu, const Job *job, int config, Kernel **kernel);
bk_error *gpu_prepare_by_strips(Gpu *gpu, const Job *job, int config, Kernel **kernel);
bk_error *gpu_prepare_halo(Gpu *gpu, const Job *job, int config, Kernel **kernel);
bk_error *gpu_prepare_linear(Gpu *gpu, const Job *job, int config, Kernel **kernel);
bk_error *gpu_prepare_by_rows(Gpu *gpu, const Job *job, int config, Kernel **kernel);
bk_error *gpu_prepare_by_columns(Gpu *gpu, const Job *job, int config, Kernel **kernel);
// A convolution and the max pooling of its result, in one kernel. It may decline too.
bk_error *gpu_prepare_pooled_gemm(Gpu *gpu, const Job *job, const Job *pool, Kernel **kernel);

// How many blocks fit on one processor at once, given what each of them takes.
static inline int resident_blocks(const Gpu *gpu, int shared_bytes, int registers) {
    return MIN((gpu->shared_bytes + RESERVED_SHARED_BYTES) / (shared_bytes + RESERVED_SHARED_BYTES),
               PROCESSOR_REGISTERS / registers);
}

enum { WIDEST_GATHER = 64 }; // the longest patch that is best fetched an element at a time
static inline bool has_tensor_cores(const Gpu *gpu, DType dtype) {
    return dtype != BK_F64 && gpu->architecture >= (dtype == BK_F16 ? 75 : 80);
}
bool uses_tensor_cores(const Gpu *gpu, const Job *job);
