#include "core/tensor/claims.h"

static int find_claim(const Storage *storage, const Promise *promise) {
    int at = 0;
    while (at < storage->claims.count && storage->claims.items[at].promise != promise)
        at++;
    return at;
}

bool storage_claim(Storage *storage, Promise *promise, const Context *context, bool writes) {
    storage_lock(storage);
    const int at = find_claim(storage, promise);
    const bool is_listed =
        at < storage->claims.count || ARRAY_PUSH(&storage->claims, (Claim){promise, context, process_generation()});
    if (is_listed)
        storage->claims.items[at].writes |= writes;
    storage->is_claimed = storage->claims.count > 0;
    storage_unlock(storage);
    return is_listed;
}

void storage_drop_claim(Storage *storage, const Promise *promise) {
    storage_lock(storage);
    const int at = find_claim(storage, promise);
    if (at < storage->claims.count)
        storage->claims.items[at] = storage->claims.items[--storage->claims.count];
    storage->is_claimed = storage->claims.count > 0;
    storage_unlock(storage);
}

// A new reference, or null. The threads of a process that forked this one will never finish their calls here.
static Promise *first_in_the_way(Storage *storage, const Context *context, bool writes) {
    Promise *found = NULL;
    storage_lock(storage);
    for (int i = 0; i < storage->claims.count && !found; i++) {
        const Claim *claim = &storage->claims.items[i];
        if (claim->context != context && claim->generation == process_generation() && (writes || claim->writes))
            found = retain(claim->promise);
    }
    storage_unlock(storage);
    return found;
}

void fulfil_claims(Scope *scope, Storage *storage, bool writes) {
    storage_lock(storage);
    int left = storage->claims.count; // those that come later race with this use anyway
    storage_unlock(storage);
    for (Promise *promise;
         left-- > 0 && !scope->error && (promise = first_in_the_way(storage, scope->context, writes));) {
        promise->fulfil(scope, promise);
        release(promise);
    }
}
