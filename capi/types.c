// The table of element types.
#include "capi/check.h"

static bk_error *check_dtype(const char *function, int32_t dtype) {
    return dtype_is_valid(dtype) ? NULL : fail(BK_ERROR_ARGUMENT, "%s: %d is no element type", function, dtype);
}

int32_t bk_dtype_count(void) { return DTYPE_LIMIT - 1; }

bk_error *bk_dtype_describe(int32_t dtype, const char **name, const char **full_name, int32_t *kind, int32_t *size) {
    TRY(check_dtype(__func__, dtype));
    if (name)
        *name = dtype_name(dtype);
    if (full_name)
        *full_name = dtype_full_name(dtype);
    if (kind)
        *kind = dtype_kind(dtype);
    if (size)
        *size = dtype_size(dtype);
    return NULL;
}

bk_error *bk_dtype_promote(int32_t first, int32_t second, int32_t *result) {
    TRY(check_dtype(__func__, first));
    TRY(check_dtype(__func__, second));
    EXPECT_POINTER(result);
    *result = dtype_promote(first, second);
    return NULL;
}
