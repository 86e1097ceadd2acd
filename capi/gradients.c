// Gradients.
#include "capi/check.h"
#include "core/autograd/hooks.h"
#include "core/ops/complex/complex.h"

bk_error *bk_tensor_set_requires_grad(bk_tensor *tensor, int32_t requires_grad) {
    EXPECT_TENSOR(tensor);
    return tensor_set_requires_grad(tensor, requires_grad != 0);
}

bk_error *bk_tensor_history(bk_tensor *tensor, int32_t *requires_grad, const char **producer) {
    EXPECT(tensor, tensor_kind);
    if (requires_grad)
        *requires_grad = needs_grad(tensor);
    if (producer)
        *producer = tensor_producer(tensor);
    return NULL;
}

bk_error *bk_tensor_grad(bk_context *context, bk_tensor *tensor, bk_tensor **grad) {
    EXPECT(context, context_kind);
    EXPECT_TENSOR(tensor);
    EXPECT_POINTER(grad);
    Scope scope;
    scope_open(&scope, context);
    Tensor *held = show_as(&scope, tensor_grad(&scope, tensor), tensor->is_complex);
    return hand_over(&scope, &held, 1, grad);
}

static bk_error *check_gradient(const char *function, const Tensor *tensor, const Tensor *grad) {
    if (grad && grad->is_complex != tensor->is_complex)
        return fail(BK_ERROR_TYPE, "%s: a gradient must be complex if its tensor is, and real if not", function);
    return NULL;
}

bk_error *bk_tensor_set_grad(bk_context *context, bk_tensor *tensor, bk_tensor *grad) {
    EXPECT(context, context_kind);
    EXPECT_TENSOR(tensor);
    if (grad)
        EXPECT_TENSOR(grad);
    TRY(check_gradient(__func__, tensor, grad));
    Scope scope;
    scope_open(&scope, context);
    tensor_set_grad(&scope, tensor, show_as(&scope, grad, false));
    return scope_close(&scope);
}

bk_error *bk_tensor_retain_grad(bk_tensor *tensor) {
    EXPECT_TENSOR(tensor);
    return tensor_retain_grad(tensor);
}

static bk_error *check_walk(const char *function, bk_tensor *const *roots, bk_tensor *const *seeds, int32_t count,
                            int32_t flags) {
    if (flags & ~(BK_RETAIN_GRAPH | BK_CREATE_GRAPH | BK_ALLOW_UNUSED))
        return fail(BK_ERROR_ARGUMENT, "%s: the flags %d hold an unknown one", function, flags);
    for (int i = 0; seeds && i < count; i++) {
        TRY(check_tensors(&seeds[i], seeds[i] != NULL, false, function, "seeds"));
        TRY(check_gradient(function, roots[i], seeds[i]));
    }
    return NULL;
}

bk_error *bk_backward(bk_context *context, bk_tensor *const *roots, bk_tensor *const *seeds, int32_t root_count,
                      int32_t flags) {
    EXPECT(context, context_kind);
    EXPECT_TENSORS(roots, root_count);
    TRY(check_walk(__func__, roots, seeds, root_count, flags));
    Scope scope;
    scope_open(&scope, context);
    backward(&scope, (Tensors){roots, root_count}, seeds, flags);
    return scope_close(&scope);
}

bk_error *bk_gradients(bk_context *context, bk_tensor *const *roots, bk_tensor *const *seeds, int32_t root_count,
                       bk_tensor *const *sources, int32_t source_count, int32_t flags, bk_tensor **grads) {
    EXPECT(context, context_kind);
    EXPECT_TENSORS(roots, root_count);
    EXPECT_TENSORS(sources, source_count);
    EXPECT_POINTER(grads);
    TRY(check_walk(__func__, roots, seeds, root_count, flags));
    Scope scope;
    scope_open(&scope, context);
    Tensor **made = scope_allocate(&scope, (size_t)source_count, sizeof(Tensor *));
    if (made)
        gradients(&scope, (Tensors){roots, root_count}, seeds, (Tensors){sources, source_count}, flags, made);
    for (int i = 0; made && i < source_count; i++)
        made[i] = show_as(&scope, made[i], sources[i]->is_complex);
    return hand_over(&scope, made, source_count, grads);
}

bk_error *bk_gradients_into(bk_context *context, bk_tensor *const *roots, bk_tensor *const *seeds, int32_t root_count,
                            bk_tensor *const *sources, int32_t source_count, int32_t flags, bk_tensor *const *targets,
                            int32_t *reached) {
    EXPECT(context, context_kind);
    EXPECT_TENSORS(roots, root_count);
    EXPECT_TENSORS(sources, source_count);
    EXPECT_TENSORS(targets, source_count);
    EXPECT_POINTER(reached);
    for (int i = 0; i < source_count; i++)
        TRY(check_gradient(__func__, sources[i], targets[i]));
    TRY(check_walk(__func__, roots, seeds, root_count, flags));
    if (flags & BK_CREATE_GRAPH)
        return fail(BK_ERROR_ARGUMENT, "%s: stored gradients have no history. Use bk_gradients", __func__);
    Scope scope;
    scope_open(&scope, context);
    store_gradients_in(&scope, (Tensors){roots, root_count}, seeds, (Tensors){sources, source_count}, flags, targets,
                       reached);
    return scope_close(&scope);
}

bk_error *bk_custom_gradient(bk_context *context, bk_tensor *const *inputs, int32_t input_count,
                             bk_tensor *const *saved, int32_t saved_count, bk_tensor *const *results,
                             int32_t result_count, bk_gradient_rule rule, bk_destructor destructor, void *user,
                             bk_tensor **outputs) {
    EXPECT(context, context_kind);
    EXPECT_INPUTS(inputs, input_count);
    EXPECT_INPUTS(saved, saved_count);
    EXPECT_TENSORS(results, result_count);
    EXPECT_REAL(inputs, input_count);
    EXPECT_REAL(saved, saved_count);
    EXPECT_REAL(results, result_count);
    EXPECT_POINTER(rule);
    EXPECT_POINTER(outputs);
    Scope scope;
    scope_open(&scope, context);
    Tensor **made = scope_allocate(&scope, (size_t)result_count, sizeof(Tensor *));
    if (made)
        track_custom(&scope, (Tensors){inputs, input_count}, (Tensors){saved, saved_count},
                     (Tensors){results, result_count}, rule, destructor, user, made);
    return hand_over(&scope, made, result_count, outputs);
}

bk_error *bk_tensor_add_hook(bk_context *context, bk_tensor *tensor, bk_gradient_hook function,
                             bk_destructor destructor, void *user, bk_hook **hook) {
    EXPECT(context, context_kind);
    EXPECT_TENSOR(tensor);
    EXPECT_POINTER(function);
    EXPECT_POINTER(hook);
    Scope scope;
    scope_open(&scope, context);
    const Hook *made = hook_add(&scope, tensor, function, destructor, user);
    if (made)
        *hook = retain(made);
    return scope_close(&scope);
}

bk_error *bk_hook_remove(bk_hook *hook) {
    EXPECT(hook, hook_kind);
    hook_remove(hook);
    return NULL;
}
