// A job: everything about a kernel call but its addresses. These few kinds are all that a backend implements.
#pragma once

#include <stddef.h>

#include "backends/map.h"

enum { MAX_SPATIAL = MAX_RANK - 2, JOB_MAX_VIEWS = 12, MAX_CHAIN = 3, FEW_CHANNELS = 4 };

// An operand in logical order (N, C, spatial...), with the strides that it has in memory.
// The strides of axes of extent 1 mean nothing. No view is empty.
typedef struct {
    int16_t dtype;
    int16_t alignment; // of the address, in bytes: a power of two up to 16
    int32_t rank;
    int64_t shape[MAX_RANK], strides[MAX_RANK];
} View;

static inline int64_t view_elements(const View *view) { return shape_product(view->shape, view->rank); }
static inline int64_t view_bytes(const View *view) { return view_elements(view) * dtype_size(view->dtype); }

static inline bool is_channels_last(const View *view) {
    int64_t stride = view->shape[1];
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        if (view->shape[axis] > 1 && view->strides[axis] != (axis == 1 ? 1 : stride))
            return false;
        stride *= axis == 1 ? 1 : view->shape[axis];
    }
    return true;
}

// What the core knows about a kind of job. Views are numbered with the inputs first, and are the job's first Args.
// An input that is left out has no type and a null Arg. Outputs overlap no input and, unless said, are written whole.
typedef struct {
    const char *name; // in explain() and in errors
    int inputs, outputs;
    int optional_outputs; // this many of the last may be left off, and a plan does so where nothing reads them

    // Sets of inputs, made of INPUT(number).
    uint32_t numbers;   // views of rank 0 whose Arg is a BK_F64 or BK_I64 value, which may change with each run
    uint32_t packable;  // at most one: the weights, which Kernel.pack may rearrange ahead of time
    uint32_t prologues; // of inputs 0 and 1, those that may be offered a prologue

    // Of its outputs, those that may lie anywhere and have any positive strides, but for a unit stride on the last
    // axis.
    uint32_t strided_outputs; // made of OUTPUT(number)

    bool epilogue;    // the first output may be offered one
    int channel_axis; // of the views that take offers

    bool batched_weights;    // axis 0 of the weights is a batch, and they are packed only if its stride is 0
    bool linear_channels;    // each output channel is linear in one slice of the weights, so its scale can move there
    int weight_channel_axis; // which axis those slices lie along

    int row_axis; // unless 0, each position on this axis of the one output follows from the same of input 0 alone

    bool runs_aside; // its result is not needed soon, so on a GPU it may overlap later kernels
    bool is_convolution;
    struct {
        int x, w, y; // the views that hold these or their gradients
    } conv;
} JobRecord;

#define INPUT(number) (1u << (number))
#define OUTPUT(number) (1u << (number))
#define CONVOLUTION(x, w, y) .inputs = 2, .outputs = 1, .channel_axis = 1, .is_convolution = true, .conv = {x, w, y}

// One row for each kind: its constant, its name, its multiply-adds as an expression of `job` and `views`, and the rest
// of its JobRecord. The comments give the views, as inputs -> outputs, and what a backend may count on.
// clang-format off
#define JOB_KINDS(ROW) \
    /* No views: see Job.maps. */ \
    ROW(JOB_MAP, "map", 0, .inputs = 0) \
    \
    /* No views, and one map that may reduce its rows with CODE_ROW and go on with the results. \
       A row is the last axis, and is no longer than the backend's `longest_row`. Memory operands have the stride 0 or \
       1 along it. An output with the stride 0 stores a value that is the same all along a row. A reduced output sums \
       floats over all the other axes. A row's loads all come before its stores, and there is no CODE_CHECK. \
       It passes row_map_fits() of rows.h. */ \
    ROW(JOB_ROW_MAP, "row map", 0, .inputs = 0) \
    \
    /* x, w -> y;  dy, w -> dx;  dy, x -> dw. \
       Every view has the same floating type, and is dense and channels-last: (N, spatial..., C) in memory, and \
       (O, taps..., I / groups) for weights. Only an input x of FEW_CHANNELS or fewer may have any strides. */ \
    ROW(JOB_CONV, "conv", conv_multiply_adds(job), CONVOLUTION(0, 1, 2), \
        .packable = INPUT(1), .prologues = INPUT(0), .epilogue = true, .linear_channels = true) \
    ROW(JOB_CONV_DATA_GRAD, "conv data grad", conv_multiply_adds(job), CONVOLUTION(2, 1, 0), \
        .packable = INPUT(1), .prologues = INPUT(0), .epilogue = true) \
    ROW(JOB_CONV_WEIGHT_GRAD, "conv weight grad", conv_multiply_adds(job), CONVOLUTION(1, 2, 0), \
        .prologues = INPUT(0) | INPUT(1), .runs_aside = true) \
    \
    /* a (B, M, K), b (B, K, N) -> c (B, M, N). \
       One floating type. c is dense and row-major. Each of a and b has a unit stride on one of its last two axes, \
       and its batch stride may be 0. */ \
    ROW(JOB_MATMUL, "matmul", (double)view_elements(&views[2]) * (double)views[0].shape[2], .inputs = 2, .outputs = 1, \
        .packable = INPUT(1), .prologues = INPUT(0), .epilogue = true, .channel_axis = 2, \
        .batched_weights = true, .linear_channels = true, .weight_channel_axis = 2, .row_axis = 1) \
    \
    /* JOB_CONV and JOB_MATMUL also come as integer products, for a backend with `integer_kernels`: input 0 is BK_U8, \
       input 1 is BK_I8, and the BK_I32 result is the exact sum of (x - zero_point) * w. Padding adds nothing to it. \
       Such a backend also pools BK_U8. */ \
    \
    /* q, k, v, bias, key -> out, statistics;  q, k, v, bias, key, out, statistics, dout -> dq, dk, dv, dbias. \
       softmax(scale * q k' + bias) v. Views are (outer, batch, heads, tokens, features) of one floating type, with a \
       unit stride on features and any others. Query head h reads head h / (H / Hk) of k and v. The bias may be left \
       out. It is (outer, batch, heads, L, S) with any strides, and may have the lane's type instead. statistics \
       (..., L, 2) and dbias are dense and have the lane's type, and dbias is summed over those of its first three \
       axes that have extent 1. The random key is left out without dropout. See Attention for the rest. */ \
    ROW(JOB_ATTENTION, "attention", attention_multiply_adds(views), .inputs = 5, .outputs = 2, \
        .optional_outputs = 1, .numbers = INPUT(4), .strided_outputs = OUTPUT(0)) \
    ROW(JOB_ATTENTION_GRAD, "attention grad", 2 * attention_multiply_adds(views), .inputs = 8, .outputs = 4, \
        .optional_outputs = 1, .numbers = INPUT(4), .strided_outputs = OUTPUT(0) | OUTPUT(1) | OUTPUT(2)) \
    \
    /* x -> y, taps;  dy, taps -> dx. \
       Dense and channels-last. `taps` (BK_U8, or BK_I32 for windows of over 256) holds the row-major position in \
       its window of each maximum: the first of equals, the last NaN, never padding. */ \
    ROW(JOB_MAX_POOL, "max pool", 0, .inputs = 1, .outputs = 2, .optional_outputs = 1, \
        .prologues = INPUT(0), .epilogue = true, .channel_axis = 1) \
    ROW(JOB_MAX_POOL_GRAD, "max pool grad", 0, .inputs = 2, .outputs = 1, \
        .prologues = INPUT(0), .epilogue = true, .channel_axis = 1) \
    \
    /* x -> y. \
       Dense (outer, length, inner): a sparse matrix applied along the middle axis. See common/taps.h. */ \
    ROW(JOB_RESAMPLE, "resample", 0, .inputs = 1, .outputs = 1) \
    \
    /* x, points, scales? -> y;  dy, points, scales? -> dx;  x, points, scales?, dy -> dpoints, dscales. \
       Interpolates x at points, and multiplies by the scales. x is (N, G * C, spatial...) and channels-last, with \
       under 2^31 positions. The rest are row-major: points (N, P, G, K, coordinates), scales (N, P, G, K) and \
       y (N, P, G, K, C), so a point reads the C channels of its group. x, y and dy have one floating type, and the \
       others its lane. See Sampling. */ \
    ROW(JOB_SAMPLE, "sample", 0, .inputs = 3, .outputs = 1) \
    ROW(JOB_SAMPLE_DATA_GRAD, "sample data grad", 0, .inputs = 3, .outputs = 1) \
    ROW(JOB_SAMPLE_POINT_GRAD, "sample point grad", 0, .inputs = 4, .outputs = 2, .optional_outputs = 1) \
    \
    /* BK_BOOL mask -> BK_I64 coordinates (count, rank of the mask). \
       Dense. Lists the true elements in row-major order. The caller has counted them. */ \
    ROW(JOB_NONZERO, "nonzero", 0, .inputs = 1, .outputs = 1) \
    \
    /* boxes (n, 4), BK_I64 groups? (n), BK_F64 threshold, BK_I64 limit -> BK_BOOL kept (n). \
       Dense. Boxes are BK_F32 or BK_F64, with the low corner first, and groups ascend. In order, a box is kept unless \
       its IoU with a kept box of its group is above the threshold, or `limit` of those are kept already. */ \
    ROW(JOB_SUPPRESS, "suppress", 0, .inputs = 4, .outputs = 1, .numbers = INPUT(2) | INPUT(3)) \
    \
    /* x, index -> y;  source, index -> y, which is updated in place. \
       One rank and any strides. The index is BK_I64, with the shape of y (gather) or of the source (scatter). One \
       that is out of range is an index fault. Without `accumulate`, the last of equal indices wins. */ \
    ROW(JOB_GATHER, "gather", 0, .inputs = 2, .outputs = 1) \
    ROW(JOB_SCATTER, "scatter", 0, .inputs = 2, .outputs = 1) \
    \
    /* x -> y. \
       The discrete Fourier transform over one to three lengths, unscaled. Dense (batch, lengths..., 2) in BK_F32 or \
       BK_F64, with each real part before its imaginary part, and aligned to such a pair. No length is 1. */ \
    ROW(JOB_FFT, "fft", 0, .inputs = 1, .outputs = 1) \
    \
    /* x -> values, BK_I64 indices. \
       Dense (rows, length) to (rows, k), in order. Equals keep their order, and NaN is the largest. */ \
    ROW(JOB_TOP_K, "top-k", 0, .inputs = 1, .outputs = 2)

typedef enum {
#define ROW(KIND, ...) KIND,
    JOB_KINDS(ROW)
#undef ROW
    JOB_KIND_COUNT
} JobKind;
// clang-format on

extern const JobRecord job_records[JOB_KIND_COUNT];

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

typedef enum {
    SAMPLE_LINEAR,
    SAMPLE_NEAREST, // ties go to the even position
    SAMPLE_CUBIC,   // with the coefficient -0.75, on at most 3 axes
    // RoIAlign's bins, on 2 axes. A point is (image, top, left, height, width) in pixels, and gives the mean of a
    // lattice of linear samples. G and K are 1, the points' N is not x's, and a bad image is an index fault. There are
    // no scales, no padding and no gradient for the points.
    SAMPLE_BINS,
} SampleFilter;

typedef enum { OUTSIDE_ZEROS, OUTSIDE_BORDER, OUTSIDE_REFLECTION } SamplePadding;

typedef enum {
    UNITS_PIXELS,  // a point's coordinates are in the order of the axes
    UNITS_EDGES,   // the last axis comes first, and -1 and 1 are the outer edges of the corner pixels
    UNITS_CENTRES, // likewise, with their centres
} SampleUnits;

typedef struct {
    int32_t filter, padding, units;
    int32_t samples;             // of a bin along each axis. 0 is its size, rounded up
    int32_t orders[MAX_SPATIAL]; // the interpolant is differentiated this often by each of a point's coordinates
} Sampling;

// A roll of a row map's rows, which are numbered in row-major order: within each run of `period` rows, row i becomes
// row (i + shift) % period. The period divides the number of rows, and 0 < shift < period.
typedef struct {
    int64_t period, shift;
} Rotation;

enum { MAX_ROTATIONS = 3 };

// At each row of the map, a rotated operand is addressed at the row that these make of it, one after the other.
typedef struct {
    int64_t count;
    Rotation items[MAX_ROTATIONS];
} Rotations;

typedef struct {
    double scale;
    // A probability becomes 0 where uniform(key, its row-major position in (outer, batch, heads, L, S)) < dropout, with
    // both sides in f32. The rest are divided by 1 - dropout.
    double dropout;
    int32_t causal;      // query i gives the score -inf to the keys after i
    int32_t strict_rows; // a row whose scores are all -inf has the probabilities NaN, rather than 0
} Attention;

// The views of the two attention jobs. The forward job's outputs are numbered as the gradient's inputs.
// A row's statistics give its probabilities, exp((score - [0]) - [1]). They are two, such as the largest score and the
// logarithm of a sum, since one number would lose the latter in a row that is masked with -1e9. A row of -inf has
// (0, inf), or (0, NaN) with `strict_rows`.
enum {
    ATTENTION_Q,
    ATTENTION_K,
    ATTENTION_V,
    ATTENTION_BIAS,
    ATTENTION_KEY,
    ATTENTION_OUT,
    ATTENTION_STATISTICS,
    ATTENTION_DOUT,
    ATTENTION_DQ,
    ATTENTION_DK,
    ATTENTION_DV,
    ATTENTION_DBIAS,
};

typedef struct {
    int64_t workspace_limit; // binds GPU kernels only
    int32_t threads;
    uint8_t tf32, deterministic, winograd;
    uint8_t tune; // the kernel will run many times, so timing its candidates (on scratch memory) pays
} JobModes;

enum { CONSTANT_FOR_ANY_SIZE = 2 };

// Zeroed before it is filled: its first job_key_bytes() are compared as bytes.
typedef struct {
    int32_t kind, view_count, map_count;
    // The weights rarely change, so Kernel.pack is worth having. If it is CONSTANT_FOR_ANY_SIZE, jobs of many sizes
    // will read them, and should agree on how they are packed.
    int32_t constant_weights;
    JobModes modes;
    // The settings of each kind. A number that may change between the runs of a plan is a view instead.
    union {
        Window window;       // convolutions and pooling
        Resample resample;   //
        Attention attention; //
        Sampling sampling;   //
        Rotations rotations; // row maps
        struct {
            int32_t axis, accumulate; // gather and scatter: see common/scatter.h
            int32_t largest;          // top-k
            int32_t inverse;          // FFT: the exponent is positive
        };
    };
    int32_t zero_point; // of an integer product: from 0 to 255
    int32_t unused;     // in place of padding, whose bytes could be anything
    View views[JOB_MAX_VIEWS];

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
    // results, the two may differ in type, and the view has that of output 0. The rows of output 0 may then also
    // lie further apart than the view says, as part of a concatenation.
    const Map *epilogue;
} Job;

static inline const JobRecord *job_record(const Job *job) { return &job_records[job->kind]; }

// Room for more views than a job has, and settings that a map lacks, cost nothing to hash, compare or log.
enum { JOB_HEADER_BYTES = offsetof(Job, window) };
static inline size_t job_key_bytes(const Job *job) {
    const bool has_settings = job->view_count || job->kind == JOB_ROW_MAP;
    return has_settings ? offsetof(Job, views) + (size_t)job->view_count * sizeof(View) : JOB_HEADER_BYTES;
}

// Where the Args of prologue `input` start. Input 2 gives those of the epilogue.
static inline int job_offer_args(const Job *job, int input) {
    int position = job->view_count;
    for (int i = 0; i < input; i++)
        position += map_operand_count(job->prologues[i]);
    return position;
}

static inline int job_arg_count(const Job *job) {
    if (job->map_count)
        return job->map_count * map_operand_count(job->maps);
    return job_offer_args(job, 2) + map_operand_count(job->epilogue);
}

static inline int job_input_count(const Job *job) { return job_record(job)->inputs; }

static inline bool job_takes_number(const Job *job, int arg) {
    return arg < job->view_count && job_record(job)->numbers & INPUT(arg);
}

// The input that this job could pack, or -1.
static inline int job_weights(const Job *job) {
    const JobRecord *record = job_record(job);
    if (!record->packable)
        return -1;
    const int input = __builtin_ctz(record->packable);
    return record->batched_weights && job->views[input].strides[0] ? -1 : input;
}

double job_flops(const Job *job); // as if it were done directly, and not by Winograd's method

// A convolution's views by what they hold, whichever of them the job computes.
typedef struct {
    const View *x, *w, *y;
    int x_arg, w_arg, y_arg;
} ConvViews;

static inline ConvViews conv_views(const Job *job) {
    const int x = job_record(job)->conv.x, w = job_record(job)->conv.w, y = job_record(job)->conv.y;
    return (ConvViews){&job->views[x], &job->views[w], &job->views[y], x, w, y};
}

static inline bool job_has_prologue(const Job *job) { return job->prologues[0] || job->prologues[1]; }
static inline bool job_has_offer(const Job *job) { return job->epilogue || job_has_prologue(job); }
