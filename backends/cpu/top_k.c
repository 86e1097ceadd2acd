// Top-k of each row, through a heap of the best k so far with the worst of them on top.
#include <stdlib.h>

#include "backends/cpu/jobs.h"

enum { LEAST_TASK_ELEMENTS = 4096 };

typedef struct {
    uint64_t key; // lower is better
    int64_t index;
} Entry;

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

// Keys order as the values do, with both zeros equal and NaN above all.
static uint64_t ascending_key(const void *row, DType dtype, int64_t index) {
    const uint64_t sign = 1ULL << 63;
    if (!dtype_is_float(dtype))
        return (uint64_t)load_int(row, dtype, index) ^ sign;
    const double value = (dtype == BK_F32 ? ((const float *)row)[index] : load_float(row, dtype, index)) + 0.0;
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? UINT64_MAX : bits & sign ? ~bits : bits | sign;
}

static bool is_worse(Entry a, Entry b) { return a.key > b.key || (a.key == b.key && a.index > b.index); }

static void sift_down(Entry *heap, int64_t count, int64_t place, Entry entry) {
    for (int64_t child; (child = 2 * place + 1) < count; place = child) {
        child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], entry))
            break;
        heap[place] = heap[child];
    }
    heap[place] = entry;
}

static void select_best(const TopK *self, const void *row, Entry *heap) {
    const uint64_t flip = self->largest ? UINT64_MAX : 0;
    for (int64_t i = self->k - 1; i >= 0; i--)
        sift_down(heap, self->k, i, (Entry){ascending_key(row, self->dtype, i) ^ flip, i});
    for (int64_t i = self->k; i < self->length; i++) {
        const uint64_t key = ascending_key(row, self->dtype, i) ^ flip;
        if (key < heap->key)
            sift_down(heap, self->k, 0, (Entry){key, i});
    }
}

static void run_task(void *context, int64_t task, int worker) {
    const Call *call = context;
    const TopK *self = call->kernel;
    const Arg *args = call->launch->args;
    const int64_t size = dtype_size(self->dtype), end = part_start(self->rows, self->spread.tasks, task + 1);
    Entry *heap = (Entry *)((char *)call->launch->workspace +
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
        (size_t)(self->spread.threads * round_up(self->k * (int64_t)sizeof(Entry), CACHE_LINE));
    self->base.run = run;
    strcpy(self->base.algorithm, "top-k by a heap");
    *kernel = &self->base;
    return NULL;
}
