// A weight that is only multiplied by is held once. Where packing merely reorders it, its buffer gives up the original
// and keeps the packed form, from which the same bits are restored for whoever needs them.
#pragma once

#include "core/tensor/storage.h"

// The bytes that the view covers, if it has no gaps and no repeats, and otherwise 0.
size_t dense_bytes(const View *view);

// Whether the caller's one reference is the only way to the buffer's memory, beside the storage.
bool is_sole_user(Storage *storage, const Buffer *buffer);

// `packer` has made `packed` from all of the buffer, at this revision, while nobody was writing to it. Tells whether
// the original was freed, which needs the sole user.
bool drop_original(Storage *storage, Buffer *buffer, uint64_t revision, const Kernel *packer, Buffer *packed);
// False once that has happened, or was undone so often that it does not pay.
bool may_drop_original(const Buffer *buffer);

// Whoever uses a tensor's `data` calls this first. It then stays for as long as the caller holds the buffer.
bk_error *restore_original(Buffer *buffer);
