// The ways between complex tensors and real ones.
#include "core/autograd/node.h"
#include "core/ops/common.h"
#include "core/ops/complex/complex.h"

static bool has_paired_strides(const Tensor *x) {
    bool fits = x->strides[x->rank - 1] == 1;
    for (int axis = 0; axis < x->rank - 1; axis++)
        fits &= x->shape[axis] == 1 || x->strides[axis] % 2 == 0;
    return fits || element_count(x) == 0;
}

Tensor *show_as(Scope *scope, Tensor *pairs, bool is_complex) {
    if (!pairs || scope->error || pairs->is_complex == is_complex)
        return pairs;
    if (is_complex && !has_paired_strides(pairs))
        pairs = clone_tensor(scope, pairs);
    return mark_complex(scope, expand(scope, pairs, pairs->rank, pairs->shape), is_complex);
}

static void run_view_as_real(Scope *scope, Call *call) {
    if (REQUIRE(scope, call->in[0]->is_complex, BK_ERROR_TYPE, "takes a complex tensor, but the input is %s.",
                dtype_name(call->in[0]->dtype)))
        call->out[0] = show_as(scope, call->in[0], false);
}

static void run_view_as_complex(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    if (REQUIRE(scope, !x->is_complex && (x->dtype == BK_F32 || x->dtype == BK_F64), BK_ERROR_TYPE,
                "takes f32 or f64, but the input is %s.", x->is_complex ? "complex" : dtype_name(x->dtype)) &&
        REQUIRE(scope, x->rank && x->shape[x->rank - 1] == 2, BK_ERROR_SHAPE,
                "the last axis of input %s must have the size 2.", SHAPE_TEXT(x)) &&
        REQUIRE(scope, has_paired_strides(x), BK_ERROR_SHAPE,
                "the strides %s must be even, but for a last one of 1. Use contiguous().",
                LIST_TEXT(x->strides, x->rank)))
        call->out[0] = show_as(scope, x, true);
}

static void run_complex(Scope *scope, Call *call) {
    Spec space = {0};
    const DType dtype = part_type(complex_type(promoted_type(inputs_of(call))));
    Tensor *parts[2];
    for (int i = 0; i < 2; i++)
        broadcast_into(scope, &space, call->in[i]);
    for (int i = 0; i < 2; i++)
        parts[i] = expand(scope, cast(scope, call->in[i], dtype), space.rank, space.shape);
    Tensor *pairs = call_named(scope, "stack", (Tensors){parts, 2}, ATTRS(int_attr("dim", -1)));
    call->out[0] = mark_complex(scope, pairs, true);
}

static void rejoin_rule(Scope *scope, const Backward *step) {
    Tensor *parts[2];
    call_op_outputs(scope, op_find("unbind"), TENSORS(step->dy[0]), ATTRS(int_attr("dim", -1)), parts, 2);
    step->grads[0] = parts[0];
    step->grads[1] = parts[1];
}

// The inputs are the same view of the real and of the imaginary parts of one tensor.
static void run_rejoin(Scope *scope, Call *call) {
    Tensor *real = call->in[0];
    if (!REQUIRE(scope, real->rank < MAX_RANK, BK_ERROR_SHAPE, "a complex tensor has at most %d axes.", MAX_RANK - 1))
        return;
    Spec spec = spec_of(real);
    int64_t strides[MAX_RANK];
    for (int axis = 0; axis < real->rank; axis++)
        strides[axis] =
            real->strides[axis] + (real->strides[axis] & 1); // only that of an axis of one element can be odd
    spec.shape[real->rank] = 2;
    strides[real->rank] = 1;
    Tensor *view = tensor_alias(scope, real, real->rank + 1, spec.shape, strides, real->offset);
    track_view(scope, view, real);
    Node *node = tracks_gradients(scope, inputs_of(call))
                     ? node_new(scope, "view", rejoin_rule, inputs_of(call), 1, 0, 0)
                     : NULL;
    if (node)
        node_attach(node, &view);
    call->out[0] = mark_complex(scope, view, true);
}

// Complex inputs of these ops are lowered, so they only ever get real ones.
static void run_unchanged(Scope *scope, Call *call) {
    (void)scope;
    call->out[0] = call->in[0];
}

static void run_imag(Scope *scope, Call *call) {
    refuse(scope, BK_ERROR_TYPE, "takes a complex tensor, but the input is %s.", dtype_name(call->in[0]->dtype));
}

static const Op part_ops[] = {
    {.name = "view_as_real",
     .summary = "A view of a complex tensor with a last axis of 2: the real and the imaginary part.",
     .inputs = "z",
     .takes_complex = true,
     .run = run_view_as_real},
    {.name = "view_as_complex",
     .summary = "A complex view of pairs along the last axis.",
     .inputs = "x",
     .takes_complex = true,
     .run = run_view_as_complex},
    {.name = "complex", .summary = "Complex numbers from their parts.", .inputs = "real, imag", .run = run_complex},
    {.name = "complex_view", .inputs = "real, imag", .internal = true, .run = run_rejoin},
    {.name = "real", .summary = "A view of the real parts.", .inputs = "x", .run = run_unchanged},
    {.name = "imag", .summary = "A view of the imaginary parts.", .inputs = "z", .run = run_imag},
    {.name = "conj", .summary = "The complex conjugate.", .inputs = "x", .run = run_unchanged},
    {.name = "angle",
     .summary = "The argument of a complex number, from -pi to pi.",
     .inputs = "x",
     .formula = "x: x != x ? detach(x) : x < 0 ? 3.141592653589793 : 0",
     .floating = true},
};
REGISTER_OP_TABLE(part_ops)
