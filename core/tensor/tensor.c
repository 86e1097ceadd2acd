#include "core/tensor/tensor.h"

#include "core/tensor/layout.h"
#include "core/tensor/observer.h"

static void destroy_tensor(void *object) {
    Tensor *tensor = object;
    release(tensor->storage);
    release(tensor->node);
    release(tensor->grad);
    release(tensor->hook);
    release(tensor->hooks);
    release(tensor->base);
    free(tensor);
}

const ObjectKind tensor_kind = {"tensor", destroy_tensor};

Tensor *failed_tensor(void) {
    // Ones everywhere, so that code which goes on with it neither divides by zero nor indexes before the shape.
    static Tensor failed = {{&tensor_kind, IMMORTAL}, BK_F32, 3, {1, 1, 1, 1, 1, 1, 1, 1}, .device = &meta_device,
                            .kind = TENSOR_INDEX};
    return &failed;
}

// Contiguous, and without a storage. Null if the scope fails.
static Tensor *handle_new(Scope *scope, const Spec *spec, TensorKind kind) {
    Tensor *tensor = scope->error ? NULL : scope_own(scope, object_new(&tensor_kind, sizeof *tensor));
    if (!tensor)
        return NULL;
    tensor->dtype = spec->dtype;
    tensor->rank = spec->rank;
    tensor->device = spec->device;
    tensor->kind = kind;
    tensor->birth = capture_birth(scope);
    memcpy(tensor->shape, spec->shape, (size_t)spec->rank * sizeof(int64_t));
    row_major_strides(spec->rank, spec->shape, tensor->strides);
    return tensor;
}

Buffer *buffer_in_scope(Scope *scope, Device *device, size_t bytes, Layout layout) {
    Buffer *buffer = NULL;
    if (scope->error || !scope_check(scope, buffer_new(device, bytes, layout, scope->context->observer, &buffer)) ||
        !scope_own(scope, buffer))
        return NULL;
    if (buffer->pending)
        scope->context->observer->calls->adopt(scope, buffer);
    return scope->error ? NULL : buffer;
}

Tensor *tensor_on_buffer(Scope *scope, const Spec *spec, Buffer *buffer) {
    Tensor *tensor = handle_new(scope, spec, TENSOR_MEMORY);
    if (tensor && !(tensor->storage = storage_new(retain(buffer), (int64_t)buffer->bytes / dtype_size(spec->dtype))))
        scope_check(scope, out_of_memory());
    return scope->error ? failed_tensor() : tensor;
}

Tensor *tensor_new_laid_out(Scope *scope, const Spec *spec, Layout layout) {
    if (!check_shape(scope, spec->dtype, spec->rank, spec->shape) ||
        !REQUIRE(scope, spec->device, BK_ERROR_ARGUMENT, "a tensor is needed where a plain number was given"))
        return failed_tensor();
    const size_t bytes = (size_t)(shape_product(spec->shape, spec->rank) * dtype_size(spec->dtype));
    Buffer *buffer = buffer_in_scope(scope, spec->device, bytes, bytes ? layout : (Layout){0});
    return buffer ? tensor_on_buffer(scope, spec, buffer) : failed_tensor();
}

Tensor *tensor_new(Scope *scope, const Spec *spec, Order order) {
    if (!check_shape(scope, spec->dtype, spec->rank, spec->shape))
        return failed_tensor();
    return tensor_new_laid_out(scope, spec, order_layout(order, spec->rank, spec->shape));
}

Tensor *tensor_new_like(Scope *scope, const Tensor *model, DType dtype) {
    Spec spec = spec_of(model);
    spec.dtype = dtype;
    return tensor_new_laid_out(scope, &spec, layout_of(model));
}

Tensor *tensor_wrap(Scope *scope, const Spec *spec, const int64_t *strides, void *data, bk_destructor destructor,
                    void *user) {
    if (!check_shape(scope, spec->dtype, spec->rank, spec->shape))
        return failed_tensor();
    const int64_t size = dtype_size(spec->dtype), limit = INT64_MAX / 16 / MAX_RANK;
    const bool empty = shape_product(spec->shape, spec->rank) == 0;
    int64_t steps[MAX_RANK], low = 0, high = 0;
    row_major_strides(spec->rank, spec->shape, steps);
    for (int axis = 0; axis < spec->rank && !empty; axis++) {
        int64_t reach;
        steps[axis] = strides && spec->shape[axis] > 1 ? strides[axis] : steps[axis];
        const bool fits = !__builtin_mul_overflow(steps[axis], spec->shape[axis] - 1, &reach);
        if (REQUIRE(scope, fits && reach > -limit && reach < limit, BK_ERROR_SHAPE,
                    "the stride %" PRId64 " overflows with the shape %s", steps[axis], SHAPE_TEXT(spec)))
            *(reach < 0 ? &low : &high) += reach;
    }
    Buffer *buffer = NULL;
    if (!REQUIRE(scope, spec->device != &meta_device, BK_ERROR_DEVICE, "'meta' has no memory to wrap") ||
        !REQUIRE(scope, data || empty, BK_ERROR_ARGUMENT, "the data of a tensor of shape %s is null",
                 SHAPE_TEXT(spec)) ||
        !REQUIRE(scope, (uintptr_t)data % (uintptr_t)size == 0, BK_ERROR_ARGUMENT,
                 "the address %p is not aligned for %s. Copy the data instead", data, dtype_name(spec->dtype)) ||
        !scope_check(scope, buffer_wrap(spec->device, empty ? NULL : (char *)data + low * size,
                                        empty ? 0 : (size_t)((high - low + 1) * size), NULL, user, &buffer)) ||
        !scope_own(scope, buffer))
        return failed_tensor();
    Tensor *tensor = tensor_on_buffer(scope, spec, buffer);
    if (!scope->error) {
        buffer->destructor = destructor;
        tensor->offset = -low;
        memcpy(tensor->strides, steps, (size_t)spec->rank * sizeof(int64_t));
    }
    return tensor;
}

static Tensor *number_of(Scope *scope, DType dtype, TensorKind kind, Arg value) {
    Tensor *tensor = handle_new(scope, &(Spec){.dtype = dtype}, kind);
    if (!tensor)
        return failed_tensor();
    tensor->value = value;
    return tensor;
}

Tensor *number(Scope *scope, double value) { return number_of(scope, BK_F64, TENSOR_NUMBER, (Arg){.real = value}); }

Tensor *integer(Scope *scope, int64_t value) {
    return number_of(scope, BK_I64, TENSOR_NUMBER, (Arg){.integer = value});
}

Tensor *random_key(Scope *scope) {
    if (scope->error)
        return failed_tensor();
    const Observer *observer = scope->context->observer;
    if (observer)
        return number_of(scope, BK_I64, TENSOR_RANDOM_KEY, (Arg){.integer = observer->calls->draw(scope)});
    return integer(scope, generator_draw(scope->context->generator));
}

Tensor *positions(Scope *scope, Device *device, int rank, const int64_t *shape) {
    if (!check_shape(scope, BK_I64, rank, shape))
        return failed_tensor();
    Spec spec = {.dtype = BK_I64, .rank = rank, .device = device};
    for (int axis = 0; axis < rank; axis++)
        spec.shape[axis] = shape[axis];
    Tensor *tensor = handle_new(scope, &spec, TENSOR_INDEX);
    return tensor ? tensor : failed_tensor();
}

Tensor *positions_along(Scope *scope, Device *device, int rank, int axis, int64_t extent) {
    int64_t shape[MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    shape[axis] = extent;
    return positions(scope, device, rank, shape);
}

static void set_geometry(Tensor *tensor, int rank, const int64_t *shape, const int64_t *strides, int64_t offset) {
    tensor->rank = rank;
    tensor->offset = offset;
    for (int axis = 0; axis < MAX_RANK; axis++) {
        tensor->shape[axis] = axis < rank ? shape[axis] : 0;
        tensor->strides[axis] = axis < rank ? strides[axis] : 0;
    }
}

Tensor *tensor_alias(Scope *scope, const Tensor *tensor, int rank, const int64_t *shape, const int64_t *strides,
                     int64_t offset) {
    capture_touch(scope, tensor);
    Tensor *alias = handle_new(scope, &(Spec){.dtype = tensor->dtype, .device = tensor->device}, tensor->kind);
    if (!alias)
        return failed_tensor();
    set_geometry(alias, rank, shape, strides, offset);
    alias->storage = retain(tensor->storage);
    alias->value = tensor->value;
    return alias;
}

Tensor *detach(Scope *scope, const Tensor *tensor) {
    return tensor_alias(scope, tensor, tensor->rank, tensor->shape, tensor->strides, tensor->offset);
}

void tensor_show(Tensor *tensor, const Tensor *source) {
    Storage *old = tensor->storage;
    tensor->storage = retain(source->storage);
    if (old && old->is_parameter && tensor->storage)
        tensor->storage->is_parameter = true;
    tensor->dtype = source->dtype;
    tensor->device = source->device;
    set_geometry(tensor, source->rank, source->shape, source->strides, source->offset);
    release(old);
}
