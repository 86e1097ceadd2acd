// The CPU's attention kernels against the reference: every way to cut a job into blocks and tasks.
#include <math.h>

#include "tests/backend/harness/harness.h"

static const JobKind kinds[] = {JOB_ATTENTION, JOB_ATTENTION_GRAD};

// Few heads where they are long, so that the reference stays quick and threads must share one.
static AttentionShape random_shape(int number) {
    const bool is_long = number % 4 == 0;
    const int64_t key_heads = is_long ? 1 : random_int(1, 2);
    AttentionShape shape = {{is_long ? 1 : random_int(1, 2), random_int(1, is_long ? 2 : 3), key_heads * PICK(1, 1, 2)},
                            is_long ? random_int(65, 140) : PICK(1, 7, 49, random_int(1, 66)),
                            is_long ? PICK(70, 257, 290) : PICK(1, 16, 49, random_int(1, 70)),
                            is_long ? PICK(5, 16) : PICK(1, 32, random_int(2, 70)),
                            is_long ? 0 : PICK(0, 0, random_int(1, 70)),
                            key_heads};
    shape.causal = random_int(0, 2) == 0;
    shape.biased = random_int(0, 1);
    for (int axis = 0; axis < 3; axis++)
        shape.bias_varies[axis] = random_int(0, 1);
    shape.dropout = random_int(0, 3) ? 0 : 0.25;
    return shape;
}

static void vary_bias_strides(View *bias) {
    const int64_t layout = random_int(0, 4);
    if (layout == 1) { // transposed
        bias->strides[3] = 1;
        bias->strides[4] = bias->shape[3];
    } else if (layout == 2 || layout == 3) { // the same for all queries, or for all keys
        bias->strides[layout + 1] = 0;
    }
}

static bool matches(Trial *trial) {
    if (trial->job.kind == JOB_ATTENTION_GRAD)
        fill_attention_results(trial);
    const bool same = strstr(trial_algorithm(trial), "blockwise") && trial_matches(trial);
    trial_free(trial);
    return same;
}

static bool random_job_matches(JobKind kind, DType dtype, int number) {
    const AttentionShape shape = random_shape(number);
    Job job = attention_job(kind, dtype, &shape);
    if (shape.biased)
        vary_bias_strides(&job.views[ATTENTION_BIAS]);
    job.view_count -= number % 5 == 1 && (kind == JOB_ATTENTION || shape.biased); // without the optional output
    job.modes.threads = (int32_t)PICK(1, 2, 3, 7);
    Trial *trial = trial_new(&job);
    // With one key, the gradients of the scores cancel to nothing.
    const bool sees_one_key = shape.keys == 1 || (shape.causal && shape.queries == 1);
    for (int i = ATTENTION_DQ; i < job.view_count && sees_one_key; i++)
        trial->buffers[i].floor = 1;
    // Dot products round each probability and its gradient, whose sums then partly cancel.
    if (kind == JOB_ATTENTION_GRAD && strstr(trial_algorithm(trial), "bf16"))
        trial->tolerance = 0x1p-5;
    return matches(trial);
}

// Rows that see no key, only late ones, or only early ones, and a row that a large finite mask flattens.
static bool masked_job_matches(JobKind kind, bool strict_rows) {
    enum { KEYS = 600 };
    Job job = attention_job(kind, BK_F32, &(AttentionShape){{1, 1, 2}, 5, KEYS, 8, .biased = true});
    job.attention.strict_rows = strict_rows;
    Trial *trial = trial_new(&job);
    float(*bias)[KEYS] = trial->buffers[ATTENTION_BIAS].values;
    for (int key = 0; key < KEYS; key++) {
        bias[0][key] = -INFINITY;
        bias[1][key] = key < 500 ? -INFINITY : -20;
        bias[2][key] = key > 9 ? -INFINITY : 0;
        bias[3][key] = -1e30F;
    }
    return matches(trial);
}

int main(void) {
    require_backend("cpu");
    static const DType types[] = {BK_F32, BK_F64, BK_BF16, BK_F16};
    for (const JobKind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        for (int type = 0; type < COUNT_OF(types); type++) {
            bool all_match = true;
            for (int i = 0; i < (type % 2 ? 12 : 40) && all_match; i++)
                all_match = random_job_matches(*kind, types[type], i);
            tap_ok(all_match, "%s in %s", job_records[*kind].name, dtype_name(types[type]));
        }
        for (int strict = 0; strict < 2; strict++)
            tap_ok(masked_job_matches(*kind, strict), "%s with masked rows, strict %d", job_records[*kind].name,
                   strict);
    }
    return tap_done();
}
