// Sampling at points, and its gradients.
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum { THREADS = 256, FEWEST_SHARED_VECTORS = 4 };
typedef enum { FORWARD, DATA_GRAD, POINT_GRAD, CLEAR } Step; // as in kernels/sample.cuh

static bk_error *step_new(Gpu *gpu, const Job *job, Step step, Kernel **kernel) {
    static const char *const names[] = {"sample", "sample_data_grad", "sample_point_grad", "clear"};
    const Sampling *sampling = &job->sampling;
    const View *x = &job->views[job->kind == JOB_SAMPLE_DATA_GRAD ? 3 : 0];
    const int64_t *shape = job->views[1].shape, points = shape_product(shape, 4), channels = x->shape[1] / shape[2];
    const int axes = x->rank - 2;
    // A warp's atomic additions are quickest on neighbouring addresses.
    int lanes = job->kind == JOB_SAMPLE_DATA_GRAD ? 1 : channel_lanes(channels, x->dtype), team = 1;
    while (lanes > 1 && lanes * dtype_size(x->dtype) > MIN(x->alignment, job->views[3].alignment))
        lanes /= 2;
    const int64_t vectors = channels / lanes;
    while (vectors >= FEWEST_SHARED_VECTORS && team < WARP_THREADS && 2 * (int64_t)team <= vectors)
        team *= 2;

    Recipe recipe = job_recipe(job, names[step], source_sample, THREADS);
    text_add(&recipe.definitions, "enum { STEP = %d, FILTER = %d, PADDING = %d, UNITS = %d, AXES = %d };\n", step,
             sampling->filter, sampling->padding, sampling->units, axes);
    text_add(&recipe.definitions, "enum { LANES = %d, TEAM = %d, SCALED = %d, GIVES_DSCALES = %d };\n", lanes, team,
             job->views[2].dtype != 0, job->view_count > 5);
    int64_t orders[MAX_SPATIAL];
    for (int number = 0; number < axes; number++)
        orders[number] = sampling->orders[number];
    emit_axes(&recipe.definitions, "order", orders, axes);
    ADD_SIZES(&recipe, points, points / shape[0], shape[2], shape[3], vectors, x->shape[1], x->shape[0],
              view_elements(x) / x->shape[0], sampling->samples);
    add_sizes(&recipe, x->shape + 2, axes);
    recipe.grid[0] = (unsigned)divide_up(step == CLEAR ? view_elements(x) : points * team, THREADS);
    return generated_new(gpu, &recipe, kernel);
}

static bk_error *add_data_grad_stages(Gpu *gpu, const Job *job, Kernel *sequence) {
    static const Route routes[] = {{0}, {1}, {2}, {3}};
    Kernel *stage;
    TRY(step_new(gpu, job, CLEAR, &stage));
    TRY(sequence_add(sequence, stage, routes, COUNT_OF(routes)));
    TRY(step_new(gpu, job, DATA_GRAD, &stage));
    return sequence_add(sequence, stage, routes, COUNT_OF(routes));
}

bk_error *gpu_prepare_sampling(Gpu *gpu, const Job *job, Kernel **kernel) {
    if (job->kind != JOB_SAMPLE_DATA_GRAD)
        return step_new(gpu, job, job->kind == JOB_SAMPLE ? FORWARD : POINT_GRAD, kernel);
    if (job->modes.deterministic)
        return fail(BK_ERROR_UNSUPPORTED,
                    "on a GPU, the gradient of a sampled image is summed in no fixed order, and deterministic "
                    "algorithms were asked for. Switch them off for this step, or use the CPU");
    TRY(sequence_new(false, kernel));
    return keep_unless(add_data_grad_stages(gpu, job, *kernel), kernel);
}
