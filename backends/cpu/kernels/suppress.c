// Non-maximum suppression. Each box is compared with the kept boxes of its group, a vector of them at a time, until
// one suppresses it. Tasks share out the groups.
#include <stdlib.h>
#include <tgmath.h>

#include "backends/cpu/kernels/detection.h"

enum { LEFT, TOP, RIGHT, BOTTOM, AREA, FIELDS };
enum { LEAST_TASK_BOXES = 256 };

typedef struct {
    Kernel base;
    int64_t count;
    Spread spread;
} Suppression;

typedef struct {
    const Suppression *kernel;
    const real *boxes;
    const int64_t *groups;
    real threshold;
    int64_t limit;
    uint8_t *kept;
    real *workspace;
} Call;

// The kept boxes of a group, a field at a time. Lanes that are not yet in use have the area NaN, and suppress nothing.
typedef struct {
    vec fields[FIELDS];
} Rivals;

static bool is_suppressed(const real box[FIELDS], const Rivals *rivals, int64_t count, real threshold) {
    const vec left = vec_splat(box[LEFT]), top = vec_splat(box[TOP]);
    const vec right = vec_splat(box[RIGHT]), bottom = vec_splat(box[BOTTOM]), zero = {0};
    for (int64_t i = 0; i < count; i += LANES, rivals++) {
        const vec *rival = rivals->fields;
        const vec width = vec_at_least(vec_at_most(rival[RIGHT], right) - vec_at_least(rival[LEFT], left), zero);
        const vec height = vec_at_least(vec_at_most(rival[BOTTOM], bottom) - vec_at_least(rival[TOP], top), zero);
        const vec shared = vec_at_least(width * height, zero); // the maximum keeps this product out of an FMA
        if (any_lane(shared / (rival[AREA] + box[AREA] - shared) > threshold))
            return true;
    }
    return false;
}

// The start of the first group at or after this part of the boxes.
static int64_t task_start(const Call *call, int64_t task) {
    const int64_t count = call->kernel->count;
    int64_t start = part_start(count, call->kernel->spread.tasks, task);
    while (start > 0 && start < count && call->groups[start] == call->groups[start - 1])
        start++;
    return start;
}

static void run_task(void *context, int64_t task, int worker) {
    (void)worker;
    const Call *call = context;
    const int64_t start = task_start(call, task), end = task_start(call, task + 1);
    Rivals *rivals = (Rivals *)call->workspace + start / LANES + task;
    for (int64_t i = start, count = 0; i < end; i++) {
        if (i > start && call->groups && call->groups[i] != call->groups[i - 1])
            count = 0;
        const real *corners = call->boxes + 4 * i;
        const real box[FIELDS] = {corners[LEFT], corners[TOP], corners[RIGHT], corners[BOTTOM],
                                  (corners[RIGHT] - corners[LEFT]) * (corners[BOTTOM] - corners[TOP])};
        call->kept[i] = count < call->limit && !is_suppressed(box, rivals, count, call->threshold);
        if (!call->kept[i])
            continue;
        if (count % LANES == 0)
            rivals[count / LANES] = (Rivals){{[AREA] = vec_splat(NAN)}};
        for (int field = 0; field < FIELDS; field++)
            rivals[count / LANES].fields[field][count % LANES] = box[field];
        count++;
    }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Suppression *self = (const Suppression *)kernel;
    const Arg *args = launch->args;
    real threshold = (real)args[2].real;
    if (threshold > args[2].real) // rounded down, it divides the ratios as the exact one does
        threshold = nextafter(threshold, (real)-INFINITY);
    Call call = {
        self, args[0].pointer, args[1].pointer, threshold, args[3].integer, args[4].pointer, launch->workspace};
    parallel_for(self->spread.threads, self->spread.tasks, run_task, &call);
    return NULL;
}

bk_error *prepare_suppression(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", free};
    Suppression *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->count = job->views[0].shape[0];
    self->spread = spread_work(job->views[1].dtype ? job->modes.threads : 1, self->count, LEAST_TASK_BOXES);
    self->base.workspace_bytes = (size_t)(self->count / LANES + self->spread.tasks) * sizeof(Rivals);
    self->base.run = run;
    strcpy(self->base.algorithm, "suppression");
    *kernel = &self->base;
    return NULL;
}
