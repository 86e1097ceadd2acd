#include "backends/cpu/kernels/words.h"

#if REAL_BITS == 32
#include "backends/cpu/kernels/map/elements.h"
#include "backends/cpu/kernels/narrow/elements.h"

typedef uint32_t Word __attribute__((may_alias));
typedef enum { HALVES, BYTES, UNSIGNED_TO_SHORTS, SIGNED_TO_SHORTS } Packing;

static Packing packing_of(int group, Elements from) {
    return from.size == 2 ? HALVES : group == 4 ? BYTES : from.is_signed ? SIGNED_TO_SHORTS : UNSIGNED_TO_SHORTS;
}

ALWAYS_INLINE uint32_t element_at(Packing packing, const void *from, int64_t index) {
    if (packing == HALVES)
        return ((const uint16_t *)from)[index];
    return packing == SIGNED_TO_SHORTS ? (uint16_t)((const int8_t *)from)[index] : ((const uint8_t *)from)[index];
}

// A missing part reads the first again and is masked out, so that the loop has no branch.
ALWAYS_INLINE void interleave(Packing packing, Word *to, int64_t count, const void *from, int64_t stride,
                              int64_t part_stride, int parts) {
    const int group = packing == BYTES ? 4 : 2, bits = 32 / group;
    const uint32_t kept = parts == group ? UINT32_MAX : (1U << parts * bits) - 1;
    const int64_t second = parts > 1 ? part_stride : 0, third = parts > 2 ? 2 * part_stride : 0;
    const int64_t fourth = parts > 3 ? 3 * part_stride : 0;
    SIMD for (int64_t i = 0; i < count; i++) {
        uint32_t word = element_at(packing, from, i * stride) | element_at(packing, from, i * stride + second) << bits;
        if (group == 4)
            word |= element_at(packing, from, i * stride + third) << 16 | element_at(packing, from, i * stride + fourth)
                                                                              << 24;
        to[i] = word & kept;
    }
}

void interleave_words(real *to, int64_t count, int group, Elements from, int64_t stride, int64_t part_stride,
                      int parts) {
    const Packing packing = packing_of(group, from);
    if (stride == 1 && packing == HALVES)
        interleave(HALVES, (Word *)to, count, from.at, 1, part_stride, parts);
    else if (stride == 1 && packing == BYTES)
        interleave(BYTES, (Word *)to, count, from.at, 1, part_stride, parts);
    else if (packing == HALVES)
        interleave(HALVES, (Word *)to, count, from.at, stride, part_stride, parts);
    else if (packing == BYTES)
        interleave(BYTES, (Word *)to, count, from.at, stride, part_stride, parts);
    else
        interleave(packing, (Word *)to, count, from.at, stride, part_stride, parts);
}

static uint32_t word_at_border(Packing packing, const void *line, const Taps *taps, int64_t index) {
    uint32_t word = 0;
    for (int part = 0; part < taps->parts; part++) {
        const int64_t at = index * taps->step + taps->shifts[part];
        const bool is_inside = at >= 0 && at < taps->length;
        word |= (is_inside ? element_at(packing, line, at * taps->stride + taps->offsets[part]) : taps->padding)
                << part * 32 / taps->group;
    }
    return word;
}

ALWAYS_INLINE void tap_inside(Packing packing, Word *to, int64_t count, const void *line, const Taps *taps,
                              int64_t first, int64_t stride) {
    const int group = packing == BYTES ? 4 : 2, bits = 32 / group;
    const uint32_t kept = taps->parts == group ? UINT32_MAX : (1U << taps->parts * bits) - 1;
    int64_t starts[4];
    UNROLLED for (int part = 0; part < group; part++) {
        const int read = part < taps->parts ? part : 0;
        starts[part] = (first * taps->step + taps->shifts[read]) * taps->stride + taps->offsets[read];
    }
    int64_t i = 0;
    // A vector of words takes the low part of each lane of a whole load, which must end before the last element does.
    const int size = packing == HALVES ? 2 : 1;
    const bool has_vectors = packing <= BYTES && (stride == 1 || stride == 2) && count >= LANES + stride - 1;
    for (const int64_t last = count - LANES - (stride - 1); has_vectors && i < count - (stride - 1); i += LANES) {
        i = MIN(i, last);
        vec_bits words = {0};
        UNROLLED for (int part = 0; part < group; part++) {
            const char *from = (const char *)line + (starts[part] + i * stride) * size;
            words |= ((vec_bits)load_elements(from, (int)stride * size) & ((1U << bits) - 1)) << part * bits;
        }
        vec_store((real *)to + i, (vec)(words & kept));
    }
    for (; i < count; i++) {
        uint32_t word = 0;
        UNROLLED for (int part = 0; part < group; part++) word |= element_at(packing, line, starts[part] + i * stride)
                                                                  << part * bits;
        to[i] = word & kept;
    }
}

void tap_words(real *to, int64_t first, int64_t count, Elements line, const Taps *taps) {
    const Packing packing = packing_of(taps->group, line);
    const int64_t low = taps->shifts[0], high = taps->shifts[taps->parts - 1], stride = taps->step * taps->stride;
    Word *words = (Word *)to;
    for (; count && first * taps->step + low < 0; count--)
        *words++ = word_at_border(packing, line.at, taps, first++);
    for (; count && (first + count - 1) * taps->step + high >= taps->length; count--)
        words[count - 1] = word_at_border(packing, line.at, taps, first + count - 1);
#define CASE(known, known_stride)                                                                                      \
    if (packing == (known) && stride == (known_stride))                                                                \
        tap_inside(known, words, count, line.at, taps, first, known_stride);                                           \
    else
    CASE(HALVES, 1)
    CASE(HALVES, 2)
    CASE(BYTES, 1)
    CASE(BYTES, 2)
    CASE(HALVES, stride) CASE(BYTES, stride) tap_inside(UNSIGNED_TO_SHORTS, words, count, line.at, taps, first, stride);
#undef CASE
}

// For runs so short that a call to memcpy would cost more than the work. Pads to a whole word.
ALWAYS_INLINE void copy_padded(char *to, const char *from, int64_t bytes) {
    int64_t done = 0;
    for (; done + VEC_BYTES <= bytes; done += VEC_BYTES) {
        vec value;
        memcpy(&value, from + done, sizeof value);
        __asm__("" : "+r"(to)); // or the compiler makes that call
        memcpy(to + done, &value, sizeof value);
    }
    if (done == bytes)
        return;
#ifdef __AVX512F__
    const __m512i rest = _mm512_maskz_loadu_epi8(((uint64_t)1 << (bytes - done)) - 1, from + done);
    vec_store_first((real *)(to + done), (vec)rest, (int)divide_up(bytes - done, sizeof(Word)));
#else
    *(Word *)(to + (bytes - 1) / sizeof(Word) * sizeof(Word)) = 0;
    memcpy(to + done, from + done, (size_t)(bytes - done));
#endif
}

ALWAYS_INLINE void widen_bytes(Packing packing, Word *to, const void *from, int64_t count) {
    typedef uint16_t Short __attribute__((may_alias));
    to[(count - 1) / 2] = 0;
    SIMD for (int64_t i = 0; i < count; i++)((Short *)to)[i] = (uint16_t)element_at(packing, from, i);
}

void gather_words(real *to, int64_t pitch, int64_t rows, int64_t count, int group, Elements from, int64_t stride) {
    const Packing packing = packing_of(group, from);
    if (pitch * group == count && stride == count) {
        count *= rows;
        rows = 1;
    }
    for (; rows > 0; rows--, to += pitch, from = elements_from(from, stride)) {
        if (packing == UNSIGNED_TO_SHORTS)
            widen_bytes(UNSIGNED_TO_SHORTS, (Word *)to, from.at, count);
        else if (packing == SIGNED_TO_SHORTS)
            widen_bytes(SIGNED_TO_SHORTS, (Word *)to, from.at, count);
        else
            copy_padded((char *)to, from.at, count * from.size);
    }
}

void pair_rows(real *to, int64_t pitch, int64_t rows, int64_t count, const uint16_t *first, const uint16_t *second,
               int64_t stride) {
    if (pitch == count && stride == count) {
        count *= rows;
        rows = 1;
    }
    for (; rows > 0; rows--, to += pitch, first += stride, second += stride) {
        for (int64_t j = 0; j < count && count < LANES; j++)
            ((Word *)to)[j] = first[j] | (uint32_t)second[j] << 16;
        for (int64_t next = 0; next < count && count >= LANES; next += LANES) {
            const int64_t j = MIN(next, count - LANES);
            vec_store(to + j, (vec)(load_halves(first + j) | load_halves(second + j) << 16));
        }
    }
}
#endif
