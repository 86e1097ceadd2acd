// Microkernels that multiply a word of narrow elements at each step: a pair of bf16 or of int16, or four bytes.
#pragma once

#include "backends/cpu/kernels/narrow/elements.h"

#define bf16_panel VARIANT(bf16_panel)
#define bytes_panel VARIANT(bytes_panel)
#define shorts_panel VARIANT(shorts_panel)
#define bf16_twin VARIANT(bf16_twin)
#define bytes_twin VARIANT(bytes_twin)

void bf16_panel(const Gemm *gemm);   // AVX512-BF16
void bytes_panel(const Gemm *gemm);  // AVX512-VNNI or AVX-VNNI: unsigned `a` by signed `b`
void shorts_panel(const Gemm *gemm); // any processor

// The same in plain loops.
void bf16_twin(const Gemm *gemm);
void bytes_twin(const Gemm *gemm);

ALWAYS_INLINE vec splat_word(const void *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return pinned((vec)((Words){0} + word), VEC_REGISTERS - 1);
}
