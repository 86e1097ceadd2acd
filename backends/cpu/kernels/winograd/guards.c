#include "backends/cpu/kernels/winograd/guards.h"

#define MAX_UNEVENNESS 32.0

// For a result in bf16: the most that the transforms' growth and a tile's unevenness may make of an error together.
#define MAX_COARSE_ERROR 16384.0

// Chance makes about 2% of a gradient's weights this small beside their largest sum, and 0.1% as small as the second.
#define CANCELLED ((real)1 / 512)
#define SURELY_CANCELLED (CANCELLED / 16)
#define COARSELY_CANCELLED (CANCELLED / 32) // a weight in bf16 may lose that many more of its bits

enum { OUTLIER_BITS = 8 };

ALWAYS_INLINE vec largest_lane(vec peak) {
    EACH(i, __builtin_ctz(LANES)) peak = raise_peak(peak, vec_permute(peak, lane_numbers() ^ 1 << i));
    return peak;
}

// ---- Tiles ----

real most_unevenness(const Scheme *scheme) {
    return (real)(scheme->is_coarse ? MAX_COARSE_ERROR / error_growth(scheme->axes) : MAX_UNEVENNESS);
}

// Along one axis of a tile. Result i has the window of `length` values from i + offset on.
typedef struct {
    int first, end; // the values in the image
    int results, offset, length;
    int64_t stride;
} Extent;

ALWAYS_INLINE bool exceeds(const Place *tile, int64_t pixel, int64_t channels, vec least) {
    for (int64_t channel = 0; channel < channels; channel += LANES)
        if (any_lane(vec_abs(load_channels(value_at(tile, pixel + channel), (int)MIN(LANES, channels - channel),
                                           tile->is_bf16)) > least))
            return true;
    return false;
}

// Looks in the window of `result` for a pixel that exceeds `least`, from the far corner, which most later windows
// share.
ALWAYS_INLINE bool find_large_pixel(const Place *tile, const Extent *axes, int64_t channels, vec least,
                                    const int *result, int *at) {
    int first[AXES], end[AXES];
    EACH(i, AXES) {
        first[i] = MAX(axes[i].first, result[i] + axes[i].offset);
        end[i] = MIN(axes[i].end, result[i] + axes[i].offset + axes[i].length);
    }
    for (at[DEPTH] = end[DEPTH] - 1; at[DEPTH] >= first[DEPTH]; at[DEPTH]--)
        for (at[HEIGHT] = end[HEIGHT] - 1; at[HEIGHT] >= first[HEIGHT]; at[HEIGHT]--)
            for (at[WIDTH] = end[WIDTH] - 1; at[WIDTH] >= first[WIDTH]; at[WIDTH]--)
                if (exceeds(tile,
                            at[DEPTH] * axes[DEPTH].stride + at[HEIGHT] * axes[HEIGHT].stride +
                                at[WIDTH] * axes[WIDTH].stride,
                            channels, least))
                    return true;
    return false;
}

bool is_even(const Grid *grid, const Strip *strip, int64_t index, Place image, vec peak) {
    peak = largest_lane(peak);
    if (peak[0] == 0)
        return true;
    Extent axes[AXES];
    EACH(i, AXES) {
        const struct GridAxis *axis = &grid->axes[i];
        const int64_t skipped = i == WIDTH ? index * axis->step : 0;
        axes[i] = (Extent){(int)MAX(0, strip->first[i] - skipped),
                           (int)MIN(axis->span, strip->end[i] - skipped),
                           (int)MIN(axis->results.span, strip->results[i] - skipped),
                           axis->results.offset,
                           axis->results.length,
                           image.strides[i]};
        if (axes[i].results <= 0)
            return true;
    }
    image.data = value_at(&image, index * grid->axes[WIDTH].step * image.strides[WIDTH]);
    const vec least = peak / grid->unevenness;
    // One large pixel settles all windows that hold it, so four looks are enough for most 6x6 results.
    uint16_t settled[MAX_POINTS][MAX_POINTS] = {0}; // a bit for each result of a row
    const unsigned row = bit_range(0, axes[WIDTH].results);
    for (int d = 0; d < axes[DEPTH].results; d++)
        for (int h = 0; h < axes[HEIGHT].results; h++)
            while (settled[d][h] != row) {
                int at[AXES], end[AXES];
                if (!find_large_pixel(&image, axes, grid->channels, least, (int[]){d, h, __builtin_ctz(~settled[d][h])},
                                      at))
                    return false;
                EACH(i, AXES) end[i] = MIN(axes[i].results, at[i] - axes[i].offset + 1);
                const int first = MAX(0, at[WIDTH] - axes[WIDTH].offset - axes[WIDTH].length + 1);
                const unsigned columns = bit_range(first, end[WIDTH]);
                for (int plane = d; plane < end[DEPTH]; plane++)
                    for (int line = h; line < end[HEIGHT]; line++)
                        settled[plane][line] |= columns;
            }
    return true;
}

// ---- Weight gradients ----

void add_scales(Scales *scales, const vec *peaks, int64_t count) {
    enum { FRACTION_BITS = REAL_BITS == 64 ? 52 : 23 };
    Scales sum = *scales;
    for (int64_t i = 0; i < count; i++) {
        const vec exponent = __builtin_convertvector((vec_mask)peaks[i] >> FRACTION_BITS, vec); // with its bias
        sum.count += vec_select(exponent > 0, vec_splat(1), (vec){0});
        sum.total += exponent;
        sum.largest = vec_at_least(exponent, sum.largest);
    }
    *scales = sum;
}

bool has_outliers(const Scales *scales) {
    return any_lane((scales->largest - (real)OUTLIER_BITS) * scales->count > scales->total);
}

ALWAYS_INLINE int count_lanes(vec_mask mask) {
#if defined(__AVX512F__)
    return __builtin_popcount(_mm512_movepi32_mask((__m512i)mask)) / (REAL_BITS / 32);
#elif defined(__AVX2__)
    return __builtin_popcount((unsigned)INTRINSIC(_mm256_movemask)((vec)mask));
#else
    real_bits count = 0;
    EACH(lane, LANES) count -= mask[lane];
    return (int)count;
#endif
}

// Every value of a tile reaches one of three points along each axis: the first, the second or the last. So those show
// how large the sums are. Gives their number.
static int telling_points(const Transform *transform, int64_t point_stride, int64_t *offsets) {
    int count = 1;
    offsets[0] = 0;
    for (int axis = AXES - 1; axis >= 0; point_stride *= transform->points[axis--]) {
        if (transform->points[axis] == 1)
            continue;
        for (int i = 0; i < count; i++) {
            offsets[count + i] = offsets[i] + point_stride;
            offsets[2 * count + i] = offsets[i] + (transform->points[axis] - 1) * point_stride;
        }
        count *= 3;
    }
    return count;
}

// If a tap meets only zeros, all its weights cancel. A lower share would mark the many that a ReLU leaves at zero, so
// it is kept for outliers, which may meet those zeros. A folded tap stands for several, each with a share of the
// weights.
Marking marking_of(const Scheme *scheme, Mark *marks, const Channels *along, bool wary) {
    const real ratio = wary || along->pieces == 1 ? CANCELLED : SURELY_CANCELLED;
    return (Marking){marks, scheme->is_coarse ? COARSELY_CANCELLED : ratio,
                     (real)(wary ? 0.25 : 0.75) / (real)along->pieces, wary};
}

// The most weights of each channel that may cancel. One that is far larger than most others holds an outlier, and the
// share is then no guide: the outlier spoils a weight wherever it meets a zero, if only in one filter.
static void find_limits(Marking marking, const real *sizes, const real *counts, int64_t channels, real *limits) {
    int live = 0;
    for (int64_t i = 0; i < channels; i++)
        live += sizes[i] > 0;
    for (int64_t i = 0; i < channels; i++) {
        const real far_below = sizes[i] * ((real)1 / (1 << OUTLIER_BITS));
        int smaller = 0;
        for (int64_t other = 0; marking.wary && other < channels; other++)
            smaller += (sizes[other] > 0) & (sizes[other] < far_below);
        limits[i] = 2 * smaller > live ? 0 : marking.share * counts[i];
    }
}

// Only filters with a sum that is not zero take part, because the others are exact.
void mark_cancelled(const Transform *transform, Points sums, Filters filters, Marking rows, Marking channels) {
    enum { VECTORS = WIDE_BLOCK / LANES };
    const int taps = transform->values[DEPTH] * transform->values[HEIGHT] * transform->values[WIDTH];
    const int64_t vectors = divide_up(filters.channels, LANES);
    int64_t offsets[3 * 3 * 3];
    const int points = telling_points(transform, sums.point_stride, offsets);
    vec peaks[WIDE_BLOCK][VECTORS];
    real channel_sizes[WIDE_BLOCK] = {0}, channel_counts[WIDE_BLOCK] = {0}, channel_limits[WIDE_BLOCK] = {0};
    real row_sizes[WIDE_BLOCK], row_counts[WIDE_BLOCK], row_limits[WIDE_BLOCK];
    for (int64_t row = 0; row < filters.rows; row++) {
        vec row_peak = {0};
        int count = 0;
        for (int64_t v = 0; v < vectors; v++) {
            const real *from = sums.data + row * sums.row_stride + v * LANES;
            vec peak = {0};
            for (int point = 0; point < points; point++)
                peak = raise_peak(peak, vec_load(from + offsets[point]));
            peaks[row][v] = peak;
            row_peak = raise_peak(row_peak, peak);
            count += count_lanes(peak > 0);
            vec_store(channel_sizes + v * LANES, raise_peak(vec_load(channel_sizes + v * LANES), peak));
            vec_store(channel_counts + v * LANES,
                      vec_load(channel_counts + v * LANES) + vec_select(peak > 0, vec_splat(1), (vec){0}));
        }
        row_sizes[row] = largest_lane(row_peak)[0];
        row_counts[row] = (real)count;
    }
    find_limits(rows, row_sizes, row_counts, filters.rows, row_limits);
    find_limits(channels, channel_sizes, channel_counts, filters.channels, channel_limits);
    for (int64_t tap = 0; tap < taps; tap++) {
        vec_mask in_channels[VECTORS] = {0};
        for (int64_t row = 0; row < filters.rows; row++) {
            const real *from = filters.data + row * filters.row_stride + tap * filters.tap_stride;
            int in_row = 0;
            EACH(v, VECTORS) {
                if (v >= vectors)
                    break;
                const vec value = vec_load_some(from + v * LANES, (int)MIN(LANES, filters.channels - v * LANES));
                in_channels[v] -= vec_abs(value) < peaks[row][v] * channels.ratio;
                in_row += count_lanes(vec_abs(value) < peaks[row][v] * rows.ratio);
            }
            if ((real)in_row > row_limits[row])
                set_mark(rows.marks + row * taps + tap);
        }
        for (int64_t v = 0; v < vectors; v++) {
            const vec_mask marked = __builtin_convertvector(in_channels[v], vec) > vec_load(channel_limits + v * LANES);
            for (int lane = 0; any_lane(marked) && lane < LANES; lane++)
                if (marked[lane])
                    set_mark(channels.marks + (v * LANES + lane) * taps + tap);
        }
    }
}
