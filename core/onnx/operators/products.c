// Matrix products.
#include "core/onnx/operators/operator.h"
#include "core/ops/einsum.h"

// In a layer that was converted to another type, a mask that the file makes in f32 leaves attention's scores in f32.
static void run_matmul(Task *task) {
    Tensor *a = task_input(task, 0), *b = task_input(task, 1);
    if (a->dtype == BK_F32 && dtype_is_float(b->dtype))
        a = task_cast(task, a, b->dtype);
    task->out[0] = CALL(task, "matmul", NO_ATTRS, a, b);
}

static Tensor *scaled(Task *task, Tensor *x, double factor) {
    return factor == 1 ? x : CALL(task, "mul", NO_ATTRS, x, narrowest_number(task->scope, factor));
}

static void run_gemm(Task *task) {
    Tensor *a = task_input(task, 0), *b = task_input(task, 1);
    const double alpha = float_option(task, "alpha"), beta = float_option(task, "beta");
    Tensor *c = beta != 0 ? task_input(task, 2) : NULL;
    if (!require_rank(task, a, 1, MAX_RANK) || !require_rank(task, b, 2, 2))
        return;
    if (int_option(task, "transA") && a->rank > 1)
        a = CALL(task, "transpose", ATTRS(int_attr("dim0", -2), int_attr("dim1", -1)), a);
    if (int_option(task, "transB") && dtype_is_float(a->dtype) && alpha == 1 &&
        (!c || (beta == 1 && has_shape(c, 1, b->shape)))) {
        task->out[0] = CALL(task, "linear", NO_ATTRS, a, b, c);
        return;
    }
    Tensor *y = scaled(
        task, CALL(task, "matmul", NO_ATTRS, a, int_option(task, "transB") ? PERMUTED(task, b, 1, 0) : b), alpha);
    const Spec result = spec_of(y);
    require_broadcasts_to(task->scope, c, "C", &result);
    y = c ? CALL(task, "add", NO_ATTRS, y, scaled(task, c, beta)) : y;
    task->out[0] = dtype_is_float(a->dtype) ? y : task_cast(task, y, a->dtype);
}

static void run_einsum(Task *task) {
    const Option *equation = node_option(task->node, "equation");
    const int count = task->node->input_count;
    Tensor **operands = (Tensor **)scope_allocate(task->scope, (size_t)count, sizeof(Tensor *));
    if (!REQUIRE(task->scope, equation, BK_ERROR_FORMAT, "it has no equation"))
        return;
    for (int i = 0; i < count; i++)
        operands[i] = task_input(task, i);
    Tensor *y = einsum(task->scope, equation->text, (Tensors){operands, count});
    task->out[0] = dtype_is_float(y->dtype) ? y : cast(task->scope, y, operands[0]->dtype); // ONNX widens no sum
}

const Operator product_operators[] = {
    {"Einsum", run_einsum, "operands...", "equation:string", .half_rule = HALF_MULTIPLIES},
    {"Gemm", run_gemm, "a, b, c?", "alpha:float=1 beta:float=1 transA:flag transB:flag broadcast:flag",
     .half_rule = HALF_MULTIPLIES},
    {"MatMul", run_matmul, "a, b", .half_rule = HALF_MULTIPLIES},
    {0},
};
