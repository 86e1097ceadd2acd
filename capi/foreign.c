#include "core/foreign/foreign.h"
#include "capi/check.h"

bk_error *bk_op_declare(const char *declaration) {
    EXPECT_POINTER(declaration);
    Scope scope;
    scope_open(&scope, NULL);
    foreign_declare(&scope, declaration);
    return error_prefix(scope_close(&scope), "declaring \"%s\"", declaration);
}

bk_error *bk_op_add_kernel(const char *op, const char *backend, const char *prototype, bk_function function,
                           int32_t flags) {
    EXPECT_POINTER(op);
    EXPECT_POINTER(backend);
    EXPECT_POINTER(prototype);
    EXPECT_POINTER(function);
    Scope scope;
    scope_open(&scope, NULL);
    foreign_add_kernel(&scope, op, backend, prototype, function, flags);
    return error_prefix(scope_close(&scope), "%s: adding \"%s\"", op, prototype);
}
