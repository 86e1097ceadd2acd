// Moves between the lanes of vectors.
#pragma once

#include "backends/cpu/kernels/vec.h"

// Keeps the compiler from loading a value again for each use.
ALWAYS_INLINE vec in_register(vec value) {
#ifdef __x86_64__
    __asm__("" : "+v"(value));
#endif
    return value;
}

// Lane i of the first or second half of a and b, interleaved.
#define ZIP_2(i) (i), (i) + LANES
#define ZIP_4(i) ZIP_2(i), ZIP_2((i) + 1)
#define ZIP_8(i) ZIP_4(i), ZIP_4((i) + 2)
#define ZIP_16(i) ZIP_8(i), ZIP_8((i) + 4)
#if LANES == 16
#define ZIP ZIP_16
#elif LANES == 8
#define ZIP ZIP_8
#elif LANES == 4
#define ZIP ZIP_4
#else
#define ZIP ZIP_2
#endif

// Lane i of the result is lane i ^ bits of the value.
ALWAYS_INLINE vec swap_lanes(vec value, int bits) {
#ifdef __clang__
    vec swapped;
    UNROLLED for (int i = 0; i < LANES; i++) swapped[i] = value[i ^ bits];
    return swapped;
#else
    vec_mask lanes;
    UNROLLED for (int i = 0; i < LANES; i++) lanes[i] = i;
    return __builtin_shuffle(value, lanes ^ bits);
#endif
}

#ifdef __clang__
#define INTERLEAVE(a, b, first) __builtin_shufflevector(a, b, ZIP(first))
#else
#define INTERLEAVE(a, b, first) __builtin_shuffle(a, b, (vec_mask){ZIP(first)})
#endif

// The even lanes of a, and then those of b.
ALWAYS_INLINE vec even_lanes(vec a, vec b) {
#ifdef __clang__
    vec evens;
    UNROLLED for (int i = 0; i < LANES; i++) evens[i] = (2 * i < LANES ? a : b)[2 * i % LANES];
    return evens;
#else
    return __builtin_shuffle(a, b, 2 * lane_numbers());
#endif
}

// Lane i of the result is the sum or the largest of the lanes of vectors[i]. It overwrites the vectors.
ALWAYS_INLINE vec reduce_lanes(vec *vectors, bool takes_largest) {
    UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        const int half = LANES >> round;
        UNROLLED for (int i = 0; i < half; i++) {
            const vec low = INTERLEAVE(vectors[i], vectors[i + half], 0),
                      high = INTERLEAVE(vectors[i], vectors[i + half], LANES / 2);
            vectors[i] = takes_largest ? vec_at_least(low, high) : low + high;
        }
    }
    return vectors[0];
}

#if VEC_BYTES == 32 && REAL_BITS == 32
// AVX2 has no cheap interleave across its two halves.
ALWAYS_INLINE void transpose_square(vec *rows) {
    vec pairs[LANES], quads[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        const int first = i / 4 * 4 + i / 2 % 2;
        quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}
#else
ALWAYS_INLINE void transpose_square(vec *rows) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            zipped[i] = INTERLEAVE(rows[i / 2], rows[(i + LANES) / 2], 0);
            zipped[i + 1] = INTERLEAVE(rows[i / 2], rows[(i + LANES) / 2], LANES / 2);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}
#endif
