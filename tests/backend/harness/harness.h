// Runs single jobs on the device that BRIKI_DEVICE names ("cpu" if none), and compares them with the reference.
#pragma once

#include "backends/backend.h"
#include "tests/support/tap.h"

// ---- Devices ----

Device *test_device(void);
// Ends the suite as skipped unless the test device belongs to this backend.
void require_backend(const char *name);
// Ends the suite as failed if there is an error.
void must(bk_error *error);

// ---- Making jobs ----

#define INTS(...) ((const int64_t[MAX_RANK]){__VA_ARGS__})

View dense_view(DType dtype, int rank, const int64_t *shape);
View channels_last_view(DType dtype, int rank, const int64_t *shape);

// Zeroed, with the default modes. It uses 3 threads, or BRIKI_NUM_THREADS.
Job job_new(JobKind kind);
Job map_job(const Map *maps, int count);

// A convolution or a pooling. Zeros in `size`, `stride`, `dilation` and `groups` mean 1, and `pad` is on both sides.
typedef struct {
    int rank; // spatial axes
    int64_t batch, inputs, outputs, groups;
    int64_t extent[MAX_SPATIAL], size[MAX_SPATIAL], stride[MAX_SPATIAL], dilation[MAX_SPATIAL], pad[MAX_SPATIAL];
    int64_t more_pad_after[MAX_SPATIAL];
} Geometry;

// Any of the three convolutions, JOB_MAX_POOL (with taps) or JOB_MAX_POOL_GRAD. Pooling ignores `outputs`.
Job window_job(JobKind kind, DType dtype, const Geometry *geometry);
Job matmul_job(DType dtype, int64_t batch, int64_t m, int64_t n, int64_t k, bool a_transposed, bool b_transposed);

// Zeros in `key_heads` and `value_features` mean those of the queries. A bias gets its gradient.
typedef struct {
    int64_t leading[3], queries, keys, features, value_features, key_heads; // `leading` is (outer, batch, heads)
    bool causal, biased, bias_varies[3];
    double dropout;
} AttentionShape;

Job attention_job(JobKind kind, DType dtype, const AttentionShape *shape);
// Over two small images. Points in pixels come in groups, and with scales.
Job sampling_job(JobKind kind, DType dtype, Sampling sampling, int axes, int64_t channels);
Job suppression_job(DType dtype, int64_t count, bool grouped);

// Add all inputs before the first output. Null strides are dense. Those that return an int give the position of an
// instruction, whose lane follows from the type or from `a`.
Map test_map(int rank, const int64_t *shape);
Map test_offer(const View *view); // (rows, channels) over a view of a convolution, a pooling or a matrix product
int test_input(Map *map, OperandKind kind, DType dtype, const int64_t *strides);
int test_constant(Map *map, DType lane, double constant);
int test_code(Map *map, Code code, int a, int b, int c);
void test_output(Map *map, int value, DType dtype, Reduce reduce, const int64_t *strides);

// Seeded, so that every run draws the same.
double random_real(double low, double high);
int64_t random_int(int64_t low, int64_t high); // both ends included
#define PICK(...) ((const int64_t[]){__VA_ARGS__}[random_int(0, COUNT_OF(((const int64_t[]){__VA_ARGS__})) - 1)])

// ---- Running them ----

// The memory behind one Arg. On the device it has guard bytes on both sides, and no more alignment than it promises.
typedef struct {
    DType dtype;          // 0 for an Arg without memory
    int64_t first, count; // the offsets that the strides reach, in elements
    void *values;         // offset 0 on the host, as the job will find it: use store_float and its kin
    void *result;         // likewise, as trial_run left it
    int same_as;          // the earlier Arg whose memory this is, or -1. Set it to run a map in place
    int alignment;
    bool is_output;
    double tolerance, floor; // an element may be off by tolerance * (its size + a typical size of at least `floor`)
} Buffer;

// Floating inputs start as random values in (-1, 1), integers as small ones, indices and taps as valid ones, and
// outputs as NaN. Change any of it, or the scalars in `args`, before the run.
typedef struct {
    Job job;
    Kernel *kernel; // null if the backend declined the offers
    int arg_count;
    Arg *args;
    Buffer *buffers;
    double tolerance; // if not 0, replaces that of every floating output
    double error;     // after trial_matches: the largest, on the scale of the tolerance
} Trial;

Trial *trial_new(const Job *job);
void trial_fill(Trial *trial, int arg, double low, double high);
// Sets the out and statistics that an attention gradient reads. Call it again after changing the other inputs.
void fill_attention_results(Trial *trial);
void fill_boxes(Trial *trial); // of a suppression, with whole corners so that ratios are exact. trial_new does this
void trial_free(Trial *trial);

// Packs, runs and waits. Writing outside the outputs, the workspace or the packed weights is an error too.
bk_error *trial_run(Trial *trial);
// Whether a run agrees with the reference, which runs offers as separate maps. Where the device promises it, a second
// run must give the same bits. Differences are printed as TAP notes.
bool trial_matches(Trial *trial);
// The seconds that the quickest run took, of those that fit in `budget` seconds.
double trial_seconds(Trial *trial, double budget);

static inline const char *trial_algorithm(const Trial *trial) {
    return trial->kernel ? trial->kernel->algorithm : "declined";
}

// One TAP line each. A declined offer fails. trial_check frees the trial.
bool trial_check(Trial *trial, const char *name, ...) PRINTF_LIKE(2);
bool check_job(const Job *job, const char *name, ...) PRINTF_LIKE(2);
