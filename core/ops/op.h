// An op is one record. Eager calls, autograd, shape queries, plans, bindings and docs all go by it.
#pragma once

#include "core/autograd/autograd.h"
#include "core/autograd/formulas.h"
#include "core/autograd/views.h"
#include "core/ops/attrs.h"

enum { MAX_SAVED = 8 };

typedef struct Op Op;

// Nulls are passed over. Autocast changes only f32 and half tensors.
typedef enum {
    AUTOCAST_NONE,
    AUTOCAST_LOWER,   // inputs go to the half type
    AUTOCAST_F32,     // half inputs go to f32
    AUTOCAST_GPU_F32, // the same on a GPU alone, whose usual f16 is too narrow for powers and their kin
} Autocast;

// What the first input may be. Ops check the others themselves.
typedef enum { ANY_TYPE, FLOAT_TYPES, INTEGER_TYPES } TypeClass;

typedef struct {
    const Op *op;
    Attrs attrs;

    // For `run`. Optional inputs that were left out are null, and `output_count` says how many the caller wants.
    Tensor *const *in;
    Tensor **out; // has room for all of the op's outputs
    int input_count, output_count;

    // Which inputs need a gradient. In `run`, all false unless the op has a rule and the call is being tracked.
    const bool *wants_grad;
    // `run` puts here what `grad` will read: inputs, outputs or anything else. Keep only what the wanted gradients
    // need, since a saved tensor stays alive and may not be changed.
    Tensor *saved[MAX_SAVED];

    // For `grad`: the inputs as they were, with a zero dtype for a null one.
    const Spec *specs;

    // For `run`: the first input of an in-place call that is not tracked. An op may store its result there itself.
    Tensor *target;
} Call;

struct Op {
    const char *name;
    const char *summary; // one sentence, for the docs
    // Names, as in "x, weight, bias?". "?" marks an optional one, "~" one that may be a plain number, and "..." a
    // last one that repeats. Elsewhere a number is an error.
    const char *inputs;
    const char *outputs; // likewise; null is "y"
    const AttrSchema *attrs;
    TypeClass types;
    Autocast autocast;
    int filters;     // the input, if not 0, that holds convolution filters, which are best kept channels-last
    bool any_device; // the inputs may be on different devices
    bool internal;   // not listed, and not callable from outside
    // `run` only calls other ops, as a user would. Autocast, exports and plans see those calls instead of this one.
    bool is_composition;
    // `run` gets complex inputs as they are. Other ops never see one: see core/ops/complex/lower.c.
    bool takes_complex;
    // The gradient reads the result where PyTorch's reads the input, so scripts expect to be free to change the result.
    bool copy_on_write;
    bool sized_by_values; // its results' sizes depend on its inputs' values, so `run` waits for the device

    // Checks the inputs and computes the outputs, with formulas, launches and other ops. The dispatcher has seen to
    // the attributes and to a common device, and puts the op's name before any error. On "meta" nothing runs, so
    // this is shape inference too.
    void (*run)(Scope *scope, Call *call);

    // Without a rule, an op's gradient is that of its parts. With one, `run` is not tracked, and must return fresh
    // tensors. `dy` is null for an output that got no gradient, though never for all. A gradient may be left
    // broadcast or in another floating type. Rules call differentiable things, which gives higher derivatives.
    void (*grad)(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads);

    // Optional: changes the first input itself, where `run` and a copy would be wasteful.
    void (*in_place)(Scope *scope, Call *call);

    // Instead of `run`: one formula over the inputs and then the float attributes, in the schema's order. If there is a
    // rule too, all inputs are saved for it.
    const char *formula;
    bool floating; // with `formula`: integer inputs compute in f32
    DType result;  // with `formula`: the result's type, if not the promoted one

    // The bindings make a function of its name from this record, with a method and an in-place method in Python, and
    // a broadcast in Julia. For ops whose inputs are all required and broadcast, and whose attributes are floats.
    bool elementwise;
    // The ONNX operator that does just the same, for an op without attributes: import and export then use it. An op
    // without one is exported by writing out its `formula`, as it is in opsets before `onnx_since`.
    const char *onnx;
    int onnx_since;

    const void *data; // for a `run` that serves several ops
};

// The one place that every op call passes through.
void call_op_outputs(Scope *scope, const Op *op, Tensors inputs, Attrs attrs, Tensor **outputs, int output_count);
Tensor *call_op(Scope *scope, const Op *op, Tensors inputs, Attrs attrs);
void call_op_in_place(Scope *scope, const Op *op, Tensors inputs, Attrs attrs);

// By name, internal ops too. Fails the scope if there is none.
Tensor *call_named(Scope *scope, const char *name, Tensors inputs, Attrs attrs);

// The record must live as long as the process. An error if the name is taken.
bk_error *op_register(const Op *op);
const Op *op_find(const char *name); // null if there is none
const Op *op_next(int *cursor);      // each op once, from a cursor of 0, and then null
void ops_describe(Text *json);

// Once in a file, with the addresses of its ops, or with a table of them.
void ops_register_built_in(const Op *const *ops, int count);
#define REGISTER_OPS(...)                                                                                              \
    __attribute__((constructor)) static void register_ops(void) {                                                      \
        const Op *const ops[] = {__VA_ARGS__};                                                                         \
        ops_register_built_in(ops, COUNT_OF(ops));                                                                     \
    }
#define REGISTER_OP_TABLE(table)                                                                                       \
    __attribute__((constructor)) static void register_op_table(void) {                                                 \
        for (int row = 0; row < COUNT_OF(table); row++)                                                                \
            ops_register_built_in(&(const Op *){&(table)[row]}, 1);                                                    \
    }
