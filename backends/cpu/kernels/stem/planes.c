// Lays out the words of the input and of the weights.
#include "backends/cpu/kernels/conversions.h"
#include "backends/cpu/kernels/shuffles.h"
#include "backends/cpu/kernels/stem/stem.h"

// `first` and `second` count the taps of one slab, row by row.
static void add_step(Stem *stem, int64_t channel, int64_t depth, int64_t plane, int64_t first, int64_t second) {
    const StemAxis *axes = stem->axes;
    const int64_t taps_before = depth * axes[HEIGHT].taps * axes[WIDTH].taps, half = half_plane_words(stem);
    Step *step = &stem->steps[stem->step_count++];
    for (int64_t lower = 0; lower < 2; lower++) {
        const int64_t row = first / axes[WIDTH].taps + lower;
        step->offsets[lower] = (int32_t)((channel * block_depth(stem) + depth) * slab_words(stem) +
                                         (2 * plane + row % 2) * half + row / 2 * axes[WIDTH].pooled);
    }
    step->weights[0] = (int32_t)((taps_before + first) * stem->inputs + channel);
    step->weights[1] = second < 0 ? -1 : (int32_t)((taps_before + second) * stem->inputs + channel);
}

static void list_slab_steps(Stem *stem, int64_t channel, int64_t depth) {
    const int64_t height = stem->axes[HEIGHT].taps, width = stem->axes[WIDTH].taps;
    for (int64_t tap = 0; tap < height * width; tap++) {
        const int64_t row = tap / width, column = tap % width;
        if (stem->arithmetic == IN_F32)
            add_step(stem, channel, depth, column, tap, -1);
        else if (column % 2 == 0 && column + 1 < width)
            add_step(stem, channel, depth, column, tap, tap + 1);
        else if (column % 2 == 0 && row % 2 == 0)
            add_step(stem, channel, depth, row + 1 < height ? column : column + 2, tap,
                     row + 1 < height ? tap + width : -1);
    }
}

void list_steps(Stem *stem) {
    stem->step_count = 0;
    for (int64_t channel = 0; channel < stem->inputs; channel++)
        for (int64_t depth = 0; depth < stem->axes[DEPTH].taps; depth++)
            list_slab_steps(stem, channel, depth);
}

static real weight_word(const Stem *stem, const void *weights, int64_t filter, const Step *step) {
    if (stem->arithmetic == IN_F32)
        return (real)load_float(weights, stem->dtype, filter + step->weights[0]);
    const uint16_t *from = (const uint16_t *)weights + filter;
    const uint16_t pair[] = {from[step->weights[0]], step->weights[1] < 0 ? 0 : from[step->weights[1]]};
    real word;
    memcpy(&word, pair, sizeof word);
    return word;
}

void pack_stem_weights(const Stem *stem, const void *weights, real *packed) {
    const int64_t size = stem->inputs * stem->axes[DEPTH].taps * stem->axes[HEIGHT].taps * stem->axes[WIDTH].taps;
    for (int64_t first = 0; first < stem->outputs; first += TILE_CHANNELS)
        for (const Step *step = stem->steps; step < stem->steps + stem->step_count; step++)
            for (int64_t channel = first; channel < first + TILE_CHANNELS; channel++)
                *packed++ = channel < stem->outputs ? weight_word(stem, weights, channel * size, step) : 0;
}

ALWAYS_INLINE void copy_row(char *to, const char *from, int64_t count, int64_t stride, int size) {
    const int64_t bytes = count * size;
    if (stride != 1)
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i * size, from + i * stride * size, (size_t)size);
    else if (VEC_BYTES == 64 && bytes <= VEC_BYTES)
        store_packed(to, load_packed(from, (int)bytes, 1), (int)bytes, 1);
    else
        memcpy(to, from, (size_t)bytes);
}

// Leaves the columns of padding as they are.
ALWAYS_INLINE void pad_rows(const Stem *stem, const char *slab, StemBlock block, char *padded, int size) {
    const StemAxis *height = &stem->axes[HEIGHT], *width = &stem->axes[WIDTH];
    const int64_t pitch = padded_row_bytes(stem), first = 2 * block.row - height->pad;
    const int64_t count = MIN(width->source, 2 * width->pooled + width->taps - 1 - width->pad);
    for (int64_t row = first; row < first + 2 * block.rows + height->taps - 1; row++, padded += pitch)
        if (slab && row >= 0 && row < height->source)
            copy_row(padded + width->pad * size, slab + row * height->stride * size, count, width->stride, size);
        else
            memset(padded, 0, (size_t)pitch);
}

typedef enum { FLOATS, WIDENED_BF16, WIDENED_F16, ALONG_ROW, DOWN_COLUMN, SINGLE } Filling;

// From every other element.
ALWAYS_INLINE vec words_at(Filling filling, const char *from, int64_t pitch) {
    const vec first = vec_load((const real *)from);
    if (filling == FLOATS)
        return even_lanes(first, vec_load((const real *)from + LANES));
    if (filling == WIDENED_BF16 || filling == WIDENED_F16)
        return widen(first, filling == WIDENED_BF16 ? BK_BF16 : BK_F16);
    if (filling == ALONG_ROW)
        return first;
    const vec_bits low = (vec_bits)first & 0xffff;
    return (vec)(filling == SINGLE ? low : low | (vec_bits)vec_load((const real *)(from + pitch)) << 16);
}

// A row's last vector runs on into the place of the next, which is written later.
ALWAYS_INLINE real *fill_planes(const Stem *stem, Filling filling, const char *from, int64_t rows, int64_t planes,
                                real *to) {
    const int64_t pitch = padded_row_bytes(stem), width = stem->axes[WIDTH].pooled, half = half_plane_words(stem);
    const int64_t size = filling == FLOATS ? sizeof(real) : sizeof(uint16_t);
    for (int64_t index = 0; index < 2 * planes; index++, to += half) {
        const char *line = from + index % 2 * pitch + index / 2 * size;
        real *row = to;
        for (int64_t left = rows - index % 2; left > 0; left -= 2, line += 2 * pitch, row += width) {
            int64_t column = 0;
            do {
                __asm__("" : "+r"(column)); // or the compiler calls memcpy
                vec_store(row + column, words_at(filling, line + 2 * column * size, pitch));
            } while ((column += LANES) < width);
        }
        vec_store(row, (vec){0}); // for the idle lanes of the last vector, in which a subnormal number would be slow
    }
    return to;
}

static void fill_slab(const Stem *stem, const char *padded, int64_t rows, real *to) {
    const int64_t taps = stem->axes[WIDTH].taps;
    if (stem->dtype == BK_F32) {
        fill_planes(stem, FLOATS, padded, rows, taps + 1, to);
    } else if (stem->dtype == BK_F16) {
        fill_planes(stem, WIDENED_F16, padded, rows, taps + 1, to);
    } else if (stem->arithmetic == IN_F32) {
        fill_planes(stem, WIDENED_BF16, padded, rows, taps + 1, to);
    } else {
        const char *last_column = padded + (taps - 1) * sizeof(uint16_t);
        to = fill_planes(stem, ALONG_ROW, padded, rows, taps / 2 * 2, to);
        to = fill_planes(stem, DOWN_COLUMN, last_column, rows, taps % 2 * 2, to);
        fill_planes(stem, SINGLE, last_column, rows, taps % 2 * 2, to);
    }
}

void stage_planes(const Stem *stem, const char *source, StemBlock block, char *padded, real *planes) {
    const StemAxis *depth = &stem->axes[DEPTH];
    const int64_t first = block.depth * stem->window_depth - depth->pad, size = dtype_size(stem->dtype);
    for (int64_t channel = 0; channel < stem->inputs; channel++)
        for (int64_t at = first; at < first + block_depth(stem); at++, planes += slab_words(stem)) {
            const int64_t offset =
                block.image * stem->batch_stride + channel * stem->channel_stride + at * depth->stride;
            const char *slab = at >= 0 && at < depth->source ? source + offset * size : NULL;
            if (size == sizeof(real))
                pad_rows(stem, slab, block, padded, sizeof(real));
            else
                pad_rows(stem, slab, block, padded, sizeof(uint16_t));
            fill_slab(stem, padded, 2 * block.rows + stem->axes[HEIGHT].taps - 1, planes);
        }
}
