// Converts a row of pixels on its way into a box, and a row of sums on its way out.
#include "backends/cpu/kernels/boxed/box.h"
#include "backends/cpu/kernels/narrow/elements.h"

typedef struct {
    Words previous, pairs[2];
} History;

// Each word is made from pixels and pairs of them, not from the word before, so that none waits for another.
ALWAYS_INLINE vec next_word(WordKind kind, History *history, Words pixel) {
    const Words pair = history->previous | pixel << (kind == WORD_BF16 ? 16 : 8), older = history->pairs[0];
    *history = (History){pixel, {history->pairs[1], pair}};
    return (vec)(kind == WORD_BF16 ? pair : older | pair << 16);
}

ALWAYS_INLINE void stage(WordKind kind, BoxRow row, vec *to, const char *from) {
    const Words padding = (Words){0} + (uint32_t)row.zero_point;
    History history = {0};
    for (int64_t i = 0; i < row.before; i++)
        *to++ = next_word(kind, &history, padding);
    for (int64_t i = 0; i < row.inside; i++, from += row.pixel_bytes)
        *to++ = next_word(kind, &history, kind == WORD_BF16 ? load_halves(from) : load_bytes(from));
    for (int64_t i = 0; i < row.after; i++)
        *to++ = next_word(kind, &history, padding);
}

void stage_box_row(const BoxRow *row, vec *to, const char *from) {
    if (row->kind == WORD_BF16)
        stage(WORD_BF16, *row, to, from);
    else
        stage(WORD_BYTES, *row, to, from);
}

ALWAYS_INLINE void finish_as(DType dtype, BoxFinish finish, char *to, const vec *sums, int64_t count) {
    for (int64_t i = 0; i < count; i++, to += finish.pixel_bytes) {
        const vec sum = dtype == BK_U8 ? __builtin_convertvector((vec_mask)sums[i], vec) : sums[i];
        const vec value = vec_at_most(vec_at_least(sum * finish.scale + finish.bias, finish.low), finish.high);
        if (dtype == BK_U8)
            store_bytes((uint8_t *)to, value, LANES);
        else if (dtype == BK_BF16 && finish.on_twins)
            store_bf16_twin((uint16_t *)to, value, LANES);
        else if (dtype == BK_BF16)
            store_bf16((uint16_t *)to, value, LANES);
        else
            vec_store((real *)to, value);
    }
}

void finish_box_row(const BoxFinish *finish, char *to, const vec *sums, int64_t count) {
    if (finish->dtype == BK_U8)
        finish_as(BK_U8, *finish, to, sums, count);
    else if (finish->dtype == BK_BF16)
        finish_as(BK_BF16, *finish, to, sums, count);
    else
        finish_as(BK_F32, *finish, to, sums, count);
}
