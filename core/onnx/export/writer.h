// Turning noted calls into nodes. Each op has a rule, which reads the call and adds nodes to the graph.
#pragma once

#include "core/onnx/export/recording.h"
#include "core/onnx/format.h"
#include "core/ops/common.h"

enum { OLDEST_WRITTEN_OPSET = 13, NEWEST_WRITTEN_OPSET = 26, USUAL_OPSET = 18, MAX_RECORDINGS = 96 };

typedef const char *Name; // of a value in the graph. "" is none, and what functions give once the scope has failed

// A whole number, as it was in each recording.
typedef struct {
    int64_t in[MAX_RECORDINGS];
} Size;

typedef struct ExportRule ExportRule;

typedef struct {
    Scope *scope; // owns all messages and names
    int opset;
    Recording *const *recordings; // of the same calls. The first is the model's
    int recording_count;
    const Dict *given_names; // may be null
    Dict *taken;             // its strings' names are those in use
    Dict *missing;           // its strings' names are what cannot be exported
    Name *names;             // of each noted value that is in the graph
    Tensor **folded;         // of each noted value that has been computed from constants
    bool *needed;            // of each noted value
    ARRAY(Pb__Node *) nodes;
    ARRAY(Pb__Tensor *) initializers;
    int serial;

    int position; // of the call that is being written
    const NotedCall *call;
    const ExportRule *rule;
} Writer;

struct ExportRule {
    const char *op;
    Name (*write)(Writer *writer); // gives the first output, and names any others with set_output()
    const char *text;              // for a `write` that serves several ops
    const char *varying;           // the attributes that may differ between recordings, since `write` sees to that
    Name (*store)(Writer *writer); // for a view: see NotedCall.stores
};

// The tables, which end with a null op.
extern const ExportRule elementwise_rules[], shape_rules[], window_rules[], network_rules[];

extern const ExportRule rule_by_record; // for an op that they lack, if its record has an ONNX name or a formula

// One of elementwise.c's expressions, such as "Mul(x, Sigmoid(y))", over values of `dtype`.
Name add_expression(Writer *writer, const char *text, DType dtype, const Name arguments[3]);
// The formula in the record of the call's op, instruction by instruction.
Name write_formula(Writer *writer);

// Few operators take integers of under 32 bits, so those go through i32.
static inline bool is_narrow(DType dtype) { return dtype_is_integer(dtype) && dtype_size(dtype) < 4; }
static inline DType widened_type(DType dtype) { return is_narrow(dtype) ? BK_I32 : dtype; }

// ---- graph.c: nodes and constants ----

PRINTF_LIKE(2) Name make_name(Writer *writer, const char *format, ...);
// Notes that this call cannot be exported.
PRINTF_LIKE(2) Name cannot(Writer *writer, const char *format, ...);

// A node with one output. Null inputs at the end are left off.
Name add_node(Writer *writer, const char *kind, const Name *inputs, int count);
#define NODE(writer, kind, ...)                                                                                        \
    add_node(writer, kind, (const Name[]){__VA_ARGS__}, COUNT_OF(((const Name[]){__VA_ARGS__})))
// These add to the latest node.
Name add_output(Writer *writer);
void set_int(Writer *writer, const char *name, int64_t value);
void set_ints(Writer *writer, const char *name, const int64_t *values, int count);
void set_float(Writer *writer, const char *name, double value);
void set_text(Writer *writer, const char *name, const char *value);

// A null name makes one up.
Name add_tensor(Writer *writer, Name name, Tensor *tensor);
Name add_values(Writer *writer, DType dtype, int rank, const int64_t *shape, const void *values);
Name add_ints(Writer *writer, const int64_t *values, int count);
#define INTS(writer, ...) add_ints(writer, (const int64_t[]){__VA_ARGS__}, COUNT_OF(((const int64_t[]){__VA_ARGS__})))
Name add_scalar(Writer *writer, DType dtype, double value);
Name add_cast(Writer *writer, Name x, DType from, DType to);
Name add_transpose(Writer *writer, Name x, int rank, int axis, int other);
Name add_reduction(Writer *writer, const char *kind, Name x, uint32_t axes, bool keeps_axes);

// ---- calls.c: the call that is being written ----

static inline bool has_attr(Attrs attrs, const char *name) { return attr_find(attrs, name)->name; } // in its schema
bool has_input(const Writer *writer, int position);
const Spec *input_spec(const Writer *writer, int position);
const Spec *output_spec(const Writer *writer, int position);
// Null if it was left out. A `dtype` of 0 keeps its own.
Name input_as(Writer *writer, int position, DType dtype);
static inline Name input_name(Writer *writer, int position) { return input_as(writer, position, 0); }
bool output_is_needed(const Writer *writer, int position);
void set_output(Writer *writer, int position, Name name);
int dim_attr(const Writer *writer, const char *name, int rank);

Name value_name(Writer *writer, int value);
void write_calls(Writer *writer);

// ---- sizes.c: numbers that follow the inputs' sizes ----

Size same_size(int64_t value);
Size value_extent(const Writer *writer, int value, int axis);
Size input_extent(const Writer *writer, int position, int axis);
Size output_extent(const Writer *writer, int position, int axis);
Size attr_size(const Writer *writer, const char *name, int index);
bool size_varies(const Writer *writer, Size size);
bool sizes_agree(const Writer *writer, Size a, Size b);

// A vector. Those that vary are computed from the shapes of earlier values. If `may_infer`, one may be -1 instead.
Name add_sizes(Writer *writer, const Size *sizes, int count, bool may_infer);
Name add_output_shape(Writer *writer, bool may_infer);
// The same for one number, as a 0-d tensor.
Name add_size(Writer *writer, Size size, DType dtype);
Name add_slice(Writer *writer, Name x, int axis, Size start, Size stop, int64_t step);
