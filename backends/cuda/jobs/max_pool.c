// Max pooling and its gradient, with any prologue on the values and any epilogue.
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum { THREADS = 128, LARGEST_CELL = 8 };

// Gives the number of cells, and sets how many pixels each has. See kernels/max_pool_grad.cuh.
static int64_t emit_cells(Text *text, const Job *job, int64_t *cell_pixels) {
    const View *dx = job_output(job);
    int64_t cell_size[MAX_SPATIAL], cells = dx->shape[0];
    for (int axis = dx->rank - 3; axis >= 0; axis--) {
        cell_size[axis] = *cell_pixels * job->window.stride[axis] <= LARGEST_CELL ? job->window.stride[axis] : 1;
        *cell_pixels *= cell_size[axis];
        cells *= divide_up(dx->shape[axis + 2] + job->window.pad_before[axis], cell_size[axis]);
    }
    emit_axes(text, "cell_size", cell_size, dx->rank - 2);
    return cells;
}

bk_error *gpu_prepare_max_pool(Gpu *gpu, const Job *job, Kernel **kernel) {
    if (job->prologues[1] || !epilogue_is_usable(job))
        return NULL;
    const bool forward = job->kind == JOB_MAX_POOL, reduces = job->epilogue && map_reduces(job->epilogue);
    const View *output = job_output(job), *taps = &job->views[forward ? 2 : 1];
    Recipe recipe = forward ? job_recipe(job, "max_pool", source_max_pool, THREADS)
                            : job_recipe(job, "max_pool_grad", source_max_pool_grad, THREADS);
    recipe.start = job->modes.tune ? START_IF_USED : recipe.start;
    Text *text = &recipe.definitions;
    emit_window(text, &job->window, forward ? &job->views[0] : output, forward ? output : &job->views[0]);
    const int64_t pixels = shape_product(output->shape, output->rank) / output->shape[1];
    int64_t cell_pixels = 1;
    const int64_t items = forward ? pixels : emit_cells(text, job, &cell_pixels);

    const int lanes = MIN(job_lanes(job), cell_pixels > 4 || (cell_pixels > 1 && job->epilogue) ? 4 : 8);
    const int64_t vectors = output->shape[1] / lanes;
    const int64_t columns = best_columns(vectors, 8, reduces ? THREADS / lanes : THREADS, THREADS);
    const int64_t groups = divide_up(vectors, columns), blocks = divide_up(items, THREADS / columns);
    const int64_t blocks_per_processor = reduces ? 4 : job_has_offer(job) ? 24 : 64;
    const int64_t splits = MAX(1, MIN(blocks, blocks_per_processor * gpu->processors / groups));
    text_add(text, "typedef %s Tap;\nenum { KEEPS_TAPS = %d, LANES = %d, COLUMNS = %" PRId64 " };\n",
             job->view_count == 3 ? cuda_type(taps->dtype) : "u8", job->view_count == 3, lanes, columns);
    text_add(text, "constexpr offset VECTORS = %" PRId64 ";\n", vectors);
    text_add(text, "#define PIXELS offset(words.at[SIZES + %d])\n", add_size(&recipe.sizes, pixels));
    text_add(text, "#define CELLS offset(words.at[SIZES + %d])\n", add_size(&recipe.sizes, items));
    emit_prologue(&recipe, job, 0, "Prologue", lanes);
    emit_epilogue(&recipe, job, lanes, columns, groups, splits);
    recipe.grid[0] = (unsigned)splits;
    recipe.grid[1] = (unsigned)groups;
    return generated_new(gpu, &recipe, kernel);
}
