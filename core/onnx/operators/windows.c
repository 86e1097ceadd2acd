// Convolution and pooling.
#include "core/launch/placement.h"
#include "core/onnx/operators/operator.h"
#include "core/ops/window.h"

enum { PADS_GIVEN, PADS_VALID, SAME_UPPER, SAME_LOWER };

typedef struct {
    int dims;
    int64_t size[MAX_SPATIAL], stride[MAX_SPATIAL], dilation[MAX_SPATIAL];
    int64_t padding[MAX_SPATIAL][2];
    bool ceil_mode;
} Frame;

static int64_t span_of(const Frame *frame, int axis) { return (frame->size[axis] - 1) * frame->dilation[axis] + 1; }

static void read_list(Task *task, const char *name, int count, int64_t least, int64_t *values) {
    const Ints list = ints_option(task, name);
    const bool given = list.count && require_modest(task, list, name, count);
    for (int i = 0; i < count; i++) {
        REQUIRE(task->scope, !given || list.items[i] >= least, BK_ERROR_ARGUMENT, "%s holds %" PRId64, name,
                list.items[i]);
        values[i] = given ? MAX(list.items[i], least) : least;
    }
}

static void share_padding(int64_t total, bool more_after, int64_t padding[2]) {
    total = MAX(total, 0);
    padding[!more_after] = total / 2;
    padding[more_after] = total - total / 2;
}

// The window's size is that of `weight`, if there is one.
static bool read_frame(Task *task, const Tensor *x, const Tensor *weight, Frame *frame) {
    if (!require_rank(task, x, 3, MAX_RANK) || (weight && !require_rank(task, weight, x->rank, x->rank)) ||
        !require_modest(task, (Ints){x->shape + 2, x->rank - 2}, "the input's shape", x->rank - 2))
        return false;
    const int dims = x->rank - 2;
    const int64_t automatic = int_option(task, "auto_pad");
    const Ints size = weight ? (Ints){weight->shape + 2, dims} : ints_option(task, "kernel_shape");
    int64_t pads[2 * MAX_SPATIAL];
    *frame = (Frame){dims, .ceil_mode = int_option(task, "ceil_mode") && automatic == PADS_GIVEN};
    read_list(task, "strides", dims, 1, frame->stride);
    read_list(task, "dilations", dims, 1, frame->dilation);
    read_list(task, "pads", 2 * dims, 0, pads);
    for (int axis = 0; axis < dims && require_modest(task, size, "kernel_shape", dims); axis++) {
        const int64_t extent = x->shape[axis + 2], stride = frame->stride[axis];
        frame->size[axis] = size.items[axis];
        REQUIRE(task->scope, frame->size[axis] > 0, BK_ERROR_SHAPE, "its window is empty");
        if (automatic == PADS_GIVEN)
            memcpy(frame->padding[axis], (int64_t[]){pads[axis], pads[dims + axis]}, sizeof frame->padding[axis]);
        else if (automatic != PADS_VALID)
            share_padding((divide_up(extent, stride) - 1) * stride + span_of(frame, axis) - extent,
                          automatic == SAME_UPPER, frame->padding[axis]);
    }
    return !task->scope->error;
}

#define FRAME_ATTRS(frame)                                                                                             \
    ints_attr("stride", (frame).stride, (frame).dims),                                                                 \
        ints_attr("padding", (const int64_t *)(frame).padding, 2 * (frame).dims)
#define POOL_ATTRS(frame)                                                                                              \
    FRAME_ATTRS(frame), ints_attr("kernel_size", (frame).size, (frame).dims), int_attr("ceil_mode", (frame).ceil_mode)
#define DILATION_ATTR(frame) ints_attr("dilation", (frame).dilation, (frame).dims)

// The convolution would reorder a widened copy on every call, so the original is reordered once.
static Tensor *filters_input(Task *task) {
    if (task->half_type && input_slot(task, 1).is_state)
        prefer_channels_last(task->scope, input_slot(task, 1).tensor);
    return task_input(task, 1);
}

static void run_conv(Task *task) {
    Tensor *x = task_input(task, 0), *weight = filters_input(task);
    Frame frame;
    if (read_frame(task, x, weight, &frame))
        task->out[0] =
            CALL(task, "conv",
                 ATTRS(FRAME_ATTRS(frame), DILATION_ATTR(frame), int_attr("groups", int_option(task, "group"))), x,
                 weight, task_input(task, 2));
}

Tensor *task_conv_integer(Task *task, Tensors inputs, bool exact) {
    Frame frame;
    if (!read_frame(task, inputs.items[0], inputs.items[1], &frame))
        return failed_tensor();
    return call_named(task->scope, "conv_integer", inputs,
                      ATTRS(FRAME_ATTRS(frame), DILATION_ATTR(frame), int_attr("groups", int_option(task, "group")),
                            int_attr("exact", exact)));
}

static void run_conv_transpose(Task *task) {
    Tensor *x = task_input(task, 0), *weight = filters_input(task);
    Frame frame;
    Ints wanted = ints_option(task, "output_shape");
    const int64_t automatic = int_option(task, "auto_pad");
    int64_t extra[MAX_SPATIAL];
    if (!read_frame(task, x, weight, &frame))
        return;
    read_list(task, "output_padding", frame.dims, 0, extra);
    if (wanted.count == x->rank)
        wanted = (Ints){wanted.items + 2, frame.dims};
    if (wanted.count && !require_modest(task, wanted, "output_shape", frame.dims))
        return;
    for (int axis = 0; axis < frame.dims && (wanted.count || automatic >= SAME_UPPER); axis++) {
        const int64_t extent = x->shape[axis + 2],
                      length = wanted.count ? wanted.items[axis] : extent * frame.stride[axis];
        const int64_t excess = (extent - 1) * frame.stride[axis] - length + span_of(&frame, axis) + extra[axis];
        share_padding(excess, automatic == SAME_UPPER, frame.padding[axis]);
        extra[axis] -= MIN(excess, 0);
    }
    task->out[0] = CALL(task, "conv_transpose",
                        ATTRS(FRAME_ATTRS(frame), DILATION_ATTR(frame), int_attr("groups", int_option(task, "group")),
                              ints_attr("output_padding", extra, frame.dims)),
                        x, weight, task_input(task, 2));
}

// ONNX counts positions through the whole tensor, and with storage_order it takes the spatial axes in reverse.
static Tensor *whole_indices(Task *task, const Tensor *x, Tensor *indices) {
    Scope *scope = task->scope;
    if (int_option(task, "storage_order")) {
        Tensor *reversed = integer(scope, 0);
        for (int axis = x->rank - 1; axis >= 2; axis--)
            reversed = FORMULA(scope, "sum, i, inner, extent: sum * extent + fmod(i / inner, extent)", reversed,
                               indices, integer(scope, shape_product(x->shape + axis + 1, x->rank - axis - 1)),
                               integer(scope, x->shape[axis]));
        indices = reversed;
    }
    const int64_t planes[MAX_RANK] = {x->shape[0], x->shape[1], 1, 1, 1, 1, 1, 1};
    return FORMULA(scope, "i, plane, pixels: plane * pixels + i", indices,
                   positions(scope, task->device, x->rank, planes),
                   integer(scope, shape_product(x->shape + 2, x->rank - 2)));
}

static void run_max_pool(Task *task) {
    Tensor *x = task_input(task, 0);
    Frame frame;
    if (!read_frame(task, x, NULL, &frame))
        return;
    const bool bytes = x->dtype == BK_U8 && x->device->backend->integer_kernels;
    const DType wide = dtype_size(x->dtype) < 4 ? BK_F32 : BK_F64;
    call_op_outputs(task->scope, op_find(bytes ? "max_pool_bytes" : "max_pool"),
                    TENSORS(bytes || dtype_is_float(x->dtype) ? x : task_cast(task, x, wide)),
                    ATTRS(POOL_ATTRS(frame), DILATION_ATTR(frame)), task->out, task->node->output_count);
    task->out[0] = task_cast(task, task->out[0], x->dtype);
    if (task->node->output_count > 1)
        task->out[1] = whole_indices(task, x, task->out[1]);
}

static void run_max_unpool(Task *task) {
    Scope *scope = task->scope;
    Tensor *x = task_input(task, 0);
    const Ints wanted = ints_input(task, 2, NULL);
    Frame frame;
    if (!read_frame(task, x, NULL, &frame) || (wanted.given && !require_modest(task, wanted, "output_shape", x->rank)))
        return;
    Spec result = spec_of(x);
    for (int axis = 0; axis < frame.dims; axis++)
        result.shape[axis + 2] = (x->shape[axis + 2] - 1) * frame.stride[axis] + frame.size[axis] -
                                 frame.padding[axis][0] - frame.padding[axis][1];
    for (int axis = 0; axis < wanted.count; axis++)
        result.shape[axis] = wanted.items[axis];
    Tensor *y = scatter_along(scope, RESHAPE(scope, broadcast_zeros(scope, &result), -1), 0,
                              RESHAPE(scope, task_input(task, 1), -1), RESHAPE(scope, x, -1), false);
    task->out[0] = reshape(scope, y, result.rank, result.shape);
}

// For the windows that avg_pool does not take.
static Tensor *window_sums(Task *task, Tensor *x, const Frame *frame, ResampleMode mode) {
    Geometry geometry = {frame->dims};
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < frame->dims; axis++) {
        geometry.window.size[axis] = frame->size[axis];
        geometry.window.stride[axis] = frame->stride[axis];
        geometry.window.dilation[axis] = frame->dilation[axis];
        geometry.window.pad_before[axis] = frame->padding[axis][0];
        geometry.pad_after[axis] = frame->padding[axis][1];
    }
    REQUIRE(task->scope, dtype_is_float(x->dtype), BK_ERROR_TYPE, "it needs a floating type");
    if (!count_windows(task->scope, x, &geometry, frame->ceil_mode, shape))
        return failed_tensor();
    for (int axis = 0; axis < frame->dims; axis++)
        x = resample_axis(task->scope, x, axis + 2, shape[axis + 2],
                          (Resample){mode, .size = frame->size[axis], .stride = frame->stride[axis],
                                     .dilation = frame->dilation[axis], .pad_before = frame->padding[axis][0],
                                     .pad_after = frame->padding[axis][1]});
    return x;
}

static void run_average_pool(Task *task) {
    Tensor *x = task_input(task, 0);
    const bool with_padding = int_option(task, "count_include_pad");
    Frame frame;
    if (!read_frame(task, x, NULL, &frame))
        return;
    bool dilated = false;
    for (int axis = 0; axis < frame.dims; axis++)
        dilated |= frame.dilation[axis] > 1;
    if (dilated)
        task->out[0] = window_sums(task, x, &frame, with_padding ? RESAMPLE_AVERAGE_PADDED : RESAMPLE_AVERAGE);
    else
        task->out[0] = CALL(task, "avg_pool", ATTRS(POOL_ATTRS(frame), int_attr("count_include_pad", with_padding)), x);
}

static void run_lp_pool(Task *task) {
    Scope *scope = task->scope;
    Tensor *x = task_input(task, 0), *p = number(scope, (double)int_option(task, "p"));
    Frame frame;
    if (read_frame(task, x, NULL, &frame))
        task->out[0] =
            FORMULA(scope, "total, p: pow(total, 1 / p)",
                    window_sums(task, FORMULA(scope, "x, p: pow(abs(x), p)", x, p), &frame, RESAMPLE_SUM), p);
}

static void run_global_pool(Task *task) {
    Tensor *x = task_input(task, 0);
    const Attr attrs[] = {axes_attr("dim", all_axes(x->rank) & ~all_axes(2)), int_attr("keepdim", 1),
                          float_attr("p", (double)int_option(task, "p"))};
    if (require_rank(task, x, 3, MAX_RANK))
        task->out[0] = CALL(task, task->node->kind->text, ((Attrs){attrs, has_option(task, "p") ? 3 : 2}), x);
}

const Operator window_operators[] = {
    {"AveragePool", run_average_pool, "x", WINDOW_OPTIONS "ceil_mode:flag count_include_pad:flag"},
    {"Conv", run_conv, "x, weight, bias?", WINDOW_OPTIONS "group:int=1", .half_rule = HALF_MULTIPLIES},
    {"ConvTranspose", run_conv_transpose, "x, weight, bias?",
     WINDOW_OPTIONS "group:int=1 output_padding:ints output_shape:ints", .half_rule = HALF_MULTIPLIES},
    {"GlobalAveragePool", run_global_pool, "x", NULL, "mean"},
    {"GlobalLpPool", run_global_pool, "x", "p:int=2", "norm"},
    {"GlobalMaxPool", run_global_pool, "x", NULL, "amax", .half_rule = HALF_SELECTS},
    {"LpPool", run_lp_pool, "x", WINDOW_OPTIONS "ceil_mode:flag p:int=2"},
    {"MaxPool", run_max_pool, "x", WINDOW_OPTIONS "ceil_mode:flag storage_order:0|1", .outputs = 2,
     .half_rule = HALF_SELECTS},
    {"MaxUnpool", run_max_unpool, "x, indices, shape!?", "kernel_shape:ints strides:ints pads:ints"},
    {0},
};
