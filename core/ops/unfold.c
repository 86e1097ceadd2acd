// Sliding windows as a view or as columns, and summing columns back into an image. The last two are each other's
// gradient.
#include "core/autograd/node.h"
#include "core/ops/window.h"

enum { MOST_DIMS = (MAX_RANK - 2) / 2 };

static const Op op_unfold, op_fold;

typedef struct {
    Geometry geometry;
    Spec image, padded;
    Spec windows; // (N, C, taps..., windows...)
} Unfolding;

static bool plan_unfolding(Scope *scope, const Call *call, const Spec *image, Unfolding *plan) {
    const int dims = image->rank - 2;
    *plan = (Unfolding){{dims}, *image, *image, *image};
    Window *window = &plan->geometry.window;
    if (!REQUIRE(scope, dims <= MOST_DIMS, BK_ERROR_UNSUPPORTED, "it takes at most %d spatial axes.", MOST_DIMS))
        return false;
    attr_ints(scope, call->attrs, "kernel_size", dims, window->size);
    attr_ints(scope, call->attrs, "stride", dims, window->stride);
    attr_ints(scope, call->attrs, "dilation", dims, window->dilation);
    read_padding(scope, call->attrs, &plan->geometry);
    Tensor *shaped = positions(scope, image->device, image->rank, image->shape);
    if (!count_windows(scope, shaped, &plan->geometry, false, plan->windows.shape + dims))
        return false;
    plan->windows.rank += dims;
    for (int axis = 0; axis < dims; axis++) {
        plan->windows.shape[2 + axis] = window->size[axis];
        plan->padded.shape[2 + axis] += window->pad_before[axis] + plan->geometry.pad_after[axis];
    }
    return check_shape(scope, image->dtype, plan->windows.rank, plan->windows.shape);
}

static Spec columns_spec(const Unfolding *plan) {
    const int dims = plan->geometry.dims;
    const int64_t *shape = plan->windows.shape;
    return (Spec){plan->image.dtype,
                  3,
                  {shape[0], shape_product(shape + 1, 1 + dims), shape_product(shape + 2 + dims, dims)},
                  plan->image.device};
}

static Tensor *windows_of(Scope *scope, const Unfolding *plan, Tensor *padded) {
    const int dims = plan->geometry.dims;
    int64_t strides[MAX_RANK] = {padded->strides[0], padded->strides[1]};
    for (int axis = 0; axis < dims; axis++) {
        strides[2 + axis] = padded->strides[2 + axis] * plan->geometry.window.dilation[axis];
        strides[2 + dims + axis] = padded->strides[2 + axis] * plan->geometry.window.stride[axis];
    }
    return tensor_alias(scope, padded, plan->windows.rank, plan->windows.shape, strides, padded->offset);
}

static Tensor *without_padding(Scope *scope, const Unfolding *plan, Tensor *padded) {
    for (int axis = 0; axis < plan->geometry.dims; axis++) {
        const int64_t start = plan->geometry.window.pad_before[axis];
        padded = slice(scope, padded, 2 + axis, start, start + plan->image.shape[2 + axis], 1);
    }
    return padded;
}

static void run_unfold(Scope *scope, Call *call) {
    Tensor *x = with_batch(scope, call->in[0], spatial_dims(scope, call->attrs, "kernel_size", call->in[0]));
    const Spec image = spec_of(x);
    Unfolding plan;
    if (scope->error || !plan_unfolding(scope, call, &image, &plan))
        return;
    if (!has_shape(x, image.rank, plan.padded.shape) || order_of(x) != ROW_MAJOR) {
        Tensor *padded = tensor_full(scope, &plan.padded, ROW_MAJOR, 0);
        store_into(scope, without_padding(scope, &plan, padded), x);
        x = padded;
    }
    const Spec columns = columns_spec(&plan);
    const int unbatched = call->in[0]->rank < image.rank;
    Spec result = columns;
    memcpy(result.shape, columns.shape + unbatched, (size_t)(result.rank -= unbatched) * sizeof(int64_t));
    call->out[0] = tensor_new(scope, &result, ROW_MAJOR);
    store_into(scope, reshape(scope, call->out[0], plan.windows.rank, plan.windows.shape), windows_of(scope, &plan, x));
}

// Adds in pieces whose elements do not meet: along each axis, runs of taps shorter than a stride, or else single
// windows if those are fewer.
static void add_windows(Scope *outer, const Unfolding *plan, Tensor *sums, Tensor *terms, int axis) {
    const Window *window = &plan->geometry.window;
    if (axis == plan->geometry.dims) {
        formula_with(outer, "total, x: total + x", TENSORS(sums, terms),
                     OPTIONS(.compute = sums->dtype, .into = {sums}));
        return;
    }
    int cut = 2 + axis;
    int64_t step = divide_up(window->stride[axis], window->dilation[axis]);
    if (divide_up(window->size[axis], step) > plan->windows.shape[cut + plan->geometry.dims]) {
        cut += plan->geometry.dims;
        step = 1;
    }
    for (int64_t start = 0; start < plan->windows.shape[cut] && !outer->error; start += step) {
        Scope scope;
        scope_nest(&scope, outer);
        add_windows(&scope, plan, slice(&scope, sums, cut, start, start + step, 1),
                    slice(&scope, terms, cut, start, start + step, 1), axis + 1);
        scope_check(outer, scope_close(&scope));
    }
}

static void run_fold(Scope *scope, Call *call) {
    Tensor *given = call->in[0];
    if (!REQUIRE(scope, given->rank == 2 || given->rank == 3, BK_ERROR_SHAPE,
                 "input %s must be (N, C * taps, windows), or lack only N.", SHAPE_TEXT(given)))
        return;
    Tensor *x = with_batch(scope, given, 1);
    const int64_t dims =
        attr_given(call->attrs, "dims") ? attr_int(call->attrs, "dims") : attr_find(call->attrs, "output_size")->count;
    if (!REQUIRE(scope, dims >= 1 && dims <= MOST_DIMS, BK_ERROR_UNSUPPORTED, "it takes 1 to %d spatial axes.",
                 MOST_DIMS))
        return;
    Spec image = {x->dtype, 2 + (int)dims, {x->shape[0], 1}, x->device};
    attr_ints(scope, call->attrs, "output_size", (int)dims, image.shape + 2);
    Unfolding plan;
    if (!check_shape(scope, x->dtype, image.rank, image.shape) || !plan_unfolding(scope, call, &image, &plan))
        return;
    const Spec one_channel = columns_spec(&plan);
    if (!REQUIRE(scope, x->shape[1] % one_channel.shape[1] == 0 && x->shape[2] == one_channel.shape[2], BK_ERROR_SHAPE,
                 "input %s must have a multiple of %" PRId64 " rows, and a column for each of the %" PRId64 " windows.",
                 SHAPE_TEXT(given), one_channel.shape[1], one_channel.shape[2]))
        return;
    plan.image.shape[1] = plan.padded.shape[1] = plan.windows.shape[1] = x->shape[1] / one_channel.shape[1];
    plan.padded.dtype = dtype_is_float(x->dtype) ? dtype_lane(x->dtype) : x->dtype;
    Tensor *sums = tensor_full(scope, &plan.padded, ROW_MAJOR, 0);
    add_windows(scope, &plan, windows_of(scope, &plan, sums), reshape(scope, x, plan.windows.rank, plan.windows.shape),
                0);
    Tensor *y = contiguous(scope, cast(scope, without_padding(scope, &plan, sums), x->dtype));
    call->out[0] = given->rank == 2 ? drop_axes(scope, y, AXIS(0)) : y;
}

static void grad_unfolding(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const bool folds = call->op == &op_unfold;
    const Spec image = folds ? call->specs[0] : spec_of(dy[0]);
    const int dims = image.rank - (folds ? dy[0]->rank : call->specs[0].rank) + 1;
    const Attr attrs[] = {*attr_find(call->attrs, "kernel_size"),
                          *attr_find(call->attrs, "dilation"),
                          *attr_find(call->attrs, "padding"),
                          *attr_find(call->attrs, "stride"),
                          int_attr("dims", dims),
                          ints_attr("output_size", image.shape + image.rank - dims, dims)};
    grads[0] = call_op(scope, folds ? &op_fold : &op_unfold, TENSORS(dy[0]), (Attrs){attrs, COUNT_OF(attrs) - !folds});
}

// ---- The view ----

typedef struct {
    int64_t axis, step;
} ViewPayload;

static void view_rule(Scope *scope, const Backward *step) {
    const ViewPayload *payload = step->payload;
    const Spec *x = &step->specs[0];
    Tensor *dy = step->dy[0];
    const int axis = (int)payload->axis;
    if (element_count(dy) == 0 || x->rank == 0) {
        step->grads[0] = element_count(dy) ? reshape(scope, dy, 0, x->shape) : broadcast_zeros(scope, x);
        return;
    }
    // The axes before become the batch, and those after the channels.
    const int64_t outer = shape_product(x->shape, axis);
    Tensor *columns = transpose(scope, RESHAPE(scope, dy, outer, dy->shape[axis], -1), 1, 2);
    Tensor *dx = call_op(scope, &op_fold, TENSORS(columns),
                         ATTRS(int_attr("output_size", x->shape[axis]), int_attr("kernel_size", dy->shape[x->rank]),
                               int_attr("stride", payload->step)));
    step->grads[0] = reshape(scope, transpose(scope, dx, 1, 2), x->rank, x->shape);
}

static void run_windows(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int axis = axis_attr(scope, call, x->rank);
    const int64_t size = attr_int(call->attrs, "size"), extent = x->rank ? x->shape[axis] : 1;
    const int64_t step = MIN(attr_int(call->attrs, "step"), extent + 1);
    if (!REQUIRE(scope, size <= extent, BK_ERROR_SHAPE, "a window of %" PRId64 " does not fit axis %d of input %s.",
                 size, axis, SHAPE_TEXT(x)) ||
        !REQUIRE(scope, x->rank < MAX_RANK, BK_ERROR_SHAPE, "a tensor has at most %d axes.", MAX_RANK))
        return;
    Spec spec = spec_of(x);
    int64_t strides[MAX_RANK];
    memcpy(strides, x->strides, sizeof strides);
    spec.shape[axis] = (extent - size) / step + 1;
    strides[axis] *= step;
    spec.shape[x->rank] = size;
    strides[x->rank] = x->rank ? x->strides[axis] : 1;
    if (!check_shape(scope, x->dtype, x->rank + 1, spec.shape))
        return;
    Tensor *view = call->out[0] = tensor_alias(scope, x, x->rank + 1, spec.shape, strides, x->offset);
    track_view(scope, view, x);
    Node *node = tracks_gradients(scope, TENSORS(x))
                     ? node_new(scope, "windows", view_rule, TENSORS(x), 1, 0, sizeof(ViewPayload))
                     : NULL;
    if (node) {
        *(ViewPayload *)node->payload = (ViewPayload){axis, step};
        node_attach(node, &view);
    }
}

#define UNFOLD_ATTRS                                                                                                   \
    {"kernel_size", ATTR_INTS, ATTR_REQUIRED | ATTR_POSITIVE}, {"dilation", ATTR_INTS, ATTR_POSITIVE, 1},              \
        {"padding", ATTR_INTS, ATTR_NOT_NEGATIVE}, {"stride", ATTR_INTS, ATTR_POSITIVE, 1}, DIMS_ATTR

static const Op op_unfold = {.name = "unfold",
                             .summary = "Each window of an image as a column: (N, C * taps, windows).",
                             .inputs = "x",
                             .attrs = SCHEMA(UNFOLD_ATTRS),
                             .run = run_unfold,
                             .grad = grad_unfolding};
static const Op op_fold = {.name = "fold",
                           .summary = "Sums columns back into the windows of an image.",
                           .inputs = "x",
                           .attrs = SCHEMA({"output_size", ATTR_INTS, ATTR_REQUIRED | ATTR_POSITIVE}, UNFOLD_ATTRS),
                           .run = run_fold,
                           .grad = grad_unfolding};
static const Op op_windows = {
    .name = "windows",
    .summary = "A view of the windows along one axis, with their elements on a new last axis.",
    .inputs = "x",
    .attrs = SCHEMA({"dim", ATTR_INT, ATTR_REQUIRED}, {"size", ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE},
                    {"step", ATTR_INT, ATTR_POSITIVE, 1}),
    .run = run_windows};

REGISTER_OPS(&op_unfold, &op_fold, &op_windows)
