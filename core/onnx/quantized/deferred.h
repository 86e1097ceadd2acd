// A quantised file says "dequantise, compute in floats, quantise" around each operator. To compute on the integers
// instead, a dequantisation is deferred: the value stays integers and scales. Operators that have a rule for that form
// pass it on, and a quantisation folds the scales into one multiplier and one shift. Any other operator evaluates it.
#pragma once

#include "core/onnx/operators/operator.h"

// (values - zero) * scale. Each of those two is a plain number, or has rank 0 or the rank of `values`.
typedef struct {
    Tensor *values, *zero, *scale;
} Term;

typedef enum {
    FORM_SCALED,  // term 0
    FORM_SUM,     // of both terms
    FORM_PRODUCT, // of both terms
    FORM_JOINED,  // `parts`, concatenated along `axis`. It has no bias and no bounds
} Form;

// clip(form + bias, low, high)
struct Deferred {
    Object object;
    Form form;
    // Floating, or else BK_I8: signed activations are kept as uint8, with a zero of 128 and a scale of 1.
    DType dtype;
    Term terms[2];
    Tensor *bias;
    double low, high;
    int64_t axis;
    int part_count;
    Slot parts[];
};

// ---- deferred.c. The scope owns what these give ----

static inline bool is_number(const Tensor *x) { return x->kind == TENSOR_NUMBER; }
static inline bool is_exactly(const Tensor *x, double value) { return is_number(x) && x->value.real == value; }

// Names the kernels that follow in a plan, as an op's name would. Gives the scope's `origin`, to put back.
static inline const char *name_work(Scope *scope, const char *name) {
    const char *outer = scope->origin;
    scope->origin = outer ? outer : name;
    return outer;
}

// x * scale + shift in float32, on the host if all are plain numbers.
Tensor *affine(Scope *scope, Tensor *x, Tensor *scale, Tensor *shift);
Tensor *times(Scope *scope, Tensor *a, Tensor *b);

// With no bias and no bounds. It holds no references until it is kept.
Deferred scaled_form(Scope *scope, DType dtype, Term term);
// Null if the scope fails.
Deferred *keep_deferred(Scope *scope, const Deferred *form);
Deferred *keep_joined(Scope *scope, DType dtype, const Slot *parts, int count, int64_t axis);
static inline Slot deferred_slot(Deferred *deferred) { return (Slot){.deferred = deferred, .was_quantized = true}; }

// The slot's tensor, which is computed if need be.
Tensor *slot_values(Scope *scope, Slot slot);
// The floating value as 8-bit or 16-bit integers. The scale is positive and finite.
Tensor *quantize_slot(Scope *scope, Slot slot, DType dtype, double scale, double zero);

// ---- rules.c ----

// Does the task's work without evaluating its deferred inputs. False if it has none, or no rule suits them.
bool run_on_integers(Task *task);

Slot task_output(const Task *task, int position);
void give_slot(Task *task, Slot result); // as output 0
// The first output of another operator, with the attributes of the task's node, on these inputs.
Slot run_as(const Task *task, const char *name, Slot *inputs, int count);
