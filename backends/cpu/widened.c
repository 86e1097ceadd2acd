#include "backends/cpu/widened.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/offers.h"
#include "backends/cpu/variant.h"
#include "base/hash.h"

enum { MOST_ARGS = JOB_MAX_VIEWS + 3 * MAP_MAX_OPERANDS };

typedef struct {
    Kernel *convert; // null for a view that is not copied
    int64_t first;   // the lowest offset that the view reaches
    int size;        // of a narrow element
    size_t at;       // in the workspace, or for constant weights in the packed form
} Copy;

typedef struct {
    Kernel base;
    Kernel *inner;
    size_t inner_at;
    int view_count, input_count, arg_count;
    int weights; // the input whose copy is packed, or -1
    size_t inner_packed_at;
    Copy copies[JOB_MAX_VIEWS];
} Widened;

// A few columns are faster in other forms, which want f32.
static bool is_widened_when_packed(const Job *job) {
    enum { LEAST_COLUMNS = 32 };
    return job->kind == JOB_MATMUL && job->views[1].dtype != BK_F32 && job->views[1].shape[2] >= LEAST_COLUMNS;
}

static bool is_copied(const Job *job, int number) {
    const View *view = &job->views[number];
    if (view->dtype == BK_F32 || job->kind == JOB_MAX_POOL || job->kind == JOB_MAX_POOL_GRAD)
        return false;
    if (job->kind == JOB_MATMUL)
        return number == 0 || (number == 1 ? !is_widened_when_packed(job) : !job->epilogue);
    // An image of few channels is small, and has too little in each line to be converted line by line.
    const bool is_thin = number < 2 && view->shape[1] <= FEW_CHANNELS && dtype_is_float(view->dtype) &&
                         job->window.groups == 1 && !job->prologues[number];
    if (job_record(job)->is_convolution)
        return number == conv_views(job).w_arg || !is_channels_last(view) || is_thin;
    return view->dtype == job->views[0].dtype; // other kernels read no narrow data themselves
}

static int packed_input(const Job *job) {
    return job->constant_weights && job_weights(job) >= 0 && is_copied(job, job_weights(job)) ? job_weights(job) : -1;
}

Job widened_job(const Job *job) {
    Job wide = *job;
    wide.constant_weights = packed_input(job) < 0 && !is_widened_when_packed(job) ? 0 : job->constant_weights;
    wide.modes.winograd = dtype_is_float(job->views[0].dtype) ? job->modes.winograd : 0; // whose sums are not exact
    for (int i = 0; i < job->view_count; i++)
        if (is_copied(job, i)) {
            wide.views[i].dtype = BK_F32;
            wide.views[i].alignment = sizeof(float);
        }
    return wide;
}

Job job_with_wide_images(const Job *job) {
    Job wide = widened_job(job);
    wide.views[conv_views(job).w_arg] = *conv_views(job).w;
    return wide;
}

double copying_cycles(const Job *job, int view) {
    const double cycles_per_element = 0.4;
    return is_copied(job, view) && view != packed_input(job)
               ? cycles_per_element * (double)view_elements(&job->views[view]) / MAX(job->modes.threads, 1)
               : 0;
}

static float *wide_origin(const Copy *copy, const void *memory) {
    return (float *)((char *)memory + copy->at) - copy->first;
}

static bk_error *convert(const Copy *copy, const void *view, void *memory, bool widens) {
    const Arg narrow = {(char *)view + copy->first * copy->size}, wide = {(char *)memory + copy->at};
    const Arg args[] = {widens ? narrow : wide, widens ? wide : narrow};
    return copy->convert->run(copy->convert, &(Launch){.args = args});
}

// The wide weights stay beside the inner kernel's packed ones, since it may read both.
static bk_error *pack(const Kernel *kernel, const void *weights, void *packed) {
    const Widened *self = (const Widened *)kernel;
    if (self->weights < 0)
        return self->inner->pack(self->inner, weights, packed);
    const Copy *copy = &self->copies[self->weights];
    TRY(convert(copy, weights, packed, true));
    if (!self->inner->packed_bytes)
        return NULL;
    return self->inner->pack(self->inner, wide_origin(copy, packed), (char *)packed + self->inner_packed_at);
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Widened *self = (const Widened *)kernel;
    char *workspace = launch->workspace;
    Arg args[MOST_ARGS];
    memcpy(args, launch->args, (size_t)self->arg_count * sizeof *args);
    for (int i = 0; i < self->view_count; i++) {
        const Copy *copy = &self->copies[i];
        const bool is_packed = i == self->weights;
        if (copy->convert)
            args[i].pointer = wide_origin(copy, is_packed ? launch->packed : workspace);
        if (copy->convert && i < self->input_count && !is_packed)
            TRY(convert(copy, launch->args[i].pointer, workspace, true));
    }
    const void *packed = self->inner->packed_bytes ? (const char *)launch->packed + self->inner_packed_at : NULL;
    TRY(self->inner->run(self->inner, &(Launch){args, workspace + self->inner_at, packed}));
    for (int i = self->input_count; i < self->view_count; i++)
        if (self->copies[i].convert)
            TRY(convert(&self->copies[i], launch->args[i].pointer, workspace, false));
    return NULL;
}

// The copy keeps the view's strides, and so takes in any gaps between its elements. An output has none.
static bk_error *plan_copy(Widened *self, const Job *job, int number) {
    const View *view = &job->views[number];
    Copy *copy = &self->copies[number];
    Map map = {
        .rank = 1, .input_count = 1, .output_count = 1, .length = 1, .shape = {1}, .code = {{CODE_LOAD, BK_F32}}};
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t reach = (view->shape[axis] - 1) * view->strides[axis];
        copy->first += MIN(reach, 0);
        map.shape[0] += llabs(reach);
    }
    const bool widens = number < self->input_count;
    map.operands[!widens] = (Operand){.dtype = (uint8_t)view->dtype, .strides = {1}};
    map.operands[widens] = (Operand){.dtype = BK_F32, .strides = {1}};
    copy->size = dtype_size(view->dtype);
    size_t *total = number == self->weights ? &self->base.packed_bytes : &self->base.workspace_bytes;
    copy->at = reserve_bytes(total, (size_t)map.shape[0] * sizeof(float));
    return cpu_prepare(&(Job){.kind = JOB_MAP, .modes = job->modes, .map_count = 1, .maps = &map}, &copy->convert);
}

static bk_error *plan(Widened *self, const Job *job, const Job *wide) {
    Kernel *base = &self->base;
    self->view_count = job->view_count;
    self->input_count = job_input_count(job);
    self->arg_count = job_arg_count(job);
    const int weights = packed_input(job);
    self->weights = weights >= 0 && wide->views[weights].dtype != job->views[weights].dtype ? weights : -1;
    for (int i = 0; i < job->view_count; i++)
        if (wide->views[i].dtype != job->views[i].dtype)
            TRY(plan_copy(self, job, i));
    self->inner_at = reserve_bytes(&base->workspace_bytes, self->inner->workspace_bytes);
    if (base->packed_bytes || self->inner->packed_bytes) {
        self->inner_packed_at = reserve_bytes(&base->packed_bytes, self->inner->packed_bytes);
        base->pack = pack;
        base->packed_suffices = self->weights >= 0 || self->inner->packed_suffices;
        base->packing = hash_bytes("widened", sizeof "widened", self->inner->packing);
    }
    base->run = run;
    memcpy(base->algorithm, self->inner->algorithm, sizeof base->algorithm);
    return NULL;
}

static void destroy(void *object) {
    Widened *self = object;
    for (int i = 0; i < JOB_MAX_VIEWS; i++)
        release(self->copies[i].convert);
    release(self->inner);
    free(self);
}

static bk_error *wrap(const Job *job, const Job *wide, Prepare prepare_inner, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    Kernel *inner = NULL;
    TRY(prepare_inner(wide, &inner));
    if (!inner)
        return NULL;
    Widened *self = object_new(&kind, sizeof *self);
    if (!self) {
        release(inner);
        return out_of_memory();
    }
    self->inner = inner;
    return deliver(&self->base, plan(self, job, wide), kernel);
}

static bk_error *prepare_in_f32(const Job *job, const Job *wide, Prepare inner, Kernel **kernel) {
    for (int offer = 0; offer <= EPILOGUE; offer++)
        if (offer_of(job, offer) && is_copied(job, (int)(view_of_offer(job, offer) - job->views)))
            return NULL;
    TRY(wrap(job, wide, inner, kernel));
    if (*kernel)
        snprintf((*kernel)->algorithm, sizeof(*kernel)->algorithm, "%.54s, in f32",
                 ((Widened *)*kernel)->inner->algorithm);
    return NULL;
}

bk_error *prepare_widened(const Job *job, Kernel **kernel) {
    const InstructionSet *set;
    TRY(choose_instruction_set(&set));
    const Job wide = widened_job(job);
    return prepare_in_f32(job, &wide, set->f32->prepare, kernel);
}

bk_error *prepare_with_wide_images(const Job *job, Prepare inner, Kernel **kernel) {
    const Job wide = job_with_wide_images(job);
    return prepare_in_f32(job, &wide, inner, kernel);
}

bk_error *prepare_with_wide_weights(const Job *job, Prepare inner, Kernel **kernel) {
    Job wide = *job;
    wide.views[conv_views(job).w_arg] = widened_job(job).views[conv_views(job).w_arg];
    return wrap(job, &wide, inner, kernel);
}

bk_error *prepare_with_wide_result(const Job *job, Prepare inner, Kernel **kernel) {
    Job wide = *job;
    wide.views[job_input_count(job)].dtype = BK_F32;
    return job->epilogue ? NULL : wrap(job, &wide, inner, kernel);
}
