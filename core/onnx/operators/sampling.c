// Operators that read images at computed places, and Col2Im.
#include "core/onnx/operators/operator.h"

static void run_grid_sample(Task *task) {
    static const SampleFilter filters[] = {SAMPLE_LINEAR, SAMPLE_LINEAR, SAMPLE_NEAREST, SAMPLE_CUBIC, SAMPLE_CUBIC};
    Tensor *x = task_input(task, 0), *grid = task_input(task, 1);
    task->out[0] = CALL(task, "grid_sample",
                        ATTRS(int_attr("mode", filters[int_option(task, "mode")]),
                              int_attr("padding_mode", int_option(task, "padding_mode")),
                              int_attr("align_corners", int_option(task, "align_corners") != 0)),
                        x, grid);
}

// The attribute `name` of an op, with a value for each of `count` axes. No list stands for `usual` on all.
static Attr per_axis(Task *task, const char *name, Ints list, int count, int64_t usual) {
    if (!list.count || !require_modest(task, list, name, count) ||
        !REQUIRE(task->scope, count <= ATTR_MAX_VALUES, BK_ERROR_SHAPE, "%s has too many values", name))
        return int_attr(name, usual);
    return ints_attr(name, list.items, count);
}

// ONNX lists all starts and then all ends, and ops take a pair for each axis.
static Attr padding_pairs(Task *task, int dims) {
    const Attr pads = per_axis(task, "padding", ints_option(task, "pads"), 2 * dims, 0);
    Attr pairs = pads;
    for (int i = 0; pads.count > 1 && i < pads.count; i++)
        pairs.ints[i] = pads.ints[i / 2 + i % 2 * dims];
    return pairs;
}

#define WINDOW_ATTRS(task, dims)                                                                                       \
    per_axis(task, "stride", ints_option(task, "strides"), dims, 1),                                                   \
        per_axis(task, "dilation", ints_option(task, "dilations"), dims, 1), padding_pairs(task, dims)

static void run_affine_grid(Task *task) {
    const Ints size = ints_input(task, 1, NULL);
    Tensor *theta = task_input(task, 0);
    task->out[0] = CALL(task, "affine_grid",
                        ATTRS(per_axis(task, "size", size, size.count, 0),
                              int_attr("align_corners", int_option(task, "align_corners") != 0)),
                        theta);
}

static void run_col2im(Task *task) {
    const Ints image = ints_input(task, 1, NULL), block = ints_input(task, 2, NULL);
    Tensor *x = task_input(task, 0);
    if (require_rank(task, x, 3, 3) && require_modest(task, block, "block_shape", image.count))
        task->out[0] =
            CALL(task, "fold",
                 ATTRS(per_axis(task, "output_size", image, image.count, 0),
                       per_axis(task, "kernel_size", block, image.count, 0), WINDOW_ATTRS(task, image.count)),
                 x);
}

// The shapes tell the kernel's size and both numbers of groups.
static void run_deform_conv(Task *task) {
    Tensor *x = task_input(task, 0), *weight = task_input(task, 1), *offset = task_input(task, 2);
    Tensor *bias = task_input(task, 3), *mask = task_input(task, 4);
    task->out[0] = CALL(task, "deform_conv", ATTRS(WINDOW_ATTRS(task, 2)), x, offset, weight, bias, mask);
}

static const char *deform_conv_lacks(const OnnxNode *node, int opset) {
    (void)opset;
    const Option *kernel = node_option(node, "kernel_shape");
    return kernel && kernel->ints.count != 2 ? "other than 2 spatial axes" : NULL;
}

const Operator sampling_operators[] = {
    {"AffineGrid", run_affine_grid, "theta, size!", "align_corners:int"},
    {"Col2Im", run_col2im, "x, image_shape!, block_shape!", "dilations:ints pads:ints strides:ints"},
    {"DeformConv", run_deform_conv, "x, w, offset, b?, mask?",
     "dilations:ints group:int kernel_shape:ints offset_group:int pads:ints strides:ints", .lacks = deform_conv_lacks},
    {"GridSample", run_grid_sample, "x=, grid",
     "mode:linear|bilinear|nearest|cubic|bicubic padding_mode:zeros|border|reflection align_corners:flag"},
    {0},
};
