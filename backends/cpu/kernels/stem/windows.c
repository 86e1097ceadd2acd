// Sums the windows of a vector of pooled pixels, keeps the largest, and turns the result channels-last.
#include "backends/cpu/kernels/conversions.h"
#include "backends/cpu/kernels/narrow/dots.h"
#include "backends/cpu/kernels/shuffles.h"
#include "backends/cpu/kernels/stem/stem.h"

enum { CORNERS = 4 }; // of a 2x2 window, row by row

typedef vec Sums[TILE_CHANNELS][CORNERS];

// For each channel. The winners are integers.
typedef struct {
    vec values[MOST_OUTPUTS], winners[MOST_OUTPUTS];
} Maxima;

// Constant once inlined.
typedef struct {
    Arithmetic arithmetic;
    bool finds_winners;
} Form;

ALWAYS_INLINE vec multiply_add(Arithmetic arithmetic, vec sum, vec a, vec b) {
    return arithmetic == IN_F32 ? sum + a * b : arithmetic == IN_PAIRS ? dot_bf16(sum, a, b) : dot_bf16_twin(sum, a, b);
}

ALWAYS_INLINE void sum_windows(Arithmetic arithmetic, const Stem *stem, const real *left, const real *right,
                               const real *weights, Sums sums) {
    const Step *step = stem->steps, *end = step + stem->step_count;
    do {
        vec words[CORNERS];
        EACH(j, CORNERS)
        words[j] = pinned(vec_load((j % 2 ? right : left) + step->offsets[j / 2]), VEC_REGISTERS - 2 - j);
        EACH(i, TILE_CHANNELS) {
            const vec weight = splat_word(weights++);
            EACH(j, CORNERS)
            sums[i][j] = pinned(multiply_add(arithmetic, sums[i][j], words[j], weight), i * CORNERS + j);
        }
    } while (++step != end);
}

ALWAYS_INLINE vec clamped(const Simple *simple, vec value) {
    return vec_at_most(vec_at_least(value, vec_splat(simple->low)), vec_splat(simple->high));
}

ALWAYS_INLINE void leak(const Simple *simple, int64_t channel, Sums sums) {
    if (!simple->slope)
        return;
    EACH(i, TILE_CHANNELS) {
        const real slope = simple->slope[channel + i];
        EACH(j, CORNERS) sums[i][j] = vec_select(sums[i][j] < 0, sums[i][j] * slope, sums[i][j]);
    }
}

// The winner is that of the values as they would be stored.
ALWAYS_INLINE void round_sums(DType dtype, Sums sums) {
    if (dtype == BK_BF16)
        EACH(i, TILE_CHANNELS) EACH(j, CORNERS) sums[i][j] = (vec)(rounded_to_bf16(sums[i][j]) & 0xffff0000);
    else if (dtype == BK_F16)
        EACH(i, TILE_CHANNELS) EACH(j, CORNERS) sums[i][j] = widen(narrow(sums[i][j], BK_F16), BK_F16);
}

// The first of equals wins, or the last NaN.
ALWAYS_INLINE void keep_larger(vec *best, vec *winner, vec value, int number) {
#ifdef __AVX512F__
    const __mmask16 wins =
        _mm512_cmp_ps_mask(value, *best, _CMP_GT_OQ) | _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
    *best = _mm512_mask_mov_ps(*best, wins, value);
    *winner = _mm512_mask_mov_ps(*winner, wins, (vec)((vec_mask){0} + number));
#else
    const vec_mask wins = (value > *best) | (value != value);
    *best = vec_select(wins, value, *best);
    *winner = vec_select(wins, (vec)((vec_mask){0} + number), *winner);
#endif
}

// Keeps a NaN in either.
ALWAYS_INLINE vec larger(vec a, vec b) { return vec_select(b != b, b, vec_at_least(a, b)); }

ALWAYS_INLINE vec largest(const vec *corners) {
#ifdef __AVX512F__
    const __mmask16 has_nan = _mm512_cmp_ps_mask(corners[0], corners[1], _CMP_UNORD_Q) |
                              _mm512_cmp_ps_mask(corners[2], corners[3], _CMP_UNORD_Q);
    const vec value = vec_at_least(vec_at_least(corners[0], corners[1]), vec_at_least(corners[2], corners[3]));
    return _mm512_mask_mov_ps(value, has_nan, vec_splat(__builtin_nanf("")));
#else
    return larger(larger(corners[0], corners[1]), larger(corners[2], corners[3]));
#endif
}

// A clamp keeps the order of values, so it can wait for their maximum. A slope may be negative.
ALWAYS_INLINE void keep_values(const Simple *simple, int64_t channel, Sums sums, int depth, Maxima *maxima) {
    leak(simple, channel, sums);
    EACH(i, TILE_CHANNELS) {
        const vec value = simple->clips ? clamped(simple, largest(sums[i])) : largest(sums[i]);
        maxima->values[channel + i] = depth ? larger(maxima->values[channel + i], value) : value;
    }
}

ALWAYS_INLINE void keep_winners(const Simple *simple, int64_t channel, Sums sums, int depth, DType dtype,
                                Maxima *maxima) {
    leak(simple, channel, sums);
    if (simple->clips)
        EACH(i, TILE_CHANNELS) EACH(j, CORNERS) sums[i][j] = clamped(simple, sums[i][j]);
    round_sums(dtype, sums);
    EACH(i, TILE_CHANNELS) {
        vec value = sums[i][0], winner = {0};
        if (depth) {
            value = maxima->values[channel + i], winner = maxima->winners[channel + i];
            keep_larger(&value, &winner, sums[i][0], CORNERS);
        }
        EACH(j, CORNERS - 1) keep_larger(&value, &winner, sums[i][j + 1], depth * CORNERS + j + 1);
        maxima->values[channel + i] = value, maxima->winners[channel + i] = winner;
    }
}

// `plane` is the words of one.
ALWAYS_INLINE void pool_tile(Form form, const Stem *stem, const real *planes, int64_t plane, const Windows *windows,
                             int64_t channel, Maxima *maxima) {
    const Simple *simple = windows->simple;
    for (int depth = 0; depth < stem->window_depth; depth++, planes += slab_planes(stem) * plane) {
        Sums sums;
        EACH(i, TILE_CHANNELS) EACH(j, CORNERS) sums[i][j] = vec_splat(simple->bias ? simple->bias[channel + i] : 0);
        sum_windows(form.arithmetic, stem, planes, planes + plane, windows->weights + channel * stem->step_count, sums);
        if (form.finds_winners)
            keep_winners(simple, channel, sums, depth, form.arithmetic == IN_F32 ? stem->dtype : BK_BF16, maxima);
        else
            keep_values(simple, channel, sums, depth, maxima);
    }
}

// One word of each pixel, from the next few channels.
ALWAYS_INLINE vec join_channels(const vec *channels, DType dtype) {
    const int size = dtype_size(dtype);
    vec_bits word = {0};
    EACH(i, (int)sizeof(real) / size)
    word |= (vec_bits)(size == 2 ? narrow(channels[i], dtype) : channels[i]) << 8 * size * i;
    return (vec)word;
}

ALWAYS_INLINE void store_pixels(char *to, const vec *channels, int64_t outputs, int count, DType dtype) {
    const int64_t group = (int64_t)sizeof(real) / dtype_size(dtype), pixel_bytes = outputs * dtype_size(dtype);
    for (int64_t at = 0; at < pixel_bytes; at += VEC_BYTES, channels += LANES * group) {
        const int bytes = (int)MIN(VEC_BYTES, pixel_bytes - at);
        vec square[LANES];
        EACH(i, LANES)
        square[i] = i * (int)sizeof(real) < bytes ? join_channels(channels + i * group, dtype) : (vec){0};
        transpose_square(square);
        char *pixel = to + at;
        EACH(i, LANES) {
            if (i == count)
                break;
            if (VEC_BYTES < 64 && bytes % sizeof(real) == 0)
                vec_store_first((real *)pixel, square[i], bytes / (int)sizeof(real));
            else
                store_packed(pixel, square[i], bytes, 1);
            pixel += pixel_bytes;
        }
    }
}

static void store_values(const Stem *stem, char *to, const vec *values, int count) {
    if (stem->dtype == BK_F32)
        store_pixels(to, values, stem->outputs, count, BK_F32);
    else if (stem->dtype == BK_BF16)
        store_pixels(to, values, stem->outputs, count, BK_BF16);
    else
        store_pixels(to, values, stem->outputs, count, BK_F16);
}

static void store_winners(const Stem *stem, char *to, const vec *winners, int count) {
    store_pixels(to, winners, stem->outputs, count, BK_U8);
}

ALWAYS_INLINE void pool_pixels(Form form, const Stem *stem, const real *planes, int64_t count, const Windows *windows) {
    const int64_t plane = 2 * half_plane_words(stem);
    Maxima maxima;
    for (int64_t channel = stem->outputs; channel % (int64_t)sizeof(real); channel++) // they fill up a word
        maxima.values[channel] = maxima.winners[channel] = (vec){0};
    for (int64_t pixel = 0; pixel < count; pixel += LANES) {
        const int some = (int)MIN(LANES, count - pixel);
        for (int64_t channel = 0; channel < stem->outputs; channel += TILE_CHANNELS)
            pool_tile(form, stem, planes + pixel, plane, windows, channel, &maxima);
        store_values(stem, windows->values + pixel * stem->outputs * dtype_size(stem->dtype), maxima.values, some);
        if (form.finds_winners)
            store_winners(stem, windows->winners + pixel * stem->outputs, maxima.winners, some);
    }
}

ALWAYS_INLINE void pool_with(Arithmetic arithmetic, const Stem *stem, const real *planes, int64_t count,
                             const Windows *windows) {
    if (windows->winners)
        pool_pixels((Form){arithmetic, true}, stem, planes, count, windows);
    else
        pool_pixels((Form){arithmetic, false}, stem, planes, count, windows);
}

void pool_windows(const Stem *stem, const real *planes, int64_t count, Windows windows) {
    if (stem->arithmetic == IN_F32)
        pool_with(IN_F32, stem, planes, count, &windows);
    else if (VEC_BYTES == 64 && stem->arithmetic == IN_PAIRS)
        pool_with(IN_PAIRS, stem, planes, count, &windows);
    else
        pool_with(IN_TWIN_PAIRS, stem, planes, count, &windows);
}
