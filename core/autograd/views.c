#include "core/autograd/views.h"

#include "core/autograd/formulas.h"
#include "core/autograd/slices.h"
#include "core/launch/submit.h"

typedef struct {
    int rank;
    int64_t shape[MAX_RANK], strides[MAX_RANK], offset;
    int64_t payload[MAX_RANK]; // the rule's payload
} ViewSpec;

static ViewSpec view_spec_of(const Tensor *x) {
    ViewSpec spec = {x->rank, .offset = x->offset};
    memcpy(spec.shape, x->shape, sizeof spec.shape);
    memcpy(spec.strides, x->strides, sizeof spec.strides);
    return spec;
}

static Tensor *make_view(Scope *scope, Tensor *x, const ViewSpec *spec, const char *name, Rule rule) {
    Tensor *view = tensor_alias(scope, x, spec->rank, spec->shape, spec->strides, spec->offset);
    track_view(scope, view, x);
    Node *node = tracks_gradients(scope, TENSORS(x))
                     ? node_new(scope, name, rule, TENSORS(x), 1, 0, sizeof spec->payload)
                     : NULL;
    if (node) {
        memcpy(node->payload, spec->payload, sizeof spec->payload);
        node_attach(node, &view);
    }
    return scope->error ? failed_tensor() : view;
}

static void reshape_rule(Scope *scope, const Backward *step) {
    step->grads[0] = reshape(scope, step->dy[0], step->specs[0].rank, step->specs[0].shape);
}

static bool resolve_shape(Scope *scope, const Tensor *x, int rank, const int64_t *shape, ViewSpec *spec) {
    if (!REQUIRE(scope, rank <= MAX_RANK, BK_ERROR_SHAPE, "a tensor has at most %d axes, not %d", MAX_RANK, rank))
        return false;
    int open = -1;
    *spec = (ViewSpec){rank, .offset = x->offset};
    for (int axis = 0; axis < rank; axis++) {
        open = shape[axis] == -1 && open < 0 ? axis : open;
        spec->shape[axis] = axis == open ? 1 : shape[axis];
    }
    if (!check_shape(scope, x->dtype, rank, spec->shape))
        return false;
    const int64_t known = shape_product(spec->shape, rank), count = element_count(x);
    if (open >= 0 && known)
        spec->shape[open] = count / known;
    return REQUIRE(scope, shape_product(spec->shape, rank) == count && (open < 0 || known), BK_ERROR_SHAPE,
                   "the shape %s does not fit a tensor of shape %s, which has %" PRId64 " elements",
                   LIST_TEXT(shape, rank), SHAPE_TEXT(x), count);
}

// Each run of old axes that is evenly spaced in memory must be shared out among whole new axes.
static bool find_strides(const Tensor *x, ViewSpec *spec) {
    row_major_strides(spec->rank, spec->shape, spec->strides);
    if (is_contiguous(x))
        return true;
    int old = x->rank - 1;
    int64_t stride = 1, room = 1; // of the run: the next stride, and the extent not yet given out
    for (int axis = spec->rank - 1; axis >= 0; axis--) {
        for (; room % spec->shape[axis]; old--) {
            if (x->shape[old] == 1)
                continue;
            if (room > 1 && x->strides[old] != stride * room)
                return false;
            stride = room > 1 ? stride : x->strides[old];
            room *= x->shape[old];
        }
        spec->strides[axis] = stride;
        stride *= spec->shape[axis];
        room /= spec->shape[axis];
    }
    return true;
}

Tensor *view_as_shape(Scope *scope, Tensor *x, int rank, const int64_t *shape) {
    ViewSpec spec;
    if (!resolve_shape(scope, x, rank, shape, &spec) ||
        !REQUIRE(scope, find_strides(x, &spec), BK_ERROR_SHAPE,
                 "a tensor of shape %s with strides %s cannot be viewed as %s. Use reshape(), which may copy",
                 SHAPE_TEXT(x), LIST_TEXT(x->strides, x->rank), SHAPE_TEXT(&spec)))
        return failed_tensor();
    return make_view(scope, x, &spec, "view", reshape_rule);
}

Tensor *reshape(Scope *scope, Tensor *x, int rank, const int64_t *shape) {
    ViewSpec spec;
    if (!resolve_shape(scope, x, rank, shape, &spec))
        return failed_tensor();
    if (!find_strides(x, &spec))
        return view_as_shape(scope, copy_laid_out(scope, x, x->dtype, &(Layout){0}), rank, spec.shape);
    return make_view(scope, x, &spec, "view", reshape_rule);
}

static void permute_rule(Scope *scope, const Backward *step) {
    step->grads[0] = permute(scope, step->dy[0], step->payload);
}

Tensor *permute(Scope *scope, Tensor *x, const int64_t *axes) {
    ViewSpec spec = view_spec_of(x);
    for (int axis = 0; axis < x->rank && !scope->error; axis++) {
        spec.shape[axis] = x->shape[axes[axis]];
        spec.strides[axis] = x->strides[axes[axis]];
        spec.payload[axes[axis]] = axis;
    }
    return make_view(scope, x, &spec, "permute", permute_rule);
}

Tensor *transpose(Scope *scope, Tensor *x, int axis, int other) {
    int64_t axes[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    axes[axis] = other;
    axes[other] = axis;
    return permute(scope, x, axes);
}

Tensor *expand(Scope *scope, Tensor *x, int rank, const int64_t *shape) {
    ViewSpec spec = {rank, .offset = x->offset};
    bool fits = rank >= x->rank && rank <= MAX_RANK;
    for (int axis = 0; axis < rank && fits; axis++) {
        const int own = axis + x->rank - rank;
        const bool kept = own >= 0 && (shape[axis] == -1 || shape[axis] == x->shape[own]);
        fits = kept || (shape[axis] >= 0 && (own < 0 || x->shape[own] == 1));
        spec.shape[axis] = kept ? x->shape[own] : shape[axis];
        spec.strides[axis] = kept ? x->strides[own] : 0;
    }
    if (!REQUIRE(scope, fits, BK_ERROR_SHAPE, "the shape %s cannot be expanded to %s", SHAPE_TEXT(x),
                 LIST_TEXT(shape, rank)) ||
        !check_shape(scope, x->dtype, rank, spec.shape))
        return failed_tensor();
    return make_view(scope, x, &spec, "expand", pass_rule);
}

static int64_t clamp_index(int64_t index, int64_t extent) {
    return index < 0 ? MAX(index + extent, 0) : MIN(index, extent);
}

Tensor *slice(Scope *scope, Tensor *x, int axis, int64_t start, int64_t stop, int64_t step) {
    if (scope->error)
        return failed_tensor();
    ViewSpec spec = view_spec_of(x);
    start = clamp_index(start, x->shape[axis]);
    stop = MAX(clamp_index(stop, x->shape[axis]), start);
    step = MIN(step, MAX(stop - start, 1));
    spec.shape[axis] = divide_up(stop - start, step);
    spec.strides[axis] *= step;
    spec.offset += start < stop ? start * x->strides[axis] : 0;
    Tensor *view = tensor_alias(scope, x, spec.rank, spec.shape, spec.strides, spec.offset);
    track_view(scope, view, x);
    if (!scope->error && tracks_gradients(scope, TENSORS(x)))
        track_slice(scope, view, x, (Slice){axis, start, stop, step});
    return scope->error ? failed_tensor() : view;
}

Tensor *unsqueeze(Scope *scope, Tensor *x, int axis) {
    int64_t shape[MAX_RANK + 1];
    for (int i = 0; i <= x->rank; i++)
        shape[i] = i == axis ? 1 : x->shape[i - (i > axis)];
    return view_as_shape(scope, x, x->rank + 1, shape);
}

Tensor *drop_axes(Scope *scope, Tensor *x, uint32_t axes) {
    int64_t shape[MAX_RANK];
    int rank = 0;
    for (int axis = 0; axis < x->rank; axis++)
        if (!(axes >> axis & 1))
            shape[rank++] = x->shape[axis];
    return view_as_shape(scope, x, rank, shape);
}

Tensor *clone_tensor(Scope *scope, Tensor *x) { return copy_laid_out(scope, x, x->dtype, NULL); }

// A view of all of x's storage that leaves it in the memory order that it has.
static Tensor *whole_storage(Scope *scope, const Tensor *x) {
    Buffer *buffer = storage_buffer(x->storage);
    const Layout layout = layout_is_plain(buffer->layout) ? (Layout){1, 1} : buffer->layout;
    release(buffer);
    const int64_t shape[] = {x->storage->count / (layout.channels * layout.pixels), layout.channels, layout.pixels};
    int64_t strides[COUNT_OF(shape)];
    row_major_strides(COUNT_OF(shape), shape, strides);
    return tensor_alias(scope, x, COUNT_OF(shape), shape, strides, 0);
}

Tensor *deep_copy(Scope *scope, Tensor *x, Tensor *earlier) {
    if (!earlier) {
        Tensor *whole = covers_storage(x) ? detach(scope, x) : whole_storage(scope, x);
        earlier = tensor_new_like(scope, whole, x->dtype);
        assign(scope, earlier, whole);
    }
    if (scope->error || !REQUIRE(scope,
                                 earlier->dtype == x->dtype && earlier->device == x->device &&
                                     earlier->storage->count == x->storage->count,
                                 BK_ERROR_ARGUMENT, "the earlier copy has memory of another size, type or device"))
        return failed_tensor();
    return tensor_alias(scope, earlier, x->rank, x->shape, x->strides, x->offset);
}

Tensor *contiguous(Scope *scope, Tensor *x) { return x->storage && is_contiguous(x) ? x : clone_tensor(scope, x); }

Tensor *cast(Scope *scope, Tensor *x, DType dtype) {
    return x->dtype == dtype ? x : copy_laid_out(scope, x, dtype, NULL);
}

Tensor *to_device(Scope *scope, Tensor *x, Device *device) {
    if (x->device == device || scope->error)
        return x;
    if (!x->device)
        return formula_with(scope, "x: x", TENSORS(x), &(FormulaOptions){.space = &(Spec){.device = device}});
    Tensor *moved = transfer(scope, x, device);
    Node *node = tracks_gradients(scope, TENSORS(x)) ? node_new(scope, "to", pass_rule, TENSORS(x), 1, 0, 0) : NULL;
    if (node)
        node_attach(node, &moved);
    return moved;
}

Tensor *sum_to(Scope *scope, Tensor *x, int rank, const int64_t *shape) {
    if (has_shape(x, rank, shape))
        return x;
    const int extra = MAX(x->rank - rank, 0);
    uint32_t axes = 0;
    for (int axis = 0; axis < x->rank; axis++)
        axes |= (uint32_t)(x->shape[axis] != 1 && (axis < extra || shape[axis + rank - x->rank] == 1)) << axis;
    if (axes)
        x = formula_with(scope, "x: sum(x)", TENSORS(x), &(FormulaOptions){.axes = axes});
    if (extra)
        x = drop_axes(scope, x, (1U << extra) - 1);
    return has_shape(x, rank, shape) ? x : expand(scope, x, rank, shape);
}
