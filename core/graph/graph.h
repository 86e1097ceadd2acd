// A graph: op calls over values whose extents are symbols. It is made by tracing a function once, on example inputs.
// The calls are captured, not run, so the function changes no tensor, and reading a value on the host is an error.
#pragma once

#include "base/table.h"
#include "core/graph/symbol.h"
#include "core/ops/op.h"
#include "core/tensor/dict.h"
#include "core/tensor/observer.h"

enum { NOTHING = -1 };

// What a tensor held between two changes.
typedef struct {
    Spec spec; // of the example
    Symbol extents[MAX_RANK];
    Tensor *handle;   // with a reference
    Tensor *constant; // what it holds, if it is a plain number or comes from outside. With a reference
    Symbol number;    // what it is, if it is a plain number
    uint64_t version; // of its storage
    int call;         // that made it, or NOTHING
    int view_call;    // that made the handle a view of its first input, or NOTHING
} GraphValue;

// What a call runs in place of its op, such as a loaded model.
typedef struct CallBody {
    void *owner; // an object, with a reference. Null for an ordinary call
    void (*run)(Scope *scope, const struct CallBody *body, Tensors inputs, Tensor **outputs, int output_count);
    const void *data; // for `run`, in the graph's memory
} CallBody;

typedef struct {
    const Op *op;
    Attrs attrs;    // resolved, with the examples of any symbols
    DType promoted; // of the inputs
    int *inputs;    // numbers of values, or NOTHING. There is room for all of the op's
    int *outputs;
    int input_count, output_count;
    bool in_place;
    // The call stands for a change in place through the view that `op` made: its output is input 0 with input 1
    // stored in that view.
    bool stores;
    CallBody body;
    const char *place; // the user's line, or ""
} GraphCall;

typedef struct {
    const char *name;
    int value;
} GraphPort;

typedef ARRAY(GraphPort) GraphPorts;

// The symbols of an attribute's values. Attr.symbols holds the key.
typedef struct {
    uint32_t key;
    Symbol items[ATTR_MAX_VALUES];
} AttrSymbols;

typedef struct bk_recording OpGraph;

struct bk_recording {
    Tracer tracer;
    Scope memory;
    ARRAY(GraphValue) values;
    ARRAY(GraphCall) calls;
    GraphPorts inputs, outputs;
    Symbols symbols;
    ARRAY(AttrSymbols) attr_symbols;

    // For tracing.
    Table current;  // the latest value of each handle
    Table storages; // the first value on each storage
    Table numbers;  // the symbol that each handle of a number stands for
    bk_locator locate;
    void *locator_user;
};

// ---- graph.c ----

extern const ObjectKind graph_kind;

// The scope owns it. Null if the scope fails.
OpGraph *graph_new(Scope *scope);
// Zeroed memory, and a copy, that live as long as the graph. Null and "" if the scope fails.
void *graph_allocate(Scope *scope, OpGraph *graph, size_t count, size_t item_bytes);
const char *graph_string(Scope *scope, OpGraph *graph, const char *text);

// One value of a call's attribute, where a single one stands for all.
Symbol graph_attr(OpGraph *graph, const GraphCall *call, const char *name, int index);
// Null unless some of its values vary.
const Symbol *graph_attr_symbols(const OpGraph *graph, const Attr *attr);
void graph_set_attr_symbols(Scope *scope, OpGraph *graph, Attr *attr, const Symbol *symbols);
// Whether the word is among those of a list, which may be null.
bool is_listed(const char *list, const char *word);

// ---- trace.c ----

// Null unless the context is tracing.
static inline OpGraph *traced_graph(const Scope *scope) {
    return scope->context->observer ? (OpGraph *)scope->context->observer->tracer : NULL;
}

// See bk_recording_begin. The context is in a strict capture, and the trace lasts until that ends.
void trace_inputs(Scope *scope, const Dict *inputs);
void trace_outputs(Scope *scope, const Dict *outputs);
// The value that a tensor holds now. NOTHING if the scope fails.
int trace_value(Scope *scope, Tensor *tensor);
// Adds a call that has been run out of the trace's sight. Its outputs are fresh tensors.
void trace_body(Scope *scope, const Op *op, CallBody body, Tensors inputs, Tensors outputs);
// Asks for the user's line, which the next guards get too.
const char *trace_place(Scope *scope);

// ---- numbers.c: symbols as plain numbers. Outside a trace these are ordinary arithmetic ----

Symbol number_symbol(OpGraph *graph, const Tensor *number);
// See the public calls of the same names.
Tensor *tensor_extent(Scope *scope, Tensor *tensor, int axis);
Tensor *number_apply(Scope *scope, const char *name, const Tensor *a, const Tensor *b);
void number_guard(Scope *scope, const Tensor *number);
bool number_describe(Scope *scope, const Tensor *number, Text *expression); // true for a symbol
Attr numbers_attr(Scope *scope, const char *name, Tensors numbers);

// ---- extents.c ----

// Gives the call's outputs their extents, and keeps guards for what the op decided by a size.
void infer_extents(OpGraph *graph, const GraphCall *call);
// Whether the window of a call of avg_pool or max_pool is its input's dynamic size.
bool pools_globally(OpGraph *graph, const GraphCall *call, int dims);
// Where a call of slice, narrow or select starts along its axis, counted from 0.
Symbol cut_start(OpGraph *graph, const GraphCall *call, Symbol extent);

// ---- evaluate.c ----

// Runs the calls that make a value, on the examples. Null if one has effects or is random. Unless `from_inputs`, also
// null if the value depends on an input or a symbol.
Tensor *graph_evaluate(Scope *scope, const OpGraph *graph, int value, bool from_inputs);

// ---- merge.c ----

// A copy of the first graph, which must outlive it. An axis that has another size in any of the others is dynamic.
OpGraph *graph_merge(Scope *scope, OpGraph *const *graphs, int count);
