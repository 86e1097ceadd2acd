// Finding the tensors for a replay, and checking an entry's guards on them.
#include "core/autograd/hooks.h"
#include "core/plan/replay/entry.h"

bool guard_holds(const Guard *guard, const Tensor *tensor) {
    const Spec *spec = &guard->view.spec;
    if (tensor->dtype != spec->dtype || tensor->device != spec->device || tensor->rank != spec->rank ||
        tensor->is_complex != guard->view.is_complex || needs_grad(tensor) != guard->needs_grad ||
        (guard->grad_set && tensor->hook != guard->hook) ||
        (tensor->hooks && !guard->has_hooks && hooks_exist(tensor->hooks)))
        return false;
    for (int axis = 0; axis < spec->rank; axis++)
        if (tensor->shape[axis] != spec->shape[axis] ||
            (spec->shape[axis] > 1 && tensor->strides[axis] != guard->view.strides[axis]))
            return false;
    return !guard->needs_grad || !tensor_producer(tensor) == guard->is_leaf;
}

bool dependencies_hold(const PlanEntry *entry) {
    for (int i = 0; i < entry->dependencies.count; i++)
        if (version_value(entry->dependencies.items[i].version) != entry->dependencies.items[i].value)
            return false;
    return true;
}

// In plain order the views may start anywhere in a storage of any size, as a batch that is a slice of a data set does.
static bool storage_fits(const StorageMeta *meta, Storage *storage, int64_t shift) {
    Buffer *buffer = storage_buffer(storage);
    const bool same_layout = layout_equals(buffer->layout, meta->layout), pinned = storage_is_pinned(storage);
    const bool in_place = !shift && buffer->bytes == meta->bytes, pending = buffer->pending;
    const uintptr_t address =
        (same_layout && !pending ? buffer_address(buffer) : 0) + (uintptr_t)(shift * dtype_size(meta->dtype));
    release(buffer);
    if (pending || (int)(address % 16) != meta->alignment)
        return false;
    if (meta->movable && meta->lent && !pinned)
        return false; // the loan forced plain order at capture, and a better layout is possible now
    if (!same_layout)
        return meta->movable && !pinned && in_place;
    return layout_is_plain(meta->layout) || in_place;
}

// Two storages share memory only if the caller has the addresses of both, such as two tensors over one array.
static bool share_memory(Storage *a, Storage *b) {
    return a == b || (storage_is_pinned(a) && storage_is_pinned(b) && buffers_overlap(a->buffer, b->buffer));
}

// Storages that were distinct at capture must be so now, if one of the two is written.
static bool is_distinct(const PlanEntry *entry, const Match *match, int storage_id) {
    const StorageMeta *storages = entry->storages.items;
    for (int other = 0; other < entry->storages.count; other++)
        if (other != storage_id && !storages[other].is_made && storages[other].value >= 0 &&
            (storages[other].written || storages[storage_id].written) &&
            (entry->by_identity ? share_memory(match->storages[other], match->storages[storage_id])
                                : match->storages[other] == match->storages[storage_id]))
            return false;
    return true;
}

static bool identities_fit(const PlanEntry *entry, const Match *match) {
    const Guard *guards = entry->guards.items;
    for (int i = 0; i < entry->conditions.input_count; i++)
        for (int j = i + 1; j < entry->guards.count; j++)
            if ((match->found[i] == match->found[j]) != (guards[i].first == guards[j].first))
                return false;
    return true;
}

static Fit check_guards(const PlanEntry *entry, Tensors inputs, const Match *match) {
    Fit fit = FITS;
    for (int i = 0; i < entry->guards.count; i++) {
        const Guard *guard = &entry->guards.items[i];
        Tensor *tensor = guard->handle;
        if (guard->source == BY_ARGUMENT)
            tensor = inputs.items[guard->index];
        else if (guard->source == BY_GRAD)
            tensor = match->found[guard->index]->grad;
        else if (!guard->own && reference_count(tensor) <= tensor->plan_references)
            fit = OUTLIVED;
        match->found[i] = tensor;
        if (!tensor != !guard->view.exists || (tensor && !guard_holds(guard, tensor)))
            return MISFITS;
        const int storage_id = guard->view.storage_id;
        if (!tensor || storage_id == NO_STORAGE)
            continue;
        const int64_t shift = tensor->offset - guard->view.offset;
        if (!tensor->storage || (match->storages[storage_id] && (match->storages[storage_id] != tensor->storage ||
                                                                 match->shifts[storage_id] != shift)))
            return MISFITS;
        match->storages[storage_id] = tensor->storage;
        match->shifts[storage_id] = shift;
    }
    return fit;
}

Fit entry_find_tensors(Scope *scope, PlanEntry *entry, Tensors inputs, Match *match) {
    int64_t *words = dependencies_hold(entry) ? scope_allocate(scope, match_words(entry), sizeof *words) : NULL;
    if (!words)
        return MISFITS;
    *match = match_at(entry, words);
    const Fit fit = check_guards(entry, inputs, match);
    if (fit == MISFITS || (entry->by_identity && !identities_fit(entry, match)))
        return MISFITS;
    for (int i = 0; i < entry->storages.count; i++) {
        const StorageMeta *meta = &entry->storages.items[i];
        Storage *storage = match->storages[i];
        // A new alias needs a new storage, so one that has passed before is not checked again.
        if (!meta->is_made && meta->value >= 0 &&
            (!storage_fits(meta, storage, match->shifts[i]) ||
             (meta->checked != storage_serial(storage) && !is_distinct(entry, match, i))))
            return MISFITS;
    }
    for (int i = 0; i < entry->storages.count; i++)
        if (!entry->storages.items[i].is_made && entry->storages.items[i].value >= 0)
            entry->storages.items[i].checked = storage_serial(match->storages[i]);
    return fit;
}
