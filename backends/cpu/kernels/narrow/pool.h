// What max pooling of narrow types and its gradient share.
#pragma once

#include "backends/cpu/kernels/map/elements.h"
#include "backends/cpu/kernels/narrow/narrow.h"

enum { AXES = 3, MOST_TAPS = 64, LEAST_TASK_CYCLES = 6000 };

typedef uint8_t Bytes __attribute__((vector_size(VEC_BYTES)));
typedef int16_t Shorts __attribute__((vector_size(VEC_BYTES)));

typedef struct {
    int64_t sources, targets, size, stride, dilation, pad;
} Axis;

// Missing axes are the first.
static inline void describe_axes(const Window *window, const View *x, const View *y, Axis *axes) {
    for (int i = 0, own = x->rank - 2 - AXES; i < AXES; i++, own++)
        axes[i] = own < 0 ? (Axis){1, 1, 1, 1, 1}
                          : (Axis){x->shape[own + 2],   y->shape[own + 2],     window->size[own],
                                   window->stride[own], window->dilation[own], window->pad_before[own]};
}

// Only AVX-512 loads a part of a vector quickly.
static inline bool suits_vectors(int64_t pixel_bytes) { return pixel_bytes >= (VEC_BYTES == 64 ? 16 : VEC_BYTES); }

// A pixel's last vector overlaps the one before it. A pixel that `is_short` has one, of `bytes`.
#define FOR_VECTORS(at, bytes, is_short)                                                                               \
    for (int64_t next = 0, at = 0; next < (bytes);                                                                     \
         next += VEC_BYTES, (at) = (is_short) ? 0 : MIN(next, (bytes)-VEC_BYTES))

ALWAYS_INLINE Shorts select_shorts(Shorts mask, Shorts yes, Shorts no) { return (mask & yes) | (~mask & no); }

// The winning taps of `count` lanes, which take a byte each in memory.
#ifdef __AVX512F__
ALWAYS_INLINE Shorts load_winners(const char *from, int count) {
    return (Shorts)_mm512_cvtepu8_epi16(_mm256_maskz_loadu_epi8(UINT32_MAX >> (32 - count), from));
}

ALWAYS_INLINE void store_winners(char *to, Shorts winners, int count) {
    _mm256_mask_storeu_epi8(to, UINT32_MAX >> (32 - count), _mm512_cvtepi16_epi8((__m512i)winners));
}
#else
typedef uint8_t Winners __attribute__((vector_size(VEC_BYTES / 2)));

ALWAYS_INLINE Shorts load_winners(const char *from, int count) {
    Winners packed = {0};
    memcpy(&packed, from, (size_t)count);
    return __builtin_convertvector(packed, Shorts);
}

ALWAYS_INLINE void store_winners(char *to, Shorts winners, int count) {
    const Winners packed = __builtin_convertvector(winners, Winners);
    memcpy(to, &packed, (size_t)count);
}
#endif
