// ONNX models.
#include "core/onnx/onnx.h"
#include "capi/check.h"
#include "core/graph/graph.h"

static bk_error *hand_over_layer(Scope *scope, const Layer *made, bk_layer **layer) {
    if (!scope->error)
        *layer = retain(made);
    return scope_close(scope);
}

bk_error *bk_onnx_load(bk_context *context, const char *path, bk_device *device, bk_layer **layer) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(path);
    EXPECT(device, device_kind);
    EXPECT_POINTER(layer);
    Scope scope;
    scope_open(&scope, context);
    return error_prefix(hand_over_layer(&scope, onnx_load(&scope, path, device), layer), "cannot load %s", path);
}

bk_error *bk_onnx_decode(bk_context *context, const void *data, int64_t bytes, bk_device *device, bk_layer **layer) {
    EXPECT(context, context_kind);
    EXPECT(device, device_kind);
    EXPECT_POINTER(layer);
    if (bytes)
        EXPECT_POINTER(data);
    if (bytes < 0)
        return fail(BK_ERROR_ARGUMENT, "%s: bytes is %" PRId64, __func__, bytes);
    Scope scope;
    scope_open(&scope, context);
    return error_prefix(hand_over_layer(&scope, onnx_decode(&scope, data, (size_t)bytes, device), layer),
                        "cannot load the model");
}

static bk_error *check_model(const Layer *layer, const char *function) {
    return layer->type == &onnx_layer ? NULL : fail(BK_ERROR_ARGUMENT, "%s: the layer is not an ONNX model", function);
}

bk_error *bk_onnx_run(bk_context *context, bk_layer *layer, const bk_value *inputs, bk_value **outputs) {
    EXPECT(context, context_kind);
    EXPECT(layer, layer_kind);
    EXPECT(inputs, value_kind);
    EXPECT_POINTER(outputs);
    TRY(check_model(layer, __func__));
    Scope scope;
    scope_open(&scope, context);
    const Nested *made = onnx_run(&scope, layer, inputs);
    if (!scope.error)
        *outputs = retain(made);
    return scope_close(&scope);
}

bk_error *bk_onnx_describe(const bk_layer *layer, int32_t *input_count, int32_t *output_count, bk_text **json) {
    EXPECT(layer, layer_kind);
    TRY(check_model(layer, __func__));
    Text text = {0};
    int inputs, outputs;
    onnx_describe(layer, &inputs, &outputs, &text);
    if (json)
        TRY(hand_over_text(&text, json));
    else
        text_free(&text);
    if (input_count)
        *input_count = inputs;
    if (output_count)
        *output_count = outputs;
    return NULL;
}

bk_error *bk_onnx_quantize(bk_context *context, const char *source, bk_tensor *const *samples, int32_t sample_count,
                           const char *const *float_layers, int32_t float_layer_count, const bk_attrs *options,
                           const char *target, bk_text **report) {
    static const AttrSchema schema[] = {{"max_error", ATTR_FLOAT, .fallback = 0.05}, {0}};
    EXPECT(context, context_kind);
    EXPECT_POINTER(source);
    EXPECT_POINTER(target);
    EXPECT_OR_NULL(options, attrs_kind);
    if (sample_count < 0 || float_layer_count < 0)
        return fail(BK_ERROR_ARGUMENT, "%s: a count is negative", __func__);
    if (sample_count)
        EXPECT_POINTER(samples);
    for (int i = 0; i < sample_count; i++)
        EXPECT(samples[i], tensor_kind);
    if (float_layer_count)
        EXPECT_POINTER(float_layers);
    for (int i = 0; i < float_layer_count; i++)
        EXPECT_POINTER(float_layers[i]);
    Scope scope;
    scope_open(&scope, context);
    Attr room[MAX_ATTRS];
    const Attrs resolved = attrs_resolve(&scope, schema, attrs_of(options), room);
    Text text = {0};
    if (!scope.error)
        onnx_quantize(&scope, source, (Tensors){samples, sample_count},
                      &(QuantizeOptions){float_layers, float_layer_count, attr_float(resolved, "max_error")}, target,
                      &text);
    bk_error *error = error_prefix(scope_close(&scope), "cannot quantise the model");
    if (!error && report)
        return hand_over_text(&text, report);
    text_free(&text);
    return error;
}

bk_error *bk_onnx_save(bk_context *context, bk_recording *const *recordings, int32_t recording_count,
                       const bk_dict *names, int32_t opset, const char *path) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(recordings);
    for (int i = 0; i < recording_count; i++)
        EXPECT(recordings[i], graph_kind);
    EXPECT_OR_NULL(names, dict_kind);
    EXPECT_POINTER(path);
    Scope scope;
    scope_open(&scope, context);
    onnx_save(&scope, recordings, recording_count, names, opset, path);
    return error_prefix(scope_close(&scope), "cannot save %s", path);
}
