#include "backends/common/taps.h"

#include <math.h>
#include <stdlib.h>

// Every row is visited twice: to count its taps, and then, with `taps.sources` allocated, to write them.
typedef struct {
    Taps taps;
    int64_t in, out; // the lengths that the untransposed matrix takes and gives
    bool transposed;
} Builder;

static void add_tap(Builder *builder, int64_t output, int64_t input, double weight) {
    if (weight == 0) // it would turn an infinity into NaN
        return;
    input = MAX(0, MIN(input, builder->in - 1));
    Taps *taps = &builder->taps;
    const int64_t position = taps->starts[1 + (builder->transposed ? input : output)]++;
    if (taps->sources) {
        taps->sources[position] = builder->transposed ? output : input;
        taps->weights[position] = weight;
    }
}

// PyTorch picks the neighbour in single precision, which decides the exact multiples of a scale such as 1/3.
static int64_t nearest_source(double position, double scale) {
    const double narrow = position * (float)scale;
    return (int64_t)(position < 0x1p22 && narrow < 0x1p22 ? (float)narrow : position * scale);
}

static double cubic_weight(double distance, double a) {
    if (distance <= 1)
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
    return a * (((distance - 5) * distance + 8) * distance - 4);
}

static double filter_weight(const Resample *resample, double distance) {
    if (resample->mode == RESAMPLE_LINEAR)
        return fmax(1 - distance, 0);
    return distance < 2 ? cubic_weight(distance, resample->cubic_a) : 0;
}

static void add_filter(Builder *builder, const Resample *resample, int64_t i, double position) {
    const double width = fmax(resample->widening, 1), reach = resample->mode == RESAMPLE_LINEAR ? width : 2 * width;
    int64_t first = (int64_t)ceil(position - reach), last = (int64_t)floor(position + reach);
    if (resample->drops_outside) {
        first = MAX(first, 0);
        last = MIN(last, builder->in - 1);
    }
    double total = 0;
    for (int64_t j = first; j <= last; j++)
        total += filter_weight(resample, fabs((double)j - position) / width);
    for (int64_t j = first; j <= last && total != 0; j++)
        add_tap(builder, i, j, filter_weight(resample, fabs((double)j - position) / width) / total);
}

static void add_interpolation(Builder *builder, const Resample *resample, int64_t i) {
    const double exact = (double)i * resample->scale + resample->shift;
    if (resample->widening > 1 || resample->drops_outside) {
        add_filter(builder, resample, i, exact);
        return;
    }
    const double position = resample->mode == RESAMPLE_LINEAR ? fmax(exact, 0) : exact;
    const int64_t left = (int64_t)floor(position);
    const double fraction = position - floor(position);
    if (resample->mode == RESAMPLE_LINEAR) {
        add_tap(builder, i, left, 1 - fraction);
        add_tap(builder, i, left + 1, fraction);
        return;
    }
    for (int k = -1; k <= 2; k++)
        add_tap(builder, i, left + k, cubic_weight(fabs(k - fraction), resample->cubic_a));
}

static void add_adaptive(Builder *builder, int64_t i) {
    const int64_t begin = i * builder->in / builder->out, end = divide_up((i + 1) * builder->in, builder->out);
    for (int64_t j = begin; j < end; j++)
        add_tap(builder, i, j, 1 / (double)(end - begin));
}

static void add_window(Builder *builder, const Resample *resample, int64_t i) {
    const int64_t step = MAX(resample->dilation, 1), begin = i * resample->stride - resample->pad_before;
    const int64_t end = begin + resample->size * step;
    int64_t inside = 0, padded = 0;
    for (int64_t j = begin; j < end; j += step) {
        inside += j >= 0 && j < builder->in;
        padded += j < builder->in + resample->pad_after;
    }
    const int64_t divisor = resample->mode == RESAMPLE_SUM ? 1 : resample->mode == RESAMPLE_AVERAGE ? inside : padded;
    for (int64_t j = begin; j < end; j += step)
        if (j >= 0 && j < builder->in)
            add_tap(builder, i, j, 1 / (double)divisor);
}

static int64_t wrapped(int64_t position, int64_t period) { return (position % period + period) % period; }

static int64_t reflected(int64_t position, int64_t length) {
    const int64_t period = MAX(2 * (length - 1), 1), phase = wrapped(position, period);
    return phase < length ? phase : period - phase;
}

static void add_row(Builder *builder, const Resample *resample, int64_t i) {
    switch (resample->mode) {
    case RESAMPLE_NEAREST:
        add_tap(builder, i, nearest_source((double)i, resample->scale), 1);
        break;
    case RESAMPLE_NEAREST_EXACT:
        add_tap(builder, i, nearest_source((double)i + 0.5, resample->scale), 1);
        break;
    case RESAMPLE_LINEAR:
    case RESAMPLE_CUBIC:
        add_interpolation(builder, resample, i);
        break;
    case RESAMPLE_ADAPTIVE:
        add_adaptive(builder, i);
        break;
    case RESAMPLE_REFLECT:
        add_tap(builder, i, reflected(i - resample->pad_before, builder->in), 1);
        break;
    case RESAMPLE_REPLICATE:
        add_tap(builder, i, i - resample->pad_before, 1);
        break;
    case RESAMPLE_CIRCULAR:
        add_tap(builder, i, wrapped(i - resample->pad_before, builder->in), 1);
        break;
    default:
        add_window(builder, resample, i);
    }
}

static void add_rows(Builder *builder, const Resample *resample) {
    for (int64_t i = 0; i < builder->out; i++)
        add_row(builder, resample, i);
}

bk_error *taps_new(const Resample *resample, int64_t x_length, int64_t y_length, Taps *taps) {
    const bool transposed = resample->transposed;
    Builder builder = {.taps.starts = calloc((size_t)y_length + 1, sizeof(int64_t)),
                       .in = transposed ? y_length : x_length,
                       .out = transposed ? x_length : y_length,
                       .transposed = transposed};
    if (!builder.taps.starts)
        return out_of_memory();
    add_rows(&builder, resample);

    // Each count becomes its row's start, which writing the row moves on to its end.
    int64_t total = 0;
    for (int64_t row = 1; row <= y_length; row++) {
        const int64_t count = builder.taps.starts[row];
        builder.taps.starts[row] = total;
        total += count;
    }
    builder.taps.sources = calloc((size_t)total + 1, sizeof(int64_t));
    builder.taps.weights = calloc((size_t)total + 1, sizeof(double));
    if (!builder.taps.sources || !builder.taps.weights) {
        taps_free(&builder.taps);
        return out_of_memory();
    }
    add_rows(&builder, resample);
    *taps = builder.taps;
    return NULL;
}

void taps_free(Taps *taps) {
    free(taps->starts);
    free(taps->sources);
    free(taps->weights);
    *taps = (Taps){0};
}
