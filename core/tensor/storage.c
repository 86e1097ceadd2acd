#include "core/tensor/storage.h"

#include "core/device.h"

// One set of weights is packed for few kernels: the directions, and an algorithm or two for each.
enum { PACKED_FORMS = 4 };

struct Packed {
    uint64_t revision, keys[PACKED_FORMS];
    Buffer *forms[PACKED_FORMS];
    int next;
};

bk_error *buffer_allocate(Buffer *buffer) {
    return buffer->data ? NULL : buffer->device->backend->allocate(buffer->device, buffer->bytes, &buffer->data);
}

void buffer_deallocate(Buffer *buffer) {
    if (buffer->data)
        buffer->device->backend->deallocate(buffer->device, buffer->data, buffer->bytes);
    buffer->data = NULL;
}

static void destroy_buffer(void *object) {
    Buffer *buffer = object;
    if (buffer->destructor) {
        release(device_order(buffer->device, NULL, QUEUE_FIRST)); // its owner may use the memory again at once
        buffer->destructor(buffer->user);
    }
    if (!buffer->foreign)
        buffer_deallocate(buffer);
    release(buffer->promise);
    release(buffer->packer);
    release(buffer->packed);
    free(buffer);
}

static const ObjectKind buffer_kind = {"buffer", destroy_buffer};

bk_error *buffer_new(Device *device, size_t bytes, Layout layout, bool pending, Buffer **buffer) {
    Buffer *made = object_new(&buffer_kind, sizeof *made);
    if (!made)
        return out_of_memory();
    made->device = device;
    made->bytes = bytes;
    made->layout = layout;
    if (bytes && device != &meta_device) {
        made->pending = pending;
        bk_error *error = pending ? NULL : device->backend->allocate(device, bytes, &made->data);
        if (error) {
            free(made);
            return error;
        }
    }
    *buffer = made;
    return NULL;
}

bk_error *buffer_wrap(Device *device, void *data, size_t bytes, bk_destructor destructor, void *user, Buffer **buffer) {
    TRY(device_share_memory(device));
    TRY(buffer_new(device, 0, (Layout){0}, false, buffer));
    (*buffer)->data = data;
    (*buffer)->bytes = bytes;
    (*buffer)->foreign = true;
    (*buffer)->destructor = destructor;
    (*buffer)->user = user;
    return NULL;
}

static void free_packed(Packed *packed) {
    for (int i = 0; packed && i < PACKED_FORMS; i++)
        release(packed->forms[i]);
    free(packed);
}

static void hold(Storage *storage, Buffer *buffer) {
    if (storage->buffer && storage->buffer->pending && storage->buffer->holder == storage)
        storage->buffer->holder = NULL;
    if (buffer && buffer->pending)
        buffer->holder = storage;
    storage->buffer = buffer;
}

void storage_deinit(Storage *storage) {
    free_packed(storage->packed);
    free(storage->claims.items);
}

static void destroy_storage(void *object) {
    Storage *storage = object;
    Buffer *buffer = storage->buffer;
    hold(storage, NULL);
    release(buffer);
    storage_deinit(storage);
    free(storage);
}

static const ObjectKind storage_kind = {"storage", destroy_storage};

Storage *storage_new(Buffer *buffer, int64_t count) {
    Storage *storage = object_new(&storage_kind, sizeof *storage);
    if (!storage) {
        release(buffer);
        return NULL;
    }
    hold(storage, buffer);
    storage->count = count;
    storage->foreign = buffer->foreign;
    return storage;
}

void storage_lock(Storage *storage) {
    if (spin_lock(&storage->lock))
        return;
    storage->packed = NULL; // not even safe to free
    memset(&storage->claims, 0, sizeof storage->claims);
}

void storage_unlock(Storage *storage) { spin_unlock(&storage->lock); }

Buffer *storage_buffer(Storage *storage) {
    storage_lock(storage);
    Buffer *buffer = retain(storage->buffer);
    storage_unlock(storage);
    return buffer;
}

Buffer *storage_exchange(Storage *storage, Buffer *buffer) {
    storage_lock(storage);
    Buffer *old = storage->buffer;
    hold(storage, buffer);
    storage_unlock(storage);
    return old;
}

void storage_count_write(Storage *storage) {
    storage->version++;
    storage->revision++;
}

uint64_t storage_serial(Storage *storage) {
    static _Atomic uint64_t serials;
    if (!storage->serial)
        atomic_compare_exchange_strong(&storage->serial, &(uint64_t){0}, ++serials);
    return storage->serial;
}

bool storage_is_pinned(Storage *storage) { return storage->foreign || storage->loans; }

Buffer *storage_find_packed(Storage *storage, uint64_t key) {
    Buffer *found = NULL;
    storage_lock(storage);
    const Packed *packed = storage->packed;
    if (packed && packed->revision == storage->revision && !storage_is_pinned(storage))
        for (int i = 0; i < PACKED_FORMS && !found; i++)
            found = packed->keys[i] == key ? retain(packed->forms[i]) : NULL;
    storage_unlock(storage);
    return found;
}

void storage_keep_packed(Storage *storage, uint64_t key, uint64_t revision, Buffer *form) {
    if (storage_is_pinned(storage))
        return;
    Packed *stale = NULL;
    Buffer *evicted = NULL;
    storage_lock(storage);
    if (!storage->packed || storage->packed->revision != revision) {
        stale = storage->packed;
        storage->packed = calloc(1, sizeof(Packed)); // without one, the next call packs again
    }
    Packed *packed = storage->packed;
    if (packed) {
        packed->revision = revision;
        evicted = packed->forms[packed->next];
        packed->keys[packed->next] = key;
        packed->forms[packed->next] = retain(form);
        packed->next = (packed->next + 1) % PACKED_FORMS;
    }
    storage_unlock(storage);
    free_packed(stale);
    release(evicted);
}
