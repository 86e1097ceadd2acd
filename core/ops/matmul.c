// Matrix products.
#include "core/ops/common.h"

static const Op op_batched;

static Tensor *batched(Scope *scope, Tensor *a, Tensor *b) {
    if (dtype_is_float(a->dtype))
        return call_op(scope, &op_batched, TENSORS(a, b), NO_ATTRS);
    Tensor *sums = formula_with(scope, "a, b: sum(a * b)", TENSORS(unsqueeze(scope, a, 3), unsqueeze(scope, b, 1)),
                                OPTIONS(.axes = AXIS(2)));
    return drop_axes(scope, sums, AXIS(2));
}

static void save_factors(Call *call) {
    for (int input = 0; input < 2; input++)
        if (call->wants_grad[1 - input])
            call->saved[input] = call->in[input];
}

static void run_batched(Scope *scope, Call *call) {
    call->out[0] = launch_matmul(scope, call->in[0], call->in[1], NULL);
    save_factors(call);
}

static void grad_batched(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    if (call->wants_grad[0])
        grads[0] = batched(scope, dy[0], transpose(scope, call->saved[1], 1, 2));
    if (call->wants_grad[1])
        grads[1] = batched(scope, transpose(scope, call->saved[0], 1, 2), dy[0]);
}

static const Op op_batched = {
    .name = "batched_matmul", .inputs = "a, b", .internal = true, .run = run_batched, .grad = grad_batched};

// (1, rows, last axis)
static Tensor *as_one_matrix(Scope *scope, Tensor *x) {
    if (scope->error)
        return x;
    return RESHAPE(scope, x, 1, shape_product(x->shape, x->rank - 1), x->shape[x->rank - 1]);
}

// (matrices, rows, columns), over the leading axes of `batch`.
static Tensor *as_matrices(Scope *scope, Tensor *x, Spec batch) {
    const int64_t rows = x->shape[x->rank - 2], columns = x->shape[x->rank - 1];
    batch.shape[batch.rank] = rows;
    batch.shape[batch.rank + 1] = columns;
    return RESHAPE(scope, expand(scope, x, batch.rank + 2, batch.shape), shape_product(batch.shape, batch.rank), rows,
                   columns);
}

static Spec batch_of(Scope *scope, const Tensor *a, const Tensor *b) {
    Spec batch = {.rank = MAX(MAX(a->rank, b->rank) - 2, 0)};
    for (int back = 3; back <= batch.rank + 2; back++) {
        const int64_t left = back <= a->rank ? a->shape[a->rank - back] : 1;
        const int64_t right = back <= b->rank ? b->shape[b->rank - back] : 1;
        REQUIRE(scope, left == right || left == 1 || right == 1, BK_ERROR_SHAPE,
                "the batch axes of %s and %s do not broadcast.", SHAPE_TEXT(a), SHAPE_TEXT(b));
        batch.shape[batch.rank + 2 - back] = left == 1 ? right : left;
    }
    return batch;
}

Tensor *broadcast_product(Scope *scope, Tensor *a, Tensor *b, BatchedProduct multiply, const void *data) {
    if (!REQUIRE(scope, a->rank > 0 && b->rank > 0, BK_ERROR_SHAPE,
                 "cannot multiply %s by %s: both need an axis. Use mul for a number.", SHAPE_TEXT(a), SHAPE_TEXT(b)))
        return failed_tensor();
    const int64_t columns = a->shape[a->rank - 1], rows = b->shape[MAX(b->rank - 2, 0)];
    REQUIRE(scope, columns == rows, BK_ERROR_SHAPE,
            "cannot multiply %s by %s: the first has %" PRId64 " columns, but the second has %" PRId64 " rows.",
            SHAPE_TEXT(a), SHAPE_TEXT(b), columns, rows);
    const Spec batch = batch_of(scope, a, b);
    Tensor *left = a->rank == 1 ? unsqueeze(scope, a, 0) : a, *right = b->rank == 1 ? unsqueeze(scope, b, 1) : b;
    if (scope->error)
        return failed_tensor();

    Tensor *product = b->rank <= 2
                          ? multiply(scope, as_one_matrix(scope, left), unsqueeze(scope, right, 0), data)
                          : multiply(scope, as_matrices(scope, left, batch), as_matrices(scope, right, batch), data);
    Spec result = batch;
    if (a->rank > 1)
        result.shape[result.rank++] = a->shape[a->rank - 2];
    if (b->rank > 1)
        result.shape[result.rank++] = b->shape[b->rank - 1];
    return reshape(scope, product, result.rank, result.shape);
}

static Tensor *multiply_alike(Scope *scope, Tensor *a, Tensor *b, const void *data) {
    (void)data;
    return batched(scope, a, b);
}

Tensor *matrix_product(Scope *scope, Tensor *a, Tensor *b) {
    REQUIRE(scope, a->dtype != BK_BOOL, BK_ERROR_TYPE, "cannot multiply matrices of bools. Convert them first.");
    require_same_type(scope, a, b, "the other factor");
    return broadcast_product(scope, a, b, multiply_alike, NULL);
}

// `data` holds the two ranks that the op insists on, if it does.
static void run_matmul(Scope *scope, Call *call) {
    const int *ranks = call->op->data;
    Tensor *a = call->in[0], *b = call->in[1];
    if (ranks) {
        REQUIRE(scope, a->rank == ranks[0] && b->rank == ranks[1], BK_ERROR_SHAPE,
                "takes %d-D and %d-D inputs, but got %s and %s. Use matmul for other ranks.", ranks[0], ranks[1],
                SHAPE_TEXT(a), SHAPE_TEXT(b));
        REQUIRE(scope, a->rank < 3 || a->shape[0] == b->shape[0], BK_ERROR_SHAPE,
                "%s and %s hold different numbers of matrices. Use matmul to broadcast.", SHAPE_TEXT(a), SHAPE_TEXT(b));
    }
    call->out[0] = matrix_product(scope, a, b);
}

static void run_outer(Scope *scope, Call *call) {
    Tensor *a = call->in[0], *b = call->in[1];
    if (REQUIRE(scope, a->rank == 1 && b->rank == 1, BK_ERROR_SHAPE, "takes two vectors, but got %s and %s.",
                SHAPE_TEXT(a), SHAPE_TEXT(b)))
        call->out[0] = FORMULA(scope, "a, b: a * b", unsqueeze(scope, a, 1), b);
}

static void run_addmm(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *a = call->in[1], *b = call->in[2];
    REQUIRE(scope, a->rank == 2 && b->rank == 2, BK_ERROR_SHAPE, "takes two matrices, but got %s and %s.",
            SHAPE_TEXT(a), SHAPE_TEXT(b));
    Tensor *product = matrix_product(scope, a, b);
    const Spec result = spec_of(product);
    if (require_broadcasts_to(scope, x, "input", &result) && require_same_type(scope, x, a, "mat1"))
        call->out[0] = FORMULA(scope, "x, product, beta, alpha: (beta == 0 ? 0 : beta * x) + alpha * product", x,
                               product, float_input(scope, call, "beta"), float_input(scope, call, "alpha"));
}

// Made of whole op calls, so that a capture can find attention in them.
static void run_baddbmm(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *y = call_named(scope, "bmm", TENSORS(call->in[1], call->in[2]), NO_ATTRS);
    const double alpha = attr_float(call->attrs, "alpha"), beta = attr_float(call->attrs, "beta");
    const Spec result = spec_of(y);
    if (!require_broadcasts_to(scope, x, "input", &result) || !require_same_type(scope, x, y, "batch1"))
        return;
    if (alpha != 1)
        y = call_named(scope, "mul", TENSORS(y, number(scope, alpha)), NO_ATTRS);
    if (beta != 0)
        y = call_named(scope, "add", TENSORS(y, x), ATTRS(float_attr("alpha", beta)));
    else if (tracks_gradients(scope, TENSORS(x))) // its values are ignored, even NaN, and its gradient is 0
        y = call_named(scope, "add", TENSORS(y, FORMULA(scope, "x, used: used ? x : 0", x, number(scope, 0))),
                       NO_ATTRS);
    call->out[0] = y;
}

static void run_linear(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *weight = call->in[1], *bias = call->in[2];
    if (!REQUIRE(scope, x->rank >= 1 && weight->rank == 2, BK_ERROR_SHAPE,
                 "takes an input (..., in) and a weight (out, in), but got %s and %s.", SHAPE_TEXT(x),
                 SHAPE_TEXT(weight)) ||
        !REQUIRE(scope, x->shape[x->rank - 1] == weight->shape[1], BK_ERROR_SHAPE,
                 "input %s has %" PRId64 " features, but weight %s takes %" PRId64 ". %s.", SHAPE_TEXT(x),
                 x->shape[x->rank - 1], SHAPE_TEXT(weight), weight->shape[1],
                 shape_product(x->shape + 1, x->rank - 1) == weight->shape[1] ? "Flatten the input first"
                                                                              : "Make in_features match the input") ||
        !require_vector(scope, x, bias, "bias", weight->shape[0]) || !require_same_type(scope, x, weight, "weight") ||
        !require_same_type(scope, x, bias, "bias"))
        return;
    Tensor *columns = transpose(scope, unsqueeze(scope, weight, 0), 1, 2);
    Spec result = spec_of(x);
    result.shape[x->rank - 1] = weight->shape[0];
    call->out[0] = reshape(scope, launch_matmul(scope, as_one_matrix(scope, x), columns, bias), x->rank, result.shape);
    save_factors(call);
}

static void grad_linear(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    Tensor *rows = as_one_matrix(scope, dy[0]);
    if (call->wants_grad[2])
        grads[2] = reshape(scope, sum_over(scope, rows, AXIS(1)), 1, call->specs[2].shape);
    if (call->wants_grad[1]) {
        Tensor *product = batched(scope, transpose(scope, rows, 1, 2), as_one_matrix(scope, call->saved[0]));
        grads[1] = reshape(scope, product, 2, call->specs[1].shape);
    }
    if (call->wants_grad[0]) {
        Tensor *product = batched(scope, rows, unsqueeze(scope, call->saved[1], 0));
        grads[0] = reshape(scope, product, call->specs[0].rank, call->specs[0].shape);
    }
}

#define PRODUCT(op, text, ranks)                                                                                       \
    { .name = op, .summary = text, .inputs = "x, other", .autocast = AUTOCAST_LOWER, .run = run_matmul, .data = ranks }
#define RANKS(a, b) ((const int[]){a, b})

static const Op matmul_ops[] = {
    PRODUCT("matmul", "The matrix product over the last two axes, broadcast over the others.", NULL),
    PRODUCT("mm", "A matrix times a matrix.", RANKS(2, 2)),
    PRODUCT("bmm", "The products of two batches of matrices.", RANKS(3, 3)),
    PRODUCT("mv", "A matrix times a vector.", RANKS(2, 1)),
    PRODUCT("dot", "The inner product of two vectors.", RANKS(1, 1)),
    {.name = "outer", .summary = "The outer product of two vectors.", .inputs = "x, other", .run = run_outer},
    {.name = "addmm",
     .summary = "beta * x + alpha * mm(mat1, mat2).",
     .inputs = "x, mat1, mat2",
     .attrs = SCHEMA({"beta", ATTR_FLOAT, .fallback = 1}, {"alpha", ATTR_FLOAT, .fallback = 1}),
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_LOWER,
     .run = run_addmm},
    {.name = "baddbmm",
     .summary = "beta * x + alpha * bmm(batch1, batch2).",
     .inputs = "x, batch1, batch2",
     .attrs = SCHEMA({"beta", ATTR_FLOAT, .fallback = 1}, {"alpha", ATTR_FLOAT, .fallback = 1}),
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_LOWER,
     .run = run_baddbmm},
    {.name = "linear",
     .summary = "A dense layer over the last axis, with a weight of shape (out, in).",
     .inputs = "x, weight, bias?",
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_LOWER,
     .run = run_linear,
     .grad = grad_linear},
};
REGISTER_OP_TABLE(matmul_ops)
