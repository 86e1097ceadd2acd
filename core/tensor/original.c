#include "core/tensor/original.h"

// A weight that keeps changing or being read would otherwise be unpacked again and again.
enum { MOST_RESTORES = 3 };

size_t dense_bytes(const View *view) {
    int64_t covered = 1;
    for (int round = 0; round < view->rank; round++)
        for (int axis = 0; axis < view->rank; axis++)
            covered *= view->strides[axis] == covered ? view->shape[axis] : 1;
    return covered == view_elements(view) ? (size_t)(covered * dtype_size(view->dtype)) : 0;
}

// Under the storage's lock, so that nobody gets a new reference.
static bool is_alone(Storage *storage, const Buffer *buffer) {
    return storage->buffer == buffer && reference_count(buffer) == 2 && !storage_is_pinned(storage);
}

bool is_sole_user(Storage *storage, const Buffer *buffer) {
    storage_lock(storage);
    const bool alone = is_alone(storage, buffer);
    storage_unlock(storage);
    return alone;
}

bool may_drop_original(const Buffer *buffer) { return !buffer->dropped && buffer->restores < MOST_RESTORES; }

bool drop_original(Storage *storage, Buffer *buffer, uint64_t revision, const Kernel *packer, Buffer *packed) {
    void *original = NULL;
    storage_lock(storage);
    if (is_alone(storage, buffer) && storage->revision == revision && may_drop_original(buffer)) {
        buffer->packer = retain(packer);
        buffer->packed = retain(packed);
        buffer->dropped = true;
        original = buffer->data;
        buffer->data = NULL;
    }
    storage_unlock(storage);
    if (original)
        buffer->device->backend->deallocate(buffer->device, original, buffer->bytes);
    return original != NULL;
}

// Threads that meet here each unpack a copy, and the first to finish puts its own in place.
bk_error *restore_original(Buffer *buffer) {
    if (!buffer->dropped)
        return NULL;
    const Backend *backend = buffer->device->backend;
    void *copy = NULL;
    TRY(backend->allocate(buffer->device, buffer->bytes, &copy));
    spin_lock(&buffer->lock);
    const Kernel *packer = retain(buffer->packer);
    Buffer *packed = retain(buffer->packed);
    spin_unlock(&buffer->lock);
    if (packer && packed)
        packer->unpack(packer, packed->data, copy);

    spin_lock(&buffer->lock);
    const bool is_first = buffer->dropped;
    if (is_first) {
        buffer->data = copy;
        buffer->restores++;
        buffer->dropped = false;
        buffer->packer = NULL;
        buffer->packed = NULL;
    }
    spin_unlock(&buffer->lock);
    if (!is_first)
        backend->deallocate(buffer->device, copy, buffer->bytes);
    for (int references = 1 + is_first; references; references--) {
        release(packer);
        release(packed);
    }
    return NULL;
}
