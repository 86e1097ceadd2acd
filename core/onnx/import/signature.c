#include "core/onnx/signature.h"

#include "core/onnx/import/model.h"

OnnxPorts onnx_ports(const Layer *layer, OnnxSide side) {
    const OnnxModel *model = layer->data;
    return side == ONNX_INPUTS ? model->inputs : model->outputs;
}

const char *onnx_port_name(const Layer *layer, const OnnxPort *port) {
    return ((const OnnxModel *)layer->data)->values.items[port->value].name;
}

bk_error *onnx_check_plain_ports(const Layer *layer) {
    for (OnnxSide side = ONNX_INPUTS; side <= ONNX_OUTPUTS; side++) {
        const OnnxPorts ports = onnx_ports(layer, side);
        for (int i = 0; i < ports.count; i++)
            if (ports.items[i].is_sequence)
                return fail(BK_ERROR_UNSUPPORTED,
                            "\"%s\" is a sequence, but a compiled model takes and gives only tensors. Use bk_onnx_run",
                            onnx_port_name(layer, &ports.items[i]));
    }
    return NULL;
}

// An array of one axis.
static bk_error *flat_array(const char *name, DType dtype, void *data, int64_t bytes, HostArray *array) {
    if (!dtype)
        return fail(BK_ERROR_UNSUPPORTED, "the file leaves the type of \"%s\" open. Use bk_model_run", name);
    const int64_t size = dtype_size(dtype);
    if (bytes < 0 || bytes % size)
        return fail(BK_ERROR_ARGUMENT, "\"%s\" is %s, so it cannot have %" PRId64 " bytes", name, dtype_name(dtype),
                    bytes);
    if (bytes && (!data || (uintptr_t)data % (uintptr_t)size))
        return fail(BK_ERROR_ARGUMENT, "the array for \"%s\" is null, or not aligned for %s", name, dtype_name(dtype));
    *array = (HostArray){{dtype, 1, {bytes / size}}, data};
    return NULL;
}

// Gives a flat array the port's shape.
static bk_error *unflatten(const char *name, const OnnxPort *port, Spec *spec) {
    const int64_t count = spec->shape[0];
    int64_t fixed = 1;
    int open_axes = 0;
    bool overflows = false;
    for (int axis = 0; axis < port->rank; axis++) {
        open_axes += port->shape[axis] < 0;
        overflows |= port->shape[axis] > 0 && __builtin_mul_overflow(fixed, port->shape[axis], &fixed);
    }
    if (port->rank < 0 || open_axes > 1)
        return fail(BK_ERROR_UNSUPPORTED,
                    "the shape of \"%s\" does not follow from its size, since the file leaves more than one axis open. "
                    "Use bk_model_run_into",
                    name);
    spec->rank = port->rank;
    for (int axis = 0; axis < port->rank; axis++)
        spec->shape[axis] = port->shape[axis] >= 0 ? port->shape[axis] : overflows ? 0 : count / fixed;
    if (!overflows && shape_product(spec->shape, spec->rank) == count)
        return NULL;
    return fail(BK_ERROR_SHAPE, "the input \"%s\" is %s of shape %s%s, so it cannot have %" PRId64 " bytes", name,
                dtype_name(port->dtype), SHAPE_TEXT(port), open_axes ? ", where -1 is any size" : "",
                count * dtype_size(port->dtype));
}

bk_error *onnx_predict(Context *context, Model *model, const void *input, int64_t input_bytes, void *output,
                       int64_t output_bytes) {
    const OnnxModel *loaded = model->layer->data;
    if (loaded->inputs.count != 1 || !loaded->outputs.count)
        return fail(BK_ERROR_ARGUMENT, "the model has %d inputs and %d outputs. Use bk_model_run_into",
                    loaded->inputs.count, loaded->outputs.count);
    const OnnxPort *in = loaded->inputs.items, *out = loaded->outputs.items;
    HostArray from = {0}, to = {0};
    TRY(flat_array(onnx_port_name(model->layer, in), in->dtype, (void *)input, input_bytes, &from));
    TRY(unflatten(onnx_port_name(model->layer, in), in, &from.spec));
    TRY(flat_array(onnx_port_name(model->layer, out), out->dtype, output, output_bytes, &to));
    return model_run_on_arrays(context, model, loaded->first_state ? loaded->first_state->device : loaded->device,
                               &from, &to);
}
