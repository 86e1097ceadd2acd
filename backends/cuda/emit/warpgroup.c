// The warpgroup product of compute capability 9.0. The instruction names every register, so it is written out for each
// width.
#include "backends/cuda/emit/emit.h"

void emit_warpgroup_product(Text *text, DType dtype, int n, bool deep_a, bool deep_b) {
    const char *type = dtype_name(dtype);
    text_add(text,
             "INLINE void multiply_add_group(f32 (&d)[%d], wide a, wide b, int adds) {\nasm volatile(\"{ .reg .pred p; "
             "setp.ne.b32 p, %%%d, 0; wgmma.mma_async.sync.aligned.m64n%dk16.f32.%s.%s {",
             n / 2, n / 2 + 2, n, type, type);
    for (int i = 0; i < n / 2; i++)
        text_add(text, "%s%%%d", i ? ", " : "", i);
    text_add(text, "}, %%%d, %%%d, p, 1, 1, %d, %d; }\" : ", n / 2, n / 2 + 1, deep_a, deep_b);
    for (int i = 0; i < n / 2; i++)
        text_add(text, "%s\"+f\"(d[%d])", i ? ", " : "", i);
    text_add(text, " : \"l\"(a), \"l\"(b), \"r\"(adds));\n}\n");
}
