// The table of element types.
#include "capi/check.h"

static bk_error *check_dtype(const char *function, int32_t dtype) {
    return dtype_is_valid(dtype) || dtype_is_complex(dtype)
               ? NULL
               : fail(BK_ERROR_ARGUMENT, "%s: %d is no element type", function, dtype);
}

_Static_assert((int)BK_C64 == (int)DTYPE_LIMIT, "the codes have no gap");
int32_t bk_dtype_count(void) { return BK_C128; }

bk_error *bk_dtype_describe(int32_t dtype, const char **name, const char **full_name, int32_t *kind, int32_t *size) {
    TRY(check_dtype(__func__, dtype));
    const bool is_complex = dtype_is_complex(dtype);
    if (name)
        *name = is_complex ? complex_name(dtype) : dtype_name(dtype);
    if (full_name)
        *full_name = !is_complex ? dtype_full_name(dtype) : dtype == BK_C64 ? "complex64" : "complex128";
    if (kind)
        *kind = is_complex ? BK_KIND_COMPLEX : dtype_kind(dtype);
    if (size)
        *size = dtype_size(part_type(dtype)) * (is_complex ? 2 : 1);
    return NULL;
}

bk_error *bk_dtype_promote(int32_t first, int32_t second, int32_t *result) {
    TRY(check_dtype(__func__, first));
    TRY(check_dtype(__func__, second));
    EXPECT_POINTER(result);
    const DType parts = dtype_promote(part_type(first), part_type(second));
    *result = dtype_is_complex(first) || dtype_is_complex(second) ? complex_type(parts) : parts;
    return NULL;
}
