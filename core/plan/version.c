#include "core/plan/version.h"

#include "core/plan/capture/capture.h"

static void destroy_version(void *object) {
    Version *version = object;
    release(version->watched);
    free(version);
}

Version *version_new(Scope *scope) {
    static const ObjectKind version_kind = {"version", destroy_version};
    Version *version = scope->error ? NULL : object_new(&version_kind, sizeof *version);
    scope_check_memory(scope, version);
    return version;
}

Version *version_watching(Scope *scope, Tensor *tensor) {
    Version *version = version_new(scope);
    if (version)
        version->watched = retain(tensor);
    return version;
}

uint64_t version_value(Version *version) {
    Storage *storage = version->watched ? version->watched->storage : NULL;
    if (!storage)
        return version->value;
    if (storage_is_pinned(storage)) // it can change unseen, so no two values are equal
        version_advance(version);
    return (storage_serial(storage) << 32) + storage->revision + version->value;
}

void capture_depends_on(Scope *scope, Version *version) {
    const uint64_t value = version_value(version);
    PlanEntry *entry = scope->context->observer && !scope->error ? capture_of(scope->context)->entry : NULL;
    for (int i = 0; entry && i < entry->dependencies.count; i++)
        if (entry->dependencies.items[i].version == version && entry->dependencies.items[i].value == value)
            return;
    if (entry && scope_check_memory(scope, ARRAY_PUSH(&entry->dependencies, (Dependency){version, value})))
        retain(version);
}
