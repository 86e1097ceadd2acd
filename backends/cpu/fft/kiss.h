// KISS FFT in double precision, for C. Distributions build its C library for floats alone, so this wraps its template.
#pragma once

#include <stddef.h>

typedef struct Kiss Kiss;

typedef struct {
    double real, imag;
} Pair;

// For a length above 1 with no prime factor above 5: with any other, KISS FFT would write to its plan, and take
// quadratic time. Null if memory runs out.
Kiss *kiss_new(size_t length);
void kiss_free(Kiss *plan);
// The forward transform of every `stride`th of `from`. Several threads may share a plan.
void kiss_transform(const Kiss *plan, const Pair *from, size_t stride, Pair *to);
