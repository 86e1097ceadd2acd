// Running a variant whose tensors have been found.
#include "core/autograd/autograd.h"
#include "core/launch/submit.h"
#include "core/plan/variant.h"

void variant_place_temporaries(Scope *scope, Plan *plan, Variant *variant, const Buffer *saved) {
    Executable *executable = &variant->executable;
    const Buffer *old = plan->arena;
    if (executable->arena_bytes &&
        (!old || old->device != executable->device || old->bytes < executable->arena_bytes)) {
        release(plan->arena);
        plan->arena = NULL;
        if (!scope_check(scope,
                         buffer_new(executable->device, executable->arena_bytes, (Layout){0}, false, &plan->arena)))
            return;
    }
    char *arena = executable->arena_bytes ? plan->arena->data : NULL;
    if (variant->arena == arena && !saved)
        return;
    if (variant->arena != arena)
        executable_forget_graphs(executable);
    variant->arena = arena;
    for (int i = 0; i < executable->values.count; i++) {
        const Value *value = &executable->values.items[i];
        if (value->role == ROLE_TEMPORARY && value->bytes)
            variant->addresses[i] = arena + value->offset;
        else if (value->role == ROLE_SAVED && saved)
            variant->addresses[i] = (char *)saved->data + value->offset;
    }
}

// Tells whether the steady part must run.
static bool place_slots(Scope *scope, Variant *variant) {
    bool stale = !variant->derived;
    for (int i = 0; i < variant->slots.count && !scope->error; i++) {
        const int slot = variant->slots.items[i];
        const Value *value = &variant->executable.values.items[slot];
        Cell *cell = &variant->cells[slot];
        Buffer *buffer = storage_buffer(cell->storage);
        if (!layout_equals(buffer->layout, value->layout)) {
            release(buffer);
            storage_lay_out(scope, cell->storage, cell->dtype, value->layout);
            buffer = storage_buffer(cell->storage);
        }
        char *address = buffer->data ? (char *)buffer->data + cell->shift * dtype_size(cell->dtype) : NULL;
        const bool moved = address != variant->addresses[slot];
        variant->addresses[slot] = address;
        if (!scope_own(scope, buffer) || !scope_own(scope, retain(cell->storage)) || !value->steady)
            continue;
        const uint64_t revision = cell->storage->revision;
        stale |= moved || cell->derived_from != cell->storage || cell->revision != revision ||
                 storage_is_pinned(cell->storage);
        cell->revision = revision;
        if (cell->derived_from != cell->storage) {
            release(cell->derived_from);
            cell->derived_from = retain(cell->storage);
        }
    }
    variant->derived = !stale;
    return stale;
}

// An earlier call's backward part needs the derived values as they were, so one that is about to change moves out.
static void place_held_derived(Scope *scope, Variant *variant, bool stale) {
    for (int i = 0; i < variant->held.count && !scope->error; i++) {
        const int number = variant->held.items[i];
        const Value *value = &variant->executable.values.items[number];
        Cell *cell = &variant->cells[number];
        Buffer *fresh;
        if (value->role != ROLE_DERIVED)
            continue;
        if (stale && reference_count(cell->buffer) > 1 &&
            scope_check(scope, buffer_new(value->device, value->bytes, value->layout, false, &fresh))) {
            release(cell->buffer);
            cell->buffer = fresh;
        }
        variant->addresses[number] = cell->buffer->data;
    }
}

// A gradient from the last replay that nobody else has seen can stay where it is.
static bool may_stay(const Variant *variant, int number) {
    const Sighting *after = &variant->witnesses.items[number].grad_after;
    const Tensor *grad = variant->found[number]->grad;
    if (!grad || after->value < 0 || variant->executable.values.items[after->value].role != ROLE_RESULT)
        return false;
    const Cell *cell = &variant->cells[after->value];
    return !cell->storage && reference_count(grad) == 1 && reference_count(grad->storage) == 1 && !needs_grad(grad) &&
           grad->storage->buffer == cell->buffer && reference_count(cell->buffer) == 2 && covers_storage(grad) &&
           has_shape(grad, after->spec.rank, after->spec.shape) && variant->witnesses.items[number].is_leaf;
}

static void forget_results(Variant *variant) {
    for (int i = 0; i < variant->result_values.count; i++)
        variant->cells[variant->result_values.items[i]].storage = NULL;
}

void variant_make_results(Scope *scope, Variant *variant, bool in_backward) {
    for (int i = 0; i < variant->result_values.count && !scope->error; i++) {
        const int number = variant->result_values.items[i];
        const Value *value = &variant->executable.values.items[number];
        Cell *cell = &variant->cells[number];
        if ((number >= variant->forward_values) != in_backward || (cell->storage && !in_backward))
            continue;
        if (!cell->buffer || (reference_count(cell->buffer) > 1 && (variant->replays || in_backward))) {
            release(cell->buffer);
            cell->buffer = NULL;
            if (!scope_check(scope, buffer_new(value->device, value->bytes, value->layout, false, &cell->buffer)))
                return;
        }
        variant->addresses[number] = cell->buffer->data;
        cell->storage =
            scope_own(scope, storage_new(retain(cell->buffer), (int64_t)value->bytes / dtype_size(cell->dtype)));
    }
}

Tensor *variant_show(Scope *scope, const Variant *variant, const Sighting *sighting) {
    if (!sighting->exists || scope->error)
        return NULL;
    if (sighting->value < 0)
        return tensor_new(scope, &sighting->spec, ROW_MAJOR);
    const Cell *cell = &variant->cells[sighting->value];
    const Tensor whole = {.dtype = sighting->spec.dtype, .device = sighting->spec.device, .storage = cell->storage};
    return tensor_alias(scope, &whole, sighting->spec.rank, sighting->spec.shape, sighting->strides,
                        sighting->offset + cell->shift);
}

static void run_forward(Scope *scope, Variant *variant, bool stale) {
    for (int i = 0; i < variant->draws; i++)
        variant->keys[i] = generator_draw(scope->context->generator);
    if (stale)
        variant->derived =
            scope_check(scope, executable_run(&variant->executable, PART_STEADY, variant->addresses, variant->keys));
    if (scope->error)
        return;
    variant->derived =
        scope_check(scope, executable_run(&variant->executable, PART_FORWARD, variant->addresses, variant->keys));
    for (int i = 0; i < variant->slots.count; i++) {
        Cell *cell = &variant->cells[variant->slots.items[i]];
        if (!cell->written)
            continue;
        storage_note_write(cell->storage);
        cell->revision = cell->storage->revision; // what is derived from it was written along with it
    }
    count_flops(scope->context, variant->executable.flops[PART_FORWARD]);
    variant->replays++;
}

// Everything is allocated before anything runs. `grads` gets each witness's new gradient.
static void run_variant(Scope *scope, Plan *plan, Variant *variant, Tensor **outputs, Tensor **grads) {
    const bool stale = place_slots(scope, variant);
    place_held_derived(scope, variant, stale);
    Buffer *saved = variant->executable.saved_bytes ? buffer_in_scope(scope, variant->executable.device,
                                                                      variant->executable.saved_bytes, (Layout){0})
                                                    : NULL;
    if (!scope->error)
        variant_place_temporaries(scope, plan, variant, saved);
    forget_results(variant);
    for (int i = 0; i < variant->witnesses.count && !scope->error; i++)
        if (variant->witnesses.items[i].grad_set && may_stay(variant, i)) {
            const int number = variant->witnesses.items[i].grad_after.value;
            grads[i] = variant->found[i]->grad;
            variant->cells[number].storage = grads[i]->storage;
            variant->addresses[number] = variant->cells[number].buffer->data;
            storage_note_write(grads[i]->storage);
        }
    variant_make_results(scope, variant, false);
    for (int i = 0; i < variant->results.count; i++)
        outputs[i] = variant_show(scope, variant, &variant->results.items[i]);
    for (int i = 0; i < variant->witnesses.count; i++)
        if (variant->witnesses.items[i].grad_set && !grads[i])
            grads[i] = variant_show(scope, variant, &variant->witnesses.items[i].grad_after);
    Node *node = variant->sources.count ? note_replay(scope, plan, variant, saved, outputs) : NULL;
    if (!scope->error)
        run_forward(scope, variant, stale);
    if (node)
        stamp_replay(node);
}

void replay_and_unlock(Scope *scope, Plan *plan, Variant *variant, Tensor **outputs) {
    const size_t count = (size_t)variant->witnesses.count;
    Tensor **grads = scope_allocate(scope, 3 * count, sizeof(Tensor *));
    if (grads)
        run_variant(scope, plan, variant, outputs, grads);
    // A gradient for an argument that has history goes on into that history, which may hold this plan again.
    Tensor **roots = grads ? grads + count : NULL, **seeds = grads ? roots + count : NULL;
    int root_count = 0;
    for (int i = 0; grads && i < variant->witnesses.count && !scope->error; i++) {
        const Witness *witness = &variant->witnesses.items[i];
        if (witness->grad_set && (witness->is_leaf || witness->found != BY_ARGUMENT)) {
            if (grads[i] != variant->found[i]->grad)
                tensor_set_grad(scope, variant->found[i], grads[i]);
        } else if (witness->grad_set && grads[i]) {
            roots[root_count] = variant->found[i];
            seeds[root_count++] = grads[i];
        }
    }
    mutex_unlock(&plan->mutex);
    if (root_count && !scope->error)
        backward(scope, (Tensors){roots, root_count}, seeds, 0);
}
