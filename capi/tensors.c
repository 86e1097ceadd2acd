// Making, describing and reading tensors.
#include "capi/check.h"
#include "core/autograd/autograd.h"
#include "core/autograd/views.h"
#include "core/launch/host.h"

static bk_error *make_spec(const char *function, Device *device, int32_t dtype, int32_t rank, const int64_t *shape,
                           Spec *spec) {
    if (!object_is(device, &device_kind))
        return wrong_handle(device, &device_kind, function, "device");
    const int most = MAX_RANK - dtype_is_complex(dtype);
    if (rank < 0 || rank > most)
        return fail(BK_ERROR_SHAPE, "a %stensor has 0 to %d axes, not %d", most < MAX_RANK ? "complex " : "", most,
                    rank);
    if (rank && !shape)
        return fail(BK_ERROR_ARGUMENT, "%s: shape is null", function);
    *spec = (Spec){part_type(dtype), rank, .device = device};
    for (int axis = 0; axis < rank; axis++)
        spec->shape[axis] = shape[axis];
    if (dtype_is_complex(dtype))
        spec->shape[spec->rank++] = 2;
    return NULL;
}

bk_error *bk_tensor_new(bk_context *context, bk_device *device, int32_t dtype, int32_t rank, const int64_t *shape,
                        const void *data, bk_tensor **tensor) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(tensor);
    Spec spec;
    TRY(make_spec(__func__, device, dtype, rank, shape, &spec));
    Scope scope;
    scope_open(&scope, context);
    Tensor *made = mark_complex(&scope, tensor_from_host(&scope, &spec, data), dtype_is_complex(dtype));
    return hand_over(&scope, &made, 1, tensor);
}

// For calls that compute nothing, and so take no context.
static Context no_context;

bk_error *bk_tensor_wrap(bk_device *device, int32_t dtype, int32_t rank, const int64_t *shape, const int64_t *strides,
                         void *data, bk_destructor destructor, void *user, bk_tensor **tensor) {
    EXPECT_POINTER(tensor);
    Spec spec;
    TRY(make_spec(__func__, device, dtype, rank, shape, &spec));
    int64_t paired[MAX_RANK];
    if (strides && dtype_is_complex(dtype)) {
        for (int axis = 0; axis < rank; axis++)
            paired[axis] =
                2 * MAX(MIN(strides[axis], INT64_MAX / 2), INT64_MIN / 2); // tensor_wrap refuses such extremes
        paired[rank] = 1;
        strides = paired;
    }
    Scope scope;
    scope_open(&scope, &no_context);
    Tensor *made =
        mark_complex(&scope, tensor_wrap(&scope, &spec, strides, data, destructor, user), dtype_is_complex(dtype));
    return hand_over(&scope, &made, 1, tensor);
}

static bk_error *make_number(DType dtype, Arg value, bk_tensor **to) {
    Scope scope;
    scope_open(&scope, &no_context);
    Tensor *made = dtype == BK_F64 ? number(&scope, value.real) : integer(&scope, value.integer);
    if (!scope.error)
        made->dtype = dtype;
    return hand_over(&scope, &made, 1, to);
}

bk_error *bk_number_float(double value, bk_tensor **number) {
    EXPECT_POINTER(number);
    return make_number(BK_F64, (Arg){.real = value}, number);
}

bk_error *bk_number_int(int64_t value, bk_tensor **number) {
    EXPECT_POINTER(number);
    return make_number(BK_I64, (Arg){.integer = value}, number);
}

bk_error *bk_number_bool(int32_t value, bk_tensor **number) {
    EXPECT_POINTER(number);
    return make_number(BK_BOOL, (Arg){.integer = value != 0}, number);
}

bk_error *bk_number_complex(double real, double imaginary, bk_tensor **number) {
    EXPECT_POINTER(number);
    TRY(make_number(BK_F64, (Arg){.real = real}, number));
    (*number)->is_complex = true;
    (*number)->imaginary = imaginary;
    return NULL;
}

bk_error *bk_tensor_describe(const bk_tensor *tensor, int32_t *dtype, int32_t *rank, int64_t *shape, int64_t *strides) {
    EXPECT(tensor, tensor_kind);
    if (dtype)
        *dtype = shown_type(tensor);
    if (rank)
        *rank = shown_rank(tensor);
    if (shape)
        memcpy(shape, tensor->shape, (size_t)shown_rank(tensor) * sizeof *shape);
    for (int axis = 0; strides && axis < shown_rank(tensor); axis++)
        strides[axis] = tensor->strides[axis] / (tensor->is_complex ? 2 : 1);
    return NULL;
}

bk_error *bk_tensor_device(const bk_tensor *tensor, bk_device **device) {
    EXPECT(tensor, tensor_kind);
    EXPECT_POINTER(device);
    *device = tensor->device;
    return NULL;
}

bk_error *bk_tensor_write_count(const bk_tensor *tensor, int64_t *count) {
    EXPECT(tensor, tensor_kind);
    EXPECT_POINTER(count);
    *count = tensor->storage ? (int64_t)tensor->storage->version : 0;
    return NULL;
}

bk_error *bk_tensor_read(bk_context *context, bk_tensor *tensor, void *data, int64_t bytes) {
    EXPECT(context, context_kind);
    EXPECT_TENSOR(tensor);
    const int64_t size = element_count(tensor) * dtype_size(tensor->dtype);
    if (bytes != size)
        return fail(BK_ERROR_ARGUMENT, "%s: a tensor of shape %s and type %s has %" PRId64 " bytes, not %" PRId64,
                    __func__, SHAPE_TEXT(tensor), dtype_name(tensor->dtype), size, bytes);
    if (size)
        EXPECT_POINTER(data);
    Scope scope;
    scope_open(&scope, context);
    tensor_read(&scope, tensor, data);
    return scope_close(&scope);
}

bk_error *bk_tensor_borrow(bk_context *context, bk_tensor *tensor, void **data, bk_loan **loan) {
    EXPECT(context, context_kind);
    EXPECT_TENSOR(tensor);
    EXPECT_POINTER(data);
    EXPECT_POINTER(loan);
    Scope scope;
    scope_open(&scope, context);
    bk_loan *made = tensor_lend(&scope, tensor, data);
    if (made)
        *loan = retain(made);
    return scope_close(&scope);
}

bk_error *bk_tensor_note_write(bk_tensor *tensor) {
    EXPECT_TENSOR(tensor);
    storage_count_write(tensor->storage);
    return NULL;
}

bk_error *bk_tensor_set_data(bk_context *context, bk_tensor *tensor, bk_tensor *source) {
    EXPECT(context, context_kind);
    EXPECT_TENSOR(tensor);
    EXPECT_TENSOR(source);
    if (tensor->is_complex != source->is_complex)
        return fail(BK_ERROR_TYPE, "a real tensor cannot take complex data, nor a complex one real data");
    Scope scope;
    scope_open(&scope, context);
    tensor_set_data(&scope, tensor, source);
    return scope_close(&scope);
}

bk_error *bk_tensor_storage_id(const bk_tensor *tensor, uint64_t *id) {
    EXPECT_TENSOR(tensor);
    EXPECT_POINTER(id);
    *id = storage_serial(tensor->storage);
    return NULL;
}

bk_error *bk_tensor_deep_copy(bk_context *context, bk_tensor *tensor, bk_tensor *earlier, bk_tensor **copy) {
    EXPECT(context, context_kind);
    EXPECT_TENSOR(tensor);
    if (earlier)
        EXPECT_TENSOR(earlier);
    EXPECT_POINTER(copy);
    Scope scope;
    scope_open(&scope, context);
    Tensor *made = mark_complex(&scope, deep_copy(&scope, tensor, earlier), tensor->is_complex);
    return hand_over(&scope, &made, 1, copy);
}
