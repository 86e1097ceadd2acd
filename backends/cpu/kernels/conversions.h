// Vectors of a floating type, as the bits of an element in each lane.
#pragma once

#include "backends/cpu/kernels/map/elements.h"
#include "base/dtype.h"

#define EACH_LANE(lane) for (int lane = 0; (lane) < LANES; (lane)++)

ALWAYS_INLINE vec load_bits(const char *from, int count, DType dtype) {
    const int size = dtype_size(dtype);
    return count == LANES ? load_elements(from, size) : load_first_elements(from, count, size);
}

// Only the upper half of each lane counts.
ALWAYS_INLINE vec_bits rounded_to_bf16(vec value) {
    const vec_bits bits = (vec_bits)value, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return (vec_bits)vec_select(value == value, (vec)nearest_even, vec_splat(__builtin_nanf("")));
}

#if REAL_BITS == 32
ALWAYS_INLINE vec widen(vec bits, DType dtype) {
    if (dtype == BK_BF16)
        return (vec)((vec_bits)bits << 16);
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)pack_elements(bits, 2)));
#else
    vec value = {0};
    EACH_LANE(lane) value[lane] = f16_to_float((uint16_t)((vec_bits)bits)[lane]);
    return value;
#endif
}

ALWAYS_INLINE vec narrow(vec value, DType dtype) {
    if (dtype == BK_BF16)
        return (vec)(rounded_to_bf16(value) >> 16);
#if defined(__AVX512F__)
    return (vec)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return (vec)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
    vec_bits bits = {0};
    EACH_LANE(lane) bits[lane] = float_to_f16(value[lane]);
    return (vec)bits;
#endif
}
#endif

// The first `count` elements, as the bits of type `wanted`. The other lanes are 0.
ALWAYS_INLINE vec load_as(DType wanted, const char *from, int count, DType dtype) {
    const vec bits = load_bits(from, count, dtype);
#if REAL_BITS == 32
    if (wanted != dtype)
        return wanted == BK_F32 ? widen(bits, dtype) : narrow(bits, wanted);
#endif
    (void)wanted;
    return bits;
}

// The first `count` lanes.
ALWAYS_INLINE void store_as(DType dtype, char *to, vec value, int count) {
#if REAL_BITS == 32
    value = dtype == BK_F32 ? value : narrow(value, dtype);
#endif
    store_packed(to, pack_elements(value, dtype_size(dtype)), count, dtype_size(dtype));
}

// For work that treats all lanes alike. Of two vectors' worth of bf16, vector 0 takes the even elements and vector 1
// the odd ones, which needs no shuffle either way.
ALWAYS_INLINE vec load_alternate_bf16(const char *from, int vector) {
    const vec_bits words = (vec_bits)load_packed(from, 2 * LANES, 2);
    return (vec)(vector ? words & 0xffff0000 : words << 16);
}

ALWAYS_INLINE void store_alternate_bf16(char *to, vec even, vec odd) {
    store_packed(to, (vec)(rounded_to_bf16(even) >> 16 | (rounded_to_bf16(odd) & 0xffff0000)), 2 * LANES, 2);
}
