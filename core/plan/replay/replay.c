// Running an entry whose tensors have been found.
#include "core/plan/replay/entry.h"
#include "core/tensor/claims.h"
#include "core/tensor/complex.h"

static void place_found_storages(Scope *scope, const PlanEntry *entry, const Match *match, Port *ports) {
    for (int i = 0; i < entry->storages.count && !scope->error; i++) {
        const StorageMeta *meta = &entry->storages.items[i];
        Storage *storage = match->storages[i];
        if (meta->is_made || meta->value == NO_VALUE)
            continue;
        Buffer *buffer = storage_buffer(storage);
        if (!layout_equals(buffer->layout, meta->layout)) {
            release(buffer);
            storage_lay_out(scope, storage, meta->dtype, meta->layout);
            buffer = storage_buffer(storage);
        }
        ports[meta->value] = (Port){scope_own(scope, buffer), scope_own(scope, retain(storage)),
                                    meta->offset + match->shifts[i] * dtype_size(meta->dtype), storage->revision};
    }
}

// Whether the last replay's gradient can be overwritten in place, since nothing else holds it.
static bool may_stay(const PlanEntry *entry, const Match *match, int number) {
    const Guard *guard = &entry->guards.items[number];
    const TensorMeta *after = &guard->grad_after;
    const Tensor *grad = match->found[number]->grad;
    if (!grad || after->storage_id == NO_STORAGE || match->storages[after->storage_id] || !guard->is_leaf ||
        reference_count(grad) != 1 || needs_grad(grad) || !grad->storage || reference_count(grad->storage) != 1)
        return false;
    const StorageMeta *meta = &entry->storages.items[after->storage_id];
    const Buffer *buffer = grad->storage->buffer;
    return meta->value >= 0 && !buffer->pending && !storage_is_pinned(grad->storage) && buffer->bytes == meta->bytes &&
           buffer->device == meta->device && layout_equals(buffer->layout, meta->layout) &&
           grad->dtype == after->spec.dtype && grad->offset == after->offset &&
           has_shape(grad, after->spec.rank, after->spec.shape) &&
           memcmp(grad->strides, after->strides, (size_t)grad->rank * sizeof(int64_t)) == 0;
}

static void keep_gradients(const PlanEntry *entry, const Match *match, Port *ports, Tensor **grads) {
    for (int i = 0; i < entry->guards.count; i++) {
        if (!entry->guards.items[i].grad_set || !may_stay(entry, match, i))
            continue;
        const int storage_id = entry->guards.items[i].grad_after.storage_id;
        grads[i] = match->found[i]->grad;
        match->storages[storage_id] = grads[i]->storage;
        ports[entry->storages.items[storage_id].value].buffer = grads[i]->storage->buffer;
        storage_count_write(grads[i]->storage);
    }
}

static Buffer *new_buffer(Scope *scope, Device *device, size_t bytes, Layout layout, bool pending) {
    Buffer *buffer = NULL;
    return !scope->error && scope_check(scope, buffer_new(device, bytes, layout, pending, &buffer))
               ? scope_own(scope, buffer)
               : NULL;
}

static void make_storages(Scope *scope, const PlanEntry *entry, const Match *match, const Port *first, Port *ports) {
    for (int i = 0; i < entry->storages.count && !scope->error; i++) {
        const StorageMeta *meta = &entry->storages.items[i];
        const bool computed = meta->value >= 0;
        if (match->storages[i])
            continue;
        Buffer *buffer = first && computed ? first[meta->value].buffer
                                           : new_buffer(scope, meta->device, meta->bytes, meta->layout, computed);
        if (buffer)
            match->storages[i] =
                scope_own(scope, storage_new(retain(buffer), (int64_t)meta->bytes / dtype_size(meta->dtype)));
        if (computed)
            ports[meta->value].buffer = buffer;
    }
    // The routine also stores values that the captured call still held at its end, but did not return.
    const Log *log = routine_log(entry->routine);
    for (int i = 0; i < log->ports.count; i++) {
        const Value *value = &log->values.items[log->ports.items[i]];
        if (!ports[log->ports.items[i]].buffer)
            ports[log->ports.items[i]].buffer = new_buffer(scope, value->device, value->bytes, (Layout){0}, true);
    }
}

Tensor *rebuild_tensor(Scope *scope, const Match *match, const TensorMeta *meta) {
    if (!meta->exists || scope->error)
        return NULL;
    Tensor whole = {.dtype = meta->spec.dtype, .device = meta->spec.device, .kind = meta->kind, .value = meta->value};
    if (meta->kind == TENSOR_RANDOM_KEY)
        whole.value.integer = match->keys[meta->value.integer];
    if (meta->storage_id != NO_STORAGE)
        whole.storage = match->storages[meta->storage_id];
    Tensor *view = tensor_alias(scope, &whole, meta->spec.rank, meta->spec.shape, meta->strides,
                                meta->offset + (whole.storage ? match->shifts[meta->storage_id] : 0));
    return mark_complex(scope, view, meta->is_complex);
}

void entry_rebuild_results(Scope *scope, const Plan *plan, const PlanEntry *entry, const Match *match,
                           Tensor **outputs) {
    for (int i = 0; i < entry->results.count; i++)
        outputs[i] = rebuild_tensor(scope, match, &entry->results.items[i]);
    rebuild_history(scope, plan, entry, match, outputs);
}

static const Arg *draw_numbers(Scope *scope, const PlanEntry *entry, const Match *match) {
    if (!entry->draws)
        return entry->numbers.items;
    Arg *numbers = scope_allocate(scope, (size_t)entry->numbers.count, sizeof *numbers);
    if (!numbers)
        return NULL;
    for (int i = 0; i < entry->numbers.count; i++)
        numbers[i] = entry->numbers.items[i];
    for (int i = 0; i < entry->draws; i++)
        match->keys[i] = generator_draw(scope->context->generator);
    for (int i = 0; i < entry->random_numbers.count; i++)
        numbers[entry->random_numbers.items[i].number].integer = match->keys[entry->random_numbers.items[i].draw];
    return numbers;
}

// A gradient for an argument that has history goes on into that history.
static void store_gradients(Scope *scope, const PlanEntry *entry, const Match *match, Tensor **grads) {
    Tensor **roots = grads + entry->guards.count, **seeds = roots + entry->guards.count;
    int root_count = 0;
    for (int i = 0; i < entry->guards.count && !scope->error; i++) {
        const Guard *guard = &entry->guards.items[i];
        if (!guard->grad_set)
            continue;
        if (!passes_gradient_on(entry, guard)) {
            if (grads[i] != match->found[i]->grad)
                tensor_set_grad(scope, match->found[i], grads[i]);
        } else if (grads[i]) {
            roots[root_count] = match->found[i];
            seeds[root_count++] = grads[i];
        }
    }
    if (root_count && !scope->error)
        backward(scope, (Tensors){roots, root_count}, seeds, 0);
}

// Everything is allocated before anything runs.
void entry_run(Scope *scope, Plan *plan, const PlanEntry *entry, const Match *match, const Port *first,
               Tensor **outputs) {
    const Log *log = routine_log(entry->routine);
    Port *ports = scope_allocate(scope, (size_t)log->values.count, sizeof *ports);
    Tensor **grads = scope_allocate(scope, 3 * (size_t)entry->guards.count, sizeof(Tensor *));
    for (int i = 0; i < entry->storages.count; i++)
        if (!entry->storages.items[i].is_made && match->storages[i])
            respect_claims(scope, match->storages[i], entry->storages.items[i].written);
    place_found_storages(scope, entry, match, ports);
    if (scope->error)
        return;
    if (!first)
        keep_gradients(entry, match, ports, grads);
    make_storages(scope, entry, match, first, ports);
    for (int i = 0; i < entry->guards.count; i++)
        if (entry->guards.items[i].grad_set && !grads[i])
            grads[i] = rebuild_tensor(scope, match, &entry->guards.items[i].grad_after);
    const Arg *numbers = draw_numbers(scope, entry, match);
    for (int i = 0; i < entry->storages.count && !scope->error; i++)
        if (entry->storages.items[i].written)
            storage_count_write(match->storages[i]);
    if (outputs)
        entry_rebuild_results(scope, plan, entry, match, outputs);
    routine_run(scope, plan->routines, entry->routine, ports, numbers);
    if (scope->error)
        return;
    count_flops(scope->context, log->flops);
    store_gradients(scope, entry, match, grads);
}
