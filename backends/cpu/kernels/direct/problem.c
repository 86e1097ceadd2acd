#include "backends/cpu/kernels/direct/problem.h"

static void add_axis(Problem *problem, Axis axis) {
    problem->taps *= axis.size;
    problem->positions *= axis.target;
    Axis *last = problem->rank ? &problem->axes[problem->rank - 1] : NULL;
    if (last && is_pointwise(&axis) && axis.source == 1)
        return;
    if (last && is_pointwise(last) && last->source == 1) {
        *last = axis;
    } else if (last && is_pointwise(last) && is_pointwise(&axis) &&
               last->source_stride == axis.source * axis.source_stride) {
        last->source = last->target = last->source * axis.source;
        last->source_stride = axis.source_stride;
    } else {
        problem->axes[problem->rank++] = axis;
    }
}

static void bundle_groups(Problem *problem) {
    const int64_t channels = problem->source_channels;
    if (channels != problem->target_channels || channels < 2 || channels >= LANES || LANES % channels ||
        problem->target_stride % LANES || problem->source_channel_stride != 1)
        return;
    problem->bundled = channels;
    problem->groups = problem->target_stride / LANES;
    problem->source_channels = problem->target_channels = LANES;
    problem->source_group_stride = problem->target_group_stride = LANES;
}

Problem describe_unbundled_conv(const Job *job, bool transposed) {
    const View *x = conv_views(job).x, *y = conv_views(job).y;
    const View *source = transposed ? y : x, *target = transposed ? x : y;
    const Window *window = &job->window;
    Problem problem = {.transposed = transposed, .groups = window->groups, .taps = 1, .positions = 1};
    add_axis(&problem, plain_axis(x->shape[0], source->strides[0]));
    for (int i = 0; i < x->rank - 2; i++)
        add_axis(&problem, (Axis){source->shape[i + 2], target->shape[i + 2], window->size[i], window->stride[i],
                                  window->dilation[i], window->pad_before[i], source->strides[i + 2]});
    problem.source_channels = source->shape[1] / window->groups;
    problem.target_channels = target->shape[1] / window->groups;
    problem.source_channel_stride = source->shape[1] == 1 ? 1 : source->strides[1];
    problem.source_group_stride = problem.source_channels * problem.source_channel_stride;
    problem.target_stride = target->shape[1];
    problem.target_group_stride = problem.target_channels;

    const int64_t inputs = x->shape[1] / window->groups, filter = problem.taps * inputs;
    problem.weight_strides.group = y->shape[1] / window->groups * filter;
    problem.weight_strides.tap = inputs;
    problem.weight_strides.source_channel = transposed ? filter : 1;
    problem.weight_strides.target_channel = transposed ? 1 : filter;
    return problem;
}

Problem describe_conv(const Job *job, bool transposed) {
    Problem problem = describe_unbundled_conv(job, transposed);
    bundle_groups(&problem);
    return problem;
}

void fold_last_axis(Problem *problem, int group) {
    Axis *last = &problem->axes[problem->rank - 1];
    const int64_t channels = problem->source_channels, size = last->size;
    if (problem->transposed || problem->groups > 1 || channels > FEW_CHANNELS ||
        divide_up(size * channels, group) == size * divide_up(channels, group))
        return;
    problem->folded = *last;
    *last = plain_axis(last->target, 0);
    problem->taps /= size;
    problem->source_channels = problem->weight_strides.tap = size * channels;
}

Problem describe_matmul(const Job *job) {
    const View *a = &job->views[0], *b = &job->views[1];
    const int64_t batch = a->shape[0], rows = a->shape[1], depth = a->shape[2], columns = b->shape[2];
    const bool shares_b = batch == 1 || b->strides[0] == 0;
    Problem problem = {.stacked_groups = !shares_b, .groups = shares_b ? 1 : batch, .taps = 1, .positions = 1};
    if (shares_b)
        add_axis(&problem, plain_axis(batch, a->strides[0]));
    add_axis(&problem, plain_axis(rows, a->strides[1]));
    problem.source_channels = depth;
    problem.target_channels = problem.target_stride = columns;
    problem.source_channel_stride = depth == 1 ? 1 : a->strides[2];
    problem.source_group_stride = a->strides[0];
    problem.target_group_stride = rows * columns;
    problem.weight_strides.group = b->strides[0];
    problem.weight_strides.source_channel = b->strides[1];
    problem.weight_strides.target_channel = b->strides[2];
    return problem;
}

Problem describe_matmul_as_weights(const Job *job) {
    const View *a = &job->views[0], *b = &job->views[1];
    Problem problem = {.groups = 1, .taps = 1, .positions = 1, .source_channel_stride = 1};
    add_axis(&problem, plain_axis(a->shape[2], a->strides[2]));
    problem.source_channels = a->shape[1];
    problem.target_channels = problem.weight_strides.source_channel = b->shape[2];
    problem.target_stride = b->strides[1];
    problem.weight_strides.target_channel = 1;
    return problem;
}
