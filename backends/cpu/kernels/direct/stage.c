// Copies a block's part of the source into its box, with zeros for padding.
#include "backends/cpu/kernels/direct/gather.h"
#include "backends/cpu/kernels/words.h"

typedef struct {
    const Gather *gather;
    const Block *block;
    Source source;
    int64_t channels; // at each position of the box
    int group_shift;  // from elements to words
    vec padding;
    Taps taps; // of the plane that is being filled, if the last axis is folded
} Staging;

// Lines are short, and a call to memset would cost more than the work.
ALWAYS_INLINE void fill_words(real *to, vec value, int64_t count) {
    for (; count >= LANES; count -= LANES, to += LANES) {
        __asm__("" : "+r"(to)); // or the compiler makes that call
        vec_store(to, value);
    }
    if (count)
        vec_store_first(to, value, (int)count);
}

static void pair_computed(const Source *source, int64_t row_length, const Tile *tile) {
    enum { ROOM = 2048 };
    uint16_t halves[2][ROOM];
    for (int64_t column = 0; column < tile->channels; column += ROOM) {
        const int64_t columns = MIN(ROOM, tile->channels - column), most = ROOM / columns;
        for (int64_t row = 0; row < tile->rows; row += most) {
            Tile part = {NULL,
                         columns,
                         tile->row + row * tile->row_step,
                         MIN(most, tile->rows - row),
                         tile->row_step,
                         tile->channel + column,
                         columns};
            for (int i = 0; i < 2; i++, part.row += source->partner / row_length) {
                part.data = (real *)halves[i];
                fusion_tile(source->prologue, &part);
            }
            pair_rows(tile->data + row * tile->stride + column, tile->stride, part.rows, columns, halves[0], halves[1],
                      columns);
        }
    }
}

void fill_tile(const Source *source, int64_t row_length, const Tile *tile) {
    if (!is_paired(source)) {
        fusion_tile(source->prologue, tile);
    } else if (source->prologue) {
        pair_computed(source, row_length, tile);
    } else {
        const uint16_t *first = (const uint16_t *)source->data + tile->row * row_length + tile->channel;
        pair_rows(tile->data, tile->stride, tile->rows, tile->channels, first, first + source->partner,
                  tile->row_step * row_length);
    }
}

static void compute_line(const Staging *staging, real *to, int64_t pitch, int64_t offset, int64_t stride,
                         int64_t count) {
    const Problem *problem = &staging->gather->problem;
    const int64_t row_length = problem->source_channels * (problem->stacked_groups ? 1 : problem->groups);
    const Tile tile = {to,
                       pitch << staging->group_shift,
                       offset / row_length,
                       count,
                       count > 1 ? stride / row_length : 1,
                       offset % row_length,
                       staging->channels};
    fill_tile(&staging->source, row_length, &tile);
}

static void stage_words(const Staging *staging, real *to, int64_t pitch, int64_t offset, int64_t stride,
                        int64_t count) {
    const Gather *gather = staging->gather;
    const Microkernel *microkernel = gather->options.microkernel;
    const Elements from = elements_from((Elements){staging->source.data, dtype_size(microkernel->stored)}, offset);
    if (gather->planar)
        interleave_words(to, count, microkernel->group, from, stride, gather->problem.source_channel_stride,
                         (int)staging->channels);
    else
        gather_words(to, pitch, count, staging->channels, microkernel->group, from, stride);
}

// `count` positions, `stride` apart in the source and `pitch` words apart in the box.
static void stage_line(const Staging *staging, real *to, int64_t pitch, int64_t offset, int64_t stride, int64_t count) {
    const Gather *gather = staging->gather;
    const int64_t channels = staging->channels, channel_stride = gather->problem.source_channel_stride;
    if (is_narrow(gather->options.microkernel) && !staging->source.prologue) {
        stage_words(staging, to, pitch, offset, stride, count);
        return;
    }
    if (is_paired(&staging->source) && !staging->source.prologue) {
        const uint16_t *first = (const uint16_t *)staging->source.data + offset;
        if (channels == 1 && pitch == 1)
            interleave_words(to, count, 2, (Elements){first, sizeof *first}, stride, staging->source.partner, 2);
        else
            pair_rows(to, pitch, count, channels, first, first + staging->source.partner, stride);
        return;
    }
    const int64_t unit = gather->options.lanes >> staging->group_shift;
    for (int64_t i = 0; i < count && channels % gather->options.lanes; i++)
        fill_words(to + i * pitch + channels / gather->options.lanes * unit, (vec){0}, unit);
    if (staging->source.prologue) {
        compute_line(staging, to, pitch, offset, stride, count);
        return;
    }
    const real *from = (const real *)staging->source.data + offset;
    if (gather->planar && stride == 1 && gather->options.channels > FEW_CHANNELS)
        fetch_later_run(from, count, channel_stride);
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

// The elements of the word that starts with the folded channel `first`.
static Taps folded_taps(const Gather *gather, int64_t first, int parts) {
    const Problem *problem = &gather->problem;
    const Axis *axis = &problem->folded;
    const int64_t channels = problem->source_channels / axis->size;
    Taps taps = {gather->options.microkernel->group, parts, axis->source, axis->stride, axis->source_stride,
                 gather->options.zero_point};
    for (int part = 0; part < parts; part++) {
        taps.shifts[part] = (first + part) / channels * axis->dilation - axis->pad;
        taps.offsets[part] = (first + part) % channels * problem->source_channel_stride;
    }
    return taps;
}

// NOLINTNEXTLINE(misc-no-recursion): once for each axis
static void stage_axis(const Staging *staging, int i, real *to, int64_t offset) {
    const Problem *problem = &staging->gather->problem;
    const Axis *axis = &problem->axes[i];
    const GatherAxis *own = &staging->gather->axes[i];
    if (REAL_BITS == 32 && staging->taps.parts && i == problem->rank - 1) {
        const Elements line = {staging->source.data, dtype_size(staging->gather->options.microkernel->stored)};
        tap_words(to, staging->block->origin[i], own->length, elements_from(line, offset), &staging->taps);
        return;
    }
    const int64_t step = own->length == own->block ? own->step : 1, stride = step * axis->source_stride;
    const int64_t pitch = own->pitch >> staging->group_shift;
    for (int64_t piece = 0; piece < own->pieces; piece++, to += own->length * pitch) {
        const int64_t shift = own->pieces > 1 ? tap_shift(problem, axis, piece) : own->first;
        const int64_t start = staging->block->origin[i] * own->step + shift;
        int64_t begin = MAX(0, -start), end = MAX(0, axis->source - start);
        if (step > 1) {
            begin = divide_up(begin, step);
            end = divide_up(end, step);
        }
        begin = MIN(begin, own->length);
        end = MIN(end, own->length);
        fill_words(to, staging->padding, begin * pitch);
        const int64_t first = offset + start * axis->source_stride;
        if (i < problem->rank - 1)
            for (int64_t at = begin; at < end; at++)
                stage_axis(staging, i + 1, to + at * pitch, first + at * stride);
        else if (begin < end)
            stage_line(staging, to + begin * pitch, pitch, first + begin * stride, stride, end - begin);
        fill_words(to + end * pitch, staging->padding, (own->length - end) * pitch);
    }
}

const void *gather_source(const Gather *gather, const Block *block, Source source, int64_t group, int64_t channel,
                          real *box) {
    const Problem *problem = &gather->problem;
    const GatherOptions *options = &gather->options;
    const int word = options->microkernel->group;
    int64_t offset = group * problem->source_group_stride + channel * problem->source_channel_stride;
    if (!options->staged) {
        for (int i = 0; i <= gather->cut.axis; i++)
            offset += block->origin[i] * gather->axes[i].step * gather->axes[i].pitch;
        return (const char *)source.data + offset * packed_size(options->microkernel);
    }
    Staging staging = {gather,
                       block,
                       source,
                       options->channels * gather->staged_groups,
                       __builtin_ctz((unsigned)word),
                       padding_of(options)};
    if (!gather->planar)
        stage_axis(&staging, 0, box, offset);
    for (int64_t first = 0; gather->planar && first < options->channels; first += word) {
        staging.channels = MIN(word, options->channels - first);
        if (problem->folded.size)
            staging.taps = folded_taps(gather, first, (int)staging.channels);
        stage_axis(&staging, 0, box + first / word * gather->channel_pitch,
                   offset + (problem->folded.size ? 0 : first * problem->source_channel_stride));
    }
    return box;
}
