#include "core/context.h"

#include <stdalign.h>

#include "base/hash.h"
#include "base/platform.h"

static const ObjectKind generator_kind = {"generator", free};
static const ObjectKind scratch_kind = {"scratch", free};

static void destroy_context(void *object) {
    Context *context = object;
    release(context->observer);
    release(context->generator);
    free(context);
}

const ObjectKind context_kind = {"context", destroy_context};

bk_error *context_new(const Context *sibling, Context **context) {
    Context *made = object_new(&context_kind, sizeof *made);
    if (!made)
        return out_of_memory();
    made->generator = sibling ? retain(sibling->generator) : object_new(&generator_kind, sizeof(Generator));
    if (!made->generator) {
        release(made);
        return out_of_memory();
    }
    if (!sibling) // unseeded runs differ, as they do in PyTorch
        made->generator->seed = mix_bits((uint64_t)(seconds_now() * 1e9) ^ (uintptr_t)made) >> 1;
    made->modes[BK_MODE_GRAD] = made->modes[BK_MODE_WINOGRAD] = 1;
    made->modes[BK_MODE_WORKSPACE_LIMIT] = (int64_t)1 << 30;
    *context = made;
    return NULL;
}

int64_t generator_draw(Generator *generator) {
    const uint64_t draw = atomic_fetch_add(&generator->draws, 1) + 1;
    return (int64_t)mix_bits(mix_bits(generator->seed + GOLDEN_GAMMA) ^ mix_bits(draw));
}

void reserve_free(Reserve *reserve) {
    free(reserve->memory);
    free(reserve->owned.items);
}

// Null if there is no room.
static void *reserve_take(Reserve *reserve, size_t bytes) {
    const size_t start = (size_t)round_up((int64_t)reserve->wanted, alignof(max_align_t));
    reserve->wanted = start + bytes;
    return reserve->memory && reserve->wanted <= reserve->capacity ? memset(reserve->memory + start, 0, bytes) : NULL;
}

static void reserve_renew(Reserve *reserve, ObjectList owned) {
    if (reserve->wanted > reserve->capacity) {
        free(reserve->memory);
        reserve->memory = malloc(reserve->wanted); // without it, the next scope uses the heap
        reserve->capacity = reserve->memory ? reserve->wanted : 0;
    }
    reserve->wanted = 0;
    reserve->owned = owned;
    reserve->owned.count = 0;
}

bk_error *scope_close(Scope *scope) {
    for (int i = scope->far.count - 1; i >= 0; i--)
        release(scope->far.items[i]);
    for (int i = scope->near_count - 1; i >= 0; i--)
        release(scope->near[i]);
    if (scope->reserve)
        reserve_renew(scope->reserve, scope->far);
    else
        free(scope->far.items);
    return scope->error;
}

void *scope_own(Scope *scope, void *object) {
    if (object && scope->near_count < COUNT_OF(scope->near))
        return scope->near[scope->near_count++] = object;
    if (object && ARRAY_PUSH(&scope->far, object))
        return object;
    release(object);
    scope_check(scope, out_of_memory());
    return NULL;
}

void *scope_allocate(Scope *scope, size_t count, size_t item_bytes) {
    size_t bytes;
    if (scope->error)
        return NULL;
    const bool fits = !__builtin_mul_overflow(count, item_bytes, &bytes) && bytes < SIZE_MAX / 2;
    void *reserved = fits && scope->reserve ? reserve_take(scope->reserve, bytes) : NULL;
    if (reserved)
        return reserved;
    Object *header = scope_own(scope, fits ? object_new(&scratch_kind, sizeof *header + bytes) : NULL);
    return header ? header + 1 : NULL;
}

bool scope_check(Scope *scope, bk_error *error) {
    if (scope->error)
        release(error);
    else
        scope->error = error;
    return !scope->error;
}

void refuse(Scope *scope, int32_t code, const char *format, ...) {
    if (scope->error)
        return;
    va_list arguments;
    va_start(arguments, format);
    scope->error = fail_with(code, format, arguments);
    va_end(arguments);
}
