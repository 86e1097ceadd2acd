// Weights that are computed from parameters: spectral norm and weight norm.
#include "core/ops/common.h"

// `vector` lies along the other axis of `matrix`. A map reads the matrix once, and is never lowered or TF32.
static Tensor *contract(Scope *scope, Tensor *matrix, Tensor *vector, int axis) {
    return formula_with(scope, "matrix, vector: sum(matrix * vector)", TENSORS(matrix, vector),
                        OPTIONS(.compute = dtype_lane(matrix->dtype), .axes = AXIS(axis)));
}

static Tensor *power_step(Scope *scope, Tensor *matrix, Tensor *vector, int axis, Tensor *eps) {
    Tensor *product = contract(scope, matrix, vector, axis);
    Tensor *energy = formula_with(scope, "x: sum(x * x)", TENSORS(product), OPTIONS(.axes = all_axes(2)));
    return FORMULA(scope, "x, energy, eps: x / maximum(sqrt(energy), eps)", product, energy, eps);
}

static void run_spectral_norm(Scope *scope, Call *call) {
    Tensor *weight = call->in[0], *state[] = {call->in[1], call->in[2]};
    const int axis = axis_attr(scope, call, weight->rank);
    if (!REQUIRE(scope, weight->rank > 0, BK_ERROR_SHAPE, "the weight is 0-d."))
        return;
    Tensor *matrix = merge_from(scope, move_axis(scope, weight, axis, 0), 1), *vectors[2];
    for (int side = 0; side < 2; side++) {
        require_vector(scope, weight, state[side], side ? "v" : "u", matrix->shape[side]);
        require_same_type(scope, weight, state[side], side ? "v" : "u");
        vectors[side] = along_axis(scope, detach(scope, state[side]), side, 2);
    }
    const int64_t steps = attr_int(call->attrs, "training") ? attr_int(call->attrs, "n_power_iterations") : 0;
    const int first = !attr_int(call->attrs, "u_first");
    Tensor *fixed = detach(scope, matrix), *eps = float_input(scope, call, "eps");
    for (int64_t step = 0; step < steps && !scope->error; step++) {
        vectors[first] = power_step(scope, fixed, vectors[!first], !first, eps);
        vectors[!first] = power_step(scope, fixed, vectors[first], first, eps);
    }
    // The gradient keeps copies, since another forward pass may change the state before it runs.
    for (int side = 0; side < 2 && steps == 0; side++)
        vectors[side] = clone_tensor(scope, vectors[side]);

    Tensor *sigma = formula_with(scope, "matrix, u, v: sum(matrix * u * v)", TENSORS(matrix, vectors[0], vectors[1]),
                                 OPTIONS(.compute = dtype_lane(weight->dtype), .axes = all_axes(2)));
    call->out[0] =
        formula_with(scope, "weight, sigma: weight / sigma", TENSORS(weight, drop_axes(scope, sigma, all_axes(2))),
                     OPTIONS(.compute = weight->dtype));
    for (int side = 0; side < 2 && steps > 0; side++)
        store_into(scope, state[side], merge_from(scope, vectors[side], 0));
}

// As in PyTorch, a "dim" of -1 keeps no axis.
static Tensor *norm_except(Scope *scope, const Call *call, Tensor *x) {
    const uint32_t all = all_axes(x->rank);
    if (attr_int(call->attrs, "dim") == -1)
        return drop_axes(scope, norm_over(scope, x, all, 2), all);
    return norm_over(scope, x, all & ~AXIS(axis_attr(scope, call, x->rank)), 2);
}

static void run_norm_except_dim(Scope *scope, Call *call) {
    call->out[0] = cast(scope, norm_except(scope, call, call->in[0]), call->in[0]->dtype);
}

static void run_weight_norm(Scope *scope, Call *call) {
    Tensor *v = call->in[0], *g = call->in[1], *norm = norm_except(scope, call, v);
    if (REQUIRE(scope, has_shape(g, norm->rank, norm->shape), BK_ERROR_SHAPE, "g has shape %s, but v %s needs %s.",
                SHAPE_TEXT(g), SHAPE_TEXT(v), SHAPE_TEXT(norm)))
        call->out[0] =
            formula_with(scope, "v, g, norm: v * (g / norm)", TENSORS(v, g, norm), OPTIONS(.compute = v->dtype));
}

static const AttrSchema axis_schema[] = {{"dim", ATTR_INT}, {0}};

static const Op weight_norm_ops[] = {
    {.name = "spectral_norm",
     .summary = "The weight over its largest singular value. Training refines the singular vectors u and v in place.",
     .inputs = "weight, u, v",
     .attrs = SCHEMA({"n_power_iterations", ATTR_INT, ATTR_POSITIVE, 1}, {"eps", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 1e-12},
                     {"dim", ATTR_INT}, {"training", ATTR_FLAG, .fallback = 1}, {"u_first", ATTR_FLAG}),
     .types = FLOAT_TYPES,
     .run = run_spectral_norm},
    {.name = "weight_norm",
     .summary = "The direction of v with the length g, for each position along dim, or for all of v if that is -1.",
     .inputs = "v, g",
     .attrs = axis_schema,
     .types = FLOAT_TYPES,
     .run = run_weight_norm},
    {.name = "norm_except_dim",
     .summary = "The g with which weight_norm gives x back.",
     .inputs = "x",
     .attrs = axis_schema,
     .types = FLOAT_TYPES,
     .run = run_norm_except_dim},
};
REGISTER_OP_TABLE(weight_norm_ops)
