// Gather and scatter. Tasks cut an axis other than the indexed one, so that no two write the same element.
#include <stdlib.h>

#include "backends/common/scalar.h"
#include "backends/common/scatter.h"
#include "backends/cpu/jobs.h"

// The view that has the index's shape, the index, and the view that it points into.
enum { DIRECT, INDEX, INDEXED, ROLES };
enum { LEAST_TASK_ELEMENTS = 8192 };

typedef struct {
    Kernel base;
    DType dtype;
    bool scatters;
    ScatterMode mode;
    int rank, inner, cut; // the axis of the inner loop, and the one that tasks share
    Spread spread;
    int64_t shape[MAX_RANK], steps[ROLES][MAX_RANK]; // in bytes; the indexed view has 0 on its indexed axis
    int64_t limit, index_step;
} Indexing;

typedef struct {
    const Indexing *kernel;
    char *origins[ROLES];
} Call;

// Steps through a box, but not along the axis `inner`. False at the end.
static bool advance(const Indexing *self, const int64_t *shape, int64_t *position, char **at) {
    for (int axis = self->rank - 1; axis >= 0; axis--) {
        if (axis == self->inner)
            continue;
        const int64_t moved = ++position[axis] < shape[axis] ? 1 : 1 - shape[axis];
        for (int role = 0; role < ROLES; role++)
            at[role] += moved * self->steps[role][axis];
        if (position[axis] < shape[axis])
            return true;
        position[axis] = 0;
    }
    return false;
}

static bk_error *check_indices(const Indexing *self, const Call *call) {
    int64_t shape[MAX_RANK], position[MAX_RANK] = {0};
    for (int axis = 0; axis < MAX_RANK; axis++)
        shape[axis] = self->steps[INDEX][axis] ? self->shape[axis] : 1;
    Call cursor = *call;
    do {
        for (int64_t i = 0; i < shape[self->inner]; i++) {
            const int64_t index = *(const int64_t *)(cursor.origins[INDEX] + i * self->steps[INDEX][self->inner]);
            if (index < 0 || index >= self->limit)
                return index_fault(index, self->limit);
        }
    } while (advance(self, shape, position, cursor.origins));
    return NULL;
}

static inline __attribute__((always_inline)) void run_line(const Indexing *self, char *const *at, int64_t count,
                                                           size_t size) {
    const int64_t direct_step = self->steps[DIRECT][self->inner], index_step = self->steps[INDEX][self->inner];
    const int64_t indexed_step = self->steps[INDEXED][self->inner], jump = self->index_step;
    const bool scatters = self->scatters;
    const ScatterMode mode = self->mode;
    const bool adds_floats = mode == SCATTER_ADD && self->dtype == BK_F32;
    char *direct = at[DIRECT], *line = at[INDEXED];
    const char *index = at[INDEX];
    if (!mode && index_step == 0 && direct_step == (int64_t)size && indexed_step == direct_step) {
        line += *(const int64_t *)index * jump;
        memcpy(scatters ? line : direct, scatters ? direct : line, (size_t)count * size);
        return;
    }
    for (; count > 0; count--, direct += direct_step, index += index_step, line += indexed_step) {
        char *indexed = line + *(const int64_t *)index * jump;
        if (!mode)
            memcpy(scatters ? indexed : direct, scatters ? direct : indexed, size);
        else if (size == sizeof(float) && adds_floats)
            *(float *)indexed += *(const float *)direct;
        else
            combine_element(mode, self->dtype, indexed, direct);
    }
}

static void run_task(void *context, int64_t task, int worker) {
    (void)worker;
    Call cursor = *(const Call *)context;
    const Indexing *self = cursor.kernel;
    int64_t shape[MAX_RANK], position[MAX_RANK] = {0};
    memcpy(shape, self->shape, sizeof shape);
    const int64_t start = part_start(shape[self->cut], self->spread.tasks, task);
    shape[self->cut] = part_start(shape[self->cut], self->spread.tasks, task + 1) - start;
    for (int role = 0; role < ROLES; role++)
        cursor.origins[role] += start * self->steps[role][self->cut];
    const int size = dtype_size(self->dtype);
    do {
        if (size == 4)
            run_line(self, cursor.origins, shape[self->inner], 4);
        else if (size == 8)
            run_line(self, cursor.origins, shape[self->inner], 8);
        else
            run_line(self, cursor.origins, shape[self->inner], (size_t)size);
    } while (advance(self, shape, position, cursor.origins));
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Indexing *self = (const Indexing *)kernel;
    const Arg *args = launch->args;
    Call call = {self, {args[self->scatters ? 0 : 2].pointer, args[1].pointer, args[self->scatters ? 2 : 0].pointer}};
    TRY(check_indices(self, &call));
    parallel_for(self->spread.threads, self->spread.tasks, run_task, &call);
    return NULL;
}

static void choose_axes(Indexing *self, const Job *job) {
    const int64_t *steps = self->steps[DIRECT];
    int cut = -1;
    for (int axis = 0; axis < self->rank; axis++) {
        if (self->shape[axis] == 1)
            continue;
        if (self->shape[self->inner] == 1 || (steps[axis] && llabs(steps[axis]) <= llabs(steps[self->inner])) ||
            !steps[self->inner])
            self->inner = axis;
        const bool may_cut = axis != job->axis || !self->scatters;
        if (may_cut && (cut < 0 || (self->shape[cut] < job->modes.threads && self->shape[axis] > self->shape[cut])))
            cut = axis;
    }
    self->cut = MAX(cut, 0);
    self->spread = spread_work(job->modes.threads, shape_product(self->shape, self->rank), LEAST_TASK_ELEMENTS);
    const int64_t most = cut < 0 ? 1 : cut == self->inner ? divide_up(self->shape[cut], CACHE_LINE) : self->shape[cut];
    self->spread.tasks = MIN(self->spread.tasks, most);
}

bk_error *prepare_indexing(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", free};
    Indexing *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->scatters = job->kind == JOB_SCATTER;
    self->mode = self->scatters ? job->accumulate : SCATTER_REPLACE;
    const View *views[ROLES] = {&job->views[self->scatters ? 0 : 2], &job->views[1],
                                &job->views[self->scatters ? 2 : 0]};
    self->dtype = views[DIRECT]->dtype;
    self->rank = views[INDEX]->rank;
    for (int axis = 0; axis < self->rank; axis++) {
        self->shape[axis] = views[INDEX]->shape[axis];
        for (int role = 0; role < ROLES; role++)
            self->steps[role][axis] = views[role]->strides[axis] * dtype_size(views[role]->dtype);
    }
    self->limit = views[INDEXED]->shape[job->axis];
    self->index_step = self->steps[INDEXED][job->axis];
    self->steps[INDEXED][job->axis] = 0;
    choose_axes(self, job);
    self->base.run = run;
    strcpy(self->base.algorithm, self->scatters ? "scatter" : "gather");
    *kernel = &self->base;
    return NULL;
}
