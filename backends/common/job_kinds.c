// The rows of JOB_KINDS as data.
#include "backends/job.h"

#define ROW(KIND, name, multiply_adds, ...) [KIND] = {name, __VA_ARGS__},
const JobRecord job_records[JOB_KIND_COUNT] = {JOB_KINDS(ROW)};
#undef ROW

static double conv_multiply_adds(const Job *job) {
    const ConvViews views = conv_views(job);
    return (double)view_elements(views.y) * (double)shape_product(views.w->shape + 1, views.w->rank - 1);
}

static double attention_multiply_adds(const View *views) {
    const View *q = &views[ATTENTION_Q], *v = &views[ATTENTION_V];
    return (double)shape_product(q->shape, 4) * (double)v->shape[3] * (double)(q->shape[4] + v->shape[4]);
}

double job_flops(const Job *job) {
    const View *views = job->views;
#define ROW(KIND, name, multiply_adds, ...)                                                                            \
    if (job->kind == (KIND))                                                                                           \
        return 2.0 * (multiply_adds);
    JOB_KINDS(ROW)
#undef ROW
    return 0;
}
