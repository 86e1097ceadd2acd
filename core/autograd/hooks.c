#include "core/autograd/hooks.h"

#include "core/autograd/views.h"
#include "core/tensor/complex.h"

struct bk_hook {
    Object object;
    Hook *older; // on the same leaf or node
    int output;  // of that node
    bool is_complex;
    bk_gradient_hook function; // null once it is removed
    bk_destructor destructor;
    void *user;
};

void hook_remove(Hook *hook) {
    const bk_destructor destructor = hook->destructor;
    hook->function = NULL;
    hook->destructor = NULL;
    if (destructor)
        destructor(hook->user);
}

static void destroy_hook(void *object) {
    Hook *hook = object;
    hook_remove(hook);
    release(hook->older);
    free(hook);
}

const ObjectKind hook_kind = {"hook", destroy_hook};

static void drop_removed(Hook **link) {
    while (*link) {
        Hook *hook = *link;
        if (hook->function) {
            link = &hook->older;
        } else {
            *link = retain(hook->older);
            release(hook);
        }
    }
}

Hook *hook_add(Scope *scope, Tensor *tensor, bk_gradient_hook function, bk_destructor destructor, void *user) {
    REQUIRE(scope, needs_grad(tensor), BK_ERROR_AUTOGRAD, "cannot hook a tensor that does not require a gradient");
    const Edge edge = capture_permits(scope, "hooks a gradient") ? edge_of(scope, tensor) : (Edge){0};
    Hook *hook = scope->error ? NULL : scope_own(scope, object_new(&hook_kind, sizeof *hook));
    if (!hook)
        return NULL;
    Hook **newest = edge.node ? &edge.node->hooks : &tensor->hooks;
    drop_removed(newest);
    hook->older = *newest;
    hook->output = edge.output;
    hook->is_complex = tensor->is_complex;
    hook->function = function;
    hook->destructor = destructor;
    hook->user = user;
    *newest = retain(hook);
    return hook;
}

bool hooks_exist(const Hook *newest) {
    while (newest && !newest->function)
        newest = newest->older;
    return newest;
}

// A gradient may be shared with other tensors or repeat its elements, and scripts do change it in place. So the hook
// gets a copy.
static Tensor *run_hook(Scope *scope, const Hook *hook, Tensor *sum) {
    Tensor *grad = mark_complex(scope, clone_tensor(scope, sum), hook->is_complex), *given = NULL;
    if (capture_permits(scope, "runs a hook on a gradient"))
        scope_check(scope, hook->function(hook->user, scope->context, grad, &given));
    given = given ? scope_own(scope, given) : grad;
    if (!REQUIRE(scope, object_is(given, &tensor_kind) && given->storage, BK_ERROR_AUTOGRAD, "a hook gave no tensor") ||
        !REQUIRE(scope,
                 has_shape(given, sum->rank, sum->shape) && given->dtype == sum->dtype && given->device == sum->device,
                 BK_ERROR_AUTOGRAD, "a hook changed a gradient of %s %s on %s to %s %s on %s", dtype_name(sum->dtype),
                 SHAPE_TEXT(sum), sum->device->name, dtype_name(given->dtype), SHAPE_TEXT(given), given->device->name))
        return sum;
    return mark_complex(scope, expand(scope, given, given->rank, given->shape), false);
}

// They are listed first, since a hook may add or remove others.
Tensor *hooks_run(Scope *scope, Hook *newest, int output, Tensor *grad) {
    size_t count = 0;
    for (const Hook *hook = newest; hook; hook = hook->older)
        count++;
    Hook **hooks = (Hook **)scope_allocate(scope, count, sizeof(Hook *));
    for (size_t i = 0; hooks && i < count; i++, newest = newest->older)
        hooks[i] = scope_own(scope, retain(newest));
    while (count-- && !scope->error)
        if (hooks[count]->function && hooks[count]->output == output)
            grad = run_hook(scope, hooks[count], grad);
    return grad;
}
