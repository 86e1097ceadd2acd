// Layers compiled for inference.
#include "capi/check.h"
#include "core/onnx/onnx.h"
#include "core/onnx/signature.h"

bk_error *bk_layer_compile(bk_layer *layer, bk_model **model) {
    EXPECT(layer, layer_kind);
    EXPECT_POINTER(model);
    if (layer->type == &onnx_layer)
        TRY(onnx_check_plain_ports(layer));
    return model_new(layer, model);
}

bk_error *bk_model_open(const char *path, const char *device, bk_model **model) {
    EXPECT_POINTER(path);
    EXPECT_POINTER(device);
    EXPECT_POINTER(model);
    Device *opened = NULL;
    Context *context = NULL;
    Layer *layer = NULL;
    TRY(device_open(device, &opened));
    TRY(context_new(NULL, &context));
    bk_error *error = bk_onnx_load(context, path, opened, &layer);
    error = error ? error : bk_layer_compile(layer, model);
    release(layer);
    release(context);
    return error;
}

bk_error *bk_model_run(bk_context *context, bk_model *model, bk_tensor *const *inputs, int32_t input_count,
                       bk_tensor **outputs, int32_t output_count) {
    EXPECT_OR_NULL(context, context_kind);
    EXPECT(model, model_kind);
    EXPECT_TENSORS(inputs, input_count);
    EXPECT_POINTER(outputs);
    TRY(check_output_count(output_count, __func__));
    return model_run(context, model, (Tensors){inputs, input_count}, outputs, output_count);
}

bk_error *bk_model_run_into(bk_context *context, bk_model *model, bk_tensor *const *inputs, int32_t input_count,
                            bk_tensor *const *outputs, int32_t output_count) {
    EXPECT_OR_NULL(context, context_kind);
    EXPECT(model, model_kind);
    EXPECT_TENSORS(inputs, input_count);
    TRY(check_output_count(output_count, __func__));
    EXPECT_TENSORS(outputs, output_count);
    return model_run_into(context, model, (Tensors){inputs, input_count}, (Tensors){outputs, output_count});
}

static bk_error *check_declares(const Model *model, const char *function) {
    if (!object_is(model, &model_kind))
        return wrong_handle(model, &model_kind, function, "model");
    if (model->layer->type == &onnx_layer)
        return NULL;
    return fail(BK_ERROR_UNSUPPORTED, "%s: only a model from an ONNX file declares its inputs and outputs", function);
}

bk_error *bk_model_predict(bk_context *context, bk_model *model, const void *input, int64_t input_bytes, void *output,
                           int64_t output_bytes) {
    EXPECT_OR_NULL(context, context_kind);
    TRY(check_declares(model, __func__));
    return onnx_predict(context, model, input, input_bytes, output, output_bytes);
}

bk_error *bk_model_count(const bk_model *model, int32_t *inputs, int32_t *outputs) {
    TRY(check_declares(model, __func__));
    if (inputs)
        *inputs = onnx_ports(model->layer, ONNX_INPUTS).count;
    if (outputs)
        *outputs = onnx_ports(model->layer, ONNX_OUTPUTS).count;
    return NULL;
}

static bk_error *describe_port(const char *function, const Model *model, OnnxSide side, int32_t index,
                               const char **name, int32_t *dtype, int32_t *rank, int64_t *shape,
                               const char **axis_names) {
    TRY(check_declares(model, function));
    const OnnxPorts ports = onnx_ports(model->layer, side);
    if (index < 0 || index >= ports.count)
        return fail(BK_ERROR_INDEX, "%s: the index is %d, but the model has %d", function, index, ports.count);
    const OnnxPort *port = &ports.items[index];
    if (name)
        *name = onnx_port_name(model->layer, port);
    if (dtype)
        *dtype = port->dtype;
    if (rank)
        *rank = port->rank;
    for (int axis = 0; shape && axis < port->rank; axis++)
        shape[axis] = port->shape[axis];
    for (int axis = 0; axis_names && axis < port->rank; axis++)
        axis_names[axis] = port->shape[axis] < 0 ? port->extent_names[axis] : NULL;
    return NULL;
}

bk_error *bk_model_input(const bk_model *model, int32_t index, const char **name, int32_t *dtype, int32_t *rank,
                         int64_t *shape, const char **axis_names) {
    return describe_port(__func__, model, ONNX_INPUTS, index, name, dtype, rank, shape, axis_names);
}

bk_error *bk_model_output(const bk_model *model, int32_t index, const char **name, int32_t *dtype, int32_t *rank,
                          int64_t *shape, const char **axis_names) {
    return describe_port(__func__, model, ONNX_OUTPUTS, index, name, dtype, rank, shape, axis_names);
}

bk_error *bk_model_explain(bk_model *model, bk_text **text) {
    EXPECT(model, model_kind);
    EXPECT_POINTER(text);
    return hand_over_explanation(model->plan, text);
}
