// Jobs that pick elements along one axis: resampling, gather and scatter.
#include <stdlib.h>

#include "backends/common/taps.h"
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum { THREADS = 256 };

bk_error *gpu_prepare_resample(Gpu *gpu, const Job *job, Kernel **kernel) {
    const View *x = &job->views[0], *y = &job->views[1];
    Taps taps;
    TRY(taps_new(&job->resample, x->shape[1], y->shape[1], &taps));
    const size_t starts = (size_t)y->shape[1] + 1, count = (size_t)taps.starts[y->shape[1]];
    int64_t *table = malloc((starts + 2 * count) * sizeof *table);
    if (table) {
        memcpy(table, taps.starts, starts * sizeof *table);
        for (size_t t = 0; t < count; t++) {
            table[starts + t] = taps.sources[t];
            memcpy(&table[starts + count + t], &taps.weights[t], sizeof *table);
        }
    }
    taps_free(&taps);
    if (!table)
        return out_of_memory();

    int lanes = channel_lanes(x->shape[2], x->dtype);
    while (lanes > 1 && lanes * dtype_size(x->dtype) > MIN(x->alignment, y->alignment))
        lanes /= 2;
    const int64_t items = shape_product(y->shape, 3) / lanes;
    Recipe recipe = job_recipe(job, "resample", source_resample, THREADS);
    text_add(&recipe.definitions, "enum { LANES = %d };\n", lanes);
    ADD_SIZES(&recipe, items, x->shape[2] / lanes, x->shape[1], y->shape[1], (int64_t)count);
    recipe.grid[0] = (unsigned)divide_up(items, THREADS);
    recipe.table = table;
    recipe.table_bytes = (starts + 2 * count) * sizeof *table;
    bk_error *error = generated_new(gpu, &recipe, kernel);
    free(table);
    return error;
}

// Adds the index's axes, the fastest in y first, and gives how many there are.
static int add_axes(Recipe *recipe, const Job *job) {
    const View *index = &job->views[1], *y = &job->views[2];
    bool done[MAX_RANK] = {0};
    done[job->axis] = job->kind == JOB_SCATTER;
    for (int count = 0;; count++) {
        int next = -1;
        for (int axis = 0; axis < index->rank; axis++)
            if (!done[axis] && index->shape[axis] > 1 &&
                (next < 0 || llabs(y->strides[axis]) < llabs(y->strides[next])))
                next = axis;
        if (next < 0)
            return count;
        done[next] = true;
        ADD_SIZES(recipe, index->shape[next], next == job->axis ? 0 : job->views[0].strides[next], index->strides[next],
                  y->strides[next]);
    }
}

bk_error *gpu_prepare_indexing(Gpu *gpu, const Job *job, Kernel **kernel) {
    const View *source = &job->views[0], *index = &job->views[1], *y = &job->views[2];
    const int axis = job->axis;
    int64_t items = shape_product(index->shape, index->rank);
    Recipe recipe;
    if (job->kind == JOB_GATHER) {
        recipe = job_recipe(job, "gather", source_gather, THREADS);
        ADD_SIZES(&recipe, items, source->shape[axis], source->strides[axis]);
    } else {
        const int64_t length = index->shape[axis], lines = items / length;
        int64_t owners = 1; // the threads that share a line: see kernels/scatter.cuh
        while (owners < MIN(length / 4, y->shape[axis]) && owners * lines < (int64_t)BUSY_THREADS * gpu->processors)
            owners *= 2;
        items = lines * owners;
        recipe = job_recipe(job, "scatter", source_scatter, THREADS);
        ADD_SIZES(&recipe, items, y->shape[axis], y->strides[axis], length, source->strides[axis], index->strides[axis],
                  owners);
    }
    text_add(&recipe.definitions, "enum { RANK = %d, ACCUMULATE = %d };\n", add_axes(&recipe, job), job->accumulate);
    recipe.grid[0] = (unsigned)divide_up(items, THREADS);
    return generated_new(gpu, &recipe, kernel);
}
