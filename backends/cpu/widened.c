// Runs a job on half-precision views by converting them to f32 in the workspace.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/jobs.h"

typedef struct {
    Kernel *convert; // null for a view that is not floating
    int64_t first;   // the lowest offset that the view reaches
    size_t at;
} Copy;

typedef struct {
    Kernel base;
    Kernel *inner;
    size_t inner_at;
    int view_count, input_count;
    Copy copies[JOB_MAX_VIEWS];
} Widened;

static bk_error *convert(const Copy *copy, Arg half, const Launch *launch, bool widens) {
    const Arg narrow = {(uint16_t *)half.pointer + copy->first}, wide = {(char *)launch->workspace + copy->at};
    const Arg args[] = {widens ? narrow : wide, widens ? wide : narrow};
    return copy->convert ? copy->convert->run(copy->convert, &(Launch){.args = args}) : NULL;
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Widened *self = (const Widened *)kernel;
    char *workspace = launch->workspace;
    Arg args[JOB_MAX_VIEWS];
    for (int i = 0; i < self->view_count; i++) {
        const Copy *copy = &self->copies[i];
        args[i] = copy->convert ? (Arg){(float *)(workspace + copy->at) - copy->first} : launch->args[i];
    }
    for (int i = 0; i < self->input_count; i++)
        TRY(convert(&self->copies[i], launch->args[i], launch, true));
    TRY(self->inner->run(self->inner, &(Launch){.args = args, .workspace = workspace + self->inner_at}));
    for (int i = self->input_count; i < self->view_count; i++)
        TRY(convert(&self->copies[i], launch->args[i], launch, false));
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
    copy->at = reserve_bytes(&self->base.workspace_bytes, (size_t)map.shape[0] * sizeof(float));
    return cpu_prepare(&(Job){.kind = JOB_MAP, .modes = job->modes, .map_count = 1, .maps = &map}, &copy->convert);
}

static bk_error *plan(Widened *self, const Job *job) {
    Job wide = *job;
    wide.constant_weights = false;
    self->view_count = job->view_count;
    self->input_count = job_input_count(job);
    for (int i = 0; i < job->view_count; i++) {
        if (!dtype_is_float(job->views[i].dtype))
            continue;
        TRY(plan_copy(self, job, i));
        wide.views[i].dtype = BK_F32;
        wide.views[i].alignment = self->copies[i].first ? sizeof(float) : 16;
    }
    TRY(cpu_prepare(&wide, &self->inner));
    self->inner_at = reserve_bytes(&self->base.workspace_bytes, self->inner->workspace_bytes);
    snprintf(self->base.algorithm, sizeof self->base.algorithm, "%.54s, in f32", self->inner->algorithm);
    return NULL;
}

static void destroy(void *object) {
    Widened *self = object;
    for (int i = 0; i < JOB_MAX_VIEWS; i++)
        release(self->copies[i].convert);
    release(self->inner);
    free(self);
}

bk_error *prepare_widened(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    Widened *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    self->base.run = run;
    return deliver(&self->base, plan(self, job), kernel);
}
