// Fours of unsigned by signed bytes, summed in i32.
#include "backends/cpu/kernels/narrow/integers.h"

#ifdef __AVX2__
typedef uint8_t Element;
enum { GROUP = 4 };

ALWAYS_INLINE vec multiply_add(vec sum, vec a, vec b) {
#ifdef __AVX512F__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
}

#include "backends/cpu/kernels/gemm_tiles.h"

void bytes_panel(const Gemm *gemm) { multiply_panel(gemm); }
#endif
