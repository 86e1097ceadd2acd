// A storage is the memory that views share. Tensors address it in row-major order; its buffer may hold the same
// elements channels-last, which only kernels see.
#pragma once

#include "base/array.h"
#include "base/lock.h"
#include "core/context.h"

typedef struct Packed Packed;
typedef struct Storage Storage;

// Logical (outer, channels, pixels) lies in memory as (outer, pixels, channels). All zero for plain order.
typedef struct {
    int64_t channels, pixels;
} Layout;

// The work that will give pending buffers their values. It starts its owner's struct.
typedef struct Promise Promise;
struct Promise {
    Object object;
    void (*fulfil)(Scope *scope, Promise *promise); // does that work now, if it can be done ahead of its end
};

typedef struct Buffer {
    Object object;
    Device *device;
    void *data; // null on "meta", when empty, while only a capture knows the buffer, and while it is `dropped`
    size_t bytes;
    Layout layout;
    bool foreign; // the caller's memory, given back through `destructor`
    bk_destructor destructor;
    void *user;
    atomic_bool pending; // it has no values yet, because a capture has only logged how to compute them
    Promise *promise;    // which says how
    Storage *holder;     // while it is pending: the storage that still shows it, if any

    // See original.h.
    atomic_bool dropped; // its values are only in `packed`, which `packer` made
    atomic_int restores;
    SpinLock lock; // guards the next two
    const Kernel *packer;
    struct Buffer *packed;
} Buffer;

// See claims.h.
typedef struct {
    Promise *promise;
    const Context *context;
    unsigned generation;
    bool writes;
} Claim;

struct Storage {
    Object object;
    SpinLock lock; // guards `buffer`, `packed` and `claims`
    Buffer *buffer;
    int64_t count;             // of elements
    _Atomic uint64_t version;  // counts writes through ops: autograd compares it
    _Atomic uint64_t revision; // counts ended loans too: derived copies compare it
    _Atomic uint64_t serial;   // see storage_serial()
    atomic_int loans;          // while not 0, someone may write through a raw address
    bool foreign;              // its buffer is the caller's memory
    atomic_bool stays_plain;   // it has been viewed in a way that only plain order allows
    atomic_bool
        is_parameter; // a leaf on it has asked for gradients, so it is likely a weight. Only speed depends on it
    atomic_bool is_claimed;
    ARRAY(Claim) claims;
    Packed *packed;
};

// Allocates at once unless `pending`. The caller owns the reference.
bk_error *buffer_new(Device *device, size_t bytes, Layout layout, bool pending, Buffer **buffer);
// For a pending buffer: gives it memory unless it has some, and takes that away again.
bk_error *buffer_allocate(Buffer *buffer);
void buffer_deallocate(Buffer *buffer);
bk_error *buffer_wrap(Device *device, void *data, size_t bytes, bk_destructor destructor, void *user, Buffer **buffer);

// Takes over the reference to `buffer`, even when it fails and returns null.
Storage *storage_new(Buffer *buffer, int64_t count);
// Frees what a storage has gathered while in use. One that lives on the stack needs this at its end.
void storage_deinit(Storage *storage);

void storage_lock(Storage *storage);
void storage_unlock(Storage *storage);

// A new reference, since another thread may give the storage another buffer.
Buffer *storage_buffer(Storage *storage);

// Takes over the reference to `buffer`, and hands back that to the old one.
Buffer *storage_exchange(Storage *storage, Buffer *buffer);

void storage_count_write(Storage *storage);

// Unlike an address, it is never that of another storage.
uint64_t storage_serial(Storage *storage);

// Someone outside holds its address, so its buffer must stay, and can change unseen.
bool storage_is_pinned(Storage *storage);

// Copies of a storage that kernels have packed, good for one revision. `storage_find_packed` gives a new reference.
Buffer *storage_find_packed(Storage *storage, uint64_t key);
void storage_keep_packed(Storage *storage, uint64_t key, uint64_t revision, Buffer *form);

// 0 if it has no memory now. Unlike `data`, this can be read while another thread restores the original.
static inline uintptr_t buffer_address(const Buffer *buffer) { return buffer->dropped ? 0 : (uintptr_t)buffer->data; }

static inline bool buffers_overlap(const Buffer *a, const Buffer *b) {
    const uintptr_t first = buffer_address(a), second = buffer_address(b);
    return first && second && first < second + b->bytes && second < first + a->bytes;
}

static inline bool layout_is_plain(Layout layout) { return layout.channels == 0; }
static inline bool layout_equals(Layout a, Layout b) { return a.channels == b.channels && a.pixels == b.pixels; }
