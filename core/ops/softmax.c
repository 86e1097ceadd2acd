// Softmax and its logarithm. Their rules read only the output.
#include "core/ops/common.h"

typedef struct {
    const char *value, *sum, *gradient;
} Softmax;

static uint32_t softmax_axes(Scope *scope, const Call *call, int rank) {
    return AXIS(axis_attr(scope, call, rank)) & all_axes(rank);
}

static void run_softmax(Scope *scope, Call *call) {
    const Softmax *texts = call->op->data;
    Tensor *x = call->in[0];
    const DType dtype = dtype_or(call, x->dtype);
    if (!REQUIRE(scope, dtype_is_float(dtype), BK_ERROR_TYPE, "takes floating types, but got %s.", dtype_name(dtype)))
        return;
    const FormulaOptions rows = {.compute = dtype_lane(dtype), .axes = softmax_axes(scope, call, x->rank)};
    if (element_count(x) == 0) {
        call->out[0] = tensor_new_like(scope, x, dtype);
    } else {
        Tensor *top = formula_with(scope, "x: max(x)", TENSORS(x), &rows);
        Tensor *total = formula_with(scope, "x, top: sum(exp(x - top))", TENSORS(x, top), &rows);
        call->out[0] = formula_with(scope, texts->value, TENSORS(x, top, total), OPTIONS(.compute = dtype));
    }
    if (call->wants_grad[0])
        call->saved[0] = call->out[0];
}

static void grad_softmax(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Softmax *texts = call->op->data;
    Tensor *y = call->saved[0];
    const FormulaOptions rows = {.compute = dtype_lane(y->dtype), .axes = softmax_axes(scope, call, y->rank)};
    Tensor *total = formula_with(scope, texts->sum, TENSORS(dy[0], y), &rows);
    grads[0] = formula_with(scope, texts->gradient, TENSORS(dy[0], y, total), OPTIONS(.compute = y->dtype));
}

static const AttrSchema softmax_schema[] = {{"dim", ATTR_INT, .fallback = -1}, {"dtype", ATTR_DTYPE}, {0}};

static const Op softmax_ops[] = {
    {.name = "softmax",
     .summary = "exp(x), scaled to sum to 1 along an axis.",
     .inputs = "x",
     .attrs = softmax_schema,
     .autocast = AUTOCAST_F32,
     .run = run_softmax,
     .grad = grad_softmax,
     .data = &(const Softmax){"x, top, total: exp(x - top) / total", "dy, y: sum(dy * y)",
                              "dy, y, total: y * (dy - total)"}},
    {.name = "log_softmax",
     .summary = "The logarithm of the softmax, without overflow.",
     .inputs = "x",
     .attrs = softmax_schema,
     .autocast = AUTOCAST_F32,
     .run = run_softmax,
     .grad = grad_softmax,
     .data = &(const Softmax){"x, top, total: x - top - log(total)", "dy, y: sum(dy)",
                              "dy, y, total: dy - exp(y) * total"}},
};
REGISTER_OP_TABLE(softmax_ops)
