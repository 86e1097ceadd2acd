// Finding the tensors for a replay, and checking that the capture holds for them.
#include "core/plan/variant.h"

bool witness_fits(const Witness *witness, const Tensor *tensor) {
    const Spec *spec = &witness->seen.spec;
    if (tensor->dtype != spec->dtype || tensor->device != spec->device || tensor->rank != spec->rank ||
        needs_grad(tensor) != witness->needs_grad || (witness->grad_set && tensor->hook != witness->hook))
        return false;
    for (int axis = 0; axis < spec->rank; axis++)
        if (tensor->shape[axis] != spec->shape[axis] ||
            (spec->shape[axis] > 1 && tensor->strides[axis] != witness->seen.strides[axis]))
            return false;
    return !witness->needs_grad || !tensor_producer(tensor) == witness->is_leaf;
}

bool dependencies_hold(const Variant *variant) {
    for (int i = 0; i < variant->dependencies.count; i++)
        if (variant->dependencies.items[i].version->value != variant->dependencies.items[i].value)
            return false;
    return true;
}

// In plain order a cell may lie anywhere in any storage, as a batch that is a slice of a data set does.
static bool storage_fits(const Cell *cell, Storage *storage, int64_t shift) {
    Buffer *buffer = storage_buffer(storage);
    const bool same_layout = layout_equals(buffer->layout, cell->layout), pinned = storage_is_pinned(storage);
    const bool in_place = !shift && buffer->bytes == cell->bytes, pending = buffer->pending;
    const uintptr_t address =
        (same_layout && !pending ? (uintptr_t)buffer->data : 0) + (uintptr_t)(shift * dtype_size(cell->dtype));
    release(buffer);
    if (pending || (int)(address % 16) != cell->alignment)
        return false;
    if (cell->movable && cell->lent && !pinned)
        return false; // captured in a layout that only the loan called for
    if (!same_layout)
        return cell->movable && !pinned && in_place;
    return layout_is_plain(cell->layout) || in_place;
}

// Two storages share memory only if the caller has the addresses of both, such as two tensors over one array.
static bool share_memory(Storage *a, Storage *b) {
    return a == b || (storage_is_pinned(a) && storage_is_pinned(b) && buffers_overlap(a->buffer, b->buffer));
}

// Cells that were apart must be so now, if one is written.
static bool is_distinct(const Variant *variant, const Match *match, int cell) {
    const Cell *cells = variant->cells.items;
    for (int other = 0; other < variant->cells.count; other++)
        if (other != cell && !cells[other].is_made && cells[other].value >= 0 &&
            (cells[other].written || cells[cell].written) &&
            (variant->by_identity ? share_memory(match->storages[other], match->storages[cell])
                                  : match->storages[other] == match->storages[cell]))
            return false;
    return true;
}

static bool identities_fit(const Variant *variant, const Match *match) {
    const Witness *witnesses = variant->witnesses.items;
    for (int i = 0; i < variant->conditions.input_count; i++)
        for (int j = i + 1; j < variant->witnesses.count; j++)
            if ((match->found[i] == match->found[j]) != (witnesses[i].first == witnesses[j].first))
                return false;
    return true;
}

static Fit find_witnesses(const Variant *variant, Tensors inputs, const Match *match) {
    Fit fit = FITS;
    for (int i = 0; i < variant->witnesses.count; i++) {
        const Witness *witness = &variant->witnesses.items[i];
        Tensor *tensor = witness->handle;
        if (witness->found == BY_ARGUMENT)
            tensor = inputs.items[witness->index];
        else if (witness->found == BY_GRAD)
            tensor = match->found[witness->index]->grad;
        else if (!witness->own && reference_count(tensor) <= tensor->plan_references)
            fit = OUTLIVED;
        match->found[i] = tensor;
        if (!tensor != !witness->seen.exists || (tensor && !witness_fits(witness, tensor)))
            return MISFITS;
        const int cell = witness->seen.cell;
        if (!tensor || cell == NO_CELL)
            continue;
        const int64_t shift = tensor->offset - witness->seen.offset;
        if (!tensor->storage ||
            (match->storages[cell] && (match->storages[cell] != tensor->storage || match->shifts[cell] != shift)))
            return MISFITS;
        match->storages[cell] = tensor->storage;
        match->shifts[cell] = shift;
    }
    return fit;
}

Fit variant_find_tensors(Scope *scope, Variant *variant, Tensors inputs, Match *match) {
    int64_t *words = dependencies_hold(variant) ? scope_allocate(scope, match_words(variant), sizeof *words) : NULL;
    if (!words)
        return MISFITS;
    *match = match_at(variant, words);
    const Fit fit = find_witnesses(variant, inputs, match);
    if (fit == MISFITS || (variant->by_identity && !identities_fit(variant, match)))
        return MISFITS;
    for (int i = 0; i < variant->cells.count; i++) {
        const Cell *cell = &variant->cells.items[i];
        Storage *storage = match->storages[i];
        // Only a cell whose storage has changed can have met another.
        if (!cell->is_made && cell->value >= 0 &&
            (!storage_fits(cell, storage, match->shifts[i]) ||
             (cell->checked != storage_serial(storage) && !is_distinct(variant, match, i))))
            return MISFITS;
    }
    for (int i = 0; i < variant->cells.count; i++)
        if (!variant->cells.items[i].is_made && variant->cells.items[i].value >= 0)
            variant->cells.items[i].checked = storage_serial(match->storages[i]);
    return fit;
}
