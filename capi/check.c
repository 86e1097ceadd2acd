#include "capi/check.h"

bk_error *wrong_handle(const void *handle, const ObjectKind *kind, const char *function, const char *argument) {
    if (!handle)
        return fail(BK_ERROR_ARGUMENT, "%s: %s is null", function, argument);
    return fail(BK_ERROR_ARGUMENT, "%s: %s is a handle of the kind '%s', not '%s'", function, argument,
                ((const Object *)handle)->kind->name, kind->name);
}

bk_error *check_tensors(bk_tensor *const *tensors, int32_t count, bool may_be_null, const char *function,
                        const char *argument) {
    if (count < 0)
        return fail(BK_ERROR_ARGUMENT, "%s: the count of %s is %d", function, argument, count);
    if (count && !tensors)
        return wrong_handle(NULL, &tensor_kind, function, argument);
    for (int i = 0; i < count; i++) {
        if (!tensors[i] && may_be_null)
            continue;
        if (!object_is(tensors[i], &tensor_kind))
            return wrong_handle(tensors[i], &tensor_kind, function, argument);
        if (!tensors[i]->storage && !may_be_null)
            return fail(BK_ERROR_ARGUMENT, "%s: %s must be a tensor, not a plain number", function, argument);
    }
    return NULL;
}

bk_error *check_real(bk_tensor *const *tensors, int32_t count, const char *function, const char *argument) {
    for (int i = 0; i < count; i++)
        if (tensors[i] && tensors[i]->is_complex)
            return fail(BK_ERROR_TYPE, "%s: %s cannot be complex. Use view_as_real", function,
                        argument + (*argument == '&'));
    return NULL;
}

bk_error *check_output_count(int32_t count, const char *function) {
    return count > 0 ? NULL : fail(BK_ERROR_ARGUMENT, "%s: output_count is %d, but must be 1 or more", function, count);
}

bk_error *hand_over(Scope *scope, Tensor *const *tensors, int count, bk_tensor **to) {
    for (int i = 0; i < count && !scope->error; i++)
        to[i] = retain(tensors[i]);
    return scope_close(scope);
}
