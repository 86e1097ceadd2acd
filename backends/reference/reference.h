// The reference backend: plain loops that accumulate in double. It is the oracle for the other backends.
#pragma once

#include "backends/backend.h"
#include "backends/common/taps.h"

bk_error *reference_map(const Map *map, const Arg *args);
bk_error *reference_maps(const Job *job, const Arg *args);
bk_error *reference_row_map(const Job *job, const Arg *args);
double reference_float_instruction(int code, double a, double b, double c);

bk_error *reference_conv(const Job *job, const Arg *args);
bk_error *reference_conv_data_grad(const Job *job, const Arg *args);
bk_error *reference_conv_weight_grad(const Job *job, const Arg *args);
bk_error *reference_matmul(const Job *job, const Arg *args);
bk_error *reference_attention(const Job *job, const Arg *args);
bk_error *reference_attention_grad(const Job *job, const Arg *args);
bk_error *reference_max_pool(const Job *job, const Arg *args);
bk_error *reference_max_pool_grad(const Job *job, const Arg *args);

bk_error *reference_sample(const Job *job, const Arg *args);
bk_error *reference_sample_data_grad(const Job *job, const Arg *args);
bk_error *reference_sample_point_grad(const Job *job, const Arg *args);
bk_error *reference_nonzero(const Job *job, const Arg *args);
bk_error *reference_suppress(const Job *job, const Arg *args);

void reference_resample(const Job *job, const Taps *taps, const Arg *args);
bk_error *reference_gather(const Job *job, const Arg *args);
bk_error *reference_scatter(const Job *job, const Arg *args);
bk_error *reference_top_k(const Job *job, const Arg *args);
bk_error *reference_fft(const Job *job, const Arg *args);

// One of the two runs a kind of job.
typedef struct {
    bk_error *(*run)(const Job *job, const Arg *args);
    void (*run_with_taps)(const Job *job, const Taps *taps, const Arg *args);
} ReferenceJob;

static inline ReferenceJob reference_job(JobKind kind) {
    static const ReferenceJob by_kind[JOB_KIND_COUNT] = {
        [JOB_MAP] = {reference_maps},
        [JOB_ROW_MAP] = {reference_row_map},
        [JOB_CONV] = {reference_conv},
        [JOB_CONV_DATA_GRAD] = {reference_conv_data_grad},
        [JOB_CONV_WEIGHT_GRAD] = {reference_conv_weight_grad},
        [JOB_MATMUL] = {reference_matmul},
        [JOB_ATTENTION] = {reference_attention},
        [JOB_ATTENTION_GRAD] = {reference_attention_grad},
        [JOB_MAX_POOL] = {reference_max_pool},
        [JOB_MAX_POOL_GRAD] = {reference_max_pool_grad},
        [JOB_RESAMPLE] = {.run_with_taps = reference_resample},
        [JOB_SAMPLE] = {reference_sample},
        [JOB_SAMPLE_DATA_GRAD] = {reference_sample_data_grad},
        [JOB_SAMPLE_POINT_GRAD] = {reference_sample_point_grad},
        [JOB_NONZERO] = {reference_nonzero},
        [JOB_SUPPRESS] = {reference_suppress},
        [JOB_GATHER] = {reference_gather},
        [JOB_SCATTER] = {reference_scatter},
        [JOB_FFT] = {reference_fft},
        [JOB_TOP_K] = {reference_top_k},
    };
    return by_kind[kind];
}

// Steps `index` in row-major order. False, with `index` back at zero, after the last.
static inline bool next_index(int64_t *index, const int64_t *shape, int rank) {
    for (int axis = rank - 1; axis >= 0; axis--) {
        if (++index[axis] < shape[axis])
            return true;
        index[axis] = 0;
    }
    return false;
}

// Runs its statement for each `index` of a shape that is not empty.
#define FOR_INDEX(index, shape, rank)                                                                                  \
    for (int64_t index[MAX_RANK] = {0}, index##_more = 1; index##_more; index##_more = next_index(index, shape, rank))

static inline int64_t offset_of(const int64_t *index, const int64_t *strides, int rank) {
    int64_t offset = 0;
    for (int axis = 0; axis < rank; axis++)
        offset += index[axis] * strides[axis];
    return offset;
}
