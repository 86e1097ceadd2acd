// Attention jobs, laid out as a transformer leaves them.
#include <math.h>

#include "tests/backend/harness/buffers.h"

// The heads of one token lie side by side.
static View tokens_view(DType dtype, const int64_t *leading, int64_t heads, int64_t tokens, int64_t features) {
    const int64_t width = heads * features;
    return (View){(int16_t)dtype,
                  16,
                  5,
                  {leading[0], leading[1], heads, tokens, features},
                  {leading[1] * tokens * width, tokens * width, features, width, 1}};
}

static View bias_view(DType dtype, const AttentionShape *shape) {
    int64_t extents[] = {1, 1, 1, shape->queries, shape->keys};
    for (int axis = 0; axis < 3; axis++)
        extents[axis] = shape->bias_varies[axis] ? shape->leading[axis] : 1;
    return dense_view(dtype, 5, extents);
}

Job attention_job(JobKind kind, DType dtype, const AttentionShape *shape) {
    const int64_t *leading = shape->leading, heads = leading[2], key_heads = shape->key_heads ?: heads;
    const int64_t value_features = shape->value_features ?: shape->features;
    Job job = job_new(kind);
    View *views = job.views;
    job.attention = (Attention){2 / sqrt((double)shape->features), shape->dropout, shape->causal};
    views[ATTENTION_Q] = tokens_view(dtype, leading, heads, shape->queries, shape->features);
    views[ATTENTION_K] = tokens_view(dtype, leading, key_heads, shape->keys, shape->features);
    views[ATTENTION_V] = tokens_view(dtype, leading, key_heads, shape->keys, value_features);
    views[ATTENTION_OUT] = tokens_view(dtype, leading, heads, shape->queries, value_features);
    views[ATTENTION_STATISTICS] =
        dense_view(dtype_lane(dtype), 5, INTS(leading[0], leading[1], heads, shape->queries, 2));
    if (shape->dropout > 0)
        views[ATTENTION_KEY] = (View){.dtype = BK_I64};
    if (shape->biased)
        views[ATTENTION_BIAS] = bias_view(shape->bias_varies[1] ? dtype_lane(dtype) : dtype, shape);
    for (int axis = 0; shape->biased && axis < 3; axis++) {
        views[ATTENTION_BIAS].shape[axis] = leading[axis];
        views[ATTENTION_BIAS].strides[axis] *= shape->bias_varies[axis];
    }
    job.view_count = ATTENTION_STATISTICS + 1;
    if (kind == JOB_ATTENTION)
        return job;
    views[ATTENTION_DOUT] = views[ATTENTION_OUT];
    for (int i = 0; i < 3; i++)
        views[ATTENTION_DQ + i] = views[ATTENTION_Q + i];
    if (shape->biased)
        views[ATTENTION_DBIAS] = bias_view(dtype_lane(dtype), shape);
    job.view_count = ATTENTION_DBIAS + shape->biased;
    return job;
}

void fill_attention_results(Trial *trial) {
    Job forward = trial->job;
    forward.kind = JOB_ATTENTION;
    forward.view_count = ATTENTION_STATISTICS + 1;
    Arg args[ATTENTION_STATISTICS + 1];
    for (int i = 0; i < forward.view_count; i++)
        args[i] = trial->buffers[i].dtype ? (Arg){trial->buffers[i].values} : trial->args[i];
    run_reference(&forward, args);
}
