// A job: everything about a kernel call but its addresses. These few kinds are all that a backend implements.
#pragma once

#include "backends/map.h"

enum { MAX_SPATIAL = MAX_RANK - 2, JOB_MAX_VIEWS = 3, MAX_CHAIN = 3, FEW_CHANNELS = 4 };

// An operand in logical order (N, C, spatial...), with the strides that it has in memory.
// The strides of axes of extent 1 mean nothing. No view is empty.
typedef struct {
    int16_t dtype;
    int16_t alignment; // of the address, in bytes: a power of two up to 16
    int32_t rank;
    int64_t shape[MAX_RANK], strides[MAX_RANK];
} View;

static inline int64_t view_bytes(const View *view) {
    return shape_product(view->shape, view->rank) * dtype_size(view->dtype);
}

static inline bool is_channels_last(const View *view) {
    int64_t stride = view->shape[1];
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        if (view->shape[axis] > 1 && view->strides[axis] != (axis == 1 ? 1 : stride))
            return false;
        stride *= axis == 1 ? 1 : view->shape[axis];
    }
    return true;
}

// Each line lists the job's views, which are also its first Args, as inputs -> outputs.
// Outputs overlap no input, and are written whole, except by a scatter.
typedef enum {
    JOB_MAP, // no views: see `maps`

    // Every view has the same floating type, and is dense and channels-last: (N, spatial..., C) in memory, and
    // (O, taps..., I / groups) for weights. Only an input x of FEW_CHANNELS or fewer may have any strides.
    JOB_CONV,             // x, w -> y
    JOB_CONV_DATA_GRAD,   // dy, w -> dx
    JOB_CONV_WEIGHT_GRAD, // dy, x -> dw

    // Rank 3, one floating type. c is dense and row-major. Each of a and b has a unit stride on one of its last two
    // axes, and its batch stride may be 0.
    JOB_MATMUL, // a (B, M, K), b (B, K, N) -> c (B, M, N)

    // JOB_CONV and JOB_MATMUL also come as integer products, for a backend with `integer_kernels`: input 0 is BK_U8,
    // input 1 is BK_I8, and the BK_I32 result is the exact sum of (x - zero_point) * w. Padding adds nothing to it.
    // Such a backend also pools BK_U8.

    // Dense and channels-last. `taps` (BK_U8, or BK_I32 for windows of over 256) holds the row-major position in
    // its window of each maximum: the first of equals, the last NaN, never padding.
    JOB_MAX_POOL,      // x -> y, and taps if there are three views
    JOB_MAX_POOL_GRAD, // dy, taps -> dx

    // Dense (outer, length, inner): a sparse matrix applied along the middle axis. See common/taps.h.
    JOB_RESAMPLE, // x -> y

    // One rank and any strides. The index is BK_I64, with the shape of y (gather) or of the source (scatter). One
    // that is out of range is an index fault. Without `accumulate`, the last of equal indices wins.
    JOB_GATHER,  // x, index -> y
    JOB_SCATTER, // source, index -> y, updated in place

    // Dense (rows, length) to (rows, k), in order. Equals keep their order, and NaN is the largest.
    JOB_TOP_K, // x -> values, BK_I64 indices
} JobKind;

// Padding after an axis is whatever its output extent implies.
typedef struct {
    int64_t size[MAX_SPATIAL], stride[MAX_SPATIAL], dilation[MAX_SPATIAL], pad_before[MAX_SPATIAL];
    int64_t groups;
} Window;

typedef enum {
    RESAMPLE_NEAREST,        // source floor(i * scale)
    RESAMPLE_NEAREST_EXACT,  // source floor((i + 0.5) * scale)
    RESAMPLE_LINEAR,         // at i * scale + shift, with edges repeated
    RESAMPLE_CUBIC,          // likewise, with the coefficient `cubic_a`
    RESAMPLE_ADAPTIVE,       // the mean of floor(i * in / out) up to ceil((i + 1) * in / out)
    RESAMPLE_AVERAGE,        // the mean of a window, not counting padding
    RESAMPLE_AVERAGE_PADDED, // counting padding up to `pad_after`
    RESAMPLE_SUM,            // the sum of a window
    RESAMPLE_REFLECT,        // padding by `pad_before`
    RESAMPLE_REPLICATE,
    RESAMPLE_CIRCULAR,
} ResampleMode;

typedef struct {
    int32_t mode;
    int32_t transposed; // the gradient: x has the matrix's output length, and y its input length
    double scale, shift, cubic_a;
    int64_t size, stride, dilation, pad_before, pad_after;
    // For the linear and cubic modes. With either, each row's weights are scaled to add up to 1.
    double widening;       // above 1, stretches the filter, against aliasing
    int64_t drops_outside; // leaves out the taps beyond the edges
} Resample;

typedef struct {
    int64_t workspace_limit; // binds GPU kernels only
    int32_t threads;
    uint8_t tf32, deterministic, winograd;
    uint8_t tune; // the kernel will run many times, so timing its candidates (on scratch memory) pays
} JobModes;

enum { CONSTANT_FOR_ANY_SIZE = 2 };

// Zeroed before it is filled: everything before `maps` is compared as bytes.
typedef struct {
    int32_t kind, view_count;
    JobModes modes;
    View views[JOB_MAX_VIEWS];
    union {
        Window window;     // convolutions and pooling
        Resample resample; //
        struct {
            int32_t axis, accumulate; // gather and scatter
            int32_t largest;          // top-k
        };
    };
    // Input 1 of a convolution, its data gradient or a matrix product rarely changes: Kernel.pack is worth having.
    // If it is CONSTANT_FOR_ANY_SIZE, jobs of many sizes will read it, and should agree on how it is packed.
    int32_t constant_weights;
    int32_t zero_point; // of an integer product: from 0 to 255
    int32_t map_count;

    // JOB_MAP: maps that do not depend on each other. Where there are several, they have the same code and the same
    // kinds and types of operands, and no reductions. Their Args follow each other.
    const Map *maps;

    // Offers, which a backend takes by making a kernel or declines by making none. Each is a map of rank 2 over a
    // dense view as it lies in memory, (rows, channels). Its memory operands have channel stride 0 or 1, and it has
    // no CODE_CHECK. Their Args follow those of the views: each prologue's, then the epilogue's.
    //
    // A prologue's one output is the job's input of the same number, which then has no memory: both Args are null.
    const Map *prologues[2];
    // The epilogue's input 0 is the job's first output as the bare job would store it, and its output 0 is stored
    // in that same memory. Further outputs are stored elsewhere, or reduced over the rows. Where a backend converts
    // results, the two may differ in type, and the view has that of output 0.
    const Map *epilogue;
} Job;

// Where the Args of prologue `input` start. Input 2 gives those of the epilogue.
static inline int job_offer_args(const Job *job, int input) {
    int position = job->view_count;
    for (int i = 0; i < input; i++)
        position += map_operand_count(job->prologues[i]);
    return position;
}

static inline int job_arg_count(const Job *job) {
    if (job->kind == JOB_MAP)
        return job->map_count * map_operand_count(job->maps);
    return job_offer_args(job, 2) + map_operand_count(job->epilogue);
}

static inline int job_input_count(const Job *job) {
    return job->kind == JOB_MAX_POOL || job->kind == JOB_RESAMPLE || job->kind == JOB_TOP_K ? 1 : 2;
}

static inline bool job_has_prologue(const Job *job) { return job->prologues[0] || job->prologues[1]; }
static inline bool job_has_offer(const Job *job) { return job->epilogue || job_has_prologue(job); }
