// A compiled call logs its kernels and runs them later. Meanwhile it has a claim on each storage that they use, so that
// another thread which it hands work to sees those kernels as if they had run at once.
#pragma once

#include "core/tensor/storage.h"

// False if memory has run out. A promise drops its claims before it is released.
bool storage_claim(Storage *storage, Promise *promise, const Context *context, bool writes);
void storage_drop_claim(Storage *storage, const Promise *promise);

void fulfil_claims(Scope *scope, Storage *storage, bool writes);

// Comes before the storage is read or written. Runs what other contexts have logged and must come first.
static inline void respect_claims(Scope *scope, Storage *storage, bool writes) {
    if (storage->is_claimed)
        fulfil_claims(scope, storage, writes);
}
