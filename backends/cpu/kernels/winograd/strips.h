// Where runs of tiles lie in an image, and which of their values are padding.
#pragma once

#include "backends/cpu/kernels/winograd/images.h"

// Adjacent tiles along the width.
typedef struct {
    int64_t tiles;
    int64_t pixel;                  // of the first tile's first value, which may be padding
    int64_t first[AXES], end[AXES]; // the values that lie in the image, counted from there
    int64_t results[AXES];          // from the first tile's first result to the end of the results' image
} Strip;

static inline int64_t columns_of(const struct GridAxis *axis, int64_t tiles) {
    return (tiles - 1) * axis->step + axis->span;
}

static inline int64_t take_digit(int64_t *number, int64_t base) {
    if (base == 1) // common, and a division is slow
        return 0;
    const int64_t digit = *number % base;
    *number /= base;
    return digit;
}

static inline Strip strip_at(const Grid *grid, int64_t tile, int64_t most) {
    Strip strip = {0};
    int64_t pixels = 1;
    for (int i = AXES - 1; i >= 0; i--) {
        const struct GridAxis *axis = &grid->axes[i];
        const int64_t index = take_digit(&tile, axis->phase_tiles), dilation = axis->dilation;
        int64_t start = index * axis->step * dilation - axis->pad, before = -start, inside = axis->extent - start;
        strip.results[i] = axis->results.extent - start - axis->pad;
        if (dilation > 1) {
            start += take_digit(&tile, dilation);
            before = divide_up(-start, dilation);
            inside = divide_up(axis->extent - start, dilation);
            strip.results[i] = divide_up(axis->results.extent - start - axis->pad, dilation);
        }
        if (i == WIDTH)
            strip.tiles = MIN(most, axis->phase_tiles - index);
        const int64_t count = columns_of(axis, i == WIDTH ? strip.tiles : 1);
        strip.first[i] = MIN(count, MAX(0, before));
        strip.end[i] = MAX(strip.first[i], MIN(count, inside));
        strip.pixel += start * pixels;
        pixels *= axis->extent;
    }
    strip.pixel += tile * pixels;
    return strip;
}

static inline Place place_in_view(const Grid *grid, const void *view, bool is_bf16, const Strip *strip,
                                  int64_t channel) {
    Place place = {(void *)view, .is_bf16 = is_bf16};
    place.data = value_at(&place, strip->pixel * grid->channels + channel);
    for (int i = 0; i < AXES; i++)
        place.strides[i] = grid->axes[i].pitch * grid->channels;
    return place;
}
