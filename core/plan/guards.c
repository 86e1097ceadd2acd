// Finding the tensors for a replay, and checking that the capture holds for them.
#include "core/autograd/autograd.h"
#include "core/plan/variant.h"

static bool looks_as_seen(const Tensor *tensor, const Witness *witness) {
    const Spec *spec = &witness->seen.spec;
    if (tensor->dtype != spec->dtype || tensor->device != spec->device || tensor->rank != spec->rank ||
        needs_grad(tensor) != witness->needs_grad)
        return false;
    for (int axis = 0; axis < spec->rank; axis++)
        if (tensor->shape[axis] != spec->shape[axis] ||
            (spec->shape[axis] > 1 && tensor->strides[axis] != witness->seen.strides[axis]))
            return false;
    return !(witness->grad_read || witness->grad_set) || !tensor_producer(tensor) == witness->is_leaf;
}

// In plain order a slot may lie anywhere in any storage, as a batch that is a slice of a data set does.
static bool storage_fits(const Cell *cell, const Value *value) {
    Buffer *buffer = storage_buffer(cell->storage);
    const bool same_layout = layout_equals(buffer->layout, value->layout), pinned = storage_is_pinned(cell->storage);
    const bool in_place = !cell->shift && buffer->bytes == value->bytes;
    const uintptr_t address =
        (same_layout ? (uintptr_t)buffer->data : 0) + (uintptr_t)(cell->shift * dtype_size(cell->dtype));
    const bool pending = buffer->pending;
    release(buffer);
    if (pending || (int)(address % 16) != cell->alignment)
        return false;
    if (cell->movable && cell->lent && !pinned)
        return false; // captured in a layout that only the loan called for
    if (!same_layout)
        return cell->movable && !pinned && in_place;
    return layout_is_plain(value->layout) || in_place;
}

// Slots that were apart must be so now. Only one that has changed can have met another.
static bool is_distinct(const Variant *variant, int slot) {
    for (int i = 0; i < variant->slots.count; i++) {
        const int other = variant->slots.items[i];
        if (other != slot && variant->cells[other].storage == variant->cells[slot].storage &&
            (variant->cells[other].written || variant->cells[slot].written))
            return false;
    }
    return true;
}

Fit variant_find_tensors(Variant *variant, Tensors inputs) {
    Fit fit = FITS;
    for (int i = 0; i < variant->slots.count; i++)
        variant->cells[variant->slots.items[i]].storage = NULL;
    for (int i = 0; i < variant->witnesses.count; i++) {
        const Witness *witness = &variant->witnesses.items[i];
        Tensor *tensor = witness->handle;
        if (witness->found == BY_ARGUMENT)
            tensor = inputs.items[witness->index];
        else if (witness->found == BY_GRAD)
            tensor = variant->found[witness->index]->grad;
        else if (!witness->own && reference_count(tensor) <= tensor->plan_references)
            fit = OUTLIVED;
        variant->found[i] = tensor;
        if (!tensor != !witness->seen.exists || (tensor && !looks_as_seen(tensor, witness)))
            return MISFITS;
        if (!tensor)
            continue;
        Cell *cell = &variant->cells[witness->seen.value];
        const int64_t shift = tensor->offset - witness->seen.offset;
        if (cell->storage && (cell->storage != tensor->storage || cell->shift != shift))
            return MISFITS;
        cell->storage = tensor->storage;
        cell->shift = shift;
    }
    for (int i = 0; i < variant->slots.count; i++) {
        const int slot = variant->slots.items[i];
        const Cell *cell = &variant->cells[slot];
        if (!storage_fits(cell, &variant->executable.values.items[slot]) ||
            (cell->checked != cell->storage && !is_distinct(variant, slot)))
            return MISFITS;
    }
    for (int i = 0; i < variant->slots.count; i++)
        variant->cells[variant->slots.items[i]].checked = variant->cells[variant->slots.items[i]].storage;
    return fit;
}
