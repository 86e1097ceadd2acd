// FFTs, one axis after the other. Each line is copied out, transformed in double precision, and copied back.
#include <stdlib.h>

#include "backends/cpu/fft/line.h"
#include "backends/cpu/jobs.h"

enum { MAX_LENGTHS = 3, LEAST_TASK_ELEMENTS = 2048 };

typedef struct {
    Kernel base;
    bool is_double, inverse;
    int count;
    LinePlan plans[MAX_LENGTHS];
    int64_t elements; // complex ones
    Spread spread;
    int64_t worker_pairs; // of scratch
} Fft;

// The transform along one axis.
typedef struct {
    const Fft *kernel;
    const LinePlan *plan;
    int64_t stride; // in pairs
    const void *from;
    void *to;
    Pair *workspace;
} Pass;

// An inverse transform is the forward one with the real and the imaginary parts swapped, before and after.
static void load_line(const Pass *pass, int64_t start, Pair *line) {
    const int first = pass->kernel->inverse, second = !first;
    const double *doubles = pass->from;
    const float *floats = pass->from;
    for (int64_t i = 0, at = 2 * start; i < pass->plan->length; i++, at += 2 * pass->stride)
        line[i] = pass->kernel->is_double ? (Pair){doubles[at + first], doubles[at + second]}
                                          : (Pair){floats[at + first], floats[at + second]};
}

static void store_line(const Pass *pass, int64_t start, const Pair *line) {
    const int first = pass->kernel->inverse, second = !first;
    double *doubles = pass->to;
    float *floats = pass->to;
    for (int64_t i = 0, at = 2 * start; i < pass->plan->length; i++, at += 2 * pass->stride)
        if (pass->kernel->is_double) {
            doubles[at + first] = line[i].real;
            doubles[at + second] = line[i].imag;
        } else {
            floats[at + first] = (float)line[i].real;
            floats[at + second] = (float)line[i].imag;
        }
}

static void run_task(void *context, int64_t task, int worker) {
    const Pass *pass = context;
    const Fft *self = pass->kernel;
    const int64_t length = pass->plan->length, lines = self->elements / length;
    const int64_t end = part_start(lines, self->spread.tasks, task + 1);
    Pair *signal = pass->workspace + worker * self->worker_pairs, *spectrum = signal + length;
    for (int64_t line = part_start(lines, self->spread.tasks, task); line < end; line++) {
        const int64_t start = line / pass->stride * pass->stride * length + line % pass->stride;
        load_line(pass, start, signal);
        transform_line(pass->plan, signal, spectrum, spectrum + length);
        store_line(pass, start, spectrum);
    }
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Fft *self = (const Fft *)kernel;
    Pass pass = {self, NULL, 1, launch->args[0].pointer, launch->args[1].pointer, launch->workspace};
    for (int axis = self->count - 1; axis >= 0; axis--) {
        pass.plan = &self->plans[axis];
        parallel_for(self->spread.threads, self->spread.tasks, run_task, &pass);
        pass.from = pass.to;
        pass.stride *= pass.plan->length;
    }
    return NULL;
}

static void destroy(void *object) {
    Fft *self = object;
    for (int axis = 0; axis < self->count; axis++)
        line_plan_free(&self->plans[axis]);
    free(self);
}

bk_error *prepare_fft(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    Fft *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    const View *x = &job->views[0];
    self->is_double = x->dtype == BK_F64;
    self->inverse = job->inverse;
    self->count = x->rank - 2;
    self->elements = view_elements(x) / 2;
    bk_error *error = NULL;
    int64_t threads = job->modes.threads;
    for (int axis = 0; axis < self->count && !error; axis++) {
        const int64_t length = x->shape[axis + 1];
        error = line_plan_init(&self->plans[axis], length);
        self->worker_pairs = MAX(self->worker_pairs, 2 * length + line_scratch(&self->plans[axis]));
        threads = MIN(threads, self->elements / length);
    }
    self->worker_pairs = round_up(self->worker_pairs, CACHE_LINE / sizeof(Pair));
    self->spread = spread_work((int)threads, self->elements, LEAST_TASK_ELEMENTS);
    self->base.workspace_bytes = (size_t)(self->spread.threads * self->worker_pairs) * sizeof(Pair);
    self->base.run = run;
    strcpy(self->base.algorithm, "Cooley-Tukey");
    return deliver(&self->base, error, kernel);
}
