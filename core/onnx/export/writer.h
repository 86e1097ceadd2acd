// Turning a graph's calls into nodes. Each op has a rule, which reads the call and adds nodes to the file.
#pragma once

#include "core/graph/graph.h"
#include "core/onnx/format.h"
#include "core/ops/window.h"

enum { OLDEST_WRITTEN_OPSET = 13, NEWEST_WRITTEN_OPSET = 26, USUAL_OPSET = 18 };

typedef const char *Name; // of a value in the file. "" is none, and what functions give once the scope has failed

typedef struct ExportRule ExportRule;

typedef ARRAY(Pb__Node *) Nodes;

typedef struct {
    Scope *scope; // owns all messages and names
    int opset;
    OpGraph *graph;          // the writer's own copy, since rules add symbols and guards
    Symbols *symbols;        // the graph's
    const Dict *given_names; // may be null
    Dict *taken;             // its strings' names are those in use
    Dict *missing;           // its strings' names are what cannot be exported
    Dict *domains;           // its strings' names are those of the nodes that are not ONNX's own
    Name *names;             // of each value that is in the file
    bool *needed;            // of each value
    ARRAY(Name) symbol_names;
    Nodes nodes;
    ARRAY(Pb__Tensor *) initializers;
    int serial;
    int guards_written;
    Name gate; // the vector [1], once those guards have held. Null without any

    const GraphCall *call; // that is being written
    const ExportRule *rule;
} Writer;

struct ExportRule {
    const char *op;
    Name (*write)(Writer *writer); // gives the first output, and names any others with set_output()
    const char *text;              // for a `write` that serves several ops
    const char *varying;           // the attributes whose symbols `write` handles. Guards fix all others
    Name (*store)(Writer *writer); // for a view: see GraphCall.stores
};

// The tables, which end with a null op.
extern const ExportRule elementwise_rules[], shape_rules[], window_rules[], network_rules[], loaded_rules[];
extern const ExportRule attention_rules[];
extern const ExportRule warping_rules[], detection_rules[];
extern const ExportRule signal_rules[], recurrent_rules[];

// Whether the call is a loaded model's that gives sequences or optionals, whose lengths the file must check.
bool gives_containers(const GraphCall *call);

extern const ExportRule rule_by_record; // for an op that they lack, if its record has an ONNX name or a formula

// One of elementwise.c's expressions, such as "Mul(x, Sigmoid(y))", over values of `dtype`.
Name add_expression(Writer *writer, const char *text, DType dtype, const Name arguments[3]);
// The formula in the record of the call's op, instruction by instruction.
Name write_formula(Writer *writer);

// Few operators take integers of under 32 bits, so those go through i32.
static inline bool is_narrow(DType dtype) { return dtype_is_integer(dtype) && dtype_size(dtype) < 4; }
static inline DType widened_type(DType dtype) { return is_narrow(dtype) ? BK_I32 : dtype; }

// ---- nodes.c: nodes and constants ----

PRINTF_LIKE(2) Name make_name(Writer *writer, const char *format, ...);
Name unused_name(Writer *writer, const char *stem);
// Notes that this call cannot be exported.
PRINTF_LIKE(2) Name cannot(Writer *writer, const char *format, ...);

// A node with one output. Null inputs at the end are left off.
Name add_node(Writer *writer, const char *kind, const Name *inputs, int count);
#define NODE(writer, kind, ...)                                                                                        \
    add_node(writer, kind, (const Name[]){__VA_ARGS__}, COUNT_OF(((const Name[]){__VA_ARGS__})))
// The same with room for more than two outputs.
Name add_wide_node(Writer *writer, const char *kind, const Name *inputs, int count, int most_outputs);
// These add to the latest node.
void name_node(Writer *writer, Name name);
// Null if the scope fails.
Pb__Attribute *add_attribute(Writer *writer, const char *name, int32_t type);
Name add_output(Writer *writer);
void set_int(Writer *writer, const char *name, int64_t value);
void set_ints(Writer *writer, const char *name, const int64_t *values, int count);
void set_float(Writer *writer, const char *name, double value);
void set_text(Writer *writer, const char *name, const char *value);

// A null name makes one up. So does one that is taken.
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

// A spec holds the example's sizes. A rule may go by one only if its symbol is a constant.
Symbol input_extent(const Writer *writer, int position, int axis);
const Symbol *output_extents(const Writer *writer, int position);
Symbol attr_symbol(const Writer *writer, const char *name, int index);

Name value_name(Writer *writer, int value);
void write_calls(Writer *writer);

// ---- windows.c and resizing.c ----

// From the call's attributes, and its weight if it has one. The second gives the latest node all but the window's size.
Geometry read_geometry(Writer *writer, int dims, int weight);
void set_window_steps(Writer *writer, const Geometry *geometry);
Name pool_adaptively(Writer *writer, const char *kind, int dims);
Name write_interpolate(Writer *writer);

// ---- symbols.c: numbers that follow the inputs' sizes ----

static inline Symbol constant(const Writer *writer, int64_t value) { return symbol_int(writer->symbols, value); }
static inline bool varies(const Writer *writer, Symbol x) { return symbol_varies(writer->symbols, x); }
// The example's value, with a guard that refuses any other.
static inline int64_t fixed(const Writer *writer, Symbol x) { return symbol_read(writer->symbols, x).integer; }

// Vectors. The symbols of one are all integers or all floats.
Name add_symbol(Writer *writer, Symbol x);
Name add_symbols(Writer *writer, const Symbol *symbols, int count);
static inline Name add_output_shape(Writer *writer) {
    return add_symbols(writer, output_extents(writer, 0), output_spec(writer, 0)->rank);
}
// A 0-d tensor.
Name add_number(Writer *writer, Symbol x, DType dtype);
Name add_slice(Writer *writer, Name x, int axis, Symbol start, Symbol stop);
// 0, 1, 2...
Name add_positions(Writer *writer, Symbol count, DType dtype);

// Makes the file fail, with this message, unless the vector `holds` is [1].
void add_guard(Writer *writer, Name holds, Name message);
// Writes the pending guards that depend only on the first `values_written` values.
void write_guards(Writer *writer, int values_written);
// A new node that gives the value, once all guards have held.
Name behind_guards(Writer *writer, int value);
