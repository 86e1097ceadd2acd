// Matrix products through cuBLASLt. It is column-major, so c = a b is asked for as c' = b' a'.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/jobs.h"

enum { TIMED_ALGORITHMS = 4, LARGEST_WORKSPACE = 32 << 20 };

typedef struct {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t layouts[3];
} Description;

typedef struct {
    Kernel kernel;
    Gpu *gpu;
    Description description;
    cublasLtMatmulAlgo_t algorithm;
    bool is_double;
    int bias, residual; // their Args, or 0
} Product;

static bk_error *cublas_error(cublasStatus_t status, const char *call) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return NULL;
    return fail(status == CUBLAS_STATUS_ALLOC_FAILED ? BK_ERROR_MEMORY : BK_ERROR_DEVICE, "%s failed: %s", call,
                nv.cublasLtGetStatusString(status));
}
#define CUBLAS(function, ...) cublas_error(nv.function(__VA_ARGS__), #function)
#define SET(kind, target, name, type, value)                                                                           \
    CUBLAS(cublasLt##kind##SetAttribute, target, CUBLASLT_##name, &(type){value}, sizeof(type))

bk_error *cublas_start(Gpu *gpu) { return CUBLAS(cublasLtCreate, &gpu->cublas); }

static cudaDataType_t data_type(DType dtype) {
    static const cudaDataType_t types[] = {
        [BK_F32] = CUDA_R_32F, [BK_F64] = CUDA_R_64F, [BK_BF16] = CUDA_R_16BF, [BK_F16] = CUDA_R_16F};
    return types[dtype];
}

static bool is_row_major(const View *view) { return view->shape[2] == 1 || view->strides[2] == 1; }

static bk_error *describe_matrix(const View *view, cublasLtMatrixLayout_t layout) {
    const int fast = is_row_major(view) ? 2 : 1, slow = 3 - fast;
    const int64_t leading = view->shape[slow] == 1 ? view->shape[fast] : view->strides[slow];
    TRY(CUBLAS(cublasLtMatrixLayoutInit_internal, layout, sizeof *layout, data_type(view->dtype),
               (uint64_t)view->shape[fast], (uint64_t)view->shape[slow], leading));
    if (view->shape[0] == 1)
        return NULL;
    TRY(SET(MatrixLayout, layout, MATRIX_LAYOUT_BATCH_COUNT, int32_t, (int32_t)view->shape[0]));
    return SET(MatrixLayout, layout, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, view->strides[0]);
}

bool cublas_can_read(const View *view) {
    const int fast = is_row_major(view) ? 2 : 1, slow = 3 - fast;
    return (view->shape[slow] == 1 || view->strides[slow] >= view->shape[fast]) &&
           (view->shape[0] == 1 || view->strides[0] >= 0);
}

static bk_error *describe(const Job *job, const LibraryEpilogue *fusion, Description *description) {
    const DType dtype = job->views[0].dtype;
    const cublasComputeType_t compute = dtype == BK_F64                      ? CUBLAS_COMPUTE_64F
                                        : dtype == BK_F32 && job->modes.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                             : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t operation = &description->operation;
    TRY(CUBLAS(cublasLtMatmulDescInit_internal, operation, sizeof *operation, compute, data_type(dtype_lane(dtype))));
    TRY(SET(MatmulDesc, operation, MATMUL_DESC_TRANSA, int32_t,
            is_row_major(&job->views[1]) ? CUBLAS_OP_N : CUBLAS_OP_T));
    TRY(SET(MatmulDesc, operation, MATMUL_DESC_TRANSB, int32_t,
            is_row_major(&job->views[0]) ? CUBLAS_OP_N : CUBLAS_OP_T));
    if (fusion)
        TRY(SET(MatmulDesc, operation, MATMUL_DESC_EPILOGUE, uint32_t, CUBLASLT_EPILOGUE_BIAS));
    for (int i = 0; i < 3; i++)
        TRY(describe_matrix(&job->views[i], &description->layouts[i]));
    return NULL;
}

static bk_error *product_run(const Kernel *kernel, const Launch *launch) {
    const Product *self = (const Product *)kernel;
    ON_GPU(self->gpu);
    Description d = self->description;
    if (self->bias)
        TRY(SET(MatmulDesc, &d.operation, MATMUL_DESC_BIAS_POINTER, void *, launch->args[self->bias].pointer));
    static const float one_f32 = 1;
    static const double one_f64 = 1, zero = 0;
    const void *one = self->is_double ? (const void *)&one_f64 : &one_f32;
    void *c = launch->args[2].pointer, *addend = self->residual ? launch->args[self->residual].pointer : c;
    return CUBLAS(cublasLtMatmul, self->gpu->cublas, &d.operation, one, launch->args[1].pointer, &d.layouts[1],
                  launch->args[0].pointer, &d.layouts[0], self->residual ? one : &zero, addend, &d.layouts[2], c,
                  &d.layouts[2], &self->algorithm, launch->workspace, kernel->workspace_bytes,
                  launch->stream ? launch->stream : self->gpu->queue);
}

static const ObjectKind product_kind = {"cublas product", free};

static uint32_t alignment_of(const View *view) {
    const int64_t bits = view->alignment | (view->shape[0] > 1 ? view->strides[0] * dtype_size(view->dtype) : 0);
    return (uint32_t)(bits & -bits);
}

static bk_error *state_needs(const Job *job, cublasLtMatmulPreference_t needs) {
    TRY(CUBLAS(cublasLtMatmulPreferenceInit_internal, needs, sizeof *needs));
    const uint64_t workspace = (uint64_t)MIN(job->modes.workspace_limit, LARGEST_WORKSPACE);
    TRY(SET(MatmulPreference, needs, MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, workspace));
    // The other schemes round partial sums, or add them in any order.
    TRY(SET(MatmulPreference, needs, MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    TRY(SET(MatmulPreference, needs, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t, alignment_of(&job->views[1])));
    TRY(SET(MatmulPreference, needs, MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t, alignment_of(&job->views[0])));
    TRY(SET(MatmulPreference, needs, MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t, alignment_of(&job->views[2])));
    return SET(MatmulPreference, needs, MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t, alignment_of(&job->views[2]));
}

bk_error *gpu_prepare_cublas(Gpu *gpu, const Job *job, const LibraryEpilogue *fusion, Kernel **kernel) {
    // cuBLASLt's ReLU is not used, since it turns NaN into 0.
    if (fusion && (fusion->relu || fusion->bias_dtype != job->views[2].dtype))
        return NULL;
    Description d;
    cublasLtMatmulPreferenceOpaque_t needs;
    TRY(describe(job, fusion, &d));
    TRY(state_needs(job, &needs));
    cublasLtMatmulHeuristicResult_t found[TIMED_ALGORITHMS] = {0};
    int count = 1, made = 0;
    if (gpu->cublas &&
        nv.cublasLtMatmulAlgoGetHeuristic(gpu->cublas, &d.operation, &d.layouts[1], &d.layouts[0], &d.layouts[2],
                                          &d.layouts[2], &needs, job->modes.tune ? TIMED_ALGORITHMS : 1, found, &count))
        count = 0;
    if (!count)
        return fusion ? NULL
                      : fail(BK_ERROR_UNSUPPORTED, "cuBLASLt has no algorithm for %s %s times %s",
                             dtype_name(job->views[0].dtype), SHAPE_TEXT(&job->views[0]), SHAPE_TEXT(&job->views[1]));
    Kernel *candidates[TIMED_ALGORITHMS];
    for (Product *self; made < count && (self = object_new(&product_kind, sizeof *self)); made++) {
        self->gpu = gpu;
        self->description = d;
        self->algorithm = found[made].algo;
        self->is_double = job->views[0].dtype == BK_F64;
        self->bias = fusion ? fusion->bias : 0;
        self->residual = fusion ? fusion->residual : 0;
        self->kernel.run = product_run;
        self->kernel.workspace_bytes = found[made].workspaceSize;
        snprintf(self->kernel.algorithm, sizeof self->kernel.algorithm, "cublas algorithm %d", made);
        candidates[made] = &self->kernel;
    }
    if (!made)
        return out_of_memory();
    *kernel = keep_fastest(gpu, job, candidates, made);
    return NULL;
}
