// The CPU's kernels for sampling and suppression, against the reference.
#include "tests/backend/harness/harness.h"

static void check_sampling(DType dtype, Sampling sampling, int axes, int64_t channels) {
    const JobKind last = sampling.filter == SAMPLE_BINS ? JOB_SAMPLE_DATA_GRAD : JOB_SAMPLE_POINT_GRAD;
    for (JobKind kind = JOB_SAMPLE; kind <= last; kind++) {
        const Job job = sampling_job(kind, dtype, sampling, axes, channels);
        Trial *trial = trial_new(&job);
        trial_fill(trial, 1, -0.99, sampling.units == UNITS_PIXELS && sampling.filter != SAMPLE_BINS ? 6 : 1.99);
        trial_check(trial, "%s %s, filter %d, %" PRId64 " channels", job_record(&job)->name, dtype_name(dtype),
                    sampling.filter, channels);
    }
}

int main(void) {
    require_backend("cpu");
    static const int64_t channels[] = {1, 2, 3, 4, 11, 23, 70};
    for (int i = 0; i < COUNT_OF(channels); i++) {
        const DType dtype = i % 3 == 1 ? BK_F64 : BK_F32;
        check_sampling(i == 4 ? BK_BF16 : dtype, (Sampling){SAMPLE_LINEAR}, 2, channels[i]);
        check_sampling(BK_F64, (Sampling){i % 3, i / 2 % 3, UNITS_EDGES + i % 2, .orders = {i > 4}}, 1 + i % 3,
                       channels[i]);
        check_sampling(dtype, (Sampling){SAMPLE_BINS, .samples = i % 3}, 2, channels[i]);
    }
    for (int i = 0; i < 4; i++) {
        const Job job = suppression_job(i % 2 ? BK_F64 : BK_F32, 1000, i / 2);
        check_job(&job, "suppression %s%s", dtype_name(job.views[0].dtype), i / 2 ? " in groups" : "");
    }
    return tap_done();
}
