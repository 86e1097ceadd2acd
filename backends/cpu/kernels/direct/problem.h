// One description for convolutions in either direction and for matrix products:
//     target[position][j] = sum over taps and i of source[position moved by the tap][i] * weights[tap][i][j]
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define describe_conv VARIANT(describe_conv)
#define describe_unbundled_conv VARIANT(describe_unbundled_conv)
#define describe_matmul_as_weights VARIANT(describe_matmul_as_weights)
#define fold_last_axis VARIANT(fold_last_axis)
#define describe_matmul VARIANT(describe_matmul)

enum { MAX_AXES = MAX_SPATIAL + 1 };

typedef struct {
    int64_t source, target; // extents
    int64_t size, stride, dilation, pad;
    int64_t source_stride;
} Axis;

static inline bool is_pointwise(const Axis *axis) {
    return axis->size == 1 && axis->stride == 1 && axis->pad == 0 && axis->source == axis->target;
}

static inline Axis plain_axis(int64_t extent, int64_t stride) {
    return (Axis){.source = extent, .target = extent, .size = 1, .stride = 1, .dilation = 1, .source_stride = stride};
}

// Strides are in elements. The target's positions are dense, `target_stride` apart.
typedef struct {
    int rank; // the batch is an axis like the others, and neighbours that no window spans are merged
    Axis axes[MAX_AXES];
    bool transposed;     // the windows lie over the target, as in a data gradient
    bool stacked_groups; // each group has rows of its own in the source and target, not channels of its own
    int64_t groups, taps, positions;
    int64_t source_channels, target_channels; // of one group
    int64_t bundled; // if not 0, each group here is a vector that bundles groups with this many channels
    int64_t source_channel_stride, source_group_stride, target_stride, target_group_stride;
    struct {
        int64_t group, tap, source_channel, target_channel;
    } weight_strides;
    // If its size is not 0, the window along the last axis counts as source channels: these are tap by tap the
    // source's own. See fold_last_axis.
    Axis folded;
} Problem;

// From x to y, or from dy to dx if `transposed`, whichever of the three convolution jobs this is.
Problem describe_conv(const Job *job, bool transposed);
Problem describe_unbundled_conv(const Job *job, bool transposed);
Problem describe_matmul(const Job *job);

// So few channels would leave much of each word empty. If that saves steps, makes all that the window covers along the
// last axis the channels of a window one wide.
void fold_last_axis(Problem *problem, int group);

// A product of one transposed and one row-major matrix, as a weight gradient whose positions are the depth.
Problem describe_matmul_as_weights(const Job *job);

// A run of a depth that counts through `channels` source channels for each tap, with evenly spaced weights.
typedef struct {
    int64_t tap, channel, length;
} WeightRun;

// The longest such run from `k` on that ends by `end`, where the taps are consecutive.
static inline WeightRun weight_run(const Problem *problem, int64_t channels, int64_t k, int64_t end) {
    const bool unbroken = problem->weight_strides.tap == channels * problem->weight_strides.source_channel;
    return (WeightRun){k / channels, k % channels, unbroken ? end - k : MIN(end - k, channels - k % channels)};
}

static inline int64_t weight_offset(const Problem *problem, int64_t group, int64_t tap, int64_t source_channel,
                                    int64_t target_channel) {
    return group * problem->weight_strides.group + tap * problem->weight_strides.tap +
           source_channel * problem->weight_strides.source_channel +
           target_channel * problem->weight_strides.target_channel;
}

// The weight that carries lane `lane` of a bundle's source to lane `lane ^ swap` of its target.
static inline int64_t bundled_weight_offset(const Problem *problem, int64_t bundle, int64_t tap, int lane, int swap) {
    const int shift = __builtin_ctzll((uint64_t)problem->bundled), last = (int)problem->bundled - 1;
    return weight_offset(problem, (bundle * LANES + lane) >> shift, tap, lane & last, (lane ^ swap) & last);
}
