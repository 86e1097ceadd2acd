// Tracing a graph, which the public calls name a recording, and its symbols.
#include "capi/check.h"
#include "core/graph/graph.h"
#include "core/plan/plan.h"

// A capture that never ends keeps the calls from running.
static void begin_trace(Scope *scope, const Dict *inputs) {
    Plan *plan = NULL;
    if (REQUIRE(scope, !scope->context->observer, BK_ERROR_CAPTURE, "the context is already capturing") &&
        scope_check(scope, plan_new(&plan)) && scope_own(scope, plan))
        plan_begin(scope, plan, 0, NO_TENSORS, NULL);
    if (scope->error)
        return;
    trace_inputs(scope, inputs);
    if (scope->error)
        plan_cancel(scope->context);
}

static bool require_trace(Scope *scope) {
    return REQUIRE(scope, traced_graph(scope), BK_ERROR_CAPTURE, "the context is not recording");
}

// The scope owns the result. With null `outputs` there is none.
static OpGraph *end_trace(Scope *scope, const Dict *outputs) {
    if (!require_trace(scope))
        return NULL;
    OpGraph *graph = outputs ? scope_own(scope, retain(traced_graph(scope))) : NULL;
    if (graph)
        trace_outputs(scope, outputs);
    plan_cancel(scope->context);
    return scope->error ? NULL : graph;
}

bk_error *bk_recording_begin(bk_context *context, const bk_dict *inputs) {
    EXPECT(context, context_kind);
    EXPECT(inputs, dict_kind);
    Scope scope;
    scope_open(&scope, context);
    begin_trace(&scope, inputs);
    return error_prefix(scope_close(&scope), "%s", __func__);
}

bk_error *bk_recording_set_locator(bk_context *context, bk_locator locate, void *user) {
    EXPECT(context, context_kind);
    Scope scope;
    scope_open(&scope, context);
    if (require_trace(&scope)) {
        traced_graph(&scope)->locate = locate;
        traced_graph(&scope)->locator_user = user;
    }
    return error_prefix(scope_close(&scope), "%s", __func__);
}

bk_error *bk_recording_end(bk_context *context, const bk_dict *outputs, bk_recording **recording) {
    EXPECT(context, context_kind);
    Scope scope;
    scope_open(&scope, context);
    if (outputs && !(object_is(outputs, &dict_kind) && recording)) {
        end_trace(&scope, NULL);
        release(scope_close(&scope));
        EXPECT(outputs, dict_kind);
        return fail(BK_ERROR_ARGUMENT, "%s: recording is null", __func__);
    }
    const OpGraph *made = end_trace(&scope, outputs);
    if (made)
        *recording = retain(made);
    return scope_close(&scope);
}

#define EXPECT_NUMBER(number)                                                                                          \
    do {                                                                                                               \
        EXPECT(number, tensor_kind);                                                                                   \
        if ((number)->kind != TENSOR_NUMBER || (number)->is_complex)                                                   \
            return fail(BK_ERROR_ARGUMENT, "%s: %s must be a plain number, not a tensor or complex", __func__,         \
                        #number);                                                                                      \
    } while (0)

bk_error *bk_tensor_extent(bk_context *context, bk_tensor *tensor, int32_t axis, bk_tensor **number) {
    EXPECT(context, context_kind);
    EXPECT_TENSOR(tensor);
    EXPECT_POINTER(number);
    const int rank = shown_rank(tensor);
    if (axis < -rank || axis >= rank)
        return fail(BK_ERROR_INDEX, "%s: axis %d is out of range for the shape %s", __func__, axis, SHAPE_TEXT(tensor));
    Scope scope;
    scope_open(&scope, context);
    Tensor *made = tensor_extent(&scope, tensor, axis < 0 ? axis + rank : axis);
    return hand_over(&scope, &made, 1, number);
}

bk_error *bk_number_apply(bk_context *context, const char *function, const bk_tensor *a, const bk_tensor *b,
                          bk_tensor **number) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(function);
    EXPECT_OR_NULL(b, tensor_kind);
    EXPECT_NUMBER(a);
    if (b)
        EXPECT_NUMBER(b);
    EXPECT_POINTER(number);
    Scope scope;
    scope_open(&scope, context);
    Tensor *made = number_apply(&scope, function, a, b);
    return hand_over(&scope, &made, 1, number);
}

bk_error *bk_number_read(bk_context *context, const bk_tensor *number, int64_t *integer, double *real) {
    EXPECT(context, context_kind);
    EXPECT_NUMBER(number);
    Scope scope;
    scope_open(&scope, context);
    number_guard(&scope, number);
    TRY(scope_close(&scope));
    const bool is_float = dtype_is_float(number->dtype);
    if (integer)
        *integer = is_float ? float_to_int(number->value.real) : number->value.integer;
    if (real)
        *real = is_float ? number->value.real : (double)number->value.integer;
    return NULL;
}

bk_error *bk_number_describe(bk_context *context, const bk_tensor *number, int32_t *is_symbol, bk_text **expression) {
    EXPECT(context, context_kind);
    EXPECT_NUMBER(number);
    Text text = {0};
    const bool found = number_describe(&(Scope){context}, number, expression ? &text : NULL);
    if (expression)
        TRY(hand_over_text(&text, expression));
    if (is_symbol)
        *is_symbol = found;
    return NULL;
}

bk_error *bk_attrs_set_numbers(bk_context *context, bk_attrs *attrs, const char *name, bk_tensor *const *numbers,
                               int32_t count) {
    EXPECT(context, context_kind);
    EXPECT(attrs, attrs_kind);
    EXPECT_POINTER(name);
    if (count < 0 || count > ATTR_MAX_VALUES)
        return fail(BK_ERROR_ARGUMENT, "the attribute '%s' has %d values, but may have 0 to %d", name, count,
                    ATTR_MAX_VALUES);
    if (count)
        EXPECT_POINTER(numbers);
    for (int i = 0; i < count; i++)
        EXPECT_NUMBER(numbers[i]);
    Scope scope;
    scope_open(&scope, context);
    const Attr attr = numbers_attr(&scope, name, (Tensors){numbers, count});
    TRY(scope_close(&scope));
    return attrs_put(attrs, attr);
}
