// Argument checks for the public functions.
#pragma once

#include "core/ops/attrs.h"
#include "core/tensor/complex.h"

bk_error *wrong_handle(const void *handle, const ObjectKind *kind, const char *function, const char *argument);
bk_error *check_tensors(bk_tensor *const *tensors, int32_t count, bool may_be_null, const char *function,
                        const char *argument);

bk_error *check_real(bk_tensor *const *tensors, int32_t count, const char *function, const char *argument);
bk_error *check_output_count(int32_t count, const char *function);

// Each returns an error from the function that it stands in.
#define EXPECT(handle, kind)                                                                                           \
    do {                                                                                                               \
        if (!object_is(handle, &(kind)))                                                                               \
            return wrong_handle(handle, &(kind), __func__, #handle);                                                   \
    } while (0)
#define EXPECT_OR_NULL(handle, kind)                                                                                   \
    do {                                                                                                               \
        if (handle)                                                                                                    \
            EXPECT(handle, kind);                                                                                      \
    } while (0)
#define EXPECT_POINTER(pointer)                                                                                        \
    do {                                                                                                               \
        if (!(pointer))                                                                                                \
            return fail(BK_ERROR_ARGUMENT, "%s: %s is null", __func__, #pointer);                                      \
    } while (0)
// Tensors with memory, not plain numbers.
#define EXPECT_TENSORS(tensors, count) TRY(check_tensors(tensors, count, false, __func__, #tensors))
#define EXPECT_TENSOR(tensor) TRY(check_tensors((bk_tensor *const *)&(tensor), 1, false, __func__, #tensor))
// Nulls and plain numbers pass too.
#define EXPECT_INPUTS(tensors, count) TRY(check_tensors(tensors, count, true, __func__, #tensors))
// After one of those, where complex tensors have no place. Nulls pass.
#define EXPECT_REAL(tensors, count) TRY(check_real((bk_tensor *const *)(tensors), count, __func__, #tensors))

// Closes the scope. If it has not failed, `to` gets a new reference to each of the tensors, or null for a null.
bk_error *hand_over(Scope *scope, Tensor *const *tensors, int count, bk_tensor **to);

// Takes over the contents of `text`.
bk_error *hand_over_text(Text *text, bk_text **handle);
bk_error *hand_over_explanation(bk_plan *plan, bk_text **text);
