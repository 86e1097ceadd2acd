// The CUDA backend's memory, transfers, faults and graphs.
#include <math.h>
#include <pthread.h>

#include "tests/backend/harness/harness.h"

static Device *device;
static const Backend *backend;

static void *on_device(const void *contents, size_t bytes) {
    void *memory = NULL;
    must(backend->allocate(device, bytes, &memory));
    if (contents)
        must(backend->upload(device, memory, contents, bytes));
    return memory;
}

static Kernel *prepared(Job job) {
    Kernel *kernel = NULL;
    must(backend->prepare(device, &job, &kernel));
    return kernel;
}

static void check_memory(void) {
    const MemoryUse before = backend->memory_use(device, true);
    void *memory = on_device(NULL, 300 << 20);
    backend->deallocate(device, memory, 300 << 20);
    const MemoryUse after = backend->memory_use(device, false);
    TAP_CHECK(after.in_use == before.in_use && after.peak == before.in_use + (300 << 20));
    TAP_CHECK(after.reserved >= 300 << 20);
    backend->trim(device);
    TAP_CHECK(backend->memory_use(device, false).reserved < 300 << 20);

    bk_error *error = backend->allocate(device, (size_t)1 << 44, &memory);
    TAP_CHECK(error && error->code == BK_ERROR_MEMORY && strstr(error->message, "17592186044416 bytes"));
    release(error);
}

// The host's copy is overwritten as soon as each upload returns.
static void *check_round_trips(void *passed) {
    for (size_t bytes = 1000; bytes < 200 << 20; bytes = bytes * 50 + 8) {
        uint64_t *words = malloc(bytes);
        if (!words)
            tap_abandon("out of memory");
        for (size_t i = 0; i < bytes / 8; i++)
            words[i] = i * 3 + (uintptr_t)passed;
        void *memory = on_device(words, bytes);
        must(backend->download(device, memset(words, 0, bytes), memory, bytes));
        for (size_t i = 0; i < bytes / 8; i++)
            *(bool *)passed &= words[i] == i * 3 + (uintptr_t)passed;
        backend->deallocate(device, memory, bytes);
        free(words);
    }
    return NULL;
}

static void check_transfers(void) {
    pthread_t threads[3];
    bool passed[3] = {true, true, true};
    for (int i = 0; i < 3; i++)
        if (pthread_create(&threads[i], NULL, check_round_trips, &passed[i]))
            tap_abandon("cannot start a thread");
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    tap_ok(passed[0] && passed[1] && passed[2], "three threads upload and download at once");
}

static void check_fault(void) {
    Job job = job_new(JOB_GATHER);
    job.view_count = 3;
    for (int i = 0; i < 3; i++)
        job.views[i] = dense_view(BK_I64, 1, INTS(3));
    Kernel *kernel = prepared(job);
    int64_t values[] = {1, 77, 0};
    void *index = on_device(values, sizeof values), *y = on_device(NULL, sizeof values);
    must(kernel->run(kernel, &(Launch){.args = (Arg[]){{index}, {index}, {y}}}));
    bk_error *error = backend->synchronize(device);
    TAP_CHECK(error && error->code == BK_ERROR_INDEX && strstr(error->message, "index 77"));
    release(error);
    must(backend->download(device, values, y, sizeof values));
    tap_ok(values[0] == 77 && values[2] == 1, "the fault is reported once, and the device carries on");
    release(kernel);
}

// total = sum(product(x, w)) * scale, with x, the scale and the place of the total changing between launches.
static void check_graph(Job product, const char *name) {
    enum { COUNT = 64 * 64, LAUNCHES = 7 };
    static float ones[COUNT * 64], x[COUNT * 64];
    Map sum = test_map(1, INTS(COUNT * 64));
    const int y = test_input(&sum, OPERAND_MEMORY, BK_F32, NULL),
              scale = test_input(&sum, OPERAND_SCALAR, BK_F64, NULL);
    test_output(&sum, test_code(&sum, CODE_MUL, test_code(&sum, CODE_CAST, y, BK_F64, 0), scale, 0), BK_F64, REDUCE_SUM,
                INTS(0));
    for (int i = 0; i < COUNT * 64; i++)
        ones[i] = 1;
    Kernel *first = prepared(product), *second = prepared(map_job(&sum, 1));
    void *middle = on_device(NULL, sizeof x);
    double *totals = on_device(NULL, LAUNCHES * sizeof *totals), found[LAUNCHES];
    Arg first_args[] = {{NULL}, {on_device(ones, sizeof ones)}, {middle}}, second_args[3] = {{middle}};
    const GraphStep steps[] = {
        {first, {first_args, on_device(NULL, first->workspace_bytes)}, 3},
        {second, {second_args, on_device(NULL, second->workspace_bytes)}, 3, (int[]){0}, 1},
    };
    Graph *graph = NULL;
    for (int launch = 0; launch < LAUNCHES; launch++) {
        for (int i = 0; i < COUNT * 64; i++)
            x[i] = (float)launch + 1;
        first_args[0].pointer = on_device(x, sizeof x);
        second_args[1].real = launch + 0.5;
        second_args[2].pointer = totals + launch;
        if (!graph)
            must(backend->graph_new(device, steps, 2, &graph));
        must(backend->graph_launch(graph, steps, (int[]){0, 1}, launch ? 2 : 0));
    }
    backend->graph_free(graph);
    must(backend->download(device, found, totals, sizeof found));
    bool right = true;
    for (int launch = 0; launch < LAUNCHES; launch++)
        right &= found[launch] == 64.0 * 64 * COUNT * (launch + 1) * (launch + 0.5);
    tap_ok(right, "a graph with %s follows its changing Args", name);
    release(first);
    release(second);
}

static void check_fused_nan(DType dtype, bool tf32, int64_t outputs) {
    Job job =
        window_job(JOB_CONV, dtype, &(Geometry){2, 2, 128, outputs, .extent = {8, 8}, .size = {3, 3}, .pad = {1, 1}});
    Map map = test_offer(&job.views[2]);
    const int y = test_input(&map, OPERAND_MEMORY, dtype, NULL),
              bias = test_input(&map, OPERAND_MEMORY, dtype, INTS(0, 1));
    test_output(&map, test_code(&map, CODE_RELU, test_code(&map, CODE_ADD, y, bias, 0), 0, 0), dtype, REDUCE_NONE,
                NULL);
    job.epilogue = &map;
    job.modes.tf32 = tf32;
    job.modes.tune = !tf32;
    Trial *trial = trial_new(&job);
    store_float(trial->buffers[0].values, dtype, 128 * 27, NAN);
    store_float(trial->buffers[0].values, dtype, 128 * 100, INFINITY);
    store_float(trial->buffers[4].values, dtype, 5, INFINITY);
    trial_check(trial, "a fused %s ReLU after %s keeps NaN and infinity", dtype_name(dtype), trial_algorithm(trial));
}

int main(void) {
    require_backend("cuda");
    device = test_device();
    backend = device->backend;
    check_memory();
    check_transfers();
    check_fault();
    check_graph(matmul_job(BK_F32, 1, 4096, 64, 64, false, true), "cuBLASLt");
    Job conv = window_job(JOB_CONV, BK_F32, &(Geometry){2, 1, 64, 64, .extent = {64, 64}});
    check_graph(conv, "cuDNN");
    conv.modes.tf32 = true;
    check_graph(conv, "cuDNN on tensor cores");
    conv.modes.tune = true;
    check_graph(conv, "a timed choice");
    check_fused_nan(BK_BF16, true, 64);
    check_fused_nan(BK_F32, true, 64);
    check_fused_nan(BK_F32, false, 30);

    Peaks peaks;
    must(backend->measure_peaks(device, BK_BF16, &conv.modes, &peaks));
    tap_ok(peaks.flops_per_second > 0 && peaks.bytes_per_second > 0 && peaks.bytes_per_second < 1e14,
           "peaks: %.0f TFLOP/s, %.0f GB/s", peaks.flops_per_second / 1e12, peaks.bytes_per_second / 1e9);
    return tap_done();
}
