// Noting what a capture uses from outside, so that a replay can find the same again.
#include "core/plan/variant.h"

Version *version_new(Scope *scope) {
    static const ObjectKind version_kind = {"version", free};
    Version *version = scope->error ? NULL : object_new(&version_kind, sizeof *version);
    scope_check_memory(scope, version);
    return version;
}

void capture_depends_on(Scope *scope, Version *version) {
    Variant *variant = scope->context->capture && !scope->error ? scope->context->capture->variant : NULL;
    for (int i = 0; variant && i < variant->dependencies.count; i++)
        if (variant->dependencies.items[i].version == version && variant->dependencies.items[i].value == version->value)
            return;
    if (variant && scope_check_memory(scope, ARRAY_PUSH(&variant->dependencies, (Dependency){version, version->value})))
        retain(version);
}

void capture_start_variant(Scope *scope, Capture *capture, uint64_t key) {
    capture->variant = variant_new();
    if (scope_check_memory(scope, capture->variant) && capture->variant)
        capture->variant->conditions = conditions_now(scope->context, key, capture->inputs.count);
}

int capture_cell_of(Scope *scope, Capture *capture, const Tensor *tensor, bool is_made) {
    Variant *variant = capture->variant;
    const int known = table_find(&capture->cells, tensor->storage), next = variant->cells.count;
    if (known >= 0)
        return known;
    if (!scope_check_memory(scope, ARRAY_RESERVE(&variant->cells, next + 1) &&
                                       ARRAY_RESERVE(&capture->origins, next + 1) &&
                                       table_put(&capture->cells, tensor->storage, next)))
        return NO_CELL;
    Buffer *buffer = storage_buffer(tensor->storage);
    variant->cells.items[variant->cells.count++] =
        (Cell){is_made, NO_VALUE, tensor->dtype, buffer->device, buffer->bytes, buffer->layout};
    capture->origins.items[capture->origins.count++] = (struct Origin){retain(tensor->storage)};
    release(buffer);
    return next;
}

static Sighting sighting_of(Scope *scope, Capture *capture, const Tensor *tensor, bool is_made) {
    Sighting sighting = {true, tensor->kind, NO_CELL, spec_of(tensor), .offset = tensor->offset, tensor->value};
    memcpy(sighting.strides, tensor->strides, sizeof sighting.strides);
    if (tensor->storage)
        sighting.cell = capture_cell_of(scope, capture, tensor, is_made);
    if (tensor->kind == TENSOR_RANDOM_KEY)
        sighting.value.integer = capture_draw_number(capture, tensor->value.integer);
    return sighting;
}

int capture_draw_number(const Capture *capture, int64_t key) {
    int draw = capture->draws.count - 1;
    while (draw >= 0 && capture->draws.items[draw] != key)
        draw--;
    return draw;
}

int capture_add_witness(Scope *scope, Capture *capture, Tensor *tensor, int found, int index) {
    const int number = capture->variant->witnesses.count;
    Witness witness = {found, index, number, .seen.cell = NO_CELL};
    if (tensor) {
        const int earlier = table_find(&capture->witnesses, tensor);
        witness.first = earlier < 0 ? number : earlier;
        witness.handle = tensor;
        witness.own = capture_saw_birth(capture, tensor);
        witness.seen = sighting_of(scope, capture, tensor, false);
        witness.needs_grad = needs_grad(tensor);
        witness.is_leaf = !tensor_producer(tensor);
        witness.hook = tensor->hook;
        witness.edge = (Edge){tensor->node, NULL, tensor->output};
    }
    if (scope->error || !scope_check_memory(scope, ARRAY_PUSH(&capture->variant->witnesses, witness)))
        return -1;
    if (tensor) {
        retain(tensor);
        tensor->plan_references++;
        scope_check_memory(scope, table_put(&capture->witnesses, tensor, witness.first));
    }
    return number;
}

int capture_witness_of(Scope *scope, Capture *capture, const Tensor *tensor) {
    if (!tensor->storage)
        return -1;
    const int number = table_find(&capture->witnesses, tensor);
    if (number >= 0 || tensor->birth == capture->serial)
        return number;
    return capture_add_witness(scope, capture, (Tensor *)tensor, BY_HANDLE, 0);
}

Sighting capture_sight(Scope *scope, Capture *capture, Tensor *tensor) {
    if (!tensor || scope->error)
        return (Sighting){.cell = NO_CELL};
    capture_witness_of(scope, capture, tensor);
    return sighting_of(scope, capture, tensor, true);
}

void capture_witness_grad(Scope *scope, Capture *capture, Tensor *tensor, bool sets) {
    const int number = capture_witness_of(scope, capture, tensor);
    if (number < 0)
        return;
    Witness *witness = &capture->variant->witnesses.items[number];
    if (sets && !witness->grad_set) {
        witness->grad_set = true;
        witness->grad_before = capture->segment->strict ? retain(tensor->grad) : NULL;
    } else if (!sets && !witness->grad_set && !witness->grad_read) {
        witness->grad_read = true;
        if (!passes_gradient_on(capture->variant, witness))
            capture_add_witness(scope, capture, tensor->grad, BY_GRAD, number);
    }
}

void capture_keep_home(Scope *scope, Storage *storage, Buffer *buffer) {
    const Capture *capture = scope->context->capture;
    const int cell = capture && !buffer->pending ? table_find(&capture->cells, storage) : NO_CELL;
    if (cell >= 0 && !capture->origins.items[cell].home)
        capture->origins.items[cell].home = retain(buffer);
}

// Everything that a strict capture changed outside is put back: a replay makes those changes for real.
void capture_drop_variant(Capture *capture) {
    Variant *variant = capture->variant;
    for (int i = 0; variant && i < variant->witnesses.count; i++) {
        Witness *witness = &variant->witnesses.items[i];
        if (witness->grad_set && capture->segment->strict) {
            release(witness->handle->grad);
            witness->handle->grad = witness->grad_before;
            witness->grad_before = NULL;
        }
        if (witness->handle && witness->found != BY_HANDLE) {
            witness->handle->plan_references--;
            release(witness->handle);
            witness->handle = NULL;
        }
    }
    for (int i = 0; i < capture->origins.count; i++) {
        const struct Origin *origin = &capture->origins.items[i];
        if (origin->home)
            release(storage_exchange(origin->storage, origin->home));
        release(origin->storage);
    }
    free(capture->origins.items);
    memset(&capture->origins, 0, sizeof capture->origins);
    table_free(&capture->witnesses);
    table_free(&capture->cells);
    release(variant);
    capture->variant = NULL;
}
