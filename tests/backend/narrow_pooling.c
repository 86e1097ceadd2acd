// The CPU's max pooling of halves and bytes as they are, and its gradient, against the reference.
#include "tests/backend/harness/layers.h"

typedef struct {
    int runs, passed, as_they_are;
} Score;

static void judge(Trial *trial, Score *score) {
    score->runs++;
    score->as_they_are += !strstr(trial_algorithm(trial), "in f32");
    if (trial_matches(trial))
        score->passed++;
    else
        TAP_NOTE("%s of %s", trial_algorithm(trial), SHAPE_TEXT(&trial->job.views[0]));
    trial_free(trial);
}

static Geometry draw_geometry(bool may_overlap) {
    Geometry geometry = {(int)random_int(1, 3), random_int(1, 3), PICK(9, 20, 32, 50, 64, 72, 150)};
    for (int axis = 0; axis < geometry.rank; axis++) {
        const int64_t size = geometry.size[axis] = random_int(1, 3);
        geometry.stride[axis] = may_overlap ? random_int(1, 3) : size + PICK(0, 0, 1);
        geometry.dilation[axis] = may_overlap ? PICK(1, 1, 2) : 1;
        geometry.pad[axis] = random_int(0, size / 2);
        geometry.more_pad_after[axis] = size > 1 && random_int(0, 3) == 0;
        geometry.extent[axis] = random_int(5, geometry.rank == 1 ? 300 : geometry.rank == 2 ? 20 : 8);
    }
    return geometry;
}

// Few values, so that most windows hold ties. As integers, -0 is below 0, and a NaN with its sign set is the least.
static void fill_with_ties(Trial *trial) {
    static const uint16_t common[] = {0x0000, 0x8000, 0x3f80, 0xbf80, 0xc000, 0xff80},
                          rare[] = {0x7f80, 0x7fc0, 0xffc1};
    uint16_t *bits = trial->buffers[0].values;
    for (int64_t i = 0; i < view_elements(&trial->job.views[0]); i++)
        bits[i] =
            random_int(0, 9) ? common[random_int(0, COUNT_OF(common) - 1)] : rare[random_int(0, COUNT_OF(rare) - 1)];
}

static void check_pooling(DType dtype, bool has_taps, Score *score) {
    const Geometry geometry = draw_geometry(true);
    Job job = window_job(JOB_MAX_POOL, dtype, &geometry);
    job.view_count = has_taps ? 3 : 2;
    Trial *trial = trial_new(&job);
    trial_fill(trial, 0, dtype == BK_U8 ? 0 : -3, dtype == BK_U8 ? UINT8_MAX : 1);
    if (dtype == BK_BF16 && random_int(0, 1))
        fill_with_ties(trial);
    judge(trial, score);
}

static void check_gradient(Score *score) {
    const Geometry geometry = draw_geometry(false);
    Job job = window_job(JOB_MAX_POOL_GRAD, (DType)PICK(BK_BF16, BK_F16), &geometry);
    Map sums = test_offer(&job.views[2]);
    const int value = test_input(&sums, OPERAND_MEMORY, job.views[2].dtype, NULL);
    test_output(&sums, value, job.views[2].dtype, REDUCE_NONE, NULL);
    test_output(&sums, value, BK_F32, REDUCE_SUM, INTS(0, 1));
    job.epilogue = random_int(0, 1) ? &sums : NULL;
    judge(trial_new(&job), score);
}

int main(void) {
    enum { ROUNDS = 60 };
    static const char *const names[] = {"bytes", "bf16", "bf16 with taps", "gradients"};
    require_backend("cpu");
    Score scores[COUNT_OF(names)] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        check_pooling(BK_U8, false, &scores[0]);
        check_pooling(BK_BF16, false, &scores[1]);
        check_pooling(BK_BF16, true, &scores[2]);
        check_gradient(&scores[3]);
    }
    for (int i = 0; i < COUNT_OF(names); i++)
        tap_ok(scores[i].passed == ROUNDS && scores[i].as_they_are > ROUNDS / 2,
               "%s: %d of %d agree, and %d were not widened", names[i], scores[i].passed, scores[i].runs,
               scores[i].as_they_are);
    return tap_done();
}
