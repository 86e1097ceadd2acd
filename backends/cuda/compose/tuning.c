// Timing kernels on scratch memory.
#include <math.h>
#include <stdlib.h>

#include "backends/common/scalar.h"
#include "backends/cuda/kernel.h"

enum {
    REPEATS = 4,         // in one graph, so that the gaps between launches count as they will in a plan
    NAN_BYTE = 0xff,     // repeated, it is NaN in every floating type
    HARMLESS_BYTE = 0x3c // repeated, it is a small positive number in every floating type
};
#define HOPELESS 1.3       // a candidate this much slower than the best is not timed again
#define NOISY_SECONDS 1e-4 // a shorter time is noisy enough to be taken again

static size_t span_bytes(DType dtype, const int64_t *shape, const int64_t *strides, int rank) {
    int64_t last = 0;
    for (int axis = 0; axis < rank; axis++)
        last += (shape[axis] - 1) * llabs(strides[axis]);
    return (size_t)(last + 1) * (size_t)dtype_size(dtype);
}

static void add_offer(Footprint *footprint, const Map *map) {
    for (int i = 0; i < map_operand_count(map); i++) {
        const Operand *operand = &map->operands[i];
        footprint->bytes[footprint->arg_count++] =
            operand->kind == OPERAND_MEMORY ? span_bytes(operand->dtype, map->shape, operand->strides, map->rank) : 0;
        cache_key_add(&footprint->key, operand, offsetof(Operand, strides) + 2 * sizeof operand->strides[0]);
    }
    for (int i = 0; map && i < map->length; i++)
        cache_key_add(&footprint->key, &map->code[i], sizeof map->code[i]);
}

Footprint job_footprint(const Gpu *gpu, const Job *job) {
    Footprint footprint = {.key = cache_key(gpu->identity)};
    Job keyed;
    memcpy(&keyed, job, sizeof keyed);
    keyed.modes.threads = 0;
    keyed.constant_weights = 0;
    cache_key_add(&footprint.key, &keyed, job_key_bytes(job));
    for (int i = 0; i < job->view_count; i++) {
        const View *view = &job->views[i];
        footprint.bytes[footprint.arg_count++] =
            job_takes_number(job, i) ? 0 : span_bytes(view->dtype, view->shape, view->strides, view->rank);
    }
    add_offer(&footprint, job->prologues[0]);
    add_offer(&footprint, job->prologues[1]);
    add_offer(&footprint, job->epilogue);
    return footprint;
}

static bk_error *time_graph(Gpu *gpu, Graph *graph, const GraphStep *steps, double *seconds) {
    float milliseconds = 0;
    TRY(gpu_graph_launch(graph, steps, NULL, 0)); // keeps the GPU busy while the host queues the timed launch
    TRY(DRIVER(cuEventRecord, gpu->stopwatch[0], gpu->queue));
    TRY(gpu_graph_launch(graph, steps, NULL, 0));
    TRY(DRIVER(cuEventRecord, gpu->stopwatch[1], gpu->queue));
    TRY(DRIVER(cuEventSynchronize, gpu->stopwatch[1]));
    TRY(DRIVER(elapsed_time, &milliseconds, gpu->stopwatch[0], gpu->stopwatch[1]));
    *seconds = fmin(*seconds, 1e-3 * milliseconds / REPEATS);
    return NULL;
}

static bk_error *time_kernel(Gpu *gpu, const Kernel *kernel, const Launch *launch, int arg_count, double best,
                             double *seconds) {
    GraphStep steps[REPEATS];
    int previous[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        previous[i] = i - 1;
        steps[i] = (GraphStep){kernel, *launch, arg_count, &previous[i], i > 0};
    }
    Graph *graph;
    TRY(kernel->run(kernel, launch)); // libraries load their code on first use
    TRY(gpu_graph_new(&gpu->device, steps, REPEATS, &graph));
    bk_error *error = time_graph(gpu, graph, steps, seconds);
    for (int lap = 0; lap < 2 && !error && *seconds < HOPELESS * best && *seconds < NOISY_SECONDS; lap++)
        error = time_graph(gpu, graph, steps, seconds);
    gpu_graph_free(graph);
    return error;
}

// Memory for a job's Args, with every byte set alike.
typedef struct {
    void *memory;
    Arg args[MAX_JOB_ARGS];
    Launch launch;
} Rig;

static bk_error *rig_new(Gpu *gpu, const Footprint *footprint, size_t workspace_bytes, uint8_t byte, Rig *rig) {
    size_t offsets[MAX_JOB_ARGS], data_bytes = 0;
    for (int i = 0; i < footprint->arg_count; i++) {
        offsets[i] = data_bytes;
        data_bytes += (size_t)round_up((int64_t)footprint->bytes[i], MEMORY_ALIGNMENT);
    }
    rig->memory = NULL;
    TRY(scratch_allocate(gpu, data_bytes + workspace_bytes, &rig->memory));
    for (int i = 0; i < footprint->arg_count; i++)
        rig->args[i].pointer = footprint->bytes[i] ? (char *)rig->memory + offsets[i] : NULL;
    rig->launch = (Launch){.args = rig->args, .workspace = (char *)rig->memory + data_bytes};
    return DRIVER(cuMemsetD8Async, (CUdeviceptr)rig->memory, byte, data_bytes, gpu->queue);
}

static bk_error *run_on_nan(Gpu *gpu, const Job *job, const Kernel *kernel, int output, Rig *rig, void *first) {
    const Footprint footprint = job_footprint(gpu, job);
    const size_t bytes = (size_t)dtype_size(job->views[output].dtype);
    TRY(rig_new(gpu, &footprint, kernel->workspace_bytes, NAN_BYTE, rig));
    const CUdeviceptr result = (CUdeviceptr)rig->args[output].pointer;
    TRY(DRIVER(cuMemsetD8Async, result, 0, bytes, gpu->queue));
    TRY(kernel->run(kernel, &rig->launch));
    TRY(DRIVER(cuMemcpyDtoHAsync, first, result, bytes, gpu->queue));
    return DRIVER(cuStreamSynchronize, gpu->queue);
}

bool keeps_nan(Gpu *gpu, const Job *job, const Kernel *kernel, int output) {
    ON_GPU(gpu);
    Rig rig;
    double first = 0; // room for any type
    bk_error *error = run_on_nan(gpu, job, kernel, output, &rig, &first);
    scratch_free(gpu, rig.memory);
    const bool has_run = !error;
    release(error);
    return has_run && isnan(load_float(&first, job->views[output].dtype, 0));
}

// A kernel that fails gets an infinite time. It is an error only if all fail.
static bk_error *time_kernels(Gpu *gpu, const Footprint *footprint, Kernel *const *kernels, int count,
                              double *seconds) {
    ON_GPU(gpu);
    LOCKED(&gpu->record_lock);
    size_t workspace_bytes = 0;
    for (int i = 0; i < count; i++)
        workspace_bytes = MAX(workspace_bytes, kernels[i]->workspace_bytes);
    Rig rig;
    bk_error *error = rig_new(gpu, footprint, workspace_bytes, HARMLESS_BYTE, &rig);
    double best = INFINITY;
    for (int i = 0; i < count && !error; i++) {
        seconds[i] = INFINITY;
        bk_error *failure = time_kernel(gpu, kernels[i], &rig.launch, footprint->arg_count, best, &seconds[i]);
        best = fmin(best, seconds[i]);
        if (i == count - 1 && isinf(best))
            error = failure;
        else
            release(failure);
    }
    scratch_free(gpu, rig.memory);
    return error;
}

int fastest_kernel(Gpu *gpu, const Footprint *footprint, Kernel *const *candidates, int count) {
    if (count == 1 || !gpu->context)
        return 0;
    CacheKey key = footprint->key;
    for (int i = 0; i < count; i++)
        cache_key_add(&key, candidates[i]->algorithm, strlen(candidates[i]->algorithm));
    int best = disk_cache_read_choice(key, count);
    if (best >= 0)
        return best;
    double seconds[MAX_CANDIDATES];
    bk_error *error = time_kernels(gpu, footprint, candidates, count, seconds);
    if (error) {
        release(error);
        return 0;
    }
    bool all_ran = true; // one that failed may only have lacked memory
    for (int i = best = 0; i < count; i++) {
        best = seconds[i] < seconds[best] ? i : best;
        all_ran &= !isinf(seconds[i]);
    }
    if (all_ran)
        disk_cache_write_choice(key, best);
    return best;
}

Kernel *keep_fastest(Gpu *gpu, const Job *job, Kernel *const *candidates, int count) {
    const Footprint footprint = job_footprint(gpu, job);
    const int best = job->modes.deterministic ? 0 : fastest_kernel(gpu, &footprint, candidates, count);
    for (int i = 0; i < count; i++)
        if (i != best)
            release(candidates[i]);
    return candidates[best];
}

static View dense_matrix(DType dtype, int64_t side) {
    return (View){(int16_t)dtype, 16, 3, {1, side, side}, {side * side, side, 1}};
}

static bk_error *time_job(Gpu *gpu, const Job *job, const Footprint *footprint, double *seconds) {
    Kernel *kernel;
    TRY(gpu_prepare(&gpu->device, job, &kernel));
    bk_error *error = time_kernels(gpu, footprint, &kernel, 1, seconds);
    release(kernel);
    return error;
}

bk_error *gpu_measure_peaks(Device *device, DType dtype, const JobModes *modes, Peaks *peaks) {
    enum { SIDE = 4096, COPIED = 64 << 20 };
    Gpu *gpu = (Gpu *)device;
    double seconds = 0;
    const View matrix = dense_matrix(dtype_is_float(dtype) ? dtype : BK_F32, SIDE); // products are of floats
    const Job product = {.kind = JOB_MATMUL, .view_count = 3, .modes = *modes, .views = {matrix, matrix, matrix}};
    const Footprint matrices = job_footprint(gpu, &product);
    TRY(time_job(gpu, &product, &matrices, &seconds));
    peaks->flops_per_second = 2.0 * SIDE * SIDE * SIDE / seconds;

    const int64_t count = COPIED, dense = 1;
    const Map copy = copy_map(1, &count, BK_F32, &dense, BK_F32, &dense, REDUCE_NONE);
    const Footprint arrays = {.arg_count = 2, .bytes = {COPIED * sizeof(float), COPIED * sizeof(float)}};
    TRY(time_job(gpu, &(Job){.kind = JOB_MAP, .modes = *modes, .map_count = 1, .maps = &copy}, &arrays, &seconds));
    peaks->bytes_per_second = 2.0 * COPIED * sizeof(float) / seconds;
    return NULL;
}
