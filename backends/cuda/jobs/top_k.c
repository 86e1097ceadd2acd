// Top-k and sorting: runs of a row are ordered by one block each, and then merged in pairs.
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum {
    THREADS = 256,
    RANK_BYTES = 16,
    MOST_SELECTED = 16, // a block sorts its run if more places are wanted
    LONGEST_SORTED_RUN = 2048,
    LONGEST_SELECTED_RUN = 8192,
};
typedef enum { SELECT, SORT, MERGE } Step; // as in kernels/top_k.cuh

static int64_t kept_of_run(const Job *job, int64_t run) { return MIN(run, job->views[1].shape[1]); }
static int64_t run_count(const Job *job, int64_t run) { return divide_up(job->views[0].shape[1], run); }
static int64_t kept_in_all(const Job *job, int64_t run) {
    return job->views[0].shape[0] * run_count(job, run) * kept_of_run(job, run);
}

static bk_error *add_step(Gpu *gpu, const Job *job, Kernel *sequence, Step step, int64_t run, const Route spares[2]) {
    const int64_t length = job->views[0].shape[1], runs = run_count(job, run);
    const int64_t items = step == MERGE ? kept_in_all(job, run) : job->views[0].shape[0] * runs;
    const int64_t blocks = step == MERGE ? divide_up(items, THREADS) : items;
    if (blocks > INT32_MAX)
        return fail(BK_ERROR_UNSUPPORTED, "top-k on a GPU takes under 2^31 rows, not %" PRId64, blocks);
    const unsigned threads = length > THREADS ? THREADS : WARP_THREADS;
    const Route routes[] = {{0}, {1}, {2}, spares[0], spares[1]};
    Recipe recipe = job_recipe(job, step == MERGE ? "merge" : "top_k", source_top_k, threads);
    text_add(&recipe.definitions, "enum { LARGEST = %d, STEP = %d };\n", job->largest != 0, step);
    ADD_SIZES(&recipe, length, job->views[1].shape[1], run, kept_of_run(job, run), runs, items);
    recipe.arg_count = COUNT_OF(routes);
    recipe.grid[0] = (unsigned)blocks;
    recipe.shared_bytes = (step == SORT ? (unsigned)run : step == SELECT ? threads : 0) * RANK_BYTES;
    Kernel *stage;
    TRY(generated_new(gpu, &recipe, &stage));
    return sequence_add(sequence, stage, routes, COUNT_OF(routes));
}

static bk_error *add_steps(Gpu *gpu, const Job *job, Kernel *sequence) {
    const int64_t length = job->views[0].shape[1];
    const Step first = job->views[1].shape[1] > MOST_SELECTED ? SORT : SELECT;
    int64_t shortest = 1, most_kept = 0;
    while (shortest < MIN(length, first == SORT ? LONGEST_SORTED_RUN : LONGEST_SELECTED_RUN))
        shortest *= 2;
    for (int64_t run = shortest; run < length; run *= 2)
        most_kept = MAX(most_kept, kept_in_all(job, run));
    Route read = sequence_reserve(sequence, (size_t)most_kept * RANK_BYTES);
    Route written = sequence_reserve(sequence, (size_t)most_kept * RANK_BYTES);
    TRY(add_step(gpu, job, sequence, first, shortest, (Route[]){read, written}));
    for (int64_t run = shortest; run < length; run *= 2) {
        const Route swapped[] = {written, read};
        TRY(add_step(gpu, job, sequence, MERGE, run, swapped));
        read = swapped[0];
        written = swapped[1];
    }
    return NULL;
}

bk_error *gpu_prepare_top_k(Gpu *gpu, const Job *job, Kernel **kernel) {
    TRY(sequence_new(false, kernel));
    return keep_unless(add_steps(gpu, job, *kernel), kernel);
}
