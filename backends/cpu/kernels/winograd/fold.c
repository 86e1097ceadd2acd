#include "backends/cpu/kernels/winograd/fold.h"

#include <stdlib.h>

// ---- Planning ----

// Turns `axis`, which has the job's sizes, into the folded one.
static FoldAxis fold_axis(Axis *axis, int64_t taps, int64_t stride, FoldSide side, int64_t most_taps) {
    FoldAxis fold = {.pieces = stride, .stride = stride, .shift = 1, .taps = taps};
    if (stride == 1) {
        fold.pieces = divide_up(taps, most_taps);
        fold.shift = divide_up(taps, fold.pieces);
    }
    fold.folded_taps = divide_up(taps, fold.pieces);
    if (side == FOLD_Y) {
        const int64_t first = fold.pieces > 1 ? MAX(0, axis->pad - fold.folded_taps + 1) : 0;
        fold.extent = axis->out;
        if (fold.pieces > 1) // beyond these bounds the folded filter meets only padding
            axis->out = MIN(axis->out + (fold.pieces - 1) * fold.shift, axis->in + axis->pad) - first;
        fold.shift = -fold.shift;
        fold.offset = -first;
        fold.folded_extent = axis->out;
        axis->pad -= first;
        return fold;
    }
    fold.extent = axis->in;
    const int64_t lead = (stride - axis->pad % stride) % stride;
    if (fold.pieces == stride && divide_up(taps + lead, stride) == fold.folded_taps &&
        (!lead || taps + lead >= 2 * stride)) {
        // Zero taps in front align the phases with the image, so that no padding is stored.
        // The guard needs one folded tap without such zeros.
        fold.lead = lead;
        axis->in = divide_up(axis->in, stride);
        axis->pad = (axis->pad + lead) / stride;
    } else {
        fold.offset = axis->pad;
        axis->in = axis->out + fold.folded_taps - 1;
        axis->pad = 0;
    }
    fold.folded_extent = axis->in;
    return fold;
}

bool plan_fold(const Job *job, FoldSide side, int64_t most_taps, Fold *fold, Scheme *scheme) {
    const View *x = conv_views(job).x, *y = conv_views(job).y, *image = side == FOLD_Y ? y : x;
    const Window *window = &job->window;
    if (x->rank > 2 + AXES || window->groups != 1 || (side != FOLD_X && !is_channels_last(x)))
        return false;
    *fold = (Fold){side,
                   job->modes.threads,
                   .batch = x->shape[0],
                   .channels = image->shape[1],
                   .pieces = 1,
                   .batch_stride = image->strides[0],
                   .channel_stride = image->strides[1],
                   .inputs = x->shape[1],
                   .outputs = y->shape[1]};
    *scheme = (Scheme){job->kind, job->modes.threads, job->constant_weights && job->kind != JOB_CONV_WEIGHT_GRAD,
                       .any_size = job->constant_weights == CONSTANT_FOR_ANY_SIZE, .batch = x->shape[0]};
    scheme->has_half_weights = side == FOLD_NOTHING && is_half(conv_views(job).w->dtype);
    scheme->image_size = dtype_size(y->dtype);
    scheme->is_coarse = conv_views(job).w->dtype == BK_BF16; // an image's type may be that of a fused cast
    int64_t pixels = fold->batch;
    for (int i = 0; i < AXES; i++) {
        const int given = i - AXES + x->rank - 2;
        Axis *axis = &scheme->axes[i];
        const int64_t taps = given < 0 ? 1 : window->size[given], stride = given < 0 ? 1 : window->stride[given];
        *axis = given < 0 ? (Axis){1, 1, 0, 1}
                          : (Axis){x->shape[2 + given], y->shape[2 + given], window->pad_before[given],
                                   taps > 1 ? window->dilation[given] : 1};
        if (axis->pad < 0 || (stride > 1 && side != FOLD_X) || taps < stride)
            return false;
        const FoldAxis folded = fold_axis(axis, taps, stride, side, most_taps);
        fold->pieces *= MIN(folded.pieces, MAX_PIECES + 1);
        if ((folded.pieces > 1 && (axis->dilation > 1 || side == FOLD_NOTHING)) || folded.folded_taps >= SHORT_LINE ||
            fold->pieces > MAX_PIECES)
            return false;
        axis->taps = (int)folded.folded_taps;
        const int64_t last_piece = (folded.pieces - 1) * llabs(folded.shift) - folded.lead; // the tap that it starts at
        axis->lead = folded.lead > 0;
        axis->trail = axis->taps - (int)divide_up(taps - last_piece, stride);
        fold->axes[i] = folded;
        fold->axes[i].memory_stride = given < 0 ? 0 : image->strides[2 + given];
        pixels *= folded.folded_extent;
    }
    scheme->inputs.pieces = side == FOLD_X ? fold->pieces : 1;
    scheme->outputs.pieces = side == FOLD_Y ? fold->pieces : 1;
    scheme->inputs.count = fold->inputs * scheme->inputs.pieces;
    scheme->outputs.count = fold->outputs * scheme->outputs.pieces;
    if (side != FOLD_NOTHING) {
        fold->image_count = pixels * fold->pieces * fold->channels;
        fold->filter_count = scheme->inputs.count * scheme_taps(scheme) * scheme->outputs.count;
    }
    if (job->kind == JOB_CONV_DATA_GRAD) {
        const Channels inputs = scheme->inputs;
        scheme->inputs = scheme->outputs;
        scheme->outputs = inputs;
    }
    return side == FOLD_NOTHING || fold->pieces > 1 || !is_channels_last(image);
}

// ---- Images ----

typedef struct {
    const Fold *fold;
    real *folded;
    const Source *source;
    const Sink *sink;
} ImageRun;

// The i below `count` for which start + i * stride lies from 0 up to `extent`.
static Range inside(int64_t start, int64_t stride, int64_t count, int64_t extent) {
    const int64_t first = MIN(count, start < 0 ? divide_up(-start, stride) : 0);
    return (Range){first, MAX(first, MIN(count, divide_up(extent - start, stride)))};
}

static void copy_pixels(real *to, int64_t to_stride, const real *from, int64_t from_stride, int64_t count,
                        int64_t channels, int64_t channel_stride) {
    if (channel_stride != 1 || channels == 1) {
        for (int64_t channel = 0; channel < channels; channel++)
            for (int64_t i = 0; i < count; i++)
                to[i * to_stride + channel] = from[i * from_stride + channel * channel_stride];
        return;
    }
    for (; count > 0; count--, to += to_stride, from += from_stride)
        for (int64_t channel = 0; channel < channels; channel += LANES) {
            const int lanes = (int)MIN(LANES, channels - channel);
            vec_store_some(to + channel, vec_load_some(from + channel, lanes), lanes);
        }
}

// Fills the pieces along the width from one row of the image, or with zeros if there is none.
static void fold_row(const Fold *fold, real *to, const real *row, int64_t pixel_stride, int64_t channel_stride) {
    const FoldAxis *width = &fold->axes[WIDTH];
    const int64_t channels = fold->channels, pixel = fold->pieces * channels, count = width->folded_extent;
    for (int64_t piece = 0; piece < width->pieces; piece++, to += channels) {
        const int64_t start = piece * width->shift - width->offset;
        const Range kept = row ? inside(start, width->stride, count, width->extent) : (Range){0};
        clear_pixels(to, pixel, kept.first, channels);
        if (row)
            copy_pixels(to + kept.first * pixel, pixel, row + (start + kept.first * width->stride) * pixel_stride,
                        width->stride * pixel_stride, kept.end - kept.first, channels, channel_stride);
        clear_pixels(to + kept.end * pixel, pixel, count - kept.end, channels);
    }
}

static void fold_task(void *context, int64_t index, int worker) {
    const ImageRun *run = context;
    const Fold *fold = run->fold;
    const FoldAxis *depth = &fold->axes[DEPTH], *height = &fold->axes[HEIGHT], *width = &fold->axes[WIDTH];
    const Range rows = part_range(fold->batch * depth->folded_extent * height->folded_extent, fold_slots(fold), index);
    for (int64_t row = rows.first; row < rows.end; row++) {
        const int64_t plane = row / height->folded_extent, image = plane / depth->folded_extent;
        real *to = run->folded + row * width->folded_extent * fold->pieces * fold->channels;
        for (int64_t piece = 0; piece < depth->pieces * height->pieces; piece++, to += width->pieces * fold->channels) {
            const int64_t d =
                plane % depth->folded_extent * depth->stride + piece / height->pieces * depth->shift - depth->offset;
            const int64_t h =
                row % height->folded_extent * height->stride + piece % height->pieces * height->shift - height->offset;
            if (d < 0 || d >= depth->extent || h < 0 || h >= height->extent) {
                fold_row(fold, to, NULL, 0, 0);
            } else if (run->source->prologue) {
                const Tile tile = {run->source->staging + worker * fold_staging_count(fold), fold->channels,
                                   ((image * depth->extent + d) * height->extent + h) * width->extent, width->extent,
                                   .channels = fold->channels};
                fusion_tile(run->source->prologue, &tile);
                fold_row(fold, to, tile.data, tile.stride, 1);
            } else {
                fold_row(fold, to,
                         run->source->view + image * fold->batch_stride + d * depth->memory_stride +
                             h * height->memory_stride,
                         width->memory_stride, fold->channel_stride);
            }
        }
    }
}

void fold_image(const Fold *fold, const Source *image, real *folded) {
    parallel_for(fold->threads, fold_slots(fold), fold_task, &(ImageRun){fold, folded, .source = image});
}

// The position in the folded image at which a piece holds `position`. False if it holds another phase.
static bool find_piece(const FoldAxis *axis, int64_t piece, int64_t position, int64_t *found) {
    const int64_t distance = position + axis->offset - piece * axis->shift;
    *found = distance / axis->stride;
    return distance % axis->stride == 0;
}

// One piece's share of a row: `from` holds that of position 0, though only those that are `kept` exist.
typedef struct {
    const real *from;
    Range kept;
} Term;

static void add_terms(const Term *terms, const Term *end, int64_t from_stride, int64_t count, int64_t channels,
                      real *to, int64_t to_stride) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t channel = 0; channel < channels; channel += LANES) {
            const int lanes = (int)MIN(LANES, channels - channel);
            vec sum = {0};
            for (const Term *term = terms; term < end; term++)
                if (i >= term->kept.first && i < term->kept.end)
                    sum += vec_load_some(term->from + i * from_stride + channel, lanes);
            vec_store_some(to + i * to_stride + channel, sum, lanes);
        }
}

// The same for few channels, in short vectors that seldom cross a cache line. Reads a little past the last.
static void add_narrow_terms(const Term *terms, const Term *end, int64_t from_stride, int64_t count, int64_t channels,
                             real *to, int64_t to_stride) {
    typedef real narrow __attribute__((vector_size(FEW_CHANNELS * sizeof(real)), aligned(sizeof(real))));
    enum { CHUNK = 128 };
    for (int64_t first = 0; first < count; first += CHUNK) {
        const int64_t last = MIN(count, first + CHUNK);
        narrow sums[CHUNK];
        memset(sums, 0, (size_t)(last - first) * sizeof *sums);
        for (const Term *term = terms; term < end; term++) {
            const real *from = term->from;
            for (int64_t i = MAX(first, term->kept.first), stop = MIN(last, term->kept.end); i < stop; i++)
                sums[i - first] += *(const narrow *)(from + i * from_stride);
        }
        for (int64_t channel = 0; channel < channels; channel++)
            for (int64_t i = first; i < last; i++)
                to[i * to_stride + channel] = sums[i - first][channel];
    }
}

// Makes one phase of one row of the image, whose position is `at`.
static void unfold_phase(const Fold *fold, const real *folded, const int64_t *at, real *to) {
    const FoldAxis *axes = fold->axes, *width = &axes[WIDTH];
    const int64_t channels = fold->channels, pixel = fold->pieces * channels;
    const int64_t count = divide_up(width->extent - at[WIDTH], width->stride);
    Term terms[MAX_PIECES], *end = terms;
    for (int64_t line = 0, d, h, w; line < axes[DEPTH].pieces * axes[HEIGHT].pieces; line++) {
        if (!find_piece(&axes[DEPTH], line / axes[HEIGHT].pieces, at[DEPTH], &d) || d < 0 ||
            d >= axes[DEPTH].folded_extent || !find_piece(&axes[HEIGHT], line % axes[HEIGHT].pieces, at[HEIGHT], &h) ||
            h < 0 || h >= axes[HEIGHT].folded_extent)
            continue;
        for (int64_t piece = 0; piece < width->pieces; piece++)
            if (find_piece(width, piece, at[WIDTH], &w)) {
                end->from = folded + ((d * axes[HEIGHT].folded_extent + h) * width->folded_extent + w) * pixel +
                            (line * width->pieces + piece) * channels;
                end++->kept = inside(w, 1, count, width->folded_extent);
            }
    }
    if (channels <= FEW_CHANNELS)
        add_narrow_terms(terms, end, pixel, count, channels, to, width->stride * channels);
    else
        add_terms(terms, end, pixel, count, channels, to, width->stride * channels);
}

static void unfold_task(void *context, int64_t index, int worker) {
    (void)worker;
    const ImageRun *run = context;
    const Fold *fold = run->fold;
    const FoldAxis *depth = &fold->axes[DEPTH], *height = &fold->axes[HEIGHT], *width = &fold->axes[WIDTH];
    const Range rows = part_range(fold->batch * depth->extent * height->extent, fold_slots(fold), index);
    for (int64_t row = rows.first; row < rows.end; row++) {
        const int64_t plane = row / height->extent;
        const real *folded = run->folded + plane / depth->extent * (fold->image_count / fold->batch);
        real *to = run->sink->view + row * width->extent * fold->channels;
        for (int64_t phase = 0; phase < MIN(width->stride, width->extent); phase++)
            unfold_phase(fold, folded, (int64_t[]){plane % depth->extent, row % height->extent, phase},
                         to + phase * fold->channels);
        fusion_tile(run->sink->epilogue, &(Tile){to, fold->channels, row * width->extent, width->extent,
                                                 .channels = fold->channels, .slot = index});
    }
}

void unfold_image(const Fold *fold, const real *folded, const Sink *image) {
    parallel_for(fold->threads, fold_slots(fold), unfold_task, &(ImageRun){fold, (real *)folded, .sink = image});
}

// ---- Filters ----

typedef struct {
    const Fold *fold;
    Weights filters;
    real *folded;
    bool unfolding;
} FilterRun;

// The tap of the filter that a tap and piece of the folded filter stand for, or -1.
static int64_t unfolded_tap(const Fold *fold, int64_t tap, int64_t piece) {
    int64_t index = 0, taps = 1;
    for (int i = AXES - 1; i >= 0; i--) {
        const FoldAxis *axis = &fold->axes[i];
        const int64_t at =
            tap % axis->folded_taps * axis->stride + piece % axis->pieces * llabs(axis->shift) - axis->lead;
        if (at < 0 || at >= axis->taps)
            return -1;
        index += at * taps;
        taps *= axis->taps;
        tap /= axis->folded_taps;
        piece /= axis->pieces;
    }
    return index;
}

static void move_filters_task(void *context, int64_t index, int worker) {
    (void)worker;
    const FilterRun *run = context;
    const Fold *fold = run->fold;
    const FoldAxis *axes = fold->axes;
    const Range outputs = part_range(fold->outputs, fold->threads, index);
    const int64_t inputs = fold->inputs, count = outputs.end - outputs.first;
    const int64_t taps = axes[DEPTH].folded_taps * axes[HEIGHT].folded_taps * axes[WIDTH].folded_taps;
    const int64_t stride = axes[DEPTH].taps * axes[HEIGHT].taps * axes[WIDTH].taps * inputs;
    const int64_t folded_stride = taps * inputs * (fold->side == FOLD_X ? fold->pieces : 1);
    for (int64_t tap = 0; tap < taps; tap++)
        for (int64_t piece = 0; piece < fold->pieces; piece++) {
            const int64_t at = unfolded_tap(fold, tap, piece);
            const int64_t place =
                fold->side == FOLD_X ? tap * fold->pieces + piece : piece * fold->outputs * taps + tap;
            real *folded = run->folded + outputs.first * folded_stride + place * inputs;
            const Weights filters = weights_from(run->filters, outputs.first * stride + MAX(at, 0) * inputs);
            if (run->unfolding && at >= 0)
                store_weights(filters, folded, (WeightRows){count, inputs, folded_stride, stride});
            else if (at >= 0)
                load_weights(folded, filters, (WeightRows){count, inputs, folded_stride, stride});
            else if (!run->unfolding)
                clear_pixels(folded, folded_stride, count, inputs);
        }
}

void fold_filters(const Fold *fold, Weights filters, real *folded) {
    parallel_for(fold->threads, fold->threads, move_filters_task, &(FilterRun){fold, filters, folded, false});
}

void unfold_filters(const Fold *fold, const real *folded, Weights filters) {
    parallel_for(fold->threads, fold->threads, move_filters_task, &(FilterRun){fold, filters, (real *)folded, true});
}
