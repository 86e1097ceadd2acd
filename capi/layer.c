#include "core/layers/layer.h"
#include "capi/check.h"

bk_error *bk_layer_new(bk_context *context, const char *kind, const bk_attrs *attrs, bk_layer **layer) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(kind);
    EXPECT_OR_NULL(attrs, attrs_kind);
    EXPECT_POINTER(layer);
    Scope scope;
    scope_open(&scope, context);
    Layer *made = layer_new(&scope, kind, attrs_of(attrs));
    if (!scope.error)
        *layer = retain(made);
    return error_prefix(scope_close(&scope), "layer \"%s\"", kind);
}

bk_error *bk_layer_tensors(bk_context *context, const char *kind, const bk_attrs *attrs, bk_dict **parameters,
                           bk_dict **buffers) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(kind);
    EXPECT_OR_NULL(attrs, attrs_kind);
    EXPECT_POINTER(parameters);
    EXPECT_POINTER(buffers);
    Scope scope;
    scope_open(&scope, context);
    const Layer *made = layer_new_undrawn(&scope, kind, attrs_of(attrs));
    if (!scope.error) {
        *parameters = retain(made->parameters);
        *buffers = retain(made->buffers);
    }
    return error_prefix(scope_close(&scope), "layer \"%s\"", kind);
}

bk_error *bk_layer_initialize(bk_context *context, const char *kind, const bk_attrs *attrs, const bk_dict *tensors) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(kind);
    EXPECT_OR_NULL(attrs, attrs_kind);
    EXPECT(tensors, dict_kind);
    Scope scope;
    scope_open(&scope, context);
    layer_initialize(&scope, kind, attrs_of(attrs), tensors);
    return error_prefix(scope_close(&scope), "layer \"%s\"", kind);
}

bk_error *bk_layer_add(bk_layer *container, const char *name, bk_layer *child) {
    EXPECT(container, layer_kind);
    EXPECT(child, layer_kind);
    return error_prefix(layer_add(container, name, child), "%s", __func__);
}

bk_error *bk_layer_forward(bk_context *context, bk_layer *layer, bk_tensor *const *inputs, int32_t input_count,
                           bk_tensor **outputs, int32_t output_count) {
    EXPECT(context, context_kind);
    EXPECT(layer, layer_kind);
    EXPECT_INPUTS(inputs, input_count);
    EXPECT_POINTER(outputs);
    TRY(check_output_count(output_count, __func__));
    Scope scope;
    scope_open(&scope, context);
    Tensor **results = scope_allocate(&scope, (size_t)output_count, sizeof(Tensor *));
    if (results)
        layer_forward(&scope, layer, (Tensors){inputs, input_count}, results, output_count);
    return hand_over(&scope, results, output_count, outputs);
}

bk_error *bk_layer_set_training(bk_layer *layer, int32_t training) {
    EXPECT(layer, layer_kind);
    layer_set_training(layer, training);
    return NULL;
}

bk_error *bk_layer_set_automatic(bk_layer *layer) {
    EXPECT(layer, layer_kind);
    layer_set_automatic(layer);
    return NULL;
}

bk_error *bk_layer_set_tensor(bk_layer *layer, const char *name, bk_tensor *tensor) {
    EXPECT(layer, layer_kind);
    EXPECT_POINTER(name);
    EXPECT(tensor, tensor_kind);
    EXPECT_REAL(&tensor, 1);
    return error_prefix(layer_set_tensor(layer, name, tensor), "%s", __func__);
}

bk_error *bk_layer_training(const bk_layer *layer, int32_t *training) {
    EXPECT(layer, layer_kind);
    EXPECT_POINTER(training);
    *training = layer->training;
    return NULL;
}

bk_error *bk_layer_state(const bk_layer *layer, int32_t which, bk_dict **state) {
    EXPECT(layer, layer_kind);
    EXPECT_POINTER(state);
    if (which & ~(BK_PARAMETERS | BK_BUFFERS | BK_UNIQUE) || !(which & ~BK_UNIQUE))
        return fail(BK_ERROR_ARGUMENT, "%s: which is %d, but must hold BK_PARAMETERS or BK_BUFFERS", __func__, which);
    Scope scope;
    scope_open(&scope, NULL);
    Dict *made = layer_state(&scope, layer, which);
    if (!scope.error)
        *state = retain(made);
    return scope_close(&scope);
}

bk_error *bk_layer_to(bk_context *context, bk_layer *layer, bk_device *device, int32_t dtype) {
    EXPECT(context, context_kind);
    EXPECT(layer, layer_kind);
    EXPECT_OR_NULL(device, device_kind);
    if (dtype && !(dtype_is_valid(dtype) && dtype_is_float(dtype)))
        return fail(BK_ERROR_TYPE, "%s: dtype is %d, which is not a floating type", __func__, dtype);
    Scope scope;
    scope_open(&scope, context);
    layer_to(&scope, layer, device, dtype);
    return scope_close(&scope);
}
