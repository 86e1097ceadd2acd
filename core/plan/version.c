#include "core/plan/version.h"

#include "core/plan/capture/capture.h"

Version *version_new(Scope *scope) {
    static const ObjectKind version_kind = {"version", free};
    Version *version = scope->error ? NULL : object_new(&version_kind, sizeof *version);
    scope_check_memory(scope, version);
    return version;
}

void capture_depends_on(Scope *scope, Version *version) {
    PlanEntry *entry = scope->context->observer && !scope->error ? capture_of(scope->context)->entry : NULL;
    for (int i = 0; entry && i < entry->dependencies.count; i++)
        if (entry->dependencies.items[i].version == version && entry->dependencies.items[i].value == version->value)
            return;
    if (entry && scope_check_memory(scope, ARRAY_PUSH(&entry->dependencies, (Dependency){version, version->value})))
        retain(version);
}
