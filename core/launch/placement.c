#include "core/launch/placement.h"

#include "core/launch/elementwise.h"
#include "core/launch/submit.h"
#include "core/tensor/claims.h"
#include "core/tensor/observer.h"
#include "core/tensor/original.h"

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
    Observer *observer = scope->context->observer;
    if (capture_is_strict(scope->context)) {
        observer->calls->keep_original(scope, storage, buffer);
    } else if (observer && !buffer->pending) {
        if (capture_has_used(scope, storage))
            capture_split(scope, "writes a tensor from outside in another memory order than it has read it in");
        capture_pause(scope);
    }
    Buffer *copy = laid_out_copy(scope, buffer, dtype, layout);
    capture_resume(scope, observer);
    if (copy)
        release(storage_exchange(storage, retain(copy)));
    return copy;
}

void storage_lay_out(Scope *scope, Storage *storage, DType dtype, Layout layout) {
    if (scope->error)
        return;
    respect_claims(scope, storage, false);
    Scope own; // so that no reference to either buffer stays behind
    scope_nest(&own, scope);
    Buffer *buffer = scope_own(&own, storage_buffer(storage));
    if (buffer && !layout_equals(buffer->layout, layout))
        swap_layout(&own, storage, buffer, dtype, layout);
    scope_check(scope, scope_close(&own));
}

char *placed_address(Scope *scope, const Placement *place, DType dtype) {
    if (scope->error || !scope_check(scope, restore_original(place->buffer)) || !place->buffer->data)
        return NULL;
    return (char *)place->buffer->data + place->offset * dtype_size(dtype);
}

static bool can_map_into(const Tensor *tensor, const Buffer *source, const void *data, size_t bytes) {
    const uintptr_t from = buffer_address(source), to = (uintptr_t)data;
    return tensor->device->backend->host_memory && to % (uintptr_t)dtype_size(tensor->dtype) == 0 &&
           (!from || to + bytes <= from || from + source->bytes <= to);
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
    const size_t bytes = (size_t)(element_count(tensor) * dtype_size(tensor->dtype));
    Placement place = place_for_reading(scope, tensor);
    if (place.buffer && !lies_dense(tensor, &place, ROW_MAJOR)) {
        if (can_map_into(tensor, place.buffer, data, bytes)) { // which saves a copy and a pass over it
            map_into(scope, tensor, &place, data, bytes);
            return;
        }
        place = place_copy(scope, tensor, (Layout){0});
    }
    const char *values = placed_address(scope, &place, tensor->dtype);
    if (values)
        scope_check(scope, tensor->device->backend->download(tensor->device, data, values, bytes));
}

// A buffer that is pending in another context's capture gets its values first.
static void use_buffer(Scope *scope, const Tensor *tensor, Buffer *buffer) {
    const Observer *observer = scope->context->observer;
    if (buffer->pending && buffer->promise && !(observer && observer->promise == buffer->promise))
        buffer->promise->fulfil(scope, buffer->promise);
    REQUIRE(scope, observer ? observer->calls->use(scope, tensor, buffer) : !buffer->pending, BK_ERROR_CAPTURE,
            "a tensor of shape %s has no values: the compiled function that made it has failed, or has not finished",
            SHAPE_TEXT(tensor));
}

static Buffer *current_buffer(Scope *scope, Tensor *tensor, bool writes) {
    capture_touch(scope, tensor);
    respect_claims(scope, tensor->storage, writes);
    Buffer *buffer = scope->error ? NULL : scope_own(scope, storage_buffer(tensor->storage));
    if (buffer && (scope->context->observer || buffer->pending))
        use_buffer(scope, tensor, buffer);
    return scope->error ? NULL : buffer;
}

Placement place_for_reading(Scope *scope, Tensor *tensor) {
    if (!tensor->storage)
        tensor = launch_copy(scope, tensor, (Layout){0});
    Placement place = {scope->error ? NULL : current_buffer(scope, tensor, false)};
    if (place.buffer && !place_in_layout(tensor, place.buffer->layout, &place)) {
        // A capture leaves outside storage as it found it.
        const bool may_change = !scope->context->observer || place.buffer->pending;
        place.buffer = laid_out_copy(scope, place.buffer, tensor->dtype, (Layout){0});
        if (place.buffer && may_change) {
            tensor->storage->stays_plain = true;
            release(storage_exchange(tensor->storage, retain(place.buffer)));
        }
        place_in_layout(tensor, (Layout){0}, &place);
    }
    return place;
}

Placement place_for_writing(Scope *scope, Tensor *tensor, bool replaces) {
    Placement place = {scope->error ? NULL : current_buffer(scope, tensor, true)};
    if (!place.buffer)
        return place;
    if (!place_in_layout(tensor, place.buffer->layout, &place)) {
        tensor->storage->stays_plain = true;
        swap_layout(scope, tensor->storage, place.buffer, tensor->dtype, (Layout){0});
        place.buffer = current_buffer(scope, tensor, true);
        place_in_layout(tensor, (Layout){0}, &place);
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
    return place_for_reading(scope, launch_copy(scope, tensor, layout));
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
    Observer *paused = capture_pause(scope);
    storage_lay_out(scope, filters->storage, filters->dtype,
                    order_layout(CHANNELS_LAST, filters->rank, filters->shape));
    capture_resume(scope, paused);
}

Placement place_row_major_for_writing(Scope *scope, Tensor *tensor) {
    if (!REQUIRE(scope, tensor->storage && is_contiguous(tensor), BK_ERROR_ARGUMENT,
                 "a kernel's output of shape %s is not contiguous", SHAPE_TEXT(tensor)) ||
        !current_buffer(scope, tensor, true))
        return (Placement){0};
    storage_lay_out(scope, tensor->storage, tensor->dtype, (Layout){0});
    return place_for_writing(scope, tensor, false);
}
