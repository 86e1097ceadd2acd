// A tensor's own gradient state: its flag, its slot and its hook.
#include "core/autograd/node.h"

bk_error *tensor_set_requires_grad(Tensor *tensor, bool requires_grad) {
    if (tensor_producer(tensor))
        return requires_grad ? NULL
                             : fail(BK_ERROR_AUTOGRAD, "only a leaf can stop requiring a gradient. Use detach()");
    if (requires_grad && !dtype_is_float(tensor->dtype))
        return fail(BK_ERROR_TYPE, "only floating tensors can require a gradient, not %s", dtype_name(tensor->dtype));
    if (requires_grad) {
        release(tensor->base);
        tensor->base = NULL;
        tensor->untracked_view = false;
        if (tensor->storage)
            tensor->storage->is_parameter = true;
    }
    tensor->requires_grad = requires_grad;
    return NULL;
}

const char *tensor_producer(const Tensor *tensor) {
    if (view_is_stale(tensor) && tensor->base->node)
        return "view";
    return tensor->node ? tensor->node->name : NULL;
}

bk_error *tensor_retain_grad(Tensor *tensor) {
    if (!needs_grad(tensor))
        return fail(BK_ERROR_AUTOGRAD, "cannot retain the gradient of a tensor that does not require one");
    if (!tensor->node || tensor->node->sinks[tensor->output])
        return NULL;
    Tensor *sink = object_new(&tensor_kind, sizeof *sink);
    if (!sink)
        return out_of_memory();
    sink->dtype = tensor->dtype;
    sink->rank = tensor->rank;
    sink->device = tensor->device;
    sink->birth = tensor->birth;
    sink->kind = TENSOR_INDEX;
    memcpy(sink->shape, tensor->shape, sizeof sink->shape);
    tensor->node->sinks[tensor->output] = sink;
    return NULL;
}

static Tensor *slot_holder(Tensor *tensor) {
    return tensor->node && tensor->node->sinks[tensor->output] ? tensor->node->sinks[tensor->output] : tensor;
}

Tensor *tensor_grad(Scope *scope, Tensor *tensor) {
    tensor = slot_holder(tensor);
    if (observer_of(scope))
        scope->context->observer->calls->access_grad(scope, tensor, false);
    return tensor->grad && !scope->error ? scope_own(scope, retain(tensor->grad)) : NULL;
}

void tensor_set_grad(Scope *scope, Tensor *tensor, Tensor *grad) {
    if (grad) {
        REQUIRE(scope, grad != tensor, BK_ERROR_ARGUMENT, "a tensor cannot be its own gradient");
        REQUIRE(scope, has_shape(grad, tensor->rank, tensor->shape), BK_ERROR_SHAPE,
                "a gradient of shape %s does not fit a tensor of shape %s", SHAPE_TEXT(grad), SHAPE_TEXT(tensor));
        REQUIRE(scope, grad->dtype == tensor->dtype, BK_ERROR_TYPE,
                "a gradient of type %s does not fit a tensor of type %s", dtype_name(grad->dtype),
                dtype_name(tensor->dtype));
        REQUIRE(scope, grad->device == tensor->device, BK_ERROR_DEVICE, "a gradient on %s does not fit a tensor on %s",
                grad->device->name, tensor->device->name);
        capture_touch(scope, grad);
    }
    tensor = slot_holder(tensor);
    if (observer_of(scope))
        scope->context->observer->calls->access_grad(scope, tensor, true);
    if (scope->error)
        return;
    Tensor *old = tensor->grad;
    tensor->grad = retain(grad);
    release(old);
}

void tensor_set_hook(Tensor *leaf, GradHook *hook) {
    GradHook *old = leaf->hook;
    leaf->hook = retain(hook);
    release(old);
}
