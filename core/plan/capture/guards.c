// Building guards: listing what a capture uses from outside, so that a replay can find and check its successors.
#include "core/autograd/hooks.h"
#include "core/plan/capture/capture.h"

void capture_start_entry(Scope *scope, Capture *capture, uint64_t key) {
    capture->entry = entry_new();
    if (scope_check_memory(scope, capture->entry) && capture->entry)
        capture->entry->conditions = conditions_now(scope->context, key, capture->inputs.count);
}

static int capture_storage_id(Scope *scope, Capture *capture, const Tensor *tensor, bool is_made) {
    PlanEntry *entry = capture->entry;
    const int known = table_find(&capture->storage_ids, tensor->storage), next = entry->storages.count;
    if (known >= 0)
        return known;
    if (!scope_check_memory(scope, ARRAY_RESERVE(&entry->storages, next + 1) &&
                                       ARRAY_RESERVE(&capture->storages, next + 1) &&
                                       table_put(&capture->storage_ids, tensor->storage, next)))
        return NO_STORAGE;
    Buffer *buffer = storage_buffer(tensor->storage);
    entry->storages.items[entry->storages.count++] =
        (StorageMeta){is_made, NO_VALUE, tensor->dtype, buffer->device, buffer->bytes, buffer->layout};
    capture->storages.items[capture->storages.count++] = (CapturedStorage){retain(tensor->storage)};
    release(buffer);
    return next;
}

static TensorMeta meta_of(Scope *scope, Capture *capture, const Tensor *tensor, bool is_made) {
    TensorMeta meta = {true,          tensor->kind,      NO_STORAGE, spec_of(tensor), .offset = tensor->offset,
                       tensor->value, tensor->is_complex};
    memcpy(meta.strides, tensor->strides, sizeof meta.strides);
    if (tensor->storage)
        meta.storage_id = capture_storage_id(scope, capture, tensor, is_made);
    if (tensor->kind == TENSOR_RANDOM_KEY)
        meta.value.integer = capture_draw_number(capture, tensor->value.integer);
    return meta;
}

int capture_draw_number(const Capture *capture, int64_t key) {
    int draw = capture->draws.count - 1;
    while (draw >= 0 && capture->draws.items[draw] != key)
        draw--;
    return draw;
}

int capture_add_guard(Scope *scope, Capture *capture, Tensor *tensor, int source, int index) {
    const int number = capture->entry->guards.count;
    Guard guard = {source, index, number, .view.storage_id = NO_STORAGE};
    if (tensor) {
        const int earlier = table_find(&capture->guard_ids, tensor);
        guard.first = earlier < 0 ? number : earlier;
        guard.handle = tensor;
        guard.own = born_beside(&capture->observer, tensor);
        guard.view = meta_of(scope, capture, tensor, false);
        guard.needs_grad = needs_grad(tensor);
        guard.is_leaf = !tensor_producer(tensor);
        guard.hook = tensor->hook;
        guard.has_hooks = hooks_exist(tensor->hooks);
        guard.edge = (Edge){tensor->node, NULL, tensor->output};
    }
    if (scope->error || !scope_check_memory(scope, ARRAY_PUSH(&capture->entry->guards, guard)))
        return -1;
    if (tensor) {
        retain(tensor);
        tensor->plan_references++;
        scope_check_memory(scope, table_put(&capture->guard_ids, tensor, guard.first));
    }
    return number;
}

int capture_guard_of(Scope *scope, Capture *capture, const Tensor *tensor) {
    if (!tensor->storage)
        return -1;
    const int number = table_find(&capture->guard_ids, tensor);
    if (number >= 0 || tensor->birth == capture->observer.stamp.call)
        return number;
    return capture_add_guard(scope, capture, (Tensor *)tensor, BY_HANDLE, 0);
}

TensorMeta capture_describe(Scope *scope, Capture *capture, Tensor *tensor) {
    if (!tensor || scope->error)
        return (TensorMeta){.storage_id = NO_STORAGE};
    capture_guard_of(scope, capture, tensor);
    return meta_of(scope, capture, tensor, true);
}

void capture_guard_grad(Scope *scope, Capture *capture, Tensor *tensor, bool sets) {
    const int number = capture_guard_of(scope, capture, tensor);
    if (number < 0)
        return;
    Guard *guard = &capture->entry->guards.items[number];
    if (sets && !guard->grad_set) {
        guard->grad_set = true;
        guard->grad_before = capture->segment->strict ? retain(tensor->grad) : NULL;
    } else if (!sets && !guard->grad_set && !guard->grad_read) {
        guard->grad_read = true;
        if (!passes_gradient_on(capture->entry, guard))
            capture_add_guard(scope, capture, tensor->grad, BY_GRAD, number);
    }
}

void capture_keep_original(Scope *scope, Storage *storage, Buffer *buffer) {
    const Capture *capture = capture_of(scope->context);
    const int storage_id = capture && !buffer->pending ? table_find(&capture->storage_ids, storage) : NO_STORAGE;
    if (storage_id >= 0 && !capture->storages.items[storage_id].original)
        capture->storages.items[storage_id].original = retain(buffer);
}

// Everything that a strict capture changed outside is put back: a replay makes those changes for real.
void capture_drop_entry(Capture *capture) {
    PlanEntry *entry = capture->entry;
    for (int i = 0; entry && i < entry->guards.count; i++) {
        Guard *guard = &entry->guards.items[i];
        if (guard->grad_set && capture->segment->strict) {
            release(guard->handle->grad);
            guard->handle->grad = guard->grad_before;
            guard->grad_before = NULL;
        }
        if (guard->handle && guard->source != BY_HANDLE) {
            guard->handle->plan_references--;
            release(guard->handle);
            guard->handle = NULL;
        }
    }
    for (int i = 0; i < capture->storages.count; i++) {
        const CapturedStorage *captured = &capture->storages.items[i];
        if (captured->original)
            release(storage_exchange(captured->storage, captured->original));
        release(captured->storage);
    }
    free(capture->storages.items);
    memset(&capture->storages, 0, sizeof capture->storages);
    table_free(&capture->guard_ids);
    table_free(&capture->storage_ids);
    release(entry);
    capture->entry = NULL;
}
