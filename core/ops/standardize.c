#include "core/ops/standardize.h"

static const char scaled_text[] =
    "x, mean, variance, weight, bias, eps: (x - mean) * (rsqrt(variance + eps) * weight) + bias";

// The shape in which every kind is a reduction over some axes, with parameters along some axes.
typedef struct {
    Spec space;
    uint32_t reduced, parameter_axes;
} Frame;

static Frame frame_of(const Call *call, Spec x) {
    const int64_t count = attr_int(call->attrs, "count");
    const uint32_t all = all_axes(x.rank);
    switch (attr_int(call->attrs, "kind")) {
    case NORM_BATCH:
        return (Frame){x, all & ~AXIS(1), AXIS(1)};
    case NORM_INSTANCE:
        return (Frame){x, all & ~all_axes(2), AXIS(1)};
    case NORM_GROUP: {
        const int64_t pixels = shape_product(x.shape + 2, x.rank - 2);
        const Spec groups = {x.dtype, 4, {x.shape[0], count, x.shape[1] / count, pixels}, x.device};
        return (Frame){groups, AXIS(2) | AXIS(3), AXIS(1) | AXIS(2)};
    }
    default: {
        const uint32_t trailing = all & ~all_axes(x.rank - (int)count);
        return (Frame){x, trailing, trailing};
    }
    }
}

static Tensor *framed(Scope *scope, const Frame *frame, Tensor *x) {
    const Spec *space = &frame->space;
    return has_shape(x, space->rank, space->shape) ? x : reshape(scope, x, space->rank, space->shape);
}

static Tensor *framed_parameter(Scope *scope, const Frame *frame, Tensor *parameter, double fallback) {
    if (!parameter)
        return number(scope, fallback);
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < frame->space.rank; axis++)
        shape[axis] = frame->parameter_axes & AXIS(axis) ? frame->space.shape[axis] : 1;
    return reshape(scope, parameter, frame->space.rank, shape);
}

// A formula in the frame, with a result like `model` in shape, type and order.
static Tensor *formula_like(Scope *scope, const Frame *frame, const char *text, Tensors inputs, const Tensor *model) {
    FormulaOptions options = {.compute = dtype_lane(model->dtype), .dtypes = {model->dtype}};
    if (has_shape(model, frame->space.rank, frame->space.shape))
        return formula_with(scope, text, inputs, &options);
    if (is_recording(scope, inputs))
        return reshape(scope, formula_with(scope, text, inputs, &options), model->rank, model->shape);
    Tensor *result = tensor_new_like(scope, model, model->dtype);
    options.into[0] = framed(scope, frame, result);
    formula_with(scope, text, inputs, &options);
    return result;
}

static void find_statistics(Scope *scope, const Frame *frame, Tensor *x, Tensor *statistics[2]) {
    formula_outputs(scope, "x: mean(x); variance(x)", TENSORS(x),
                    OPTIONS(.compute = dtype_lane(x->dtype), .axes = frame->reduced), statistics);
}

enum { SAVED_X, SAVED_WEIGHT, SAVED_MEAN, SAVED_VARIANCE };

static void run_standardize(Scope *scope, Call *call) {
    const Frame frame = frame_of(call, spec_of(call->in[0]));
    Tensor *x = framed(scope, &frame, call->in[0]), *statistics[2];
    find_statistics(scope, &frame, x, statistics);
    Tensor *weight = framed_parameter(scope, &frame, call->in[1], 1);
    Tensor *bias = framed_parameter(scope, &frame, call->in[2], 0);
    call->out[0] = formula_like(scope, &frame, scaled_text,
                                TENSORS(x, statistics[0], statistics[1], weight, bias, float_input(scope, call, "eps")),
                                call->in[0]);
    call->out[1] = statistics[0];
    call->out[2] = statistics[1];
    if (call->wants_grad[0] || call->wants_grad[1]) {
        call->saved[SAVED_X] = call->in[0];
        call->saved[SAVED_MEAN] = statistics[0];
        call->saved[SAVED_VARIANCE] = statistics[1];
    }
    if (call->wants_grad[0])
        call->saved[SAVED_WEIGHT] = call->in[1];
}

// Finishes a sum that has run over the axes `done`.
static Tensor *parameter_gradient(Scope *scope, const Frame *frame, Tensor *sums, uint32_t done, const Spec *spec) {
    const uint32_t rest = all_axes(frame->space.rank) & ~frame->parameter_axes & ~done;
    return reshape(scope, rest ? sum_over(scope, sums, rest) : sums, spec->rank, spec->shape);
}

#define BACKWARD_INPUTS "dy, x, mean, variance, eps, weight, total, moment, share: scale = rsqrt(variance + eps); "

static void grad_standardize(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Frame frame = frame_of(call, call->specs[0]);
    const DType lane = dtype_lane(frame.space.dtype);
    Tensor *g = framed(scope, &frame, dy[0]);
    if (!call->wants_grad[0] && !call->wants_grad[1]) {
        grads[2] = parameter_gradient(scope, &frame, g, 0, &call->specs[2]);
        return;
    }
    Tensor *x = framed(scope, &frame, call->saved[SAVED_X]);
    Tensor *statistics[2] = {detach(scope, call->saved[SAVED_MEAN]), detach(scope, call->saved[SAVED_VARIANCE])};
    if (is_recording(scope, TENSORS(x)))
        find_statistics(scope, &frame, x, statistics);
    Tensor *weight = framed_parameter(scope, &frame, call->saved[SAVED_WEIGHT], 1), *sums[2] = {NULL, NULL};
    Tensor *eps = float_input(scope, call, "eps");
    const Tensors terms = TENSORS(g, x, statistics[0], statistics[1], eps, weight, NULL, NULL, NULL);

    // Sums along the axes on which the weight is constant serve all three gradients. A layer norm has no such axes.
    const uint32_t shared = frame.reduced & ~frame.parameter_axes;
    const uint32_t first = shared ? shared : all_axes(frame.space.rank) & ~frame.parameter_axes;
    if (shared || call->wants_grad[1] || call->wants_grad[2])
        formula_outputs(scope, BACKWARD_INPUTS "sum(dy); sum(dy * (x - mean) * scale)", terms,
                        OPTIONS(.compute = lane, .axes = first), sums);
    if (call->wants_grad[1])
        grads[1] = parameter_gradient(scope, &frame, sums[1], first, &call->specs[1]);
    if (call->wants_grad[2])
        grads[2] = parameter_gradient(scope, &frame, sums[0], first, &call->specs[2]);
    if (!call->wants_grad[0])
        return;

    const char *text =
        BACKWARD_INPUTS "(dy - total * share - (x - mean) * (scale * moment * share)) * (scale * weight)";
    if (shared != frame.reduced) {
        const FormulaOptions rest = {.compute = lane, .axes = frame.reduced & ~shared};
        if (shared)
            formula_outputs(scope, "total, moment, weight: sum(total * weight); sum(moment * weight)",
                            TENSORS(sums[0], sums[1], weight), &rest, sums);
        else
            formula_outputs(scope, BACKWARD_INPUTS "sum(dy * weight); sum(dy * weight * (x - mean) * scale)", terms,
                            &rest, sums);
        text = BACKWARD_INPUTS "(dy * weight - total * share - (x - mean) * (scale * moment * share)) * scale";
    }
    Tensor *share = number(scope, 1 / (double)count_over(frame.space.shape, frame.space.rank, frame.reduced));
    grads[0] = formula_like(scope, &frame, text,
                            TENSORS(g, x, statistics[0], statistics[1], eps, weight, sums[0], sums[1], share),
                            call->saved[SAVED_X]);
}

// No gradient flows through the statistics that it gives.
static const Op op_standardize = {
    .name = "standardize",
    .inputs = "x, weight?, bias?",
    .outputs = "y, mean, variance",
    .attrs = SCHEMA({"kind", ATTR_INT}, {"count", ATTR_INT}, {"eps", ATTR_FLOAT}),
    .internal = true,
    .run = run_standardize,
    .grad = grad_standardize,
};

Tensor *standardize_with(Scope *scope, Tensor *x, Tensor *mean, Tensor *variance, Tensor *weight, Tensor *bias,
                         double eps) {
    const Frame frame = {.space = spec_of(x), .parameter_axes = AXIS(1)};
    return formula_like(scope, &frame, scaled_text,
                        TENSORS(x, framed_parameter(scope, &frame, mean, 0),
                                framed_parameter(scope, &frame, variance, 1),
                                framed_parameter(scope, &frame, weight, 1), framed_parameter(scope, &frame, bias, 0),
                                number(scope, eps)),
                        x);
}

void standardize(Scope *scope, Tensor *x, Tensor *weight, Tensor *bias, Norm norm, Tensor *outputs[3]) {
    call_op_outputs(scope, &op_standardize, TENSORS(x, weight, bias),
                    ATTRS(int_attr("kind", norm.kind), int_attr("count", norm.count), float_attr("eps", norm.eps)),
                    outputs, 3);
}
