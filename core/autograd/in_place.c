// In-place changes, and what they do to the history of a tensor and of its views.
#include "core/autograd/formulas.h"
#include "core/autograd/node.h"
#include "core/autograd/views.h"
#include "core/launch/placement.h"

typedef struct {
    int32_t rank;
    int64_t shape[MAX_RANK], strides[MAX_RANK], offset;
} Geometry;

// A view and its base, with offsets counted from the base's lowest element.
typedef struct {
    Geometry base, view;
    int64_t span;
    bool base_is_contiguous;
} Overlay;

static bool has_base(const Tensor *tensor) { return tensor->base && tensor->base->storage == tensor->storage; }

bool view_is_stale(const Tensor *tensor) { return has_base(tensor) && tensor->history != tensor->base->history; }

void track_view(Scope *scope, Tensor *view, Tensor *source) {
    if (scope->error || !view->storage)
        return;
    if (!scope->context->modes[BK_MODE_GRAD]) {
        view->untracked_view = source->untracked_view || (needs_grad(source) && !scope->inside_op);
        return;
    }
    view->untracked_view = source->untracked_view;
    view->base = retain(has_base(source) ? source->base : source);
    view->history = view->base->history;
}

static Geometry geometry_of(const Tensor *tensor, int64_t origin) {
    Geometry geometry = {tensor->rank, .offset = tensor->offset - origin};
    memcpy(geometry.shape, tensor->shape, sizeof geometry.shape);
    memcpy(geometry.strides, tensor->strides, sizeof geometry.strides);
    return geometry;
}

// The lowest and the highest offset in its storage.
static void find_reach(const Tensor *tensor, int64_t *low, int64_t *high) {
    *low = 0;
    *high = -1;
    if (element_count(tensor))
        stride_reach(tensor->rank, tensor->shape, tensor->strides, low, high);
    *low += tensor->offset;
    *high += tensor->offset;
}

// A node whose payload lays `view` over its base. Null if the scope fails.
static Node *overlay_node(Scope *scope, const char *name, Rule rule, Tensors inputs, const Tensor *view) {
    int64_t low, high, view_low, view_high;
    find_reach(view->base, &low, &high);
    find_reach(view, &view_low, &view_high);
    REQUIRE(scope, view_low > view_high || (view_low >= low && view_high <= high), BK_ERROR_AUTOGRAD,
            "a view of shape %s no longer lies inside its base, since the data of one was replaced. Detach the view",
            SHAPE_TEXT(view));
    Node *node = node_new(scope, name, rule, inputs, 1, 0, sizeof(Overlay));
    if (node)
        *(Overlay *)node->payload =
            (Overlay){geometry_of(view->base, low), geometry_of(view, low), high - low + 1, is_contiguous(view->base)};
    return node;
}

// A tensor that retains its gradient goes on doing so under its new history.
static void renew_history(Tensor *tensor, Node *node) {
    if (tensor->node) {
        node->sinks[0] = tensor->node->sinks[tensor->output];
        tensor->node->sinks[tensor->output] = NULL;
    }
    node_attach(node, &tensor);
}

// Zeros to lay both geometries over.
static Tensor *blank_canvas(Scope *scope, const Overlay *overlay, const Spec *base, Order order) {
    const Spec flat = {base->dtype, 1, {overlay->span}, base->device};
    return tensor_full(scope, overlay->base_is_contiguous ? base : &flat, order, 0);
}

static Tensor *view_on(Scope *scope, Tensor *canvas, const Geometry *geometry) {
    Tensor *view = tensor_alias(scope, canvas, geometry->rank, geometry->shape, geometry->strides, geometry->offset);
    track_view(scope, view, canvas);
    if (!scope->error && view->base && needs_grad(canvas))
        refresh_view(scope, view);
    return view;
}

static void stale_view_rule(Scope *scope, const Backward *step) {
    const Overlay *overlay = step->payload;
    Geometry distinct = overlay->view;
    for (int axis = 0; axis < distinct.rank; axis++)
        distinct.shape[axis] = distinct.strides[axis] ? distinct.shape[axis] : MIN(distinct.shape[axis], 1);
    Tensor *canvas = blank_canvas(scope, overlay, &step->specs[0], order_of(step->dy[0]));
    assign(scope, view_on(scope, canvas, &distinct), sum_to(scope, step->dy[0], distinct.rank, distinct.shape));
    step->grads[0] = overlay->base_is_contiguous ? canvas : view_on(scope, canvas, &overlay->base);
}

void refresh_view(Scope *scope, Tensor *view) {
    Node *node = overlay_node(scope, "view", stale_view_rule, TENSORS(view->base), view);
    if (!node)
        return;
    renew_history(view, node);
    view->history = view->base->history;
}

// The inputs are the base as it was, and the value that went into the view.
static void partial_write_rule(Scope *scope, const Backward *step) {
    const Overlay *overlay = step->payload;
    Tensor *canvas;
    if (overlay->base_is_contiguous) {
        canvas = clone_tensor(scope, step->dy[0]);
    } else {
        canvas = blank_canvas(scope, overlay, &step->specs[0], ROW_MAJOR);
        assign(scope, view_on(scope, canvas, &overlay->base), step->dy[0]);
    }
    if (step->wants[1])
        step->grads[1] = clone_tensor(scope, view_on(scope, canvas, &overlay->view));
    if (step->wants[0]) {
        assign(scope, view_on(scope, canvas, &overlay->view), number(scope, 0));
        step->grads[0] = overlay->base_is_contiguous ? canvas : view_on(scope, canvas, &overlay->base);
    }
}

static void whole_write_rule(Scope *scope, const Backward *step) {
    if (step->wants[0])
        step->grads[0] = tensor_full_like(scope, step->dy[0], 0);
    step->grads[1] = step->dy[0];
}

// The node for a write, made before the write so that nothing can fail after it. `old` is null where the value's
// own history already leads to the target's.
static Node *write_node(Scope *scope, Tensor *target, Tensor *old, Tensor *value) {
    if (!has_base(target))
        return node_new(scope, "copy", whole_write_rule, TENSORS(old, value), 1, 0, 0);
    return overlay_node(scope, "copy", partial_write_rule, TENSORS(target->base, value), target);
}

static void rewrite_history(Scope *scope, Tensor *target, Node *node) {
    if (!node || scope->error)
        return;
    Tensor *root = has_base(target) ? target->base : target;
    renew_history(root, node);
    root->history++;
}

static void new_data_rule(Scope *scope, const Backward *step) {
    const Spec *old = &step->specs[0];
    if (REQUIRE(scope, has_shape(step->dy[0], old->rank, old->shape), BK_ERROR_AUTOGRAD,
                "the result had shape %s, but its data was replaced by some of shape %s", SHAPE_TEXT(old),
                SHAPE_TEXT(step->dy[0])))
        step->grads[0] = step->dy[0];
}

// The history of a tensor that takes other data must go on getting gradients of the old shape and type.
static void track_new_data(Scope *scope, Tensor *tensor, const Tensor *source) {
    const char *producer = tensor_producer(tensor);
    if (!producer || (has_shape(tensor, source->rank, source->shape) && tensor->dtype == source->dtype &&
                      tensor->device == source->device))
        return;
    Node *node = node_new(scope, producer, new_data_rule, TENSORS(tensor), 1, 0, 0);
    if (node)
        node_attach(node, &tensor);
}

void tensor_set_data(Scope *scope, Tensor *tensor, Tensor *source) {
    const bool unchanged = tensor->storage == source->storage && tensor->offset == source->offset &&
                           has_shape(tensor, source->rank, source->shape) &&
                           memcmp(tensor->strides, source->strides, (size_t)source->rank * sizeof(int64_t)) == 0;
    if (unchanged)
        return;
    if (observer_of(scope))
        scope->context->observer->calls->replace_data(scope, tensor);
    if (!REQUIRE(scope, dtype_is_float(source->dtype) || !needs_grad(tensor), BK_ERROR_TYPE,
                 "a tensor that requires a gradient cannot take data of type %s", dtype_name(source->dtype)))
        return;
    track_new_data(scope, tensor, source);
    if (!scope->error)
        tensor_show(tensor, source);
}

bool check_in_place(Scope *scope, const Tensor *target, bool tracked) {
    if (!REQUIRE(scope, target->storage, BK_ERROR_ARGUMENT, "a plain number cannot be changed in place"))
        return false;
    const Tensor *root = has_base(target) ? target->base : target;
    if (tracked) {
        REQUIRE(scope, !root->requires_grad, BK_ERROR_AUTOGRAD,
                "a leaf that requires a gradient, or a view of one, cannot take an in-place change. Make it under "
                "no_grad()");
        REQUIRE(scope, !target->untracked_view, BK_ERROR_AUTOGRAD,
                "a view made under no_grad() cannot take an in-place change that is tracked for gradients");
        if (scope->context->observer && root->birth != capture_birth(scope))
            capture_permits(scope, "makes an in-place change, tracked for gradients, to a tensor from outside");
    }
    return check_no_overlap(scope, target);
}

static void copy_values(Scope *scope, Tensor *target, Tensor *value) {
    const int64_t grad = mode_swap(scope, BK_MODE_GRAD, 0);
    if (value->device)
        value = to_device(scope, value, target->device);
    formula_with(scope, "x: x", TENSORS(value), &(FormulaOptions){.compute = value->dtype, .into = {target}});
    mode_swap(scope, BK_MODE_GRAD, grad);
}

void assign(Scope *scope, Tensor *target, Tensor *value) {
    const bool tracked = dtype_is_float(target->dtype) && tracks_gradients(scope, TENSORS(target, value));
    if (scope->error || target == value || !check_in_place(scope, target, tracked))
        return;
    while (value->rank > target->rank && value->shape[0] == 1 && !scope->error)
        value = drop_axes(scope, value, 1);
    Node *node = tracked ? write_node(scope, target, target, value) : NULL;
    copy_values(scope, target, value);
    rewrite_history(scope, target, node);
}

// Whether the two can simply trade buffers.
static bool may_trade(Scope *scope, Tensor *target, Tensor *result, Tensors inputs) {
    for (int i = 0; i < inputs.count; i++)
        if (inputs.items[i] && inputs.items[i]->storage == result->storage)
            return false;
    if (!covers_storage(target) || !covers_storage(result) || target->dtype != result->dtype ||
        target->device != result->device || storage_is_pinned(target->storage))
        return false;
    return scope->context->observer ? target->storage->buffer->pending : result->node != NULL;
}

static void point_saved_at(Saved *saved, Storage *storage) {
    Storage *old = saved->value->storage;
    saved->value->storage = retain(storage);
    saved->version = storage->version;
    release(old);
}

// What the call saved of the target keeps the old values, and what it saved of the result follows the target.
static void trade_buffers(Tensor *target, Tensor *result, const Nodes *nodes) {
    Storage *kept = target->storage, *spare = result->storage;
    release(storage_exchange(spare, storage_exchange(kept, storage_buffer(spare))));
    storage_count_write(kept);
    for (int i = 0; i < nodes->count; i++)
        for (int j = 0; j < nodes->items[i]->saved_count; j++) {
            Saved *saved = &nodes->items[i]->saved[j];
            if (saved->value && (saved->value->storage == kept || saved->value->storage == spare))
                point_saved_at(saved, saved->value->storage == kept ? spare : kept);
        }
}

static void rescue_saved(Scope *scope, const Tensor *target, const Nodes *nodes) {
    for (int i = 0; i < nodes->count; i++)
        for (int j = 0; j < nodes->items[i]->saved_count; j++) {
            Saved *saved = &nodes->items[i]->saved[j];
            if (!saved->value || saved->value->storage != target->storage || saved->version != target->storage->version)
                continue;
            Tensor *copy = clone_tensor(scope, saved->value);
            if (scope->error)
                return;
            release(saved->value);
            saved->value = retain(copy);
            saved->version = copy->storage->version;
        }
}

void copy_before_write(Scope *scope, const Tensor *target) {
    Node *node = has_base(target) ? target->base->node : target->node;
    if (node && (node->rule == whole_write_rule || node->rule == partial_write_rule))
        node = node->edges[1].node;
    if (node && node->copy_on_write)
        rescue_saved(scope, target, &(Nodes){.items = &node, .count = 1});
}

void store_result(Scope *scope, Tensor *target, Tensor *result, Tensors inputs, uint64_t first) {
    if (scope->error || result == target)
        return;
    const bool tracked = dtype_is_float(target->dtype) && tracks_gradients(scope, TENSORS(target, result));
    Node *node = tracked ? write_node(scope, target, needs_grad(result) ? NULL : target, result) : NULL;
    if (node && result->node)
        node->name = result->node->name;
    Nodes nodes = nodes_behind(scope, &result->node, 1, first);
    if (!scope->error && may_trade(scope, target, result, inputs)) {
        trade_buffers(target, result, &nodes);
    } else {
        rescue_saved(scope, target, &nodes);
        copy_values(scope, target, result);
    }
    free(nodes.items);
    rewrite_history(scope, target, node);
}
