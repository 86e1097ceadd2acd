// What a caller gives a model and gets back: tensors, sequences of them, and empty optionals.
#include "core/onnx/import/model.h"
#include "core/onnx/onnx.h"
#include "core/plan/version.h"
#include "core/tensor/observer.h"

static const char *name_of(const OnnxModel *model, const OnnxPort *port) {
    return model->values.items[port->value].name;
}

static const char *length_text(int length) {
    return slot_kind_text(length == ONE_TENSOR       ? SLOT_TENSOR
                          : length == EMPTY_OPTIONAL ? SLOT_EMPTY_OPTIONAL
                                                     : SLOT_SEQUENCE);
}

static void check_tensor(Scope *scope, const char *name, const OnnxPort *port, const Tensor *x) {
    if (!REQUIRE(scope, x && x->storage, BK_ERROR_ARGUMENT, "the input \"%s\" must be a tensor", name) ||
        !REQUIRE(scope, !x->is_complex, BK_ERROR_TYPE, "the input \"%s\" cannot be complex. Use view_as_real", name))
        return;
    // The layer may have been converted to another floating type.
    REQUIRE(scope, !port->dtype || x->dtype == port->dtype || (dtype_is_float(x->dtype) && dtype_is_float(port->dtype)),
            BK_ERROR_TYPE, "the input \"%s\" is %s, but the model takes %s", name, dtype_name(x->dtype),
            dtype_name(port->dtype));
    // Writers are careless about the shapes in a sequence, and runtimes do not check them.
    if (port->rank < 0 || port->is_sequence)
        return;
    bool fits = port->rank == x->rank;
    for (int axis = 0; fits && axis < port->rank; axis++)
        fits = port->shape[axis] < 0 || port->shape[axis] == x->shape[axis];
    REQUIRE(scope, fits, BK_ERROR_SHAPE,
            "the input \"%s\" has shape %s, but the model takes %s, where -1 is any size. To vary a size, export the "
            "model with that axis dynamic",
            name, SHAPE_TEXT(x), SHAPE_TEXT(port));
}

void check_call(Scope *scope, const OnnxModel *model, Arguments inputs, int output_count) {
    REQUIRE(scope, inputs.port_count == model->inputs.count, BK_ERROR_ARGUMENT, "the model takes %d inputs, but got %d",
            model->inputs.count, inputs.port_count);
    REQUIRE(scope, output_count <= model->outputs.count, BK_ERROR_ARGUMENT,
            "the model has %d outputs, but %d were asked for", model->outputs.count, output_count);
    for (int i = 0, next = 0; i < inputs.port_count && !scope->error; i++) {
        const OnnxPort *port = &model->inputs.items[i];
        const int length = length_at(inputs, i);
        REQUIRE(scope, length == EMPTY_OPTIONAL ? port->is_optional : (length >= 0) == port->is_sequence, BK_ERROR_TYPE,
                "the input \"%s\" is %s, but the model takes %s", name_of(model, port), length_text(length),
                slot_kind_text(port->is_sequence ? SLOT_SEQUENCE : SLOT_TENSOR));
        for (int k = 0; k < tensors_at(inputs, i); k++)
            check_tensor(scope, name_of(model, port), port, inputs.tensors.items[next++]);
    }
}

void take_tensors(Scope *scope, const OnnxModel *model, Arguments outputs, Tensor **tensors) {
    for (int i = 0; i < outputs.port_count; i++)
        if (REQUIRE(scope, length_at(outputs, i) == ONE_TENSOR, BK_ERROR_TYPE,
                    "the output \"%s\" is %s, but this call can give only tensors",
                    name_of(model, &model->outputs.items[i]), length_text(length_at(outputs, i))))
            tensors[i] = outputs.tensors.items[i];
}

static Arguments spread_out(Scope *scope, const Nested *values) {
    if (!REQUIRE(scope, is_sequence(values), BK_ERROR_TYPE, "the inputs are %s, but must be a list or a tuple",
                 kind_name(values->kind)))
        return (Arguments){0};
    Tensor **tensors = (Tensor **)scope_allocate(scope, (size_t)values->size, sizeof(Tensor *));
    int *lengths = scope_allocate(scope, (size_t)values->count, sizeof *lengths);
    Arguments arguments = {{tensors, 0}, (int)values->count, lengths};
    for (int port = 0; port < arguments.port_count && !scope->error; port++) {
        const Nested *value = item_at(values, port);
        lengths[port] = is_sequence(value)             ? (int)value->count
                        : value->kind == BK_VALUE_NONE ? EMPTY_OPTIONAL
                                                       : ONE_TENSOR;
        for (int i = 0; i < tensors_at(arguments, port); i++) {
            const Nested *item = is_sequence(value) ? item_at(value, i) : value;
            if (REQUIRE(scope, item->kind == BK_VALUE_TENSOR, BK_ERROR_TYPE, "input %d holds %s, not a tensor", port,
                        kind_name(item->kind)))
                tensors[arguments.tensors.count++] = item->tensor;
        }
    }
    return arguments;
}

static Nested *gather_up(Scope *scope, Arguments arguments) {
    NestedList ports = {0};
    for (int port = 0, next = 0; port < arguments.port_count; port++) {
        const int length = length_at(arguments, port);
        NestedList items = {0};
        for (int i = 0; i < length; i++)
            nested_append(scope, &items, nested_tensor(scope, arguments.tensors.items[next++]));
        nested_append(scope, &ports,
                      length == ONE_TENSOR       ? nested_tensor(scope, arguments.tensors.items[next++])
                      : length == EMPTY_OPTIONAL ? nested_none()
                                                 : nested_collect(scope, BK_VALUE_LIST, &items));
    }
    return nested_collect(scope, BK_VALUE_TUPLE, &ports);
}

Nested *onnx_run(Scope *scope, Layer *layer, const Nested *inputs) {
    const Arguments arguments = spread_out(scope, inputs);
    const int output_count = ((const OnnxModel *)layer->data)->outputs.count;
    capture_depends_on(scope, layer->version);
    if (scope->error)
        return nested_none();
    return gather_up(scope, (tracer_of(scope) ? trace_model : call_model)(scope, layer, arguments, output_count));
}
