#include "core/ops/standardize.h"

// Every kind reduces over some axes, and has its parameters along some. A group norm then pools the small results of
// each group's channels, so that its large passes see whole rows of channels.
typedef struct {
    Spec x;
    uint32_t reduced, parameter_axes;
    int64_t groups;
} Frame;

static Frame frame_of(const Call *call, Spec x) {
    const int64_t count = attr_int(call->attrs, "count");
    const uint32_t all = all_axes(x.rank);
    switch (attr_int(call->attrs, "kind")) {
    case NORM_BATCH:
        return (Frame){x, all & ~AXIS(1), AXIS(1)};
    case NORM_LAYER: {
        const uint32_t trailing = all & ~all_axes(x.rank - (int)count);
        return (Frame){x, trailing, trailing};
    }
    default:
        return (Frame){x, all & ~all_axes(2), AXIS(1), count};
    }
}

static Tensor *framed_parameter(Scope *scope, const Frame *frame, Tensor *parameter, double fallback) {
    if (!parameter)
        return number(scope, fallback);
    return frame->parameter_axes == AXIS(1) ? along_axis(scope, parameter, 1, frame->x.rank) : parameter;
}

static Tensor *scale_and_shift(Scope *scope, Tensor *x, Tensor *mean, Tensor *variance, Tensor *weight, Tensor *bias,
                               double eps) {
    return formula_with(scope,
                        "x, mean, variance, weight, bias, eps: (x - mean) * (rsqrt(variance + eps) * weight) + bias",
                        TENSORS(x, mean, variance, weight, bias, number(scope, eps)),
                        OPTIONS(.compute = dtype_lane(x->dtype), .dtypes = {x->dtype}));
}

// Pools a pair of values over each group's channels by the text `pool`, and gives every channel the pair that `spread`
// makes of the three results.
static void pool_groups(Scope *scope, const Frame *frame, const char *pool, const char *spread, Tensor *pair[2]) {
    const Spec channels = spec_of(pair[0]);
    const Spec grouped = {channels.dtype, 3, {frame->x.shape[0], frame->groups, frame->x.shape[1] / frame->groups}};
    Tensor *pooled[3] = {NULL, NULL, NULL};
    formula_outputs(scope, pool,
                    TENSORS(reshape(scope, pair[0], 3, grouped.shape), reshape(scope, pair[1], 3, grouped.shape)),
                    OPTIONS(.axes = AXIS(2)), pooled);
    formula_outputs(scope, spread, (Tensors){pooled, 3}, OPTIONS(.space = &grouped), pair);
    for (int i = 0; i < 2; i++)
        pair[i] = reshape(scope, pair[i], channels.rank, channels.shape);
}

static void find_statistics(Scope *scope, const Frame *frame, Tensor *x, Tensor *statistics[2]) {
    formula_outputs(scope, "x: mean(x); variance(x)", TENSORS(x),
                    OPTIONS(.compute = dtype_lane(x->dtype), .axes = frame->reduced), statistics);
    if (frame->groups)
        pool_groups(scope, frame, "means, variances: mean(means); variance(means); mean(variances)",
                    "mean, between, within: mean; between + within", statistics);
}

enum { SAVED_X, SAVED_WEIGHT, SAVED_MEAN, SAVED_VARIANCE };

static void run_standardize(Scope *scope, Call *call) {
    Tensor *x = call->in[0], **statistics = call->out + 1;
    const Frame frame = frame_of(call, spec_of(x));
    find_statistics(scope, &frame, x, statistics);
    call->out[0] =
        scale_and_shift(scope, x, statistics[0], statistics[1], framed_parameter(scope, &frame, call->in[1], 1),
                        framed_parameter(scope, &frame, call->in[2], 0), attr_float(call->attrs, "eps"));
    if (call->wants_grad[0] || call->wants_grad[1]) {
        call->saved[SAVED_X] = x;
        call->saved[SAVED_MEAN] = statistics[0];
        call->saved[SAVED_VARIANCE] = statistics[1];
    }
    if (call->wants_grad[0])
        call->saved[SAVED_WEIGHT] = call->in[1];
}

// Finishes a sum that has run over the axes `done`.
static Tensor *parameter_gradient(Scope *scope, const Frame *frame, Tensor *sums, uint32_t done, const Spec *spec) {
    const uint32_t rest = all_axes(frame->x.rank) & ~frame->parameter_axes & ~done;
    return reshape(scope, rest ? sum_over(scope, sums, rest) : sums, spec->rank, spec->shape);
}

#define BACKWARD "dy, x, mean, variance, eps, weight, total, moment, share: scale = rsqrt(variance + eps); "
#define LESS_MEANS " - total * share - (x - mean) * (scale * moment * share))"

static void grad_standardize(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Frame frame = frame_of(call, call->specs[0]);
    if (!call->wants_grad[0] && !call->wants_grad[1]) {
        grads[2] = parameter_gradient(scope, &frame, dy[0], 0, &call->specs[2]);
        return;
    }
    Tensor *x = call->saved[SAVED_X],
           *statistics[2] = {detach(scope, call->saved[SAVED_MEAN]), detach(scope, call->saved[SAVED_VARIANCE])};
    if (tracks_gradients(scope, TENSORS(x)))
        find_statistics(scope, &frame, x, statistics);
    Tensor *weight = framed_parameter(scope, &frame, call->saved[SAVED_WEIGHT], 1);
    const int64_t members = frame.groups ? x->shape[1] / frame.groups : 1;
    Tensor *share = number(scope, 1 / (double)(count_over(x->shape, x->rank, frame.reduced) * members));
    Tensor *inputs[] = {dy[0],  x,    statistics[0], statistics[1], float_input(scope, call, "eps"),
                        weight, NULL, NULL,          share};
    Tensor **sums = &inputs[6];
    const Tensors terms = {inputs, COUNT_OF(inputs)};
    const DType lane = dtype_lane(x->dtype);

    // Where the weight is constant along the reduced axes, one pair of sums serves all three gradients.
    const bool shared = !(frame.reduced & frame.parameter_axes);
    const uint32_t first = shared ? frame.reduced : all_axes(x->rank) & ~frame.parameter_axes;
    if (shared || call->wants_grad[1] || call->wants_grad[2])
        formula_outputs(scope, BACKWARD "sum(dy); sum(dy * (x - mean) * scale)", terms,
                        OPTIONS(.compute = lane, .axes = first), sums);
    if (call->wants_grad[1])
        grads[1] = parameter_gradient(scope, &frame, sums[1], first, &call->specs[1]);
    if (call->wants_grad[2])
        grads[2] = parameter_gradient(scope, &frame, sums[0], first, &call->specs[2]);
    if (!call->wants_grad[0])
        return;

    if (!shared) {
        formula_outputs(scope, BACKWARD "sum(dy * weight); sum(dy * weight * (x - mean) * scale)", terms,
                        OPTIONS(.compute = lane, .axes = frame.reduced), sums);
    } else if (frame.groups) {
        formula_outputs(scope, "a, b, weight: a * weight; b * weight", TENSORS(sums[0], sums[1], weight), NULL, sums);
        pool_groups(scope, &frame, "a, b: sum(a); sum(b)", "a, b, unused: a; b", sums);
    }
    const char *text = shared && !frame.groups ? BACKWARD "(dy" LESS_MEANS " * (scale * weight)"
                                               : BACKWARD "(dy * weight" LESS_MEANS " * scale";
    grads[0] = formula_with(scope, text, terms, OPTIONS(.compute = lane, .dtypes = {x->dtype}));
}

// No gradient may flow through the statistics that it gives.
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
    const Frame frame = {spec_of(x), .parameter_axes = AXIS(1)};
    return scale_and_shift(scope, x, framed_parameter(scope, &frame, mean, 0),
                           framed_parameter(scope, &frame, variance, 1), framed_parameter(scope, &frame, weight, 1),
                           framed_parameter(scope, &frame, bias, 0), eps);
}

void standardize(Scope *scope, Tensor *x, Tensor *weight, Tensor *bias, Norm norm, Tensor *outputs[3]) {
    call_op_outputs(scope, &op_standardize, TENSORS(x, weight, bias),
                    ATTRS(int_attr("kind", norm.kind), int_attr("count", norm.count), float_attr("eps", norm.eps)),
                    outputs, 3);
}
