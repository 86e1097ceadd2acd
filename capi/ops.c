// Attributes and op calls.
#include "capi/check.h"
#include "core/ops/op.h"

bk_error *bk_attrs_new(const char *text, bk_attrs **attrs) {
    EXPECT_POINTER(attrs);
    return attrs_new(text, attrs);
}

static bk_error *check_list(const char *name, const void *values, int32_t count) {
    if (count < 0 || count > ATTR_MAX_VALUES)
        return fail(BK_ERROR_ARGUMENT, "the attribute '%s' has %d values, but may have 0 to %d", name, count,
                    ATTR_MAX_VALUES);
    return count && !values ? fail(BK_ERROR_ARGUMENT, "the values of the attribute '%s' are null", name) : NULL;
}

bk_error *bk_attrs_set_ints(bk_attrs *attrs, const char *name, const int64_t *values, int32_t count) {
    EXPECT(attrs, attrs_kind);
    EXPECT_POINTER(name);
    TRY(check_list(name, values, count));
    return attrs_put(attrs, ints_attr(name, values, count));
}

bk_error *bk_attrs_set_floats(bk_attrs *attrs, const char *name, const double *values, int32_t count) {
    EXPECT(attrs, attrs_kind);
    EXPECT_POINTER(name);
    TRY(check_list(name, values, count));
    return attrs_put(attrs, floats_attr(name, values, count));
}

bk_error *bk_attrs_set_string(bk_attrs *attrs, const char *name, const char *value) {
    EXPECT(attrs, attrs_kind);
    EXPECT_POINTER(name);
    EXPECT_POINTER(value);
    const Attr attr = string_attr(name, value);
    if (strcmp(attr.string, value) != 0)
        return fail(BK_ERROR_ARGUMENT, "the attribute '%s' is longer than %zu bytes", name, sizeof attr.string - 1);
    return attrs_put(attrs, attr);
}

bk_error *bk_ops_describe(bk_text **json) {
    EXPECT_POINTER(json);
    Text text = {0};
    ops_describe(&text);
    return hand_over_text(&text, json);
}

// Null if the scope fails.
static const Op *find_public(Scope *scope, const char *name) {
    const Op *op = op_find(name);
    return REQUIRE(scope, op && !op->internal, BK_ERROR_ARGUMENT, "there is no op named '%s'", name) ? op : NULL;
}

bk_error *bk_call(bk_context *context, const char *op, bk_tensor *const *inputs, int32_t input_count,
                  const bk_attrs *attrs, bk_tensor **outputs, int32_t output_count) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(op);
    EXPECT_INPUTS(inputs, input_count);
    EXPECT_OR_NULL(attrs, attrs_kind);
    if (output_count < 0)
        return fail(BK_ERROR_ARGUMENT, "%s: output_count is %d", __func__, output_count);
    if (output_count)
        EXPECT_POINTER(outputs);
    Scope scope;
    scope_open(&scope, context);
    Tensor *few[8];
    Tensor **made =
        output_count <= COUNT_OF(few) ? few : scope_allocate(&scope, (size_t)output_count, sizeof(Tensor *));
    const Op *record = find_public(&scope, op);
    if (record)
        call_op_outputs(&scope, record, (Tensors){inputs, input_count}, attrs_of(attrs), made, output_count);
    return hand_over(&scope, made, output_count, outputs);
}

bk_error *bk_call_in_place(bk_context *context, const char *op, bk_tensor *const *inputs, int32_t input_count,
                           const bk_attrs *attrs) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(op);
    EXPECT_INPUTS(inputs, input_count);
    EXPECT_OR_NULL(attrs, attrs_kind);
    Scope scope;
    scope_open(&scope, context);
    const Op *record = find_public(&scope, op);
    if (record)
        call_op_in_place(&scope, record, (Tensors){inputs, input_count}, attrs_of(attrs));
    return scope_close(&scope);
}
