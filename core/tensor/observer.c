#include "core/tensor/observer.h"

#define NOT_CAPTURED ((uint64_t)1 << 63)

static _Atomic uint64_t captures_begun;

uint64_t capture_next_serial(void) { return ++captures_begun; }

uint64_t capture_birth(const Scope *scope) {
    const Observer *observer = scope->context->observer;
    return observer ? observer->stamp.call : atomic_load_explicit(&captures_begun, memory_order_relaxed) | NOT_CAPTURED;
}

bool born_beside(const Observer *observer, const Tensor *tensor) {
    return tensor->birth >= (observer->stamp.call | NOT_CAPTURED);
}

bool capture_has_used(const Scope *scope, Storage *storage) {
    const Observer *observer = scope->context->observer;
    Buffer *buffer = storage_buffer(storage);
    const bool used = buffer->pending || (observer && observer->calls->has_used(scope, buffer));
    release(buffer);
    return used;
}

bool capture_permits(Scope *scope, const char *action) {
    if (observer_of(scope))
        scope->context->observer->calls->obstacle(scope, action);
    return !scope->error;
}

bool capture_split(Scope *scope, const char *action) {
    if (capture_permits(scope, action) && scope->context->observer)
        scope->context->observer->calls->flush(scope);
    return !scope->error;
}

bool capture_split_for(Scope *scope, const Tensor *tensor, const char *action) {
    const bool is_used = observer_of(scope) && tensor->storage && capture_has_used(scope, tensor->storage);
    return is_used ? capture_split(scope, action) : !scope->error;
}

typedef struct {
    Object object;
    Context *context;
    Observer *observer;
} Interruption;

static void end_interruption(void *object) {
    Interruption *interruption = object;
    if (interruption->context)
        interruption->context->observer = interruption->observer;
    free(interruption);
}

bool capture_interrupt(Scope *scope, const char *action) {
    static const ObjectKind interruption_kind = {"interruption", end_interruption};
    if (!capture_split(scope, action) || !scope->context->observer)
        return !scope->error;
    Interruption *interruption = scope_own(scope, object_new(&interruption_kind, sizeof *interruption));
    if (interruption) {
        interruption->context = scope->context;
        interruption->observer = capture_pause(scope);
    }
    return !scope->error;
}
