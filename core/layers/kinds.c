// The built-in layers. Each calls the op of its own name, with its tensors after its input.
#include <stdio.h>

#include "core/autograd/autograd.h"
#include "core/layers/containers.h"
#include "core/layers/initial_values.h"
#include "core/layers/layer.h"
#include "core/ops/rnn.h"
#include "core/plan/version.h"

enum { MAX_OPERANDS = 14 };

typedef struct {
    const Op *op;
    Attr attrs[MAX_ATTRS];
    int attr_count;
    int mode_attr;                   // the flag that follows the train/eval mode, or -1
    Tensor *operands[MAX_OPERANDS];  // from position 1, borrowed from the layer's dictionaries
    const char *names[MAX_OPERANDS]; // of the operands in those dictionaries
    int operand_count;               // 0 if the caller gives all inputs
    int optional_inputs;             // how many more than one the caller may give otherwise
    int leading_inputs; // if not 0, the caller gives up to this many, and all parameters follow them in their order
} OpLayer;

static Tensors followed_by_parameters(Scope *scope, const Layer *layer, Tensors inputs, int leading) {
    const DictTable *parameters = &layer->parameters->tensors;
    Tensor **all = (Tensor **)scope_allocate(scope, (size_t)leading + (size_t)parameters->count, sizeof(Tensor *));
    if (!REQUIRE(scope, inputs.count <= leading, BK_ERROR_ARGUMENT, "the layer takes up to %d inputs, not %d", leading,
                 inputs.count))
        return NO_TENSORS;
    for (int i = 0; i < inputs.count; i++)
        all[i] = inputs.items[i];
    for (int i = 0; i < parameters->count; i++)
        all[leading + i] = parameters->items[i].tensor;
    return (Tensors){all, leading + parameters->count};
}

static void run_op_layer(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    OpLayer call = *(const OpLayer *)layer->data;
    if (call.mode_attr >= 0)
        call.attrs[call.mode_attr].ints[0] = layer_trains(scope, layer);
    if (call.leading_inputs) {
        inputs = followed_by_parameters(scope, layer, inputs, call.leading_inputs);
    } else if (call.operand_count) {
        if (call.optional_inputs)
            REQUIRE(scope, inputs.count <= 1 + call.optional_inputs, BK_ERROR_ARGUMENT,
                    "%s: the layer takes at most %d inputs, not %d", call.op->name, 1 + call.optional_inputs,
                    inputs.count);
        else
            REQUIRE(scope, inputs.count == 1, BK_ERROR_ARGUMENT, "%s: the layer takes one input, not %d", call.op->name,
                    inputs.count);
        for (int i = 0; i < inputs.count && !scope->error; i++)
            call.operands[i] = inputs.items[i];
        inputs = (Tensors){call.operands, call.operand_count};
    }
    call_op_outputs(scope, call.op, inputs, (Attrs){call.attrs, call.attr_count}, outputs, output_count);
}

static void rebind_operand(Layer *layer, const char *name, Tensor *tensor) {
    OpLayer *call = layer->data;
    for (int i = 1; i < call->operand_count; i++)
        if (call->names[i] && strcmp(call->names[i], name) == 0)
            call->operands[i] = tensor;
}

static const LayerType op_layer = {run_op_layer, free, .rebind = rebind_operand};

typedef struct {
    Scope *scope;
    Layer *layer;
    OpLayer *call;
    Attrs own, passed; // the layer's attributes, and the op's
    Device *device;
    DType dtype;
    const char *factory; // the op that makes its tensors
} Maker;

static int find_passed(const OpLayer *call, const char *name) {
    for (int i = 0; i < call->attr_count; i++)
        if (strcmp(call->attrs[i].name, name) == 0)
            return i;
    return -1;
}

static void set_passed(Maker *maker, const char *name, int64_t value) {
    maker->call->attrs[find_passed(maker->call, name)] = int_attr(name, value);
}

// `position` is among the op's inputs, or 0 for a tensor that has no fixed place there.
static Tensor *add_tensor(Maker *maker, Dict *dict, const char *name, int position, DType dtype, Attr size) {
    Tensor *tensor = call_named(maker->scope, maker->factory, NO_TENSORS,
                                ATTRS(size, int_attr("dtype", dtype), device_attr("device", maker->device)));
    dict_put(maker->scope, dict, tensor, "%s", name);
    if (!position)
        return tensor;
    maker->call->operands[position] = tensor;
    maker->call->names[position] = name;
    maker->call->operand_count = MAX(maker->call->operand_count, position + 1);
    return tensor;
}

static void add_parameter(Maker *maker, const char *name, int position, int rank, const int64_t *shape) {
    Tensor *tensor =
        add_tensor(maker, maker->layer->parameters, name, position, maker->dtype, ints_attr("size", shape, rank));
    if (!maker->scope->error)
        scope_check(maker->scope, tensor_set_requires_grad(tensor, true));
}

static void add_weight_and_bias(Maker *maker, int rank, const int64_t *shape, int64_t bias_length) {
    add_parameter(maker, "weight", 1, rank, shape);
    if (attr_int(maker->own, "bias"))
        add_parameter(maker, "bias", 2, 1, &bias_length);
}

static void make_linear(Maker *maker) {
    const int64_t shape[] = {attr_int(maker->own, "out_features"), attr_int(maker->own, "in_features")};
    add_weight_and_bias(maker, 2, shape, shape[0]);
}

static void make_conv(Maker *maker) {
    const int64_t in = attr_int(maker->own, "in_channels"), out = attr_int(maker->own, "out_channels");
    const int64_t groups = attr_int(maker->passed, "groups");
    const int sizes = attr_find(maker->own, "kernel_size")->count;
    const int64_t dims = attr_given(maker->passed, "dims") ? attr_int(maker->passed, "dims") : sizes > 1 ? sizes : 2;
    if (!REQUIRE(maker->scope, dims <= MAX_SPATIAL, BK_ERROR_ARGUMENT, "it can have at most %d spatial axes",
                 MAX_SPATIAL) ||
        !REQUIRE(maker->scope, in % groups == 0 && out % groups == 0, BK_ERROR_ARGUMENT,
                 "in_channels=%" PRId64 " and out_channels=%" PRId64 " must be divisible by groups=%" PRId64, in, out,
                 groups))
        return;
    set_passed(maker, "dims", dims);
    const bool transposed = strcmp(maker->call->op->name, "conv_transpose") == 0;
    int64_t shape[MAX_RANK] = {transposed ? in : out, (transposed ? out : in) / groups};
    attr_ints(maker->scope, maker->own, "kernel_size", (int)dims, shape + 2);
    add_weight_and_bias(maker, 2 + (int)dims, shape, out);
}

static void add_scale_and_shift(Maker *maker, int position, int rank, const int64_t *shape, bool shifts) {
    add_parameter(maker, "weight", position, rank, shape);
    if (shifts)
        add_parameter(maker, "bias", position + 1, rank, shape);
}

static void make_channel_norm(Maker *maker, const char *mode, int count_position) {
    const int64_t channels = attr_int(maker->own, "num_features");
    if (attr_int(maker->own, "affine"))
        add_scale_and_shift(maker, 3, 1, &channels, true);
    set_passed(maker, mode, 1);
    maker->call->mode_attr = -1;
    if (!attr_int(maker->own, "track_running_stats"))
        return;
    maker->call->mode_attr = find_passed(maker->call, mode);
    Dict *buffers = maker->layer->buffers;
    add_tensor(maker, buffers, "running_mean", 1, maker->dtype, int_attr("size", channels));
    add_tensor(maker, buffers, "running_var", 2, maker->dtype, int_attr("size", channels));
    add_tensor(maker, buffers, "num_batches_tracked", count_position, BK_I64, ints_attr("size", &channels, 0));
}

static void make_batch_norm(Maker *maker) { make_channel_norm(maker, "training", 5); }
static void make_instance_norm(Maker *maker) { make_channel_norm(maker, "use_input_stats", 0); }

static void make_group_norm(Maker *maker) {
    const int64_t channels = attr_int(maker->own, "num_channels"), groups = attr_int(maker->passed, "num_groups");
    if (REQUIRE(maker->scope, channels % groups == 0, BK_ERROR_ARGUMENT,
                "num_channels=%" PRId64 " must be divisible by num_groups=%" PRId64, channels, groups) &&
        attr_int(maker->own, "affine"))
        add_scale_and_shift(maker, 1, 1, &channels, true);
}

static void make_layer_norm(Maker *maker) {
    const Attr *shape = attr_find(maker->passed, "normalized_shape");
    if (check_shape(maker->scope, maker->dtype, shape->count, shape->ints) &&
        attr_int(maker->own, "elementwise_affine"))
        add_scale_and_shift(maker, 1, shape->count, shape->ints, attr_int(maker->own, "bias"));
}

static void make_prelu(Maker *maker) {
    const int64_t count = attr_int(maker->own, "num_parameters");
    add_parameter(maker, "weight", 1, 1, &count);
}

static void make_embedding(Maker *maker) {
    const int64_t shape[] = {attr_int(maker->own, "num_embeddings"), attr_int(maker->own, "embedding_dim")};
    add_parameter(maker, "weight", 1, 2, shape);
}

// The caller gives the query, and may give the key, the value and two masks.
static void make_attention(Maker *maker) {
    enum { PACKED_WEIGHT = 5, PACKED_BIAS, OUT_WEIGHT, OUT_BIAS, QUERY_WEIGHT, BIAS_K = QUERY_WEIGHT + 3, BIAS_V };
    static const char *const weights[] = {"q_proj_weight", "k_proj_weight", "v_proj_weight"};
    const int64_t width = attr_int(maker->own, "embed_dim"), heads = attr_int(maker->passed, "num_heads");
    const int64_t features[] = {width, attr_given(maker->own, "kdim") ? attr_int(maker->own, "kdim") : width,
                                attr_given(maker->own, "vdim") ? attr_int(maker->own, "vdim") : width};
    const bool is_packed = features[1] == width && features[2] == width, has_bias = attr_int(maker->own, "bias");
    if (!check_shape(maker->scope, maker->dtype, 2, (int64_t[]){3, width}) ||
        !REQUIRE(maker->scope, width && width % heads == 0, BK_ERROR_ARGUMENT,
                 "embed_dim=%" PRId64 " must be a positive multiple of num_heads=%" PRId64, width, heads))
        return;
    maker->call->optional_inputs = PACKED_WEIGHT - 1;
    if (is_packed)
        add_parameter(maker, "in_proj_weight", PACKED_WEIGHT, 2, (int64_t[]){3 * width, width});
    for (int i = 0; i < COUNT_OF(weights) && !is_packed; i++)
        add_parameter(maker, weights[i], QUERY_WEIGHT + i, 2, (int64_t[]){width, features[i]});
    if (has_bias)
        add_parameter(maker, "in_proj_bias", PACKED_BIAS, 1, (int64_t[]){3 * width});
    if (attr_int(maker->own, "add_bias_kv")) {
        add_parameter(maker, "bias_k", BIAS_K, 3, (int64_t[]){1, 1, width});
        add_parameter(maker, "bias_v", BIAS_V, 3, (int64_t[]){1, 1, width});
    }
    add_parameter(maker, "out_proj.weight", OUT_WEIGHT, 2, (int64_t[]){width, width});
    if (has_bias)
        add_parameter(maker, "out_proj.bias", OUT_BIAS, 1, &width);
}

static void make_recurrent(Maker *maker) {
    enum { MOST_LAYERS = 1 << 16 };
    const RnnForm form = rnn_form(maker->call->op, maker->passed);
    const int64_t inputs = attr_int(maker->own, "input_size"), hidden = attr_int(maker->own, "hidden_size");
    REQUIRE(maker->scope, hidden <= INT32_MAX && form.layers <= MOST_LAYERS, BK_ERROR_ARGUMENT, "it is too large");
    REQUIRE(maker->scope, form.projected_size < hidden, BK_ERROR_ARGUMENT,
            "proj_size=%" PRId64 " must be below hidden_size=%" PRId64, form.projected_size, hidden);
    REQUIRE(maker->scope, attr_float(maker->passed, "dropout") <= 1, BK_ERROR_ARGUMENT, "dropout must be from 0 to 1");
    maker->call->leading_inputs = first_weight(&form, 0, 0);
    for (int cell = 0; !maker->scope->error && cell < form.layers * form.directions; cell++)
        for (int position = 0, layer = cell / form.directions; position < weights_per_cell(&form); position++) {
            const RnnWeight weight = rnn_weight(&form, layer, position, inputs, hidden);
            char name[48];
            snprintf(name, sizeof name, "%s_l%d%s", weight.name, layer, cell % form.directions ? "_reverse" : "");
            add_parameter(maker, name, 0, weight.rank, weight.shape);
        }
}

typedef struct {
    const char *name;
    void (*make)(Maker *maker); // adds its tensors, whose values are then set by `initializer`
    const Initializer *initializer;
    const AttrSchema *schema; // beyond the op's
} Kind;

// clang-format off
#define SIZE(name) {name, ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}
#define FLAG(name, fallback) {name, ATTR_FLAG, 0, fallback}
#define OWN(...) SCHEMA(__VA_ARGS__, {"device", ATTR_DEVICE}, {"dtype", ATTR_DTYPE})
#define CONV OWN(SIZE("in_channels"), SIZE("out_channels"), {"kernel_size", ATTR_INTS, ATTR_REQUIRED | ATTR_POSITIVE}, \
                 FLAG("bias", 1))
#define RECURRENT OWN(SIZE("input_size"), HIDDEN_SIZE)
#define BATCH_NORM OWN(SIZE("num_features"), FLAG("affine", 1), FLAG("track_running_stats", 1))
#define ATTENTION OWN(SIZE("embed_dim"), {"kdim", ATTR_INT, ATTR_OPTIONAL | ATTR_POSITIVE}, \
                      {"vdim", ATTR_INT, ATTR_OPTIONAL | ATTR_POSITIVE}, FLAG("bias", 1), FLAG("add_bias_kv", 0))

static const Kind kinds[] = {
    {"linear",          make_linear,        &by_fan_in,    OWN(SIZE("in_features"), SIZE("out_features"), FLAG("bias", 1))},
    {"conv",            make_conv,          &by_fan_in,    CONV},
    {"conv_transpose",  make_conv,          &by_fan_in,    CONV},
    {"batch_norm",      make_batch_norm,    &as_identity,  BATCH_NORM},
    {"sync_batch_norm", make_batch_norm,    &as_identity,  BATCH_NORM},
    {"instance_norm",   make_instance_norm, &as_identity,  OWN(SIZE("num_features"), FLAG("affine", 0), FLAG("track_running_stats", 0))},
    {"group_norm",      make_group_norm,    &as_identity,  OWN(SIZE("num_channels"), FLAG("affine", 1))},
    {"layer_norm",      make_layer_norm,    &as_identity,  OWN(FLAG("elementwise_affine", 1), FLAG("bias", 1))},
    {"prelu",           make_prelu,         &as_slopes,    OWN({"num_parameters", ATTR_INT, ATTR_NOT_NEGATIVE, 1}, PRELU_SLOPE)},
    {"embedding",       make_embedding,     &as_embedding, OWN(SIZE("num_embeddings"), SIZE("embedding_dim"))},
    {"multi_head_attention", make_attention, &as_attention, ATTENTION},
    {"lstm",            make_recurrent,     &by_hidden_size, RECURRENT},
    {"gru",             make_recurrent,     &by_hidden_size, RECURRENT},
    {"rnn",             make_recurrent,     &by_hidden_size, RECURRENT},
};
// clang-format on

static const Kind *find_kind(const char *name) {
    static const Kind plain_op = {0};
    for (int i = 0; i < COUNT_OF(kinds); i++)
        if (strcmp(kinds[i].name, name) == 0)
            return &kinds[i];
    return &plain_op;
}

// Those of `given` that the schema names, or else those that it does not.
static Attrs select_attrs(Scope *scope, const AttrSchema *schema, Attrs given, bool named) {
    Attr *selected = scope_allocate(scope, (size_t)given.count, sizeof *selected);
    int count = 0;
    for (int i = 0; selected && i < given.count; i++) {
        const char *name = given.items[i].name;
        if (strcmp(name, "training") == 0 || strcmp(name, "use_input_stats") == 0)
            refuse(scope, BK_ERROR_ARGUMENT, "%s follows the layer's mode: set that with bk_layer_set_training", name);
        bool found = false;
        for (const AttrSchema *row = schema; row && row->name; row++)
            found |= strcmp(row->name, name) == 0;
        if (found == named)
            selected[count++] = given.items[i];
    }
    return (Attrs){selected, count};
}

// Unless `draws`, tensors whose initial values are random are left without values.
static Layer *make_op_layer(Scope *scope, const Op *op, Attrs attrs, bool draws) {
    OpLayer *call = calloc(1, sizeof *call);
    Layer *layer = layer_make(scope, &op_layer, call);
    if (!layer || !scope_check_memory(scope, call))
        return NULL;
    const Kind *kind = find_kind(op->name);
    Attr own[MAX_ATTRS];
    Maker maker = {scope, layer, call};
    maker.own = attrs_resolve(scope, kind->schema, select_attrs(scope, kind->schema, attrs, true), own);
    maker.passed = attrs_resolve(scope, op->attrs, select_attrs(scope, kind->schema, attrs, false), call->attrs);
    call->op = op;
    call->attr_count = maker.passed.count;
    if (scope->error)
        return NULL;
    call->mode_attr = find_passed(call, "training");
    if (!kind->make)
        return layer;

    call->operand_count = 1;
    maker.dtype = attr_given(maker.own, "dtype") ? (DType)attr_int(maker.own, "dtype") : BK_F32;
    maker.device = attr_device(maker.own, "device");
    maker.factory = kind->initializer->is_random ? "empty" : "zeros";
    if (REQUIRE(scope, dtype_is_float(maker.dtype), BK_ERROR_TYPE, "parameters cannot be %s",
                dtype_name(maker.dtype)) &&
        (maker.device || scope_check(scope, device_open("cpu", &maker.device))))
        kind->make(&maker);
    const Dict *tensors = scope->error ? NULL : layer_state(scope, layer, BK_PARAMETERS | BK_BUFFERS);
    if (draws || !kind->initializer->is_random)
        initialize(scope, kind->initializer, select_attrs(scope, kind->initializer->schema, attrs, true), tensors);
    return layer;
}

static bool require_parameters(Scope *scope, const char *kind) {
    return REQUIRE(scope, find_kind(kind)->make, BK_ERROR_ARGUMENT, "there is no such layer with parameters");
}

Layer *layer_new_undrawn(Scope *scope, const char *kind, Attrs attrs) {
    return require_parameters(scope, kind) ? make_op_layer(scope, op_find(kind), attrs, false) : NULL;
}

void layer_initialize(Scope *scope, const char *kind, Attrs attrs, const Dict *tensors) {
    if (require_parameters(scope, kind))
        initialize(scope, find_kind(kind)->initializer, attrs, tensors);
}

Layer *layer_new(Scope *scope, const char *kind, Attrs attrs) {
    const Container *container = container_find(kind);
    if (container)
        return container_new(scope, container, attrs);
    const Op *op = op_find(kind);
    if (!op || op->internal) {
        refuse(scope, BK_ERROR_ARGUMENT, "there is no such layer or op. bk_ops_describe lists the ops");
        return NULL;
    }
    if (find_kind(kind)->make && !capture_permits(scope, "makes a layer with parameters"))
        return NULL;
    return make_op_layer(scope, op, attrs, true);
}
