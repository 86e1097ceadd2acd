#include "core/ops/common.h"

#include "core/launch/jobs.h"

void give_formula(Scope *scope, Call *call, const char *text, Tensors inputs, FormulaOptions options) {
    if (!options.compute)
        options.compute = promoted_type(inputs);
    if (options.floating && !dtype_is_float(options.compute))
        options.compute = BK_F32;
    if (call->target && call->target->dtype == (options.dtypes[0] ? options.dtypes[0] : options.compute))
        options.into[0] = call->target;
    call->out[0] = formula_with(scope, text, inputs, &options);
}

void grad_by_formulas(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const char *const *texts = call->op->data;
    Tensor *terms[1 + MAX_SAVED] = {dy[0]};
    memcpy((void *)(terms + 1), (const void *)call->saved, sizeof call->saved);
    for (int i = 0; i < call->input_count; i++)
        if (call->wants_grad[i])
            grads[i] = formula(scope, texts[i], (Tensors){terms, 1 + call->input_count});
}

Tensor *narrowest_number(Scope *scope, double value) {
    return value == trunc(value) && fabs(value) < 0x1p63 ? integer(scope, (int64_t)value) : number(scope, value);
}

int64_t count_over(const int64_t *shape, int rank, uint32_t axes) {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++)
        count *= axes & AXIS(axis) ? shape[axis] : 1;
    return count;
}

Tensor *broadcast_zeros(Scope *scope, const Spec *spec) {
    Tensor *zero = tensor_full(scope, &(Spec){.dtype = spec->dtype, .device = spec->device}, ROW_MAJOR, 0);
    return expand(scope, zero, spec->rank, spec->shape);
}

Tensor *along_axis(Scope *scope, Tensor *vector, int axis, int rank) {
    if (!vector)
        return NULL;
    int64_t shape[MAX_RANK];
    for (int i = 0; i < rank; i++)
        shape[i] = i == axis ? element_count(vector) : 1;
    return reshape(scope, vector, rank, shape);
}

Tensor *move_axis(Scope *scope, Tensor *x, int from, int to) {
    if (from == to || scope->error)
        return x;
    int64_t axes[MAX_RANK];
    for (int axis = 0, next = 0; axis < x->rank; axis++) {
        next += next == from;
        axes[axis] = axis == to ? from : next++;
    }
    return permute(scope, x, axes);
}

Tensor *merge_from(Scope *scope, Tensor *x, int first) {
    if (scope->error)
        return x;
    Spec merged = spec_of(x);
    merged.shape[first] = shape_product(x->shape + first, x->rank - first);
    return reshape(scope, x, first + 1, merged.shape);
}

void store_into(Scope *scope, Tensor *target, Tensor *source) {
    const Spec space = spec_of(target);
    const DType compute = target->dtype == BK_BOOL ? source->dtype : target->dtype; // 0.5 is true
    formula_with(scope, "x: x", TENSORS(source), OPTIONS(.compute = compute, .space = &space, .into = {target}));
}

bool require_same_type(Scope *scope, const Tensor *x, const Tensor *other, const char *name) {
    return REQUIRE(scope, !other || other->dtype == x->dtype, BK_ERROR_TYPE,
                   "input %s is %s, but %s %s is %s. Convert one of them.", SHAPE_TEXT(x), dtype_name(x->dtype), name,
                   SHAPE_TEXT(other), dtype_name(other->dtype));
}

bool require_vector(Scope *scope, const Tensor *x, const Tensor *vector, const char *name, int64_t length) {
    return REQUIRE(scope, !vector || has_shape(vector, 1, &length), BK_ERROR_SHAPE,
                   "%s has shape %s, but must be [%" PRId64 "] for input %s.", name, SHAPE_TEXT(vector), length,
                   SHAPE_TEXT(x));
}

bool require_indices(Scope *scope, const Tensor *index, const char *name) {
    return REQUIRE(scope, !index || index->dtype == BK_I64 || index->dtype == BK_I32, BK_ERROR_TYPE,
                   "%s %s is %s, but must be i64 or i32.", name, SHAPE_TEXT(index), dtype_name(index->dtype));
}

bool require_indexable(Scope *scope, const Tensor *x, int axis, int64_t index_count) {
    return REQUIRE(scope, x->shape[axis] > 0 || index_count == 0, BK_ERROR_INDEX,
                   "axis %d of input %s is empty, so no index is in range.", axis, SHAPE_TEXT(x));
}

bool require_broadcasts_to(Scope *scope, const Tensor *tensor, const char *name, const Spec *target) {
    bool fits = !tensor || tensor->rank <= target->rank;
    for (int back = 1; tensor && fits && back <= tensor->rank; back++) {
        const int64_t extent = tensor->shape[tensor->rank - back];
        fits = extent == 1 || extent == target->shape[target->rank - back];
    }
    return REQUIRE(scope, fits, BK_ERROR_SHAPE, "%s %s does not broadcast to %s.", name, SHAPE_TEXT(tensor),
                   SHAPE_TEXT(target));
}

typedef struct {
    Kernel kernel;
    const char *message;
} Requirement;

static bk_error *run_requirement(const Kernel *kernel, const Launch *launch) {
    const bool is_broken = *(const uint8_t *)launch->args[0].pointer;
    return is_broken ? fail(BK_ERROR_ARGUMENT, "%s", ((const Requirement *)kernel)->message) : NULL;
}

bool require_values(Scope *scope, Tensor *x, const char *fault, const char *message) {
    static const ObjectKind requirement_kind = {"requirement", free};
    if (scope->error || element_count(x) == 0 || (x->device && !x->device->backend->host_memory))
        return !scope->error;
    Observer *paused = x->storage ? scope->context->observer : capture_pause(scope); // a plain number is known now
    Tensor *found = formula_with(scope, fault, TENSORS(x),
                                 OPTIONS(.compute = BK_I64, .dtypes = {BK_U8}, .axes = all_axes(x->rank)));
    Requirement *requirement =
        scope->error ? NULL : scope_own(scope, object_new(&requirement_kind, sizeof(Requirement)));
    if (requirement) {
        requirement->kernel.run = run_requirement;
        strcpy(requirement->kernel.algorithm, "check");
        requirement->message = message;
        launch_external(scope, &requirement->kernel, sizeof *requirement, false, TENSORS(found), NO_TENSORS);
    }
    capture_resume(scope, paused);
    return !scope->error;
}
