// What the microkernels with integer sums define alike for gemm_tiles.h.
#pragma once

#include "backends/cpu/kernels/narrow/dots.h"

typedef vec Factor;
typedef uint8_t Stored;
enum { SUMS_ARE_INTEGERS = true };
#define factor_at splat_word
#define store_stored store_bytes
#define load_stored(from, count) ((void)(from), (vec){0}) // they take no addend

ALWAYS_INLINE vec add_sums(vec a, vec b) { return (vec)((Words)a + (Words)b); }
