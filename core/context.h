// A context holds one thread's modes. A scope holds one call's temporaries and its first error.
#pragma once

#include "backends/backend.h"
#include "base/array.h"

typedef struct bk_context Context;
typedef struct Observer Observer;

enum { MODE_COUNT = BK_MODE_FLOPS + 1 };

typedef struct {
    Object object;
    _Atomic uint64_t seed, draws;
} Generator;

struct bk_context {
    Object object;
    int64_t modes[MODE_COUNT];
    int threads;    // BK_MODE_THREADS
    bool evaluates; // a model is running, so layers are in eval mode whatever their own says
    Generator *generator;
    Observer *observer; // set while calls are captured instead of run: see core/tensor/observer.h
};

extern const ObjectKind context_kind;

bk_error *context_new(const Context *sibling, Context **context);

static inline int context_threads(const Context *context) {
    return context->threads ? context->threads : cpu_thread_count();
}

// The key of the next random op.
int64_t generator_draw(Generator *generator);

typedef ARRAY(void *) ObjectList;

// Memory that one scope after another uses in place of the heap, so that a call which repeats allocates nothing. It
// grows to what the last scope wanted. Zeroed, it is empty.
typedef struct {
    char *memory;
    size_t capacity, wanted;
    ObjectList owned;
} Reserve;

void reserve_free(Reserve *reserve);

// Once a scope has failed, every function that takes it does nothing, and any tensor that it returns is a harmless
// placeholder. So code checks `scope->error` only before it changes something that outlives the call.
typedef struct {
    Context *context;
    bk_error *error;
    bool inside_op;     // an op or a gradient rule is running, and has seen to autocast and to naming errors
    bool trains;        // gradients are being tracked or computed, so weights are about to change
    const char *origin; // the name of that op, for a plan to tell its kernels by
    int near_count;
    void *near[24];
    ObjectList far;
    Reserve *reserve; // may be null
} Scope;

static inline void scope_open(Scope *scope, Context *context) {
    scope->context = context;
    scope->error = NULL;
    scope->inside_op = scope->trains = false;
    scope->origin = NULL;
    scope->near_count = 0;
    scope->far.items = NULL;
    scope->far.count = scope->far.capacity = 0;
    scope->reserve = NULL;
}

static inline void scope_open_on(Scope *scope, Context *context, Reserve *reserve) {
    scope_open(scope, context);
    scope->far = reserve->owned;
    scope->reserve = reserve;
}

// For temporaries that should not live as long as `outer`. End it with scope_check(outer, scope_close(inner)).
static inline void scope_nest(Scope *inner, const Scope *outer) {
    scope_open(inner, outer->context);
    inner->inside_op = outer->inside_op;
    inner->trains = outer->trains;
    inner->origin = outer->origin;
}

// Releases what the scope owns, and hands its error over.
bk_error *scope_close(Scope *scope);

// Takes over one reference. Returns null, and fails the scope, if `object` is null or cannot be held.
void *scope_own(Scope *scope, void *object);

// Zeroed memory that lives as long as the scope. Null only if the scope fails, even for a `count` of 0.
void *scope_allocate(Scope *scope, size_t count, size_t item_bytes);

// Takes over `error`, which may be null. True if the scope has not failed.
bool scope_check(Scope *scope, bk_error *error);

// Fails the scope as out of memory unless `allocated`. True if the scope has not failed.
static inline bool scope_check_memory(Scope *scope, bool allocated) {
    return scope_check(scope, allocated ? NULL : out_of_memory());
}

void refuse(Scope *scope, int32_t code, const char *format, ...) PRINTF_LIKE(3);

// Fails the scope unless `condition` holds. True if the scope has not failed.
#define REQUIRE(scope, condition, code, ...)                                                                           \
    (!(scope)->error && ((condition) || (refuse(scope, code, __VA_ARGS__), false)))

// Returns the value to put back.
static inline int64_t mode_swap(Scope *scope, int mode, int64_t value) {
    const int64_t old = scope->context->modes[mode];
    scope->context->modes[mode] = value;
    return old;
}
