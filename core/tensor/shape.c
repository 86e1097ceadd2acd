// Questions about shapes, types and devices.
#include "core/tensor/tensor.h"

Spec spec_of(const Tensor *tensor) {
    Spec spec = {.dtype = tensor->dtype, .rank = tensor->rank, .device = tensor->device};
    memcpy(spec.shape, tensor->shape, sizeof spec.shape);
    return spec;
}

bool has_shape(const Tensor *tensor, int rank, const int64_t *shape) {
    for (int axis = 0; axis < rank && tensor->rank == rank; axis++)
        if (tensor->shape[axis] != shape[axis])
            return false;
    return tensor->rank == rank;
}

void row_major_strides(int rank, const int64_t *shape, int64_t *strides) {
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        (void)__builtin_mul_overflow(stride, MAX(shape[axis], 1), &stride); // check_shape refuses what wraps
    }
}

bool is_contiguous(const Tensor *tensor) {
    int64_t stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != stride)
            return element_count(tensor) == 0;
        stride *= tensor->shape[axis];
    }
    return true;
}

bool covers_storage(const Tensor *tensor) {
    return tensor->storage && tensor->offset == 0 && element_count(tensor) == tensor->storage->count &&
           is_contiguous(tensor);
}

// Whether some steps along one axis lead as far as some along another with no shorter stride, as in sliding windows.
static bool axes_meet(const Tensor *tensor, int fine, int coarse) {
    const int64_t step = llabs(tensor->strides[fine]), leap = llabs(tensor->strides[coarse]);
    if (tensor->shape[coarse] < 2 || step > leap || leap > step * (tensor->shape[fine] - 1))
        return false;
    int64_t divisor = leap;
    for (int64_t rest = step; rest;) {
        const int64_t next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    return divisor && leap / divisor < tensor->shape[fine] && step / divisor < tensor->shape[coarse];
}

bool repeats_elements(const Tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++) {
        bool repeats = tensor->shape[axis] > 1 && tensor->strides[axis] == 0;
        for (int other = 0; other < tensor->rank && tensor->shape[axis] > 1; other++)
            repeats |= other != axis && axes_meet(tensor, axis, other);
        if (repeats)
            return element_count(tensor) > 0;
    }
    return false;
}

bool check_no_overlap(Scope *scope, const Tensor *target) {
    return REQUIRE(
        scope, !repeats_elements(target), BK_ERROR_ARGUMENT,
        "cannot write to a tensor of shape %s with strides %s, whose elements overlap in memory. Clone it first",
        SHAPE_TEXT(target), LIST_TEXT(target->strides, target->rank));
}

bool check_shape(Scope *scope, DType dtype, int rank, const int64_t *shape) {
    if (!REQUIRE(scope, dtype_is_valid(dtype), BK_ERROR_TYPE, "%d is not an element type", dtype) ||
        !REQUIRE(scope, rank >= 0 && rank <= MAX_RANK, BK_ERROR_SHAPE, "a tensor has 0 to %d axes, not %d", MAX_RANK,
                 rank))
        return false;
    int64_t bytes = 2 * (int64_t)dtype_size(dtype); // twice, to leave room for sums of offsets
    for (int axis = 0; axis < rank; axis++)
        if (!REQUIRE(scope, shape[axis] >= 0, BK_ERROR_SHAPE, "the shape %s has a negative size",
                     LIST_TEXT(shape, rank)) ||
            !REQUIRE(scope, !__builtin_mul_overflow(bytes, MAX(shape[axis], 1), &bytes), BK_ERROR_SHAPE,
                     "the size of the shape %s overflows 64 bits", LIST_TEXT(shape, rank)))
            return false;
    return true;
}

int normal_axis(Scope *scope, int64_t axis, int rank) {
    const int axes = MAX(rank, 1);
    if (!REQUIRE(scope, axis >= -axes && axis < axes, BK_ERROR_INDEX,
                 "axis %" PRId64 " is out of range for a tensor of rank %d, which takes %d to %d", axis, rank, -axes,
                 axes - 1))
        return 0;
    return (int)(axis < 0 ? axis + axes : axis);
}

DType promoted_type(Tensors tensors) {
    DType by_rank[3] = {0}; // of tensors with axes, of 0-d tensors, and of numbers
    for (int i = 0; i < tensors.count; i++) {
        const Tensor *tensor = tensors.items[i];
        if (!tensor)
            continue;
        const int standing = tensor->device ? tensor->rank == 0 : 2;
        const DType dtype = !tensor->device && tensor->dtype == BK_F64 ? BK_F32 : tensor->dtype;
        by_rank[standing] = dtype_promote(by_rank[standing], dtype);
    }
    DType result = by_rank[0];
    for (int standing = 1; standing < 3; standing++)
        if (dtype_category(by_rank[standing]) > dtype_category(result))
            result = by_rank[standing];
    return result;
}

Device *common_device(Scope *scope, Tensors tensors) {
    Device *device = NULL, *of_scalars = NULL;
    for (int i = 0; i < tensors.count; i++) {
        const Tensor *tensor = tensors.items[i];
        if (!tensor || !tensor->device)
            continue;
        if (tensor->rank == 0 && tensor->device->backend->lends_scalars)
            of_scalars = tensor->device;
        else if (REQUIRE(scope, !device || device == tensor->device, BK_ERROR_DEVICE,
                         "the inputs are on different devices, %s and %s. Move them to one with to()", device->name,
                         tensor->device->name))
            device = tensor->device;
    }
    return device ? device : of_scalars;
}
