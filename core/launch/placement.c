#include "core/launch/placement.h"

#include "core/formula/request.h"
#include "core/launch/submit.h"
#include "core/plan/capture/capture.h"

Buffer *buffer_in_scope(Scope *scope, Device *device, size_t bytes, Layout layout) {
    Buffer *buffer = NULL;
    if (scope->error || !scope_check(scope, buffer_new(device, bytes, layout, scope->context->capture, &buffer)) ||
        !scope_own(scope, buffer))
        return NULL;
    if (buffer->pending)
        capture_adopt(scope, buffer);
    return scope->error ? NULL : buffer;
}

static Layout layout_from(int64_t channels, int64_t pixels) {
    return channels > 1 && pixels > 1 ? (Layout){channels, pixels} : (Layout){0};
}

Layout order_layout(Order order, int rank, const int64_t *shape) {
    return order == CHANNELS_LAST && rank > 2 ? layout_from(shape[1], shape_product(shape + 2, rank - 2)) : (Layout){0};
}

// A logical offset has three digits: outer, channel and pixel. A view has strides in a channels-last buffer if
// walking it never carries from one digit into the next.
static bool translate(const Tensor *tensor, Layout layout, Placement *place) {
    place->offset = tensor->offset;
    memcpy(place->strides, tensor->strides, sizeof place->strides);
    if (layout_is_plain(layout) || element_count(tensor) == 0)
        return true;
    const int64_t block = layout.channels * layout.pixels;
    int64_t channel[2], pixel[2]; // the lowest and the highest reached
    channel[0] = channel[1] = tensor->offset % block / layout.pixels;
    pixel[0] = pixel[1] = tensor->offset % layout.pixels;
    place->offset = tensor->offset / block * block + pixel[0] * layout.channels + channel[0];
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t stride = tensor->strides[axis], steps = tensor->shape[axis] - 1;
        const int64_t channel_step = stride % block / layout.pixels, pixel_step = stride % layout.pixels;
        channel[stride > 0] += channel_step * steps;
        pixel[stride > 0] += pixel_step * steps;
        place->strides[axis] = stride / block * block + pixel_step * layout.channels + channel_step;
    }
    return channel[0] >= 0 && channel[1] < layout.channels && pixel[0] >= 0 && pixel[1] < layout.pixels;
}

// False if the view has no strides in its buffer.
static bool peek(const Tensor *tensor, Placement *place) {
    if (!tensor->storage)
        return false;
    Buffer *buffer = storage_buffer(tensor->storage);
    const Layout layout = buffer->layout;
    release(buffer);
    return translate(tensor, layout, place);
}

Layout layout_of(const Tensor *tensor) {
    Placement place;
    if (tensor->rank < 2 || !peek(tensor, &place))
        return (Layout){0};
    // From the last axis back: a run of pixel axes, then a run of channel axes that are all faster than those.
    int64_t channels = 1, pixels = 1, fastest_pixel = 0, previous = 0;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        const int64_t stride = llabs(place.strides[axis]), extent = tensor->shape[axis];
        if (extent == 1)
            continue;
        if (!stride)
            break;
        fastest_pixel = fastest_pixel ? fastest_pixel : stride;
        if (stride < fastest_pixel)
            channels *= extent;
        else if (channels == 1 && stride >= previous)
            pixels *= extent;
        else
            break;
        previous = stride;
    }
    return layout_from(channels, pixels);
}

Order order_of(const Tensor *tensor) {
    const Layout layout = layout_of(tensor);
    const bool last = tensor->rank > 2 && !layout_is_plain(layout) && layout.channels == tensor->shape[1];
    return last ? CHANNELS_LAST : ROW_MAJOR;
}

static bool lies_dense(const Tensor *tensor, const Placement *place, Order order) {
    int64_t stride = 1;
    for (int position = tensor->rank - 1; position >= 0; position--) {
        int axis = position;
        if (order == CHANNELS_LAST && position > 0)
            axis = position == tensor->rank - 1 ? 1 : position + 1;
        if (tensor->shape[axis] != 1 && place->strides[axis] != stride)
            return false;
        stride *= tensor->shape[axis];
    }
    return true;
}

void stride_reach(int rank, const int64_t *shape, const int64_t *strides, int64_t *low, int64_t *high) {
    *low = *high = 0;
    for (int axis = 0; axis < rank; axis++)
        *(strides[axis] < 0 ? low : high) += strides[axis] * (shape[axis] - 1);
}

void submit_copy(Scope *scope, DType dtype, int rank, const int64_t *shape, const Placement *to,
                 const Placement *from) {
    MapCall call = {.map = {rank, 1, 1, 1, .code = {{CODE_LOAD, (uint8_t)dtype_lane(dtype)}}}};
    memcpy(call.map.shape, shape, (size_t)rank * sizeof *shape);
    map_call_bind(&call, 0, dtype, from);
    map_call_bind(&call, 1, dtype, to);
    submit_map(scope, to->buffer->device, &call);
}

// At most one of the two is channels-last, unless they are alike.
static void copy_directly(Scope *scope, Buffer *to, Buffer *from, DType dtype) {
    const Layout layout = layout_is_plain(to->layout) ? from->layout : to->layout;
    const int64_t channels = MAX(layout.channels, 1), pixels = MAX(layout.pixels, 1);
    const int64_t shape[] = {(int64_t)to->bytes / dtype_size(dtype) / channels / pixels, channels, pixels};
    Placement places[2];
    for (int i = 0; i < 2; i++) {
        Buffer *buffer = i ? from : to;
        const bool plain = layout_is_plain(buffer->layout);
        places[i] = (Placement){buffer, 0, {channels * pixels, plain ? pixels : 1, plain ? 1 : channels}};
    }
    submit_copy(scope, dtype, COUNT_OF(shape), shape, &places[0], &places[1]);
}

void copy_buffer(Scope *scope, Buffer *to, Buffer *from, DType dtype) {
    if (!scope->error && !layout_is_plain(to->layout) && !layout_is_plain(from->layout) &&
        !layout_equals(to->layout, from->layout)) {
        Buffer *plain = buffer_in_scope(scope, from->device, from->bytes, (Layout){0});
        if (plain)
            copy_directly(scope, plain, from, dtype);
        from = plain;
    }
    if (!scope->error && to->bytes)
        copy_directly(scope, to, from, dtype);
}

static Buffer *laid_out_copy(Scope *scope, Buffer *buffer, DType dtype, Layout layout) {
    Buffer *copy = buffer ? buffer_in_scope(scope, buffer->device, buffer->bytes, layout) : NULL;
    if (copy)
        copy_buffer(scope, copy, buffer, dtype);
    return scope->error ? NULL : copy;
}

// Gives the new buffer, or null if the scope fails. A deferred call lays out a storage from outside at once, so that
// a failure further on cannot leave it without values.
static Buffer *swap_layout(Scope *scope, Storage *storage, Buffer *buffer, DType dtype, Layout layout) {
    Capture *capture = scope->context->capture;
    if (capture_is_strict(scope->context)) {
        capture_keep_original(scope, storage, buffer);
    } else if (capture && !buffer->pending) {
        if (capture_has_used(scope, storage))
            capture_split(scope, "writes a tensor from outside in another memory order than it has read it in");
        capture_pause(scope);
    }
    Buffer *copy = laid_out_copy(scope, buffer, dtype, layout);
    capture_resume(scope, capture);
    if (copy)
        release(storage_exchange(storage, retain(copy)));
    return copy;
}

void storage_lay_out(Scope *scope, Storage *storage, DType dtype, Layout layout) {
    Buffer *buffer = scope->error ? NULL : scope_own(scope, storage_buffer(storage));
    if (buffer && !layout_equals(buffer->layout, layout))
        swap_layout(scope, storage, buffer, dtype, layout);
}

static bool can_map_into(const Tensor *tensor, const Buffer *source, const void *data, size_t bytes) {
    const uintptr_t from = (uintptr_t)source->data, to = (uintptr_t)data;
    return tensor->device->backend->host_memory && to % (uintptr_t)dtype_size(tensor->dtype) == 0 &&
           (to + bytes <= from || from + source->bytes <= to);
}

static void map_into(Scope *scope, const Tensor *tensor, const Placement *source, void *data, size_t bytes) {
    Placement target = {0};
    if (!scope_check(scope, buffer_wrap(tensor->device, data, bytes, NULL, NULL, &target.buffer)) ||
        !scope_own(scope, target.buffer))
        return;
    row_major_strides(tensor->rank, tensor->shape, target.strides);
    submit_copy(scope, tensor->dtype, tensor->rank, tensor->shape, &target, source);
}

void copy_to_host(Scope *scope, Tensor *tensor, void *data) {
    const int64_t size = dtype_size(tensor->dtype);
    const size_t bytes = (size_t)(element_count(tensor) * size);
    Placement place = place_for_reading(scope, tensor);
    if (place.buffer && !lies_dense(tensor, &place, ROW_MAJOR)) {
        if (can_map_into(tensor, place.buffer, data, bytes)) { // which saves a copy and a pass over it
            map_into(scope, tensor, &place, data, bytes);
            return;
        }
        place = place_copy(scope, tensor, (Layout){0});
    }
    if (!scope->error)
        scope_check(scope, tensor->device->backend->download(tensor->device, data,
                                                             (char *)place.buffer->data + place.offset * size, bytes));
}

static Buffer *current_buffer(Scope *scope, Tensor *tensor) {
    capture_touch(scope, tensor);
    Buffer *buffer = scope->error ? NULL : scope_own(scope, storage_buffer(tensor->storage));
    if (buffer && (scope->context->capture || buffer->pending))
        capture_use(scope, tensor, buffer);
    return scope->error ? NULL : buffer;
}

Placement place_for_reading(Scope *scope, Tensor *tensor) {
    if (!tensor->storage)
        tensor = copy_laid_out(scope, tensor, tensor->dtype, &(Layout){0});
    Placement place = {scope->error ? NULL : current_buffer(scope, tensor)};
    if (place.buffer && !translate(tensor, place.buffer->layout, &place)) {
        // A capture leaves outside storage as it found it.
        const bool may_change = !scope->context->capture || place.buffer->pending;
        place.buffer = laid_out_copy(scope, place.buffer, tensor->dtype, (Layout){0});
        if (place.buffer && may_change) {
            tensor->storage->stays_plain = true;
            release(storage_exchange(tensor->storage, retain(place.buffer)));
        }
        translate(tensor, (Layout){0}, &place);
    }
    return place;
}

Placement place_for_writing(Scope *scope, Tensor *tensor, bool replaces) {
    Placement place = {scope->error ? NULL : current_buffer(scope, tensor)};
    if (!place.buffer)
        return place;
    if (!translate(tensor, place.buffer->layout, &place)) {
        tensor->storage->stays_plain = true;
        swap_layout(scope, tensor->storage, place.buffer, tensor->dtype, (Layout){0});
        place.buffer = current_buffer(scope, tensor);
        translate(tensor, (Layout){0}, &place);
    } else if (replaces && place.buffer->pending && covers_storage(tensor) && tensor->storage->version &&
               (place.buffer = buffer_in_scope(scope, tensor->device, place.buffer->bytes, place.buffer->layout))) {
        // A buffer that is written once is one that a plan can fuse away.
        release(storage_exchange(tensor->storage, retain(place.buffer)));
    }
    if (scope->error)
        return (Placement){0};
    storage_count_write(tensor->storage);
    return place;
}

Placement place_copy(Scope *scope, Tensor *tensor, Layout layout) {
    const int64_t grad = mode_swap(scope, BK_MODE_GRAD, 0);
    Tensor *copy = copy_laid_out(scope, tensor, tensor->dtype, &layout);
    mode_swap(scope, BK_MODE_GRAD, grad);
    return place_for_reading(scope, copy);
}

Placement place_dense(Scope *scope, Tensor *tensor, Order order) {
    const Placement place = place_for_reading(scope, tensor);
    if (!place.buffer || lies_dense(tensor, &place, order))
        return place;
    return place_copy(scope, tensor, order_layout(order, tensor->rank, tensor->shape));
}

void prefer_channels_last(Scope *scope, Tensor *filters) {
    if (scope->error || !covers_storage(filters) || filters->device == &meta_device ||
        storage_is_pinned(filters->storage) || filters->storage->stays_plain ||
        capture_has_used(scope, filters->storage))
        return;
    Capture *capture = capture_pause(scope);
    storage_lay_out(scope, filters->storage, filters->dtype,
                    order_layout(CHANNELS_LAST, filters->rank, filters->shape));
    capture_resume(scope, capture);
}

Placement place_row_major_for_writing(Scope *scope, Tensor *tensor) {
    if (!REQUIRE(scope, tensor->storage && is_contiguous(tensor), BK_ERROR_ARGUMENT,
                 "a kernel's output of shape %s is not contiguous", SHAPE_TEXT(tensor)) ||
        !current_buffer(scope, tensor))
        return (Placement){0};
    storage_lay_out(scope, tensor->storage, tensor->dtype, (Layout){0});
    return place_for_writing(scope, tensor, false);
}
