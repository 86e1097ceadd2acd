// An ONNX operator is one record, whose `run` does a node's work with Briki's ops.
#pragma once

#include "core/ops/common.h"

enum { ABSENT = -1, MAX_FIXED_OUTPUTS = 4, ANY_OUTPUTS = INT32_MAX };
enum { LONGEST_HOST_PARAMETER = 1 << 16 }; // of the scales and zero points that the host looks at

typedef struct Operator Operator;
typedef struct Deferred Deferred;
typedef struct SlotList SlotList;
typedef struct Pass Pass;

typedef struct {
    const int64_t *items;
    int count;
    bool given;
} Ints;

typedef struct {
    const double *items;
    int count;
    bool given;
} Floats;

typedef struct {
    const char *const *items;
    int count;
} Texts;

// An input or output of a graph, as the file declares it. The type and shape of a sequence are those of its tensors.
typedef struct {
    int value;
    DType dtype; // 0 if open
    int rank;    // -1 if open
    int64_t shape[MAX_RANK];
    const char *extent_names[MAX_RANK]; // of the open extents, which are -1. May be null
    bool is_sequence, is_optional;
} OnnxPort;

typedef struct {
    OnnxPort *items;
    int count;
} OnnxPorts;

// A branch or the body of a loop. In the model's list, its nodes follow the node that holds it.
typedef struct {
    int first, end; // positions in that list
    int depth;      // the number of subgraphs around its nodes
    OnnxPorts inputs, outputs;
} Subgraph;

// An attribute of a node.
typedef struct {
    const char *name;
    int64_t integer; // also a DType, or the position of a choice
    double real;
    const char *text;
    Ints ints;
    Floats floats;
    Texts texts;
    Tensor *tensor; // on the host
    const Subgraph *graph;
    const OnnxPort *value_type;
    int type;                 // as the file gave it: PB_INT or another. 0 for a default
    bool is_dtype, is_choice; // `text` has a choice as a word
} Option;

typedef struct {
    const Operator *kind;
    const char *name;
    const int *inputs, *outputs; // numbers of values. An input may be ABSENT
    int input_count, output_count;
    const Option *options;
    int option_count;
    bool steers;     // the host reads what it gives
    int inner_count; // of the nodes after it, which belong to its subgraphs
    int first_drop;  // the first of the values that can go after it, or ABSENT. See OnnxValue.next_drop
} OnnxNode;

// An optional that holds something is just that thing.
typedef enum { SLOT_TENSOR, SLOT_SEQUENCE, SLOT_EMPTY_OPTIONAL } SlotKind;

typedef struct {
    Tensor *tensor;
    bool on_host;  // it has its values even during a capture
    bool is_state; // a parameter or a buffer of the layer
    bool widened;  // float32 that stands for the graph's float16
    // The value as integers and scales, if it has that form. `tensor` is then null until an operator needs it.
    Deferred *deferred;
    bool was_quantized; // it is computed from dequantised values
    SlotKind kind;
    // A sequence is the first `length` slots of `list`, so that appending needs no copy. It is on the host if they are.
    int length;
    SlotList *list;
} Slot;

struct SlotList {
    Object object;
    ARRAY(Slot) slots; // with references
};

static inline bool slot_is_given(Slot slot) { return slot.tensor || slot.deferred || slot.kind != SLOT_TENSOR; }
static inline DType slot_dtype(Slot slot) { return slot.widened ? BK_F16 : slot.tensor->dtype; }

// One run of one node.
typedef struct {
    Scope *scope;
    const OnnxNode *node;
    int opset;
    Device *device;
    bool training;
    const Slot *slots;
    Tensor **out;    // has room for MAX_FIXED_OUTPUTS at least
    DType half_type; // what task_input() gives float16 values as, where the node's result is float16. Otherwise 0
    // Beside `out`, for results that are given in this form instead. Null on the host, which defers nothing.
    Deferred **deferred;
    SlotList *handed; // if not null, all results, in place of those two. See hand_on()
    bool on_host;
    Pass *pass;
} Task;

// What an operator does in a float16 model. See import/precision.c.
typedef enum {
    HALF_COMPUTES,
    HALF_SELECTS, // it only moves or picks values, so it cannot overflow
    HALF_MULTIPLIES,
    HALF_GIVES_STATISTICS, // it computes, and its outputs after the first have types of their own
} HalfRule;

// How the values of a node reach its subgraphs, and come back.
typedef struct {
    int input_count, output_count; // of each subgraph
    bool counts;  // it first takes the number of the iteration and a condition, and first gives a condition
    int carried;  // how many values come next, which each iteration hands to the following one
    bool chooses; // its outputs are the node's own
} Wiring;

struct Operator {
    const char *name;
    void (*run)(Task *task);
    // Names, as in "x, shape!, axes!?". "?" marks an optional one and "..." a last one that repeats. The host reads
    // one with "!", "#" is wanted only for its shape or type, "%" is a running statistic, and "=" gives the result
    // its type where the inputs' types may differ. "$" is a scale or a zero point. "*" is a sequence, and "@" a
    // value of any kind. All others are tensors.
    const char *inputs;
    // The attributes, as in "axis:int=1 pads:ints mode:nearest|linear". The types are int, flag, float, ints, floats,
    // string, strings, tensor, graph, type, value_type, and a list of choices that starts with the default. Others are
    // refused.
    const char *options;
    const char *text; // for a `run` that serves several operators: an op's name or a formula
    int outputs;      // at most; 0 is 1
    bool random;
    bool sized_by_values; // a size may depend on the values of inputs that the host does not read
    bool quantizes;       // it takes deferred inputs as they are
    HalfRule half_rule;
    // For an operator with subgraphs: fails the scope unless the node and its subgraphs have matching ports.
    Wiring (*wiring)(Scope *scope, const OnnxNode *node);
    // Optional: words for what Briki lacks to run this node, or null.
    const char *(*lacks)(const OnnxNode *node, int opset);
};

// ---- registry.c ----

typedef struct {
    bool exists, optional, repeats, read, form_only, statistic, gives_type, quantization, sequence, any_kind;
} InputPort;

Operator operator_for_op(const Op *op);          // for an op of one or two inputs whose record names its operator
const Operator *operator_find(const char *name); // null if there is none
InputPort operator_input(const Operator *kind, int position);

// ---- slots.c. The scope owns the lists, which are null if it fails ----

enum { LONGEST_SEQUENCE = 1000000 };

void set_slot(Slot *slot, Slot value); // takes references, and drops the old ones
SlotList *slot_list_new(Scope *scope);
void slot_list_add(Scope *scope, SlotList *list, Slot slot);
void slot_list_clear(SlotList *list);
Slot sequence_of(SlotList *list);
static inline Slot element_at(Slot sequence, int position) { return sequence.list->slots.items[position]; }
const char *slot_kind_text(SlotKind kind); // as in "a sequence"
// Gives the task's next output, which keeps its place and precision.
void hand_on(Task *task, Slot slot);
// An input, on the task's device but with no change of precision.
Slot placed_input(const Task *task, int position);
// The tensors of a sequence as one, by the op cat or stack.
Slot join_sequence(const Task *task, Slot sequence, const char *op, int64_t axis);

// ---- import/run.c ----

// `results` loses what it held, though only after `inputs` has been read.
void run_subgraph(const Task *task, const Subgraph *graph, const Slot *inputs, SlotList *results);
// Fails the scope if the forward pass has had too many. True if it has not failed.
bool count_iteration(const Task *task);
Slot host_slot(const Task *task, DType dtype, int rank, int64_t value); // whose extents are 1

// ---- task.c. All are harmless once the scope has failed ----

// An absent attribute without a default reads as 0 or as no values.
const Option *node_option(const OnnxNode *node, const char *name); // null if it is absent
bool has_option(const Task *task, const char *name);
int64_t int_option(const Task *task, const char *name);
double float_option(const Task *task, const char *name);
Ints ints_option(const Task *task, const char *name);
// Counts a negative one from the end. Fails the scope, and gives 0, if it is out of range.
int axis_option(const Task *task, const char *name, int rank);

Tensor *slot_on_device(Scope *scope, Slot slot, Device *device);
Slot input_slot(const Task *task, int position);
// On the task's device, or null if it is absent.
Tensor *task_input(const Task *task, int position);
// The same, but a plain number where the host has one element and `beside` will give the result its type and device.
Tensor *task_operand(const Task *task, int position, const Tensor *beside);

// These read on the host. A list comes from the attribute `name`, where older opsets have it, or else from the input.
Ints ints_input(const Task *task, int position, const char *name);
Floats floats_input(const Task *task, int position, const char *name);
Ints slot_ints(const Task *task, Slot slot); // of a tensor
int64_t int_input(const Task *task, int position, int64_t fallback);
double float_input_or(const Task *task, int position, double fallback);

// Fails the scope unless there are `count` values, each small enough for arithmetic on them not to overflow.
bool require_modest(const Task *task, Ints list, const char *name, int count);
// Writes each axis counted from 0, and gives their number. No list is all of them. Fails the scope on a bad one.
int list_axes(const Task *task, Ints list, int rank, int axes[MAX_RANK]);
uint32_t axes_mask(const Task *task, Ints list, int rank);
Attr axes_attr(const char *name, uint32_t axes);
// A shape from a list. Fails the scope, and gives rank 0, if it is too long.
Spec listed_spec(const Task *task, Ints list, DType dtype);
bool require_rank(const Task *task, const Tensor *x, int least, int most);

#define CALL(task, op, attrs, ...) call_named((task)->scope, op, TENSORS(__VA_ARGS__), attrs)

// Ops rather than the functions behind them, so that a loaded model can be recorded for export.
Tensor *task_reshape(const Task *task, Tensor *x, int rank, const int64_t *shape);
#define RESHAPED(task, x, ...)                                                                                         \
    task_reshape(task, x, COUNT_OF(((const int64_t[]){__VA_ARGS__})), (const int64_t[]){__VA_ARGS__})
Tensor *task_permute(const Task *task, Tensor *x, int rank, const int64_t *axes);
#define PERMUTED(task, x, ...)                                                                                         \
    task_permute(task, x, COUNT_OF(((const int64_t[]){__VA_ARGS__})), (const int64_t[]){__VA_ARGS__})
Tensor *task_slice(const Task *task, Tensor *x, int axis, int64_t start, int64_t stop, int64_t step);
Tensor *task_cast(const Task *task, Tensor *x, DType dtype);
Tensor *task_vector(const Task *task, DType dtype, int64_t count, const void *values);

// ---- windows.c ----

#define WINDOW_OPTIONS                                                                                                 \
    "auto_pad:NOTSET|VALID|SAME_UPPER|SAME_LOWER kernel_shape:ints strides:ints dilations:ints pads:ints "
// The op conv_integer, with the node's window.
Tensor *task_conv_integer(Task *task, Tensors inputs, bool exact);

// The tables, which end with a null name.
extern const Operator attention_operators[], detection_operators[];
extern const Operator elementwise_operators[], shape_operators[], making_operators[], indexing_operators[],
    reducing_operators[], norm_operators[], window_operators[], resizing_operators[], sampling_operators[],
    product_operators[], signal_operators[], recurrent_operators[], quantized_operators[], sequence_operators[],
    control_operators[];
