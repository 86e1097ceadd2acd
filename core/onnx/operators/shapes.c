// Operators that view, cut, join or pad.
#include "core/onnx/operators/operator.h"

static void run_identity(Task *task) {
    if (input_slot(task, 0).kind == SLOT_TENSOR)
        task->out[0] = task_input(task, 0);
    else
        hand_on(task, input_slot(task, 0));
}

static int64_t clamped(int64_t index, int64_t extent, int64_t least, int64_t most) {
    return MIN(MAX(index < 0 ? index + extent : index, least), most);
}

static void run_shape(Task *task) {
    const Tensor *x = input_slot(task, 0).tensor;
    const int64_t start = clamped(int_option(task, "start"), x->rank, 0, x->rank);
    const int64_t end = has_option(task, "end") ? clamped(int_option(task, "end"), x->rank, start, x->rank) : x->rank;
    task->out[0] = task_vector(task, BK_I64, end - start, x->shape + start);
}

static void run_size(Task *task) {
    const int64_t count = element_count(input_slot(task, 0).tensor);
    task->out[0] = tensor_from_host(task->scope, &(Spec){BK_I64, .device = task->device}, &count);
}

static void run_reshape(Task *task) {
    Tensor *x = task_input(task, 0);
    Spec to = listed_spec(task, ints_input(task, 1, NULL), x->dtype);
    for (int axis = 0; axis < MIN(to.rank, x->rank) && !int_option(task, "allowzero"); axis++)
        to.shape[axis] = to.shape[axis] ? to.shape[axis] : x->shape[axis];
    task->out[0] = task_reshape(task, x, to.rank, to.shape);
}

static void run_flatten(Task *task) {
    Tensor *x = task_input(task, 0);
    const int axis = int_option(task, "axis") == x->rank ? x->rank : axis_option(task, "axis", x->rank);
    task->out[0] = RESHAPED(task, x, shape_product(x->shape, axis), shape_product(x->shape + axis, x->rank - axis));
}

static void run_squeeze(Task *task) {
    Tensor *x = task_input(task, 0);
    Ints list = ints_input(task, 1, "axes");
    list.given = list.count > 0;
    const uint32_t axes = axes_mask(task, list, x->rank);
    if (REQUIRE(task->scope, !list.given || count_over(x->shape, x->rank, axes) == 1, BK_ERROR_SHAPE,
                "the axes %s of input %s do not have size 1", LIST_TEXT(list.items, list.count), SHAPE_TEXT(x)))
        task->out[0] = CALL(task, "squeeze", ATTRS(axes_attr("dim", axes)), x);
}

static void run_unsqueeze(Task *task) {
    Tensor *x = task_input(task, 0);
    const Ints list = ints_input(task, 1, "axes");
    if (!REQUIRE(task->scope, list.given, BK_ERROR_FORMAT, "it has no axes") ||
        !REQUIRE(task->scope, x->rank + list.count <= MAX_RANK, BK_ERROR_UNSUPPORTED, "a tensor has at most %d axes",
                 MAX_RANK))
        return;
    const uint32_t axes = axes_mask(task, list, x->rank + list.count);
    for (int axis = 0; axis < MAX_RANK; axis++)
        if (axes & AXIS(axis))
            x = CALL(task, "unsqueeze", ATTRS(int_attr("dim", axis)), x);
    task->out[0] = x;
}

static void run_transpose(Task *task) {
    Tensor *x = task_input(task, 0);
    const Ints order = ints_option(task, "perm");
    int64_t reversed[MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        reversed[axis] = x->rank - 1 - axis;
    task->out[0] = task_permute(task, x, order.given ? order.count : x->rank, order.given ? order.items : reversed);
}

static void run_expand(Task *task) {
    Tensor *x = task_input(task, 0);
    Spec to = listed_spec(task, ints_input(task, 1, NULL), x->dtype);
    if (check_shape(task->scope, to.dtype, to.rank, to.shape) && broadcast_into(task->scope, &to, x))
        task->out[0] = CALL(task, "expand", ATTRS(ints_attr("shape", to.shape, to.rank)), x);
}

static void run_tile(Task *task) {
    Tensor *x = task_input(task, 0);
    const Ints repeats = ints_input(task, 1, NULL);
    if (require_modest(task, repeats, "repeats", x->rank))
        task->out[0] = CALL(task, "repeat", ATTRS(ints_attr("repeats", repeats.items, repeats.count)), x);
}

static void run_concat(Task *task) {
    const int count = task->node->input_count;
    Tensor **parts = (Tensor **)scope_allocate(task->scope, (size_t)count, sizeof(Tensor *));
    for (int i = 0; parts && i < count; i++)
        parts[i] = task_input(task, i);
    task->out[0] =
        call_named(task->scope, "cat", (Tensors){parts, count}, ATTRS(int_attr("dim", int_option(task, "axis"))));
}

static void run_split(Task *task) {
    Tensor *x = task_input(task, 0);
    const int axis = axis_option(task, "axis", x->rank), count = task->node->output_count;
    const Ints sizes = ints_input(task, 1, "split");
    const int64_t extent = x->shape[axis],
                  parts = has_option(task, "num_outputs") ? int_option(task, "num_outputs") : count;
    if (!REQUIRE(task->scope, sizes.count ? sizes.count >= count : parts >= count && parts <= INT32_MAX, BK_ERROR_SHAPE,
                 "it does not make its %d outputs", count))
        return;
    int64_t start = 0;
    for (int i = 0; i < MAX(sizes.count, count); i++) {
        const int64_t size = sizes.count ? sizes.items[i] : MIN(divide_up(extent, parts), extent - start);
        if (!REQUIRE(task->scope,
                     size >= 0 && size <= extent - start && (i != sizes.count - 1 || start + size == extent),
                     BK_ERROR_SHAPE, "the sizes do not add up to axis %d of input %s", axis, SHAPE_TEXT(x)))
            return;
        if (i < count)
            task->out[i] = task_slice(task, x, axis, start, start + size, 1);
        start += size;
    }
}

static Tensor *slice_backwards(Task *task, Tensor *x, int axis, int64_t start, int64_t end, int64_t step) {
    const int64_t extent = x->shape[axis];
    start = clamped(start, extent, 0, extent - 1);
    end = clamped(end, extent, -1, extent - 1);
    x = CALL(task, "flip", ATTRS(int_attr("dims", axis)), task_slice(task, x, axis, end + 1, start + 1, 1));
    return task_slice(task, x, axis, 0, INT64_MAX, -MAX(step, -INT64_MAX));
}

static void run_slice(Task *task) {
    Tensor *x = task_input(task, 0);
    const Ints starts = ints_input(task, 1, "starts"), ends = ints_input(task, 2, "ends");
    const Ints listed = ints_input(task, 3, "axes"), steps = ints_input(task, 4, NULL);
    int axes[MAX_RANK];
    const int count = list_axes(task, listed, listed.given ? x->rank : MIN(starts.count, x->rank), axes);
    if (!REQUIRE(task->scope,
                 starts.given && starts.count == count && ends.count == count && (!steps.given || steps.count == count),
                 BK_ERROR_SHAPE, "it needs a start, an end and any step for each axis of input %s that it cuts",
                 SHAPE_TEXT(x)))
        return;
    for (int i = 0; i < count && !task->scope->error; i++)
        if (steps.given && steps.items[i] < 0)
            x = slice_backwards(task, x, axes[i], starts.items[i], ends.items[i], steps.items[i]);
        else
            x = task_slice(task, x, axes[i], starts.items[i], ends.items[i], steps.given ? steps.items[i] : 1);
    task->out[0] = x;
}

// `pairs` has the last axis first.
static Tensor *padded(Task *task, Tensor *x, const int64_t *pairs, int64_t mode, double value) {
    return CALL(task, "pad",
                ATTRS(ints_attr("pad", pairs, 2 * x->rank), int_attr("mode", mode), float_attr("value", value)), x);
}

static void run_pad(Task *task) {
    Tensor *x = task_input(task, 0);
    const Ints pads = ints_input(task, 1, "pads");
    const int64_t mode = int_option(task, "mode");
    int axes[MAX_RANK];
    const int count = list_axes(task, ints_input(task, 3, NULL), x->rank, axes);
    if (!require_modest(task, pads, "pads", 2 * count))
        return;
    int64_t pairs[2 * MAX_RANK] = {0};
    for (int i = 0; i < 2 * count; i++)
        pairs[2 * (x->rank - 1 - axes[i % count]) + i / count] = pads.items[i];
    task->out[0] =
        padded(task, x, pairs, mode, mode == PAD_CONSTANT ? float_input_or(task, 2, float_option(task, "value")) : 0);
}

static void run_center_crop_pad(Task *task) {
    Tensor *x = task_input(task, 0);
    const Ints shape = ints_input(task, 1, NULL);
    int axes[MAX_RANK];
    const int count = list_axes(task, ints_option(task, "axes"), x->rank, axes);
    if (!require_modest(task, shape, "shape", count))
        return;
    int64_t pairs[2 * MAX_RANK] = {0};
    for (int i = 0; i < count; i++) {
        int64_t *pair = &pairs[2 * (x->rank - 1 - axes[i])];
        const int64_t growth = shape.items[i] - x->shape[axes[i]];
        pair[0] = growth / 2;
        pair[1] = growth - pair[0];
    }
    task->out[0] = padded(task, x, pairs, PAD_CONSTANT, 0);
}

// Between the two orders of a block's channels, where `outer` counts what comes first.
static Tensor *swap_channel_order(Task *task, Tensor *x, int64_t outer) {
    return CALL(task, "channel_shuffle", ATTRS(int_attr("groups", outer)), x);
}

static int64_t block_size(Task *task, const Tensor *x) {
    const int64_t size = int_option(task, "blocksize");
    return require_rank(task, x, 4, 4) && require_modest(task, (Ints){&size, 1}, "blocksize", 1) ? size : 1;
}

static void run_depth_to_space(Task *task) {
    Tensor *x = task_input(task, 0);
    const int64_t size = block_size(task, x);
    if (int_option(task, "mode") == 0)
        x = swap_channel_order(task, x, size * size);
    task->out[0] = CALL(task, "pixel_shuffle", ATTRS(int_attr("upscale_factor", size)), x);
}

static void run_space_to_depth(Task *task) {
    Tensor *x = task_input(task, 0);
    Tensor *y = CALL(task, "pixel_unshuffle", ATTRS(int_attr("downscale_factor", block_size(task, x))), x);
    task->out[0] = int_option(task, "mode") == 0 ? swap_channel_order(task, y, x->shape[1]) : y;
}

static void run_trilu(Task *task) {
    task->out[0] = CALL(task, int_option(task, "upper") ? "triu" : "tril",
                        ATTRS(int_attr("diagonal", int_input(task, 1, 0))), task_input(task, 0));
}

const Operator shape_operators[] = {
    {"CenterCropPad", run_center_crop_pad, "x, shape!", "axes:ints", .half_rule = HALF_SELECTS},
    {"Concat", run_concat, "parts...", "axis:int", .half_rule = HALF_SELECTS},
    {"DepthToSpace", run_depth_to_space, "x", "blocksize:int mode:DCR|CRD", .half_rule = HALF_SELECTS},
    {"Expand", run_expand, "x, shape!", .half_rule = HALF_SELECTS},
    {"Flatten", run_flatten, "x", "axis:int=1", .half_rule = HALF_SELECTS},
    {"Identity", run_identity, "x@", .half_rule = HALF_SELECTS},
    {"Pad", run_pad, "x, pads!?, value!?, axes!?", "mode:constant|reflect|edge|wrap pads:ints value:float",
     .half_rule = HALF_SELECTS},
    {"Reshape", run_reshape, "x, shape!", "allowzero:flag", .half_rule = HALF_SELECTS},
    {"Shape", run_shape, "x#", "start:int end:int"},
    {"Size", run_size, "x#"},
    {"Slice", run_slice, "x, starts!?, ends!?, axes!?, steps!?", "starts:ints ends:ints axes:ints",
     .half_rule = HALF_SELECTS},
    {"SpaceToDepth", run_space_to_depth, "x", "blocksize:int mode:DCR|CRD", .half_rule = HALF_SELECTS},
    {"Split", run_split, "x, sizes!?", "axis:int split:ints num_outputs:int", .outputs = ANY_OUTPUTS,
     .half_rule = HALF_SELECTS},
    {"Squeeze", run_squeeze, "x, axes!?", "axes:ints", .half_rule = HALF_SELECTS},
    {"Tile", run_tile, "x, repeats!", .half_rule = HALF_SELECTS},
    {"Transpose", run_transpose, "x", "perm:ints", .half_rule = HALF_SELECTS},
    {"Trilu", run_trilu, "x, diagonal!?", "upper:flag=1", .half_rule = HALF_SELECTS},
    {"Unsqueeze", run_unsqueeze, "x, axes!?", "axes:ints", .half_rule = HALF_SELECTS},
    {0},
};
