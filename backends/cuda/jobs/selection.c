// Jobs that choose some of their input's elements: the true ones of a mask, and the boxes that survive suppression.
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum { THREADS = 256, MOST_NONZERO_BLOCKS = 2048, LEAST_NONZERO_PART = 4 * THREADS };

static bk_error *add_nonzero_stages(Gpu *gpu, const Job *job, Kernel *sequence) {
    const View *mask = &job->views[0];
    const int64_t elements = view_elements(mask);
    const int64_t part = round_up(divide_up(elements, MOST_NONZERO_BLOCKS), LEAST_NONZERO_PART);
    const int64_t blocks = divide_up(elements, part);
    const Route routes[] = {{0}, {1}, sequence_reserve(sequence, (size_t)blocks * sizeof(int64_t))};
    for (int lists = 0; lists < 2; lists++) {
        Recipe recipe = job_recipe(job, lists ? "nonzero" : "count_nonzero", source_nonzero, THREADS);
        text_add(&recipe.definitions, "enum { LISTS = %d, RANK = %d };\n", lists, mask->rank);
        ADD_SIZES(&recipe, elements, part, job->views[1].shape[0]);
        add_sizes(&recipe, mask->shape, mask->rank);
        recipe.arg_count = COUNT_OF(routes);
        recipe.grid[0] = (unsigned)blocks;
        Kernel *stage;
        TRY(generated_new(gpu, &recipe, &stage));
        TRY(sequence_add(sequence, stage, routes, COUNT_OF(routes)));
    }
    return NULL;
}

bk_error *gpu_prepare_nonzero(Gpu *gpu, const Job *job, Kernel **kernel) {
    TRY(sequence_new(false, kernel));
    return keep_unless(add_nonzero_stages(gpu, job, *kernel), kernel);
}

bk_error *gpu_prepare_suppression(Gpu *gpu, const Job *job, Kernel **kernel) {
    Recipe recipe = job_recipe(job, "suppress", source_suppress, THREADS);
    text_add(&recipe.definitions, "enum { GROUPED = %d };\n", job->views[1].dtype != 0);
    ADD_SIZES(&recipe, job->views[0].shape[0]);
    recipe.grid[0] = (unsigned)divide_up(job->views[0].shape[0], THREADS);
    recipe.counter_count = 2;
    return generated_new(gpu, &recipe, kernel);
}
