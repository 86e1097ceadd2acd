// The coordinates of a mask's true elements. Each task counts those in its part, and then lists them in their place.
#include <stdlib.h>

#include "backends/cpu/jobs.h"

enum { LEAST_TASK_ELEMENTS = 1 << 16, WORD_BYTES = 8, RUN = 64 };

typedef struct {
    Kernel base;
    View mask;
    int64_t count;
    Spread spread;
} Nonzero;

typedef struct {
    const Nonzero *kernel;
    const uint8_t *mask;
    int64_t *coordinates;
    int64_t *firsts; // of each task: its count, and then its first place
} Call;

// A bit for each of the `count` elements from `mask` on, of which there are at most RUN.
static uint64_t true_bits(const uint8_t *mask, int64_t count) {
    const uint64_t low_bits = 0x7f7f7f7f7f7f7f7fULL, gathers_top_bits = 0x0002040810204081ULL;
    uint64_t bits = 0;
    int64_t i = 0;
    for (; i + WORD_BYTES <= count; i += WORD_BYTES) {
        uint64_t word;
        memcpy(&word, mask + i, WORD_BYTES);
        const uint64_t top_bits = (((word & low_bits) + low_bits) | word) & ~low_bits;
        bits |= top_bits * gathers_top_bits >> 56 << i;
    }
    for (; i < count; i++)
        bits |= (uint64_t)(mask[i] != 0) << i;
    return bits;
}

static int64_t task_start(const Nonzero *self, int64_t task) {
    return part_start(view_elements(&self->mask), self->spread.tasks, task);
}

static void count_part(void *context, int64_t task, int worker) {
    (void)worker;
    const Call *call = context;
    const int64_t end = task_start(call->kernel, task + 1);
    int64_t count = 0;
    for (int64_t i = task_start(call->kernel, task); i < end; i += RUN)
        count += __builtin_popcountll(true_bits(call->mask + i, MIN(RUN, end - i)));
    call->firsts[task] = count;
}

static void list_part(void *context, int64_t task, int worker) {
    (void)worker;
    const Call *call = context;
    const View *mask = &call->kernel->mask;
    const int last = mask->rank - 1;
    const int64_t end = task_start(call->kernel, task + 1), width = mask->shape[last], count = call->kernel->count;
    int64_t place = call->firsts[task], row_start = 0, row[MAX_RANK] = {0};
    for (int64_t i = task_start(call->kernel, task); i < end; i += RUN)
        for (uint64_t bits = true_bits(call->mask + i, MIN(RUN, end - i)); bits && place < count; bits &= bits - 1) {
            const int64_t position = i + __builtin_ctzll(bits);
            if (position - row_start >= width) {
                int64_t rest = position / width;
                row_start = rest * width;
                for (int axis = last - 1; axis >= 0; rest /= mask->shape[axis--])
                    row[axis] = rest % mask->shape[axis];
            }
            int64_t *to = call->coordinates + place++ * mask->rank;
#pragma GCC unroll 8 // so that it does not become a call to memcpy
            for (int axis = 0; axis < MAX_RANK; axis++)
                if (axis < last)
                    to[axis] = row[axis];
            to[last] = position - row_start;
        }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Nonzero *self = (const Nonzero *)kernel;
    Call call = {self, launch->args[0].pointer, launch->args[1].pointer, launch->workspace};
    parallel_for(self->spread.threads, self->spread.tasks, count_part, &call);
    for (int64_t task = 0, place = 0; task < self->spread.tasks; task++) {
        const int64_t count = call.firsts[task];
        call.firsts[task] = place;
        place += count;
    }
    parallel_for(self->spread.threads, self->spread.tasks, list_part, &call);
    return NULL;
}

bk_error *prepare_nonzero(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", free};
    Nonzero *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->mask = job->views[0];
    self->count = job->views[1].shape[0];
    self->spread = spread_work(job->modes.threads, view_elements(&self->mask), LEAST_TASK_ELEMENTS);
    self->base.workspace_bytes = (size_t)self->spread.tasks * sizeof(int64_t);
    self->base.run = run;
    strcpy(self->base.algorithm, "nonzero");
    *kernel = &self->base;
    return NULL;
}
