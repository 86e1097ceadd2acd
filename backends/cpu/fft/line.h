// The forward transform of one line of any length, in n log n time.
#pragma once

#include "backends/cpu/fft/smooth.h"
#include "base/error.h"

typedef struct {
    int64_t length;
    int64_t radix;  // the product of the length's prime factors above 5
    int64_t padded; // the length of Bluestein's convolution, or 0 where that is not used
    Pair *roots;    // of unity: `padded` of them, or else `length`
    Pair *chirp;    // Bluestein's
    Pair *filter;   // the spectrum of the chirp's conjugate, over `padded`
} LinePlan;

// `plan` is zeroed. Free it after an error too.
bk_error *line_plan_init(LinePlan *plan, int64_t length);
void line_plan_free(LinePlan *plan);

// In pairs.
static inline int64_t line_scratch(const LinePlan *plan) { return plan->padded ? 2 * plan->padded : plan->length; }
void transform_line(const LinePlan *plan, const Pair *from, Pair *to, Pair *scratch);
