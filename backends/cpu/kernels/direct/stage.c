// Copies a block's part of the source into its box, with zeros for padding.
#include "backends/cpu/kernels/direct/gather.h"

typedef struct {
    const Gather *gather;
    const Block *block;
    Source source;
    int64_t channels; // at each position of the box
} Staging;

// Lines are short, and a call to memset would cost more than the work.
ALWAYS_INLINE void zero_values(real *to, int64_t count) {
    for (; count >= LANES; count -= LANES, to += LANES) {
        vec zero = {0};
        __asm__("" : "+r"(to)); // or the compiler makes that call
        vec_store(to, zero);
    }
    if (count)
        vec_store_first(to, (vec){0}, (int)count);
}

static void compute_line(const Staging *staging, real *to, int64_t pitch, int64_t offset, int64_t stride,
                         int64_t count) {
    const Problem *problem = &staging->gather->problem;
    const int64_t row_length = problem->source_channels * (problem->stacked_groups ? 1 : problem->groups);
    const Tile tile = {to,
                       pitch,
                       offset / row_length,
                       count,
                       count > 1 ? stride / row_length : 1,
                       offset % row_length,
                       staging->channels};
    fusion_tile(staging->source.prologue, &tile);
}

// `count` positions, `stride` apart in the source.
static void stage_line(const Staging *staging, real *to, int64_t pitch, int64_t offset, int64_t stride, int64_t count) {
    const Gather *gather = staging->gather;
    const int64_t channels = staging->channels, channel_stride = gather->problem.source_channel_stride;
    if (channels % gather->options.lanes)
        for (int64_t i = 0; i < count; i++)
            vec_store(to + i * pitch + channels / LANES * LANES, (vec){0});
    if (staging->source.prologue) {
        compute_line(staging, to, pitch, offset, stride, count);
        return;
    }
    const real *from = staging->source.data + offset;
    if (pitch == channels && stride == channels && (channels == 1 || channel_stride == 1))
        copy_values(to, from, count * channels);
    else if (channels > 1 && channel_stride == 1)
        for (int64_t i = 0; i < count; i++)
            copy_values(to + i * pitch, from + i * stride, channels);
    else
        for (int64_t channel = 0; channel < channels; channel++)
            for (int64_t i = 0; i < count; i++)
                to[i * pitch + channel] = from[i * stride + channel * channel_stride];
}

// NOLINTNEXTLINE(misc-no-recursion): once for each axis
static void stage_axis(const Staging *staging, int i, real *to, int64_t offset) {
    const Problem *problem = &staging->gather->problem;
    const Axis *axis = &problem->axes[i];
    const GatherAxis *own = &staging->gather->axes[i];
    const int64_t step = own->length == own->block ? own->step : 1, stride = step * axis->source_stride;
    for (int64_t piece = 0; piece < own->pieces; piece++, to += own->length * own->pitch) {
        const int64_t shift = own->pieces > 1 ? tap_shift(problem, axis, piece) : own->first;
        const int64_t start = staging->block->origin[i] * own->step + shift;
        int64_t begin = MAX(0, -start), end = MAX(0, axis->source - start);
        if (step > 1) {
            begin = divide_up(begin, step);
            end = divide_up(end, step);
        }
        begin = MIN(begin, own->length);
        end = MIN(end, own->length);
        zero_values(to, begin * own->pitch);
        const int64_t first = offset + start * axis->source_stride;
        if (i < problem->rank - 1)
            for (int64_t at = begin; at < end; at++)
                stage_axis(staging, i + 1, to + at * own->pitch, first + at * stride);
        else if (begin < end)
            stage_line(staging, to + begin * own->pitch, own->pitch, first + begin * stride, stride, end - begin);
        zero_values(to + end * own->pitch, (own->length - end) * own->pitch);
    }
}

const real *gather_source(const Gather *gather, const Block *block, Source source, int64_t group, int64_t channel,
                          real *box) {
    const Problem *problem = &gather->problem;
    int64_t offset = group * problem->source_group_stride + channel * problem->source_channel_stride;
    if (!gather->options.staged) {
        for (int i = 0; i <= gather->cut.axis; i++)
            offset += block->origin[i] * gather->axes[i].step * gather->axes[i].pitch;
        return source.data + offset;
    }
    const Staging staging = {gather, block, source, gather->planar ? 1 : gather->options.channels};
    for (int64_t plane = 0; plane < (gather->planar ? gather->options.channels : 1); plane++)
        stage_axis(&staging, 0, box + plane * gather->channel_pitch, offset + plane * problem->source_channel_stride);
    return box;
}
