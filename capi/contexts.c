// Contexts, their modes and their generator.
#include "capi/check.h"
#include "core/tensor/observer.h"

bk_error *bk_context_new(const bk_context *sibling, bk_context **context) {
    EXPECT_OR_NULL(sibling, context_kind);
    EXPECT_POINTER(context);
    return context_new(sibling, context);
}

static bool mode_takes(int32_t mode, int64_t value) {
    if (mode == BK_MODE_AUTOCAST_CPU || mode == BK_MODE_AUTOCAST_CUDA)
        return value == 0 || value == BK_BF16 || value == BK_F16;
    if (mode == BK_MODE_TF32 && value == BK_TF32_CONVOLUTIONS)
        return true;
    if (mode == BK_MODE_WORKSPACE_LIMIT || mode == BK_MODE_FLOPS)
        return value >= 0;
    return mode >= 0 && mode < MODE_COUNT && mode != BK_MODE_CAPTURING && (value == 0 || value == 1);
}

bk_error *bk_context_set(bk_context *context, int32_t mode, int64_t value) {
    EXPECT(context, context_kind);
    if (mode == BK_MODE_THREADS) {
        TRY(value ? error_prefix(cpu_check_thread_count(value), "%s", __func__) : NULL);
        context->threads = (int)value;
        return NULL;
    }
    if (!mode_takes(mode, value))
        return fail(BK_ERROR_ARGUMENT, "%s: mode %d cannot be set to %" PRId64, __func__, mode, value);
    context->modes[mode] = value;
    return NULL;
}

bk_error *bk_context_get(const bk_context *context, int32_t mode, int64_t *value) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(value);
    if (mode < 0 || mode > BK_MODE_THREADS)
        return fail(BK_ERROR_ARGUMENT, "%s: there is no mode %d", __func__, mode);
    if (mode == BK_MODE_CAPTURING || mode == BK_MODE_DEFERRING)
        *value = context->observer && capture_is_strict(context) == (mode == BK_MODE_CAPTURING);
    else
        *value = mode == BK_MODE_THREADS ? context->threads : context->modes[mode];
    return NULL;
}

bk_error *bk_random_set(bk_context *context, uint64_t seed, uint64_t draws) {
    EXPECT(context, context_kind);
    Scope scope;
    scope_open(&scope, context);
    capture_permits(&scope, "sets the random seed");
    TRY(scope_close(&scope));
    context->generator->seed = seed;
    context->generator->draws = draws;
    return NULL;
}

bk_error *bk_random_get(const bk_context *context, uint64_t *seed, uint64_t *draws) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(seed);
    EXPECT_POINTER(draws);
    *seed = context->generator->seed;
    *draws = context->generator->draws;
    return NULL;
}
