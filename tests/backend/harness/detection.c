// Jobs that sample images and suppress boxes.
#include "tests/backend/harness/harness.h"

Job sampling_job(JobKind kind, DType dtype, Sampling sampling, int axes, int64_t channels) {
    const bool has_bins = sampling.filter == SAMPLE_BINS, is_scaled = !has_bins && sampling.units == UNITS_PIXELS;
    const bool gives_dx = kind == JOB_SAMPLE_DATA_GRAD;
    const int64_t groups = is_scaled ? 3 : 1, run = is_scaled ? 2 : 1;
    const DType lane = dtype_lane(dtype);
    const View x = channels_last_view(gives_dx ? lane : dtype, 2 + axes, INTS(2, groups * channels, 5, 7, 3));
    const View y = dense_view(dtype, 5, INTS(2, 77, groups, run, channels));
    const View points = dense_view(lane, 5, INTS(2, 77, groups, run, has_bins ? 5 : axes));
    const View scales = is_scaled ? dense_view(lane, 4, points.shape) : (View){0};
    const View views[] = {gives_dx ? y : x, points, scales, gives_dx ? x : y, points, scales};
    Job job = job_new(kind);
    job.sampling = sampling;
    job.view_count = kind == JOB_SAMPLE_POINT_GRAD ? 5 + is_scaled : 4;
    memcpy(job.views, views, (size_t)job.view_count * sizeof *views);
    return job;
}

Job suppression_job(DType dtype, int64_t count, bool grouped) {
    const View groups = grouped ? dense_view(BK_I64, 1, INTS(count)) : (View){0};
    const View views[] = {
        dense_view(dtype, 2, INTS(count, 4)), groups, {BK_F64}, {BK_I64}, dense_view(BK_BOOL, 1, INTS(count))};
    Job job = job_new(JOB_SUPPRESS);
    job.view_count = COUNT_OF(views);
    memcpy(job.views, views, sizeof views);
    return job;
}

void fill_boxes(Trial *trial) {
    const View *boxes = &trial->job.views[0];
    int64_t *groups = trial->buffers[1].values;
    for (int64_t i = 0; i < boxes->shape[0]; i++) {
        for (int axis = 0; axis < 2; axis++) {
            const int64_t low = random_int(0, 30);
            store_float(trial->buffers[0].values, boxes->dtype, 4 * i + axis, (double)low);
            store_float(trial->buffers[0].values, boxes->dtype, 4 * i + 2 + axis, (double)(low + random_int(0, 12)));
        }
        if (groups)
            groups[i] = i ? groups[i - 1] + (random_int(0, 150) == 0) : -1;
    }
    trial->args[3].integer = groups ? 100 : INT64_MAX;
}
