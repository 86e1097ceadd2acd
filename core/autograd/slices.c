#include "core/autograd/slices.h"

#include "core/autograd/views.h"

// It lies in memory as the sliced tensor does, so that undoing the views that led to that takes no copy.
static Tensor *new_whole(Scope *scope, const Spec *whole, const SliceGradient *part, bool is_covered) {
    Spec spec = *whole;
    int64_t back[MAX_RANK];
    bool is_permuted = false;
    for (int axis = 0; axis < whole->rank; axis++) {
        spec.shape[axis] = whole->shape[part->slice.order[axis]];
        back[part->slice.order[axis]] = axis;
        is_permuted |= part->slice.order[axis] != axis;
    }
    const Order order = is_permuted ? ROW_MAJOR : order_of(part->grad);
    Tensor *made = is_covered ? tensor_new(scope, &spec, order) : tensor_zeros(scope, &spec, order);
    return is_permuted && !scope->error ? permute(scope, made, back) : made;
}

static Tensor *join(Scope *scope, const Spec *whole, const SliceGradient *parts, int count) {
    const int axis = (int)parts[0].slice.axis;
    int64_t covered = 0;
    for (int i = 0; i < count; i++)
        covered += parts[i].grad->shape[axis];
    Tensor *sum = new_whole(scope, whole, parts, covered == whole->shape[axis]);
    for (const SliceGradient *part = parts; part < parts + count; part++)
        assign(scope, slice(scope, sum, axis, part->slice.start, part->slice.stop, part->slice.step), part->grad);
    return sum;
}

static void slice_rule(Scope *scope, const Backward *step) {
    step->grads[0] = join(scope, &step->specs[0], &(SliceGradient){*(const Slice *)step->payload, step->dy[0]}, 1);
}

// Axes of extent 1 stay where they are, and a tensor that is not dense counts as row-major.
static void find_order(const Tensor *x, uint8_t order[MAX_RANK]) {
    const bool is_dense = x->storage && element_count(x) == x->storage->count && !repeats_elements(x);
    for (int axis = 0; axis < x->rank; axis++)
        order[axis] = (uint8_t)axis;
    for (int i = 0; i < x->rank && is_dense; i++)
        for (int j = i + 1; j < x->rank; j++) {
            const uint8_t outer = order[i], inner = order[j];
            if (x->shape[outer] > 1 && x->shape[inner] > 1 && x->strides[outer] < x->strides[inner])
                order[i] = inner, order[j] = outer;
        }
}

void track_slice(Scope *scope, Tensor *view, Tensor *x, Slice slice) {
    const bool is_all = view->shape[slice.axis] == x->shape[slice.axis];
    Node *node = node_new(scope, "slice", is_all ? pass_rule : slice_rule, TENSORS(x), 1, 0, sizeof slice);
    if (!node)
        return;
    find_order(x, slice.order);
    *(Slice *)node->payload = slice;
    node_attach(node, &view);
}

const Slice *slice_of_node(const Node *node) { return node->rule == slice_rule ? node->payload : NULL; }

bool slices_can_take(const SliceGradients *slices, const Slice *slice) {
    if (!slices->parts.count)
        return true;
    if (slices->parts.items[0].slice.axis != slice->axis)
        return false;
    for (int i = 0; i < slices->parts.count && slice->start < slices->high && slice->stop > slices->low; i++) {
        const Slice *other = &slices->parts.items[i].slice;
        const bool interleave = other->step == slice->step && (other->start - slice->start) % slice->step;
        if (slice->start < other->stop && other->start < slice->stop && !interleave)
            return false;
    }
    return true;
}

void slices_add(Scope *scope, SliceGradients *slices, const Node *node, Tensor *grad) {
    const Slice *slice = slice_of_node(node);
    slices->whole = node->specs[0];
    slices->low = slices->parts.count ? MIN(slices->low, slice->start) : slice->start;
    slices->high = slices->parts.count ? MAX(slices->high, slice->stop) : slice->stop;
    if (!scope->error && scope_check_memory(scope, ARRAY_PUSH(&slices->parts, (SliceGradient){*slice, grad})))
        retain(grad);
}

Tensor *slices_join(Scope *scope, SliceGradients *slices) {
    Tensor *sum = slices->parts.count ? join(scope, &slices->whole, slices->parts.items, slices->parts.count) : NULL;
    slices_free(slices);
    return sum;
}

void slices_free(SliceGradients *slices) {
    for (int i = 0; i < slices->parts.count; i++)
        release(slices->parts.items[i].grad);
    free(slices->parts.items);
    *slices = (SliceGradients){0};
}
