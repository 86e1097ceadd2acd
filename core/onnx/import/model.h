// A loaded model: numbered values, and the nodes that compute them in order.
#pragma once

#include "core/layers/layer.h"
#include "core/onnx/import/wire.h"
#include "core/onnx/operators/operator.h"

enum { MAX_NODES = 200000 };
enum { MAX_NESTING = 64 }; // of subgraphs and function calls together

typedef enum {
    SOURCE_INPUT, // of the model or of a subgraph
    SOURCE_INITIALIZER,
    SOURCE_CONSTANT, // of a Constant node
    SOURCE_NODE,
} Source;

typedef struct {
    const char *name;
    Source source;
    Tensor *tensor;    // for an initializer or a constant
    bool on_host;      // `tensor` is not part of the layer's state
    bool known;        // it follows from shapes and constants alone
    bool read;         // by the host
    bool steers;       // the host reads it, or something known that is computed from it
    bool statistic;    // a running mean or variance
    bool quantization; // a scale or a zero point
    bool four_bits;    // `tensor` holds 4-bit integers, one in each byte
    int depth;         // the number of subgraphs around it
    int hides;         // the value that has its name outside its subgraph, or ABSENT
    int last_use;      // the node after which it can go, or ABSENT
    int next_drop;     // another value that can go then, or ABSENT
    DType file_dtype;  // of `tensor`, which converting the layer may change
} OnnxValue;

static inline bool is_state(const OnnxValue *value) { return value->tensor && !value->on_host; }

// A value that is handed into or out of a subgraph as it is.
typedef struct {
    int from, to;
    int position; // of the first node that comes after that
    bool chosen;  // `from` is the result of one of several branches
} Handover;

// A number that the host computes with, but that is one of the layer's buffers too. The host's copy follows the buffer.
typedef struct {
    Tensor *on_host, *buffer;
    Version *version;      // of the buffer
    _Atomic uint64_t seen; // the version that `on_host` has
} Mirror;

typedef struct {
    Scope memory; // owns the names, lists and tensors
    int opset;
    Device *device, *host;
    ARRAY(OnnxValue) values;
    ARRAY(OnnxNode) nodes;
    ARRAY(Handover) handovers; // in order
    ARRAY(Mirror) mirrors;
    OnnxPorts inputs, outputs;
    Tensor *first_state; // shows where the layer has been moved to. Null if it has no state
} OnnxModel;

// A model that is being loaded.
typedef struct {
    Scope *scope;
    OnnxModel *model;
    const StoredModel *stored; // null if the message has all its values
    const char *path;          // null for bytes
    Dict *missing;             // its strings' names are what the model needs and Briki lacks
    Dict *visible;             // its strings map the name of each value that is in scope to its number
    Dict *files;               // its strings' names identify the files of external data that have been opened
    int depth;                 // of the subgraph that is being loaded
    int loops;                 // how many of the subgraphs around a node are not branches
    int64_t repeated_bytes, external_bytes;
    double file_bytes; // the sizes of `files` together, which sparse ones could take past any integer
} Loader;

// ---- loader.c ----

// Zeroed memory, a copy, and a reference that live as long as the model. After a failure: null, "" and null.
void *model_allocate(Loader *loader, size_t count, size_t item_bytes);
const char *model_string(Loader *loader, const char *text);
Tensor *model_keep(Loader *loader, Tensor *tensor);

void note_missing(Loader *loader, const char *format, ...) PRINTF_LIKE(2);
// 0, and noted as missing, for one that Briki lacks.
DType load_type(Loader *loader, int64_t type);
void load_port_type(Loader *loader, const Pb__Type *type, OnnxPort *port); // `type` may be null

// Numbers by name, kept among a dictionary's strings. An unknown name gives ABSENT.
int find_number(const Dict *numbers, const char *name);
void set_number(Scope *scope, Dict *numbers, const char *name, int number);

const char *node_label(const Pb__Node *node); // its name, or else that of its output

// ---- The steps of loading, each in a file of its own ----

// Puts the nodes of the model's own functions in the places of their calls.
void inline_functions(Scope *scope, Pb__Model *model);
static inline bool has_four_bits(const Pb__Tensor *tensor) {
    return tensor->type == PB_UINT4 || tensor->type == PB_INT4;
}
// On the host. Null if the scope fails or something is missing. The model does not hold it yet.
Tensor *load_tensor(Loader *loader, Scope *scope, const Pb__Tensor *tensor);
// Likewise, but a large one may be on the model's device already. 4-bit integers become bytes: only DequantizeLinear
// may read them, since it cannot tell the difference.
Tensor *load_initializer(Loader *loader, Scope *scope, const Pb__Graph *graph, size_t position);
const Pb__Attribute *find_attribute(const Pb__Node *node, const char *name); // null if it is absent
// Checks the attributes against the operator's list, and adds the defaults.
void load_options(Loader *loader, const Pb__Node *from, OnnxNode *node);
// The positions of the nodes, each after those whose outputs it reads. Null if the scope fails, as on a cycle.
const int *sort_nodes(Scope *outer, const Pb__Graph *graph);
void load_graph(Loader *loader, const Pb__Graph *graph);
// Decides what runs on the host, when values can go, and which tensors are the layer's parameters and buffers.
void assign_roles(Loader *loader, Layer *layer);

// ---- layer.c. The scope owns the results, which are null if it fails ----

Pb__Model *onnx_read(Scope *scope, const char *path);
// `path` is null for a model without external data.
Layer *onnx_load_message(Scope *scope, const Pb__Model *from, const char *path, Device *device);

// ---- mirrors.c ----

// Gives the buffer, which the model holds. Null if the scope fails.
Tensor *add_mirror(Loader *loader, Tensor *on_host);
// Before a pass.
void refresh_mirrors(Scope *scope, const OnnxModel *model);

// ---- Running ----

// It starts its owner's struct.
typedef struct Watcher {
    void (*after_node)(struct Watcher *watcher, const Task *task);
} Watcher;

// A forward pass that gives no outputs.
void watch_model(Scope *scope, Layer *layer, Tensors inputs, Watcher *watcher);

// Sets the task's `half_type`.
void choose_precision(Task *task, const OnnxModel *model);
// Whether an output of a finished task is float32 that stands for float16.
bool is_widened(const Task *task, int output);

enum { ONE_TENSOR = -1, EMPTY_OPTIONAL = -2 };

// A model's inputs or outputs, with the tensors of each sequence spread out.
typedef struct {
    Tensors tensors;
    int port_count;
    const int *lengths; // for each port: that of its sequence, or one of the two above. Null if all are ONE_TENSOR
} Arguments;

static inline Arguments plain_arguments(Tensors tensors) { return (Arguments){tensors, tensors.count}; }
static inline int length_at(Arguments arguments, int port) {
    return arguments.lengths ? arguments.lengths[port] : ONE_TENSOR;
}
static inline int tensors_at(Arguments arguments, int port) {
    return length_at(arguments, port) == ONE_TENSOR ? 1 : MAX(length_at(arguments, port), 0);
}

// Fails the scope unless the model takes these inputs, and has so many outputs.
void check_call(Scope *scope, const OnnxModel *model, Arguments inputs, int output_count);
// Fails the scope unless each output is one tensor.
void take_tensors(Scope *scope, const OnnxModel *model, Arguments outputs, Tensor **tensors);
// Gives the first outputs, which the scope owns. There are none if it fails.
Arguments call_model(Scope *scope, Layer *layer, Arguments inputs, int output_count);
// The same for a model that takes and gives only tensors.
void run_model(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count);
// Takes the place of call_model() while a graph is traced.
Arguments trace_model(Scope *scope, Layer *layer, Arguments inputs, int output_count);

// The `data` of such a call in a graph. The tensors of both are left out.
typedef struct {
    Arguments inputs, outputs;
} TracedCall;

extern const Op op_onnx_model;
