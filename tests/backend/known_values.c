// Jobs whose results were worked out on paper, so that they hold the reference backend to account too.
#include <math.h>

#include "tests/backend/harness/harness.h"

typedef struct {
    int count;
    const double *values;
} List;
#define LIST(...) ((List){COUNT_OF(((const double[]){__VA_ARGS__})), (const double[]){__VA_ARGS__}})

// `lists` holds the values of each Arg in memory order: given for inputs, expected for outputs.
static void expect(const char *name, const Job *job, const List *lists) {
    Trial *trial = trial_new(job);
    for (int arg = 0; arg < trial->arg_count; arg++)
        for (int i = 0; i < lists[arg].count && !trial->buffers[arg].is_output; i++)
            store_float(trial->buffers[arg].values, trial->buffers[arg].dtype, i, lists[arg].values[i]);
    bool right = trial_matches(trial);
    for (int arg = 0; arg < trial->arg_count; arg++) {
        const Buffer *buffer = &trial->buffers[arg];
        right &= buffer->count == lists[arg].count;
        for (int i = 0; right && i < lists[arg].count; i++) {
            const double got = load_float(buffer->result, buffer->dtype, i), wanted = lists[arg].values[i];
            right = got == wanted || fabs(got - wanted) < 1e-6 * fabs(wanted) || (isnan(got) && isnan(wanted));
            if (!right)
                TAP_NOTE("argument %d, offset %d: got %g, expected %g", arg, i, got, wanted);
        }
    }
    trial_free(trial);
    tap_ok(right, "%s", name);
}

static void test_products(void) {
    const Geometry strided = {1, 1, 1, 1, .extent = {6}, .size = {3}, .stride = {2}};
    const List x = LIST(1, 2, 3, 4, 5, 6), w = LIST(1, 10, 100), ones = LIST(1, 1);
    Job job = window_job(JOB_CONV, BK_F32, &strided);
    expect("strided convolution", &job, (List[]){x, w, LIST(321, 543)});
    job = window_job(JOB_CONV_DATA_GRAD, BK_F32, &strided);
    expect("its data gradient", &job, (List[]){ones, w, LIST(1, 10, 101, 10, 100, 0)});
    job = window_job(JOB_CONV_WEIGHT_GRAD, BK_F32, &strided);
    expect("its weight gradient", &job, (List[]){ones, x, LIST(4, 6, 8)});
    job = window_job(JOB_CONV, BK_F64, &(Geometry){1, 1, 4, 2, .groups = 2, .extent = {1}});
    expect("groups", &job, (List[]){LIST(1, 2, 3, 4), LIST(1, 10, 100, 1000), LIST(21, 4300)});
    job =
        window_job(JOB_CONV, BK_F32, &(Geometry){1, 1, 1, 1, .extent = {4}, .size = {2}, .dilation = {2}, .pad = {1}});
    expect("dilation and padding", &job, (List[]){LIST(1, 2, 3, 4), LIST(1, 10), LIST(20, 31, 42, 3)});
    job = matmul_job(BK_F32, 1, 2, 2, 3, false, true);
    expect("a product with a transpose", &job, (List[]){x, LIST(1, 10, 100, 1, 0, -1), LIST(321, -2, 654, -2)});
}

static void test_pooling(void) {
    const Geometry pairs = {1, 1, 1, .extent = {8}, .size = {2}, .stride = {2}};
    Job job = window_job(JOB_MAX_POOL, BK_F32, &pairs);
    expect("maxima keep NaN, and the first of equals", &job,
           (List[]){LIST(NAN, 1, 1, NAN, -INFINITY, -INFINITY, 5, 5), LIST(NAN, NAN, -INFINITY, 5), LIST(0, 1, 0, 0)});
    job = window_job(JOB_MAX_POOL_GRAD, BK_F32, &(Geometry){1, 1, 1, .extent = {3}, .size = {2}});
    expect("overlapping windows add up", &job, (List[]){LIST(1, 2), LIST(1, 0), LIST(0, 3, 0)});
}

static void expect_resample(const char *name, Resample resample, List x, List y) {
    Job job = job_new(JOB_RESAMPLE);
    job.resample = resample;
    job.view_count = 2;
    job.views[0] = dense_view(BK_F32, 3, INTS(1, x.count, 1));
    job.views[1] = dense_view(BK_F32, 3, INTS(1, y.count, 1));
    expect(name, &job, (List[]){x, y});
}

static void test_resampling(void) {
    const List x = LIST(1, 2, 3, 4);
    Resample window = {RESAMPLE_AVERAGE_PADDED, .size = 3, .stride = 2, .dilation = 1, .pad_before = 1, .pad_after = 1};
    expect_resample("an average with padding", window, x, LIST(1, 3, 2));
    window.mode = RESAMPLE_AVERAGE;
    expect_resample("an average without", window, x, LIST(1.5, 3, 4));
    expect_resample("adaptive", (Resample){RESAMPLE_ADAPTIVE}, x, LIST(1.5, 2.5, 3.5));
    expect_resample("linear", (Resample){RESAMPLE_LINEAR, .scale = 0.5, .shift = -0.25}, LIST(1, 5), LIST(1, 2, 4, 5));
    expect_resample("reflect", (Resample){RESAMPLE_REFLECT, .pad_before = 2}, x, LIST(3, 2, 1, 2, 3, 4, 3));
    expect_resample("circular, transposed", (Resample){RESAMPLE_CIRCULAR, true, .pad_before = 1}, x, LIST(6, 4));
}

static void test_indexing(void) {
    Job job = job_new(JOB_TOP_K);
    job.largest = 1;
    job.view_count = 3;
    job.views[0] = dense_view(BK_F32, 2, INTS(1, 5));
    job.views[1] = dense_view(BK_F32, 2, INTS(1, 3));
    job.views[2] = dense_view(BK_I64, 2, INTS(1, 3));
    expect("top-k", &job, (List[]){LIST(2, 7, NAN, 1, 7), LIST(NAN, 7, 7), LIST(2, 1, 4)});
    job.kind = JOB_GATHER;
    job.largest = 0;
    job.axis = 1;
    job.views[1].dtype = BK_I64;
    job.views[2].dtype = BK_F32;
    expect("gather", &job, (List[]){LIST(5, 6, 7, 8, 9), LIST(4, 0, 4), LIST(9, 5, 9)});
}

static void test_maps(void) {
    Map map = test_map(2, INTS(2, 2));
    const int x = test_input(&map, OPERAND_MEMORY, BK_F32, NULL);
    const int sum = test_code(&map, CODE_ADD, x, test_input(&map, OPERAND_MEMORY, BK_F32, INTS(0, 1)), 0);
    test_output(&map, sum, BK_I32, REDUCE_NONE, NULL);
    test_output(&map, sum, BK_F32, REDUCE_MEAN, INTS(0, 1));
    test_output(&map, sum, BK_F32, REDUCE_VARIANCE, INTS(0, 1));
    const Job job = map_job(&map, 1);
    expect("a map that stores and reduces", &job,
           (List[]){LIST(1, 2, 3, 8), LIST(10, 20), LIST(11, 22, 13, 28), LIST(12, 25), LIST(1, 9)});
}

int main(void) {
    test_products();
    test_pooling();
    test_resampling();
    test_indexing();
    test_maps();
    return tap_done();
}
