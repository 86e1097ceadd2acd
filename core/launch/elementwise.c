#include "core/launch/elementwise.h"

Placement broadcast_placement(int rank, const Tensor *tensor, Placement place) {
    Placement result = {place.buffer, place.offset};
    for (int axis = MAX(tensor->rank - rank, 0); axis < tensor->rank; axis++)
        result.strides[axis + rank - tensor->rank] = tensor->shape[axis] == 1 ? 0 : place.strides[axis];
    return result;
}

void map_call_read(Scope *scope, MapCall *call, int position, Tensor *tensor) {
    Operand *operand = &call->map.operands[position];
    if (tensor->kind == TENSOR_INDEX) {
        Placement place = {0};
        memcpy(place.strides, tensor->strides, sizeof place.strides);
        *operand = (Operand){OPERAND_INDEX, BK_I64};
        memcpy(operand->strides, broadcast_placement(call->map.rank, tensor, place).strides, sizeof place.strides);
        call->bindings[position] = (Binding){.arg.integer = tensor->offset};
    } else if (tensor->kind != TENSOR_MEMORY) {
        *operand = (Operand){OPERAND_SCALAR, tensor->dtype == BK_F64 ? BK_F64 : BK_I64};
        call->bindings[position] = (Binding){NULL, tensor->value, tensor->kind == TENSOR_RANDOM_KEY};
    } else {
        const Placement place = broadcast_placement(call->map.rank, tensor, place_for_reading(scope, tensor));
        map_call_bind(call, position, tensor->dtype, &place);
    }
}

void map_call_write(Scope *scope, MapCall *call, int position, Tensor *tensor, int value) {
    const Placement place = broadcast_placement(call->map.rank, tensor, place_for_writing(scope, tensor, true));
    map_call_bind(call, position, tensor->dtype, &place);
    call->map.operands[position].value = value;
}

// Stores the one input in `output`, or the sum of two.
static void store_sum(Scope *scope, Tensor *output, Tensors inputs, DType lane) {
    if (scope->error || element_count(output) == 0)
        return;
    MapCall call = {.map = {output->rank, inputs.count, 1}};
    memcpy(call.map.shape, output->shape, sizeof call.map.shape);
    int value = inputs.count ? 0 : map_emit(&call.map, CODE_CONSTANT, lane, 0, 0, 0, 0);
    for (int i = 0; i < inputs.count; i++) {
        map_call_read(scope, &call, i, inputs.items[i]);
        const int loaded = map_emit(&call.map, CODE_LOAD, lane, i, 0, 0, 0);
        value = i ? map_emit(&call.map, CODE_ADD, lane, value, loaded, 0, 0) : loaded;
    }
    map_call_write(scope, &call, inputs.count, output, value);
    submit_map(scope, output->device, &call);
}

Tensor *launch_copy(Scope *scope, Tensor *tensor, Layout layout) {
    Spec spec = spec_of(tensor);
    if (!spec.device)
        scope_check(scope, device_open("cpu", &spec.device));
    Tensor *copy = tensor_new_laid_out(scope, &spec, layout);
    store_sum(scope, copy, TENSORS(tensor), dtype_lane(spec.dtype));
    return scope->error ? failed_tensor() : copy;
}

void launch_fill(Scope *scope, Tensor *tensor, double value) {
    // An integer lane would round 0.5 to false.
    const DType lane = tensor->dtype == BK_BOOL ? BK_F64 : dtype_lane(tensor->dtype);
    store_sum(scope, tensor, TENSORS(number(scope, value)), lane);
}

void launch_add(Scope *scope, Tensor *tensor, Tensor *addend) {
    store_sum(scope, tensor, TENSORS(tensor, addend), dtype_lane(tensor->dtype));
}

static Tensor *filled(Scope *scope, Tensor *tensor, double value) {
    launch_fill(scope, tensor, value);
    return scope->error ? failed_tensor() : tensor;
}

Tensor *tensor_full(Scope *scope, const Spec *spec, Order order, double value) {
    return filled(scope, tensor_new(scope, spec, order), value);
}

Tensor *tensor_zeros(Scope *scope, const Spec *spec, Order order) {
    Tensor *zeros = tensor_new(scope, spec, order);
    store_sum(scope, zeros, (Tensors){0}, dtype_lane(spec->dtype));
    return scope->error ? failed_tensor() : zeros;
}

Tensor *tensor_full_like(Scope *scope, const Tensor *model, double value) {
    return filled(scope, tensor_new_like(scope, model, model->dtype), value);
}
