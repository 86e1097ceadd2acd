// What the built-in ops share. Functions that give a tensor are differentiable, and take axes counted from 0.
#pragma once

#include <math.h>

#include "core/autograd/autograd.h"
#include "core/launch/jobs.h"
#include "core/ops/op.h"

#define OPTIONS(...) (&(const FormulaOptions){__VA_ARGS__})
#define AXIS(axis) (1U << (axis))

static inline uint32_t all_axes(int rank) { return AXIS(rank) - 1; }
static inline Tensors inputs_of(const Call *call) { return (Tensors){call->in, call->input_count}; }

static inline Tensor *float_input(Scope *scope, const Call *call, const char *attr) {
    return number(scope, attr_float(call->attrs, attr));
}
static inline Tensor *or_number(Scope *scope, Tensor *tensor, double fallback) {
    return tensor ? tensor : number(scope, fallback);
}
static inline DType dtype_or(const Call *call, DType fallback) {
    return attr_given(call->attrs, "dtype") ? (DType)attr_int(call->attrs, "dtype") : fallback;
}
static inline int axis_attr(Scope *scope, const Call *call, int rank) {
    return normal_axis(scope, attr_int(call->attrs, "dim"), rank);
}

// A floating type for arithmetic on `dtype` that also holds `count` positions exactly. Integers are far slower.
static inline DType counting_lane(DType dtype, int64_t count) { return count > 1 << 24 ? BK_F64 : dtype_lane(dtype); }

// ---- common.c ----

// Makes a formula without reductions the op's result, stored straight into the target of an in-place call.
void give_formula(Scope *scope, Call *call, const char *text, Tensors inputs, FormulaOptions options);

// A rule for an op that is one formula. Its `data` lists each input's gradient, as a formula of dy and the inputs.
void grad_by_formulas(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads);

// An integer where `value` is whole, so that it leaves integer arithmetic as it is.
Tensor *narrowest_number(Scope *scope, double value);
// The number of elements over the axes in the bit mask.
int64_t count_over(const int64_t *shape, int rank, uint32_t axes);
// Zeros that take one element of memory.
Tensor *broadcast_zeros(Scope *scope, const Spec *spec);
// A vector, shaped to lie along `axis` of a tensor of rank `rank`. Null stays null.
Tensor *along_axis(Scope *scope, Tensor *vector, int axis, int rank);
Tensor *move_axis(Scope *scope, Tensor *x, int from, int to);
// Repeats the whole axis, or each of its elements. The result may be a view.
Tensor *repeat_axis(Scope *scope, Tensor *x, int axis, int64_t times, bool each);
// Turns the axes from `first` on into one.
Tensor *merge_from(Scope *scope, Tensor *x, int first);
// Converts and broadcasts `source` into `target`, which is fresh, and notes no gradient.
void store_into(Scope *scope, Tensor *target, Tensor *source);

// Each passes a null tensor, and is false once the scope has failed.
bool require_same_type(Scope *scope, const Tensor *x, const Tensor *other, const char *name);
bool require_vector(Scope *scope, const Tensor *x, const Tensor *vector, const char *name, int64_t length);
bool require_indices(Scope *scope, const Tensor *index, const char *name);
bool require_broadcasts_to(Scope *scope, const Tensor *tensor, const char *name, const Spec *target);

// An empty axis takes no indices.
bool require_indexable(Scope *scope, const Tensor *x, int axis, int64_t index_count);

// Fails the scope with `message` if the formula `fault` finds a bad element in `x`. That takes an answer at once, so
// like PyTorch's checks of values it is for the CPU.
#define FAULT_IF(condition) "x: max(f64(" condition ") ? 1 : 0)"
bool require_values(Scope *scope, Tensor *x, const char *fault, const char *message);

// ---- One op's work that others build on ----

Tensor *matrix_product(Scope *scope, Tensor *a, Tensor *b);
// The same shapes, where `multiply` takes (B, M, K) and (B, K, N).
typedef Tensor *(*BatchedProduct)(Scope *scope, Tensor *a, Tensor *b, const void *data);
Tensor *broadcast_product(Scope *scope, Tensor *a, Tensor *b, BatchedProduct multiply, const void *data);
Tensor *sum_over(Scope *scope, Tensor *x, uint32_t axes);
// In the type that `x` computes in, with the axes kept.
Tensor *norm_over(Scope *scope, Tensor *x, uint32_t axes, double p);
Tensor *concatenate(Scope *scope, Tensors parts, int axis);
Tensor *gather_along(Scope *scope, Tensor *x, int axis, Tensor *index);
Tensor *scatter_along(Scope *scope, Tensor *x, int axis, Tensor *index, Tensor *source, ScatterMode mode);
// The op index_put, in any mode.
Tensor *put_at_indices(Scope *scope, Tensor *x, Tensor *values, Tensors indices, ScatterMode mode);
// `index` is a vector.
Tensor *select_along(Scope *scope, Tensor *x, int axis, Tensor *index);
Tensor *resample_axis(Scope *scope, Tensor *x, int axis, int64_t length, Resample resample);

typedef enum { PAD_CONSTANT, PAD_REFLECT, PAD_REPLICATE, PAD_CIRCULAR } PadMode;
// One amount for each axis of `x`. Negative ones crop.
Tensor *pad_axes(Scope *scope, Tensor *x, const int64_t *before, const int64_t *after, PadMode mode, double value);

// Values in [0, 1), or from the standard normal distribution, times `scale` plus `shift`.
Tensor *draw_uniform(Scope *scope, const Spec *spec, double shift, double scale);
Tensor *draw_normal(Scope *scope, const Spec *spec, double shift, double scale);
// Dropout under a given random key. One draw serves all elements that share their first `mask_rank` axes.
Tensor *drop_with_key(Scope *scope, Tensor *x, Tensor *key, double p, int mask_rank);
