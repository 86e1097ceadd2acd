// Resampling, gather, scatter and top-k on seeded random shapes, and half-precision jobs.
#include <math.h>

#include "backends/scatter.h"
#include "tests/backend/harness/programs.h"

static const DType types[] = {BK_F32, BK_F32, BK_F32, BK_F64, BK_BF16, BK_F16, BK_I64,
                              BK_I32, BK_I16, BK_I8,  BK_U16, BK_U8,   BK_BOOL};
enum { FLOAT_TYPES = 6 };

static bool matches_and_free(Trial *trial) {
    const bool matches = trial_matches(trial);
    if (!matches)
        TAP_NOTE("%s %s and %s", dtype_name(trial->job.views[0].dtype), SHAPE_TEXT(&trial->job.views[0]),
                 SHAPE_TEXT(&trial->job.views[1]));
    trial_free(trial);
    return matches;
}

static bool random_resample_matches(int number) {
    const DType dtype = types[random_int(0, FLOAT_TYPES - 1)];
    const int64_t outer = random_int(1, 40), inner = PICK(1, 1, 2, 3, 7, 16, 20, 100);
    const int64_t in = number % 10 ? random_int(4, 40) : 300;
    int64_t out = number % 10 ? random_int(1, 60) : 2;
    Job job = job_new(JOB_RESAMPLE);
    job.resample = (Resample){.scale = (double)in / (double)out,
                              .cubic_a = -0.75,
                              .size = 3,
                              .stride = 2,
                              .dilation = 1,
                              .pad_before = 1,
                              .pad_after = 1};
    job.resample.mode = (int32_t)random_int(RESAMPLE_NEAREST, RESAMPLE_CIRCULAR);
    job.resample.widening = number % 3 ? 0 : job.resample.scale;
    job.resample.drops_outside = number % 6 == 0;
    job.resample.transposed = (int32_t)random_int(0, 1);
    if (job.resample.mode >= RESAMPLE_AVERAGE)
        out = job.resample.mode >= RESAMPLE_REFLECT ? in + 3 : (in + 1) / 2;
    job.view_count = 2;
    job.views[job.resample.transposed] = dense_view(dtype, 3, INTS(outer, in, inner));
    job.views[!job.resample.transposed] = dense_view(dtype, 3, INTS(outer, out, inner));
    const Map epilogue = random_offer(&job.views[1], true, true);
    job.epilogue = inner >= 16 && dtype == dtype_lane(dtype) && number % 2 ? &epilogue : NULL;
    return matches_and_free(trial_new(&job));
}

static View random_layout(DType dtype, int rank, const int64_t *shape) {
    return rank > 2 && random_int(0, 1) ? channels_last_view(dtype, rank, shape) : dense_view(dtype, rank, shape);
}

static Job random_indexing(JobKind kind, int number) {
    const DType dtype = types[random_int(0, COUNT_OF(types) - 1)];
    const int rank = (int)random_int(1, 4);
    int64_t shape[MAX_RANK] = {0};
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = random_int(1, number % 5 || rank > 2 ? 9 : 400);
    Job job = job_new(kind);
    job.view_count = 3;
    job.axis = (int32_t)random_int(0, rank - 1);
    job.accumulate = kind == JOB_SCATTER ? (int32_t)random_int(SCATTER_REPLACE, SCATTER_MIN) : 0;
    job.views[kind == JOB_GATHER ? 2 : 0] = random_layout(dtype, rank, shape);
    job.views[1] = random_layout(BK_I64, rank, shape);
    for (int axis = 0; axis < rank && number % 2; axis++) // as an embedding has it
        job.views[1].strides[axis] = axis == job.axis;
    shape[job.axis] = random_int(1, 12);
    job.views[kind == JOB_GATHER ? 0 : 2] = random_layout(dtype, rank, shape);
    return job;
}

static bool random_gather_matches(int number) {
    const Job job = random_indexing(JOB_GATHER, number);
    return matches_and_free(trial_new(&job));
}

static bool random_scatter_matches(int number) {
    const Job job = random_indexing(JOB_SCATTER, number);
    return matches_and_free(trial_new(&job));
}

static bool bad_index_changes_nothing(int number) {
    const Job job = random_indexing(JOB_SCATTER, number);
    Trial *trial = trial_new(&job);
    const Buffer *index = &trial->buffers[1], *target = &trial->buffers[2];
    store_int(index->values, BK_I64, index->count - 1, number % 2 ? -1 : job.views[2].shape[job.axis]);
    bk_error *error = trial_run(trial);
    const bool refused =
        error && error->code == BK_ERROR_INDEX &&
        memcmp(target->values, target->result, (size_t)(target->count * dtype_size(target->dtype))) == 0;
    release(error);
    trial_free(trial);
    return refused;
}

static bool random_top_k_matches(int number) {
    const DType dtype = types[random_int(0, COUNT_OF(types) - 1)];
    const int64_t rows = random_int(1, 60), length = random_int(1, 300),
                  k = number % 4 ? random_int(1, length) : length;
    Job job = job_new(JOB_TOP_K);
    job.largest = number % 2;
    job.view_count = 3;
    job.views[0] = dense_view(dtype, 2, INTS(rows, length));
    job.views[1] = dense_view(dtype, 2, INTS(rows, k));
    job.views[2] = dense_view(BK_I64, 2, INTS(rows, k));
    Trial *trial = trial_new(&job);
    fill_exactly(trial); // so that many are equal
    static const double odd[] = {NAN, -0.0, INFINITY, -INFINITY};
    for (int i = 0; i < 40 && dtype_is_float(dtype); i++)
        store_float(trial->buffers[0].values, dtype, random_int(0, rows * length - 1), odd[i % 4]);
    return matches_and_free(trial);
}

static void check_family(const char *name, int count, bool (*matches)(int number)) {
    bool all_match = true;
    for (int i = 0; i < count && all_match; i++)
        all_match = matches(i);
    tap_ok(all_match, "%s", name);
}

int main(void) {
    require_backend("cpu");
    check_family("resampling", 150, random_resample_matches);
    check_family("gather", 100, random_gather_matches);
    check_family("scatter", 100, random_scatter_matches);
    check_family("a scatter with a bad index changes nothing", 20, bad_index_changes_nothing);
    check_family("top-k", 40, random_top_k_matches);
    for (DType dtype = BK_BF16; dtype <= BK_F16; dtype++) {
        for (JobKind kind = JOB_CONV; kind <= JOB_MAX_POOL_GRAD; kind++) {
            if (kind == JOB_ATTENTION || kind == JOB_ATTENTION_GRAD)
                continue; // which have a suite of their own
            const Geometry geometry = {2, 2, 6, 10, .extent = {9, 8}, .size = {3, 3}, .stride = {2, 1}, .pad = {1, 1}};
            const Job job =
                kind == JOB_MATMUL ? matmul_job(dtype, 2, 9, 20, 33, true, false) : window_job(kind, dtype, &geometry);
            check_job(&job, "job kind %d in %s", kind, dtype_name(dtype));
        }
    }
    return tap_done();
}
