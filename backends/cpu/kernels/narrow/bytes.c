// Fours of unsigned by signed bytes, summed in i32.
#include "backends/cpu/kernels/narrow/integers.h"

#ifdef __AVX2__
typedef uint8_t Element;
enum { GROUP = 4 };
#define multiply_add dot_bytes

#include "backends/cpu/kernels/gemm_tiles.h"

void bytes_panel(const Gemm *gemm) { multiply_panel(gemm); }
#endif
