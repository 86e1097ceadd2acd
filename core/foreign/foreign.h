// Ops made of a user's own C functions. A declaration gives the op's shapes, and a prototype tells libffi how to
// call each function.
#pragma once

#include <ffi.h>

#include "core/foreign/reader.h"
#include "core/ops/op.h"

enum { FOREIGN_MAX_TENSORS = MAX_SAVED, FOREIGN_MAX_NUMBERS = 64, FOREIGN_MAX_PARAMETERS = 48 };

// One axis of a declared shape.
typedef struct {
    enum { AXIS_NAMED, AXIS_COMPUTED, AXIS_REST } kind; // `c`, `2 * c` or `3`, and `...`
    int number;                                         // the named extent
    const char *expression;                             // inside the declaration
} AxisPattern;

typedef struct {
    Name name;
    int rank;
    AxisPattern axes[MAX_RANK];
    int count_number; // "<name>_count", which "<name>_rank" follows
    const char *text; // the shape as it was declared
    int text_length;
} TensorPattern;

typedef struct {
    enum { PASS_NUMBER, PASS_TENSOR, PASS_GRADIENT, PASS_SHAPE, PASS_STREAM } kind;
    int tensor;
    const char *expression; // of a number, inside the prototype
    Name name;
} Passing;

// Never changed once it is in its op's list.
typedef struct Function Function;
struct Function {
    const Function *next;
    bk_function address;
    char *prototype;
    bool on_gpu, backward, recordable;
    int count;
    Passing passings[FOREIGN_MAX_PARAMETERS];
    ffi_type *types[FOREIGN_MAX_PARAMETERS];
    ffi_cif interface;
    DType dtypes[FOREIGN_MAX_TENSORS]; // 0 where it takes neither the tensor nor its gradient
    uint32_t tensors, gradients;       // bit masks of those that it takes
};

typedef struct {
    Op op;
    Name name;
    char *declaration;
    Text inputs, outputs;
    int input_count, tensor_count, attr_count;
    TensorPattern tensors[FOREIGN_MAX_TENSORS]; // the inputs, then the outputs
    AttrSchema schema[MAX_ATTRS + 1];
    int attr_numbers[MAX_ATTRS];
    // What expressions can name: extents, attributes, and each tensor's count and rank.
    Symbol numbers[FOREIGN_MAX_NUMBERS];
    int number_count;
    _Atomic(const Function *) functions;
} Foreign;

void foreign_declare(Scope *scope, const char *declaration);
void foreign_add_kernel(Scope *scope, const char *op, const char *backend, const char *prototype, bk_function address,
                        int flags);

// ---- Shared by the files of this folder ----

// Each fills a zeroed struct from the text that it already holds.
void read_declaration(Scope *scope, Foreign *foreign);
void read_prototype(Scope *scope, const Foreign *foreign, Function *function);

int find_tensor(const Foreign *foreign, const char *name); // -1 if there is none

// The sizes of one call.
typedef struct {
    Spec specs[FOREIGN_MAX_TENSORS];
    long double numbers[FOREIGN_MAX_NUMBERS];
} Sizes;

// Matches the inputs in `sizes->specs` with the declaration, and fills in the numbers and the outputs' shapes.
void infer_sizes(Scope *scope, const Foreign *foreign, Attrs attrs, Sizes *sizes);

// `tensors` and `gradients` hold at least those that the function takes.
void launch_function(Scope *scope, const Foreign *foreign, const Function *function, const Sizes *sizes,
                     Tensor *const *tensors, Tensor *const *gradients);
