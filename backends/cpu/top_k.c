// Top-k of each row, through a heap of the best k so far with the worst of them on top. For a large k,
// sorting the row is quicker.
#include <stdlib.h>

#include "backends/cpu/jobs.h"
#include "backends/cpu/sort.h"

enum { LEAST_TASK_ELEMENTS = 4096, SORTS_ABOVE_ONE_IN = 32, MOST_ALWAYS_IN_HEAP = 4 };

typedef struct {
    Kernel base;
    DType dtype;
    bool largest;
    int64_t rows, length, k;
    Spread spread;
} TopK;

typedef struct {
    const TopK *kernel;
    const Launch *launch;
} Call;

static bool is_worse(SortEntry a, SortEntry b) { return a.key > b.key || (a.key == b.key && a.index > b.index); }

static void sift_down(SortEntry *heap, int64_t count, int64_t place, SortEntry entry) {
    for (int64_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], entry))
            break;
        heap[place] = heap[child];
    }
    heap[place] = entry;
}

static void select_best(const TopK *self, const void *row, SortEntry *heap) {
    const uint64_t flip = self->largest ? UINT64_MAX : 0;
    for (int64_t i = self->k - 1; i >= 0; i--)
        sift_down(heap, self->k, i, (SortEntry){ascending_key(row, self->dtype, i) ^ flip, i});
    for (int64_t i = self->k; i < self->length; i++) {
        const uint64_t key = ascending_key(row, self->dtype, i) ^ flip;
        if (key < heap->key)
            sift_down(heap, self->k, 0, (SortEntry){key, i});
    }
}

static void run_task(void *context, int64_t task, int worker) {
    const Call *call = context;
    const TopK *self = call->kernel;
    const Arg *args = call->launch->args;
    const int64_t size = dtype_size(self->dtype), end = part_start(self->rows, self->spread.tasks, task + 1);
    SortEntry *heap = (SortEntry *)((char *)call->launch->workspace +
                                    self->base.workspace_bytes / (size_t)self->spread.threads * (size_t)worker);
    for (int64_t row = part_start(self->rows, self->spread.tasks, task); row < end; row++) {
        const char *values = (const char *)args[0].pointer + row * self->length * size;
        select_best(self, values, heap);
        for (int64_t place = self->k - 1; place >= 0; place--) {
            memcpy((char *)args[1].pointer + (row * self->k + place) * size, values + heap->index * size, (size_t)size);
            ((int64_t *)args[2].pointer)[row * self->k + place] = heap->index;
            sift_down(heap, place, 0, heap[place]);
        }
    }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const TopK *self = (const TopK *)kernel;
    parallel_for(self->spread.threads, self->spread.tasks, run_task, &(Call){self, launch});
    return NULL;
}

bk_error *prepare_top_k(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", free};
    if (job->views[1].shape[1] > MAX(job->views[0].shape[1] / SORTS_ABOVE_ONE_IN, MOST_ALWAYS_IN_HEAP))
        return prepare_sort(job, kernel);
    TopK *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->dtype = job->views[0].dtype;
    self->largest = job->largest;
    self->rows = job->views[0].shape[0];
    self->length = job->views[0].shape[1];
    self->k = job->views[1].shape[1];
    self->spread =
        spread_work((int)MIN(job->modes.threads, self->rows), self->rows * self->length, LEAST_TASK_ELEMENTS);
    self->base.workspace_bytes =
        (size_t)(self->spread.threads * round_up(self->k * (int64_t)sizeof(SortEntry), CACHE_LINE));
    self->base.run = run;
    strcpy(self->base.algorithm, "top-k by a heap");
    *kernel = &self->base;
    return NULL;
}
