// The harness notices each way in which a kernel can be wrong.
#include <math.h>

#include "tests/backend/harness/harness.h"

typedef enum { NONE, SMALL_ERROR, NOT_A_NUMBER, WRITE_AFTER, WRITE_BEFORE, WRITE_INPUT, OVERRUN, DRIFT } Fault;
static const char *const outcomes[] = {"a right kernel passes",
                                       "a small error fails",
                                       "NaN fails",
                                       "a write after the output fails",
                                       "a write before it fails",
                                       "a write to the input fails",
                                       "a write after the workspace fails",
                                       "a second run with other bits fails"};
enum { LENGTH = 40 };

static Fault fault;

static bk_error *faulty_copy(const Kernel *kernel, const Launch *launch) {
    static int runs;
    float *x = launch->args[0].pointer, *y = launch->args[1].pointer;
    memcpy(y, x, LENGTH * sizeof *x);
    float *const targets[] = {[NONE] = y,
                              [SMALL_ERROR] = y,
                              [NOT_A_NUMBER] = y,
                              [WRITE_AFTER] = y + LENGTH,
                              [WRITE_BEFORE] = y - 1,
                              [WRITE_INPUT] = x + 1,
                              [OVERRUN] = (float *)((char *)launch->workspace + kernel->workspace_bytes),
                              [DRIFT] = y};
    const float changes[] = {[SMALL_ERROR] = 1e-4F, [NOT_A_NUMBER] = NAN, [DRIFT] = (float)(runs++ % 2) * 1e-6F};
    *targets[fault] = x[0] + changes[fault];
    return NULL;
}

int main(void) {
    require_backend("cpu");
    static Kernel kernel = {.object.references = IMMORTAL, .run = faulty_copy, .workspace_bytes = 64};
    Map map = test_map(1, INTS(LENGTH));
    test_output(&map, test_input(&map, OPERAND_MEMORY, BK_F32, NULL), BK_F32, REDUCE_NONE, NULL);
    const Job job = map_job(&map, 1);
    for (fault = NONE; fault <= DRIFT; fault++) {
        Trial *trial = trial_new(&job);
        release(trial->kernel);
        trial->kernel = &kernel;
        tap_quiet = true;
        const bool matches = trial_matches(trial);
        tap_quiet = false;
        tap_ok(matches == (fault == NONE), "%s", outcomes[fault]);
        trial_free(trial);
    }
    return tap_done();
}
