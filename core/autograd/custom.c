// Nodes whose rule is the caller's own function.
#include "core/autograd/node.h"

typedef struct {
    Object object;
    bk_gradient_rule rule;
    bk_destructor destructor;
    void *user;
} Custom;

static void destroy_custom(void *object) {
    Custom *custom = object;
    if (custom->destructor)
        custom->destructor(custom->user);
    free(custom);
}

static const ObjectKind custom_kind = {"custom rule", destroy_custom};

static void custom_rule(Scope *scope, const Backward *step) {
    const Custom *custom = step->node->attachment;
    scope_check(scope, custom->rule(custom->user, scope->context, step->saved, step->dy, step->grads));
    for (int i = 0; i < step->node->input_count; i++) {
        Tensor *grad = step->grads[i];
        step->grads[i] = grad ? scope_own(scope, grad) : NULL;
        if (step->grads[i] && step->wants[i])
            REQUIRE(scope,
                    object_is(grad, &tensor_kind) && grad->storage && !grad->is_complex &&
                        grad->rank >= step->specs[i].rank,
                    BK_ERROR_AUTOGRAD, "what it gave for input %d does not fit the shape %s", i,
                    SHAPE_TEXT(&step->specs[i]));
    }
}

void track_custom(Scope *scope, Tensors inputs, Tensors saved, Tensors results, bk_gradient_rule rule,
                  bk_destructor destructor, void *user, Tensor **outputs) {
    for (int i = 0; i < results.count; i++)
        outputs[i] = detach(scope, results.items[i]);
    const bool tracked = tracks_gradients(scope, inputs);
    Node *node =
        node_new(scope, "a custom function", custom_rule, tracked ? inputs : NO_TENSORS, results.count, saved.count, 0);
    if (node && tracked) {
        node_attach(node, outputs);
        for (int i = 0; i < saved.count; i++) {
            Tensor *tensor = saved.items[i];
            for (int j = 0; j < results.count; j++)
                tensor = tensor == results.items[j] && !needs_grad(tensor) ? outputs[j] : tensor;
            node_save(scope, node, i, tensor);
        }
    }
    Custom *custom = node && !scope->error ? scope_own(scope, object_new(&custom_kind, sizeof *custom)) : NULL;
    if (custom) {
        custom->rule = rule;
        custom->destructor = destructor;
        custom->user = user;
        node->attachment = retain(custom);
    }
}
