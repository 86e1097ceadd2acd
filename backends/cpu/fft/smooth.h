// The forward transform of a smooth length: one with no prime factor above 5.
#pragma once

#include <stdint.h>

typedef struct {
    double real, imag;
} Pair;

static inline Pair plus(Pair a, Pair b) { return (Pair){a.real + b.real, a.imag + b.imag}; }
static inline Pair times(Pair a, Pair b) {
    return (Pair){a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

// Transforms every `stride`th of `from` into `to`, which must not overlap it. `roots[k * root_stride]` is
// exp(-2 pi i k / length).
void transform_smooth(const Pair *roots, int64_t root_stride, const Pair *from, int64_t stride, int64_t length,
                      Pair *to);
