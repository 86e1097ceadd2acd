// A loaded model: numbered values, and the nodes that compute them in order.
#pragma once

#include "core/layers/layer.h"
#include "core/onnx/format.h"
#include "core/onnx/operators/operator.h"

typedef enum {
    SOURCE_INPUT,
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
    bool steers;       // the host reads it, or something known that is computed from it
    bool statistic;    // a running mean or variance
    bool quantization; // a scale or a zero point
    bool four_bits;    // `tensor` holds 4-bit integers, one in each byte
    bool local;        // to a branch of an If
    int last_use;      // the node after which it can go
    DType file_dtype;  // of `tensor`, which converting the layer may change
} OnnxValue;

static inline bool is_state(const OnnxValue *value) { return value->tensor && !value->on_host; }

// An input or output of the model, as the file declares it.
typedef struct {
    int value;
    DType dtype; // 0 if open
    int rank;    // -1 if open
    int64_t shape[MAX_RANK];
    const char *extent_names[MAX_RANK]; // of the open extents, which are -1. May be null
} OnnxPort;

typedef struct {
    OnnxPort *items;
    int count;
} OnnxPorts;

typedef struct {
    Scope memory; // owns the names, lists and tensors
    int opset;
    Device *device, *host;
    ARRAY(OnnxValue) values;
    ARRAY(OnnxNode) nodes;
    OnnxPorts inputs, outputs;
    Tensor *first_state; // shows where the layer has been moved to. Null if it has no state
} OnnxModel;

// A model that is being loaded.
typedef struct {
    Scope *scope;
    OnnxModel *model;
    const char *path; // null for bytes
    Dict *missing;    // its strings' names are what the model needs and Briki lacks
    Dict *visible;    // its strings map the name of each value that is in scope to its number
    Dict *files;      // its strings' names identify the files of external data that have been opened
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

// Numbers by name, kept among a dictionary's strings. An unknown name gives ABSENT.
int find_number(const Dict *numbers, const char *name);
void set_number(Scope *scope, Dict *numbers, const char *name, int number);

const char *node_label(const Pb__Node *node); // its name, or else that of its output

// ---- The steps of loading, each in a file of its own ----

static inline bool has_four_bits(const Pb__Tensor *tensor) {
    return tensor->type == PB_UINT4 || tensor->type == PB_INT4;
}
// 4-bit integers become bytes. Only DequantizeLinear may read them, since it cannot tell the difference.
Tensor *load_four_bits(Loader *loader, Scope *scope, const Pb__Tensor *tensor);
// On the host. Null if the scope fails or something is missing. The model does not hold it yet.
Tensor *load_tensor(Loader *loader, Scope *scope, const Pb__Tensor *tensor);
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

// Fails the scope unless the model takes these inputs, and has so many outputs.
void check_call(Scope *scope, const OnnxModel *model, Tensors inputs, int output_count);
void run_model(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count);
// Takes the place of run_model() while a graph is traced.
void trace_model(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count);
extern const Op op_onnx_model;
