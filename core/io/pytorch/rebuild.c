#include "core/io/pytorch/rebuild.h"

#include "core/io/pytorch/arrays.h"
#include "core/io/pytorch/saved_tensor.h"

// A call that is being rebuilt.
typedef struct {
    PickleHeap *heap;
    Pickled *result;
    const Pickled *arguments;
} PickledCall;

static Pickled *argument(const PickledCall *call, int index) {
    return pickled_item(call->heap, call->arguments, index);
}

static void become_tensor(Pickled *value, SavedTensor *tensor, const Pickled *requires_grad) {
    if (!tensor)
        return;
    tensor->requires_grad = is_true(requires_grad);
    *value = (Pickled){PICKLED_TENSOR, .tensor = tensor};
}

static SavedTensor *copy_as(PickleHeap *heap, const Pickled *data, TensorRole role) {
    SavedTensor *copy = data->kind == PICKLED_TENSOR ? heap_allocate(heap, sizeof *copy) : NULL;
    if (copy) {
        *copy = *data->tensor;
        copy->role = role;
    }
    return copy;
}

// The first arguments are the storage, the offset, the shape and the strides. `type` is null for the storage's own.
static SavedTensor *view_of(const PickledCall *call, const ElementType *type) {
    const Pickled *storage = argument(call, 0);
    if (storage->kind != PICKLED_TENSOR || storage->tensor->role != ROLE_STORAGE)
        return NULL;
    Geometry geometry = {.offset = pickled_size(call->heap, argument(call, 1))};
    geometry.rank = read_extents(call->heap, argument(call, 2), geometry.shape);
    REQUIRE(call->heap->scope, read_extents(call->heap, argument(call, 3), geometry.strides) == geometry.rank,
            BK_ERROR_FORMAT, "a tensor's shape and strides differ in length");
    return saved_view(call->heap, storage->tensor, type ? type : storage->tensor->type, &geometry);
}

// A lazily negated or conjugated view has other values than its storage.
static bool has_flags(const Pickled *flags) { return is_mapping(flags) && flags->items.count; }

// (storage, offset, shape, strides, requires_grad, hooks, flags)
static void rebuild_tensor(const PickledCall *call) {
    if (!has_flags(argument(call, 6)))
        become_tensor(call->result, view_of(call, NULL), argument(call, 4));
}

// (storage, offset, shape, strides, requires_grad, hooks, dtype, flags)
static void rebuild_typed_tensor(const PickledCall *call) {
    const Pickled *name = argument(call, 6);
    const char *dot = name->kind == PICKLED_NAME ? strchr(name->text.chars, '.') : NULL;
    const ElementType *type = dot ? element_type_named(PYTORCH_DTYPE, dot + 1) : NULL;
    if (type && !has_flags(argument(call, 7)))
        become_tensor(call->result, view_of(call, type), argument(call, 4));
}

// (function, class, its arguments, attributes), for a subclass or a tensor with attributes
static void rebuild_subclass(const PickledCall *call) {
    const char *function = argument(call, 0)->kind == PICKLED_NAME ? argument(call, 0)->text.chars : "";
    const PickledCall inner = {call->heap, call->result, argument(call, 2)};
    if (strcmp(function, "torch._utils._rebuild_tensor_v2") == 0)
        rebuild_tensor(&inner);
    else if (strcmp(function, "torch._utils._rebuild_tensor_v3") == 0)
        rebuild_typed_tensor(&inner);
}

// (data, requires_grad)
static void rebuild_parameter(const PickledCall *call) {
    become_tensor(call->result, copy_as(call->heap, argument(call, 0), ROLE_PARAMETER), argument(call, 1));
}

// (data, dtype, device, requires_grad), from a device that has no storages
static void rebuild_device_tensor(const PickledCall *call) {
    become_tensor(call->result, copy_as(call->heap, argument(call, 0), ROLE_TENSOR), argument(call, 3));
}

static void become_container(const PickledCall *call, PickledKind kind, bool takes_argument) {
    const Pickled *source = takes_argument ? argument(call, 0) : &call->heap->none;
    const PickledList items = is_mapping(source) || is_sequence(source) ? source->items : (PickledList){0};
    Pickled container = {kind};
    const bool splits_pairs = is_mapping(&container) && is_sequence(source); // as Python 2 wrote them
    heap_spend_steps(call->heap, items.count);
    for (int i = 0; i < items.count && !call->heap->scope->error; i++) {
        if (splits_pairs && pickled_count(items.items[i]) != 2)
            return;
        pickled_append(call->heap, &container.items, splits_pairs ? items.items[i]->items.items : &items.items[i],
                       splits_pairs ? 2 : 1);
    }
    if (!call->heap->scope->error)
        *call->result = container;
}

static void rebuild_ordered_dict(const PickledCall *call) { become_container(call, PICKLED_ORDERED_DICT, true); }
static void rebuild_counter(const PickledCall *call) { become_container(call, PICKLED_COUNTER, true); }
static void rebuild_default_dict(const PickledCall *call) { become_container(call, PICKLED_DICT, false); }
static void rebuild_namespace(const PickledCall *call) { become_container(call, PICKLED_NAMESPACE, false); }
static void rebuild_set(const PickledCall *call) { become_container(call, PICKLED_SET, true); }
static void rebuild_frozenset(const PickledCall *call) { become_container(call, PICKLED_FROZENSET, true); }

static void rebuild_string(const PickledCall *call) {
    if (is_string(argument(call, 0)))
        *call->result = (Pickled){argument(call, 0)->kind, .text = argument(call, 0)->text};
}

static void rebuild_empty_bytes(const PickledCall *call) {
    if (!pickled_count(call->arguments))
        *call->result = (Pickled){PICKLED_BYTES, .text = {"", 0}};
}

// Protocol 2 has no bytes, and writes each one as the character of that number.
static void rebuild_bytes(const PickledCall *call) {
    if (argument(call, 0)->kind != PICKLED_TEXT || strcmp(pickled_chars(argument(call, 1)), "latin1") != 0)
        return;
    const PickledText text = argument(call, 0)->text;
    char *bytes = heap_allocate(call->heap, text.length + 1);
    if (!bytes)
        return;
    int64_t count = 0;
    for (int64_t at = 0; at < text.length; at++) {
        const unsigned char first = (unsigned char)text.chars[at];
        if (first >= 0x80 && first != 0xc2 && first != 0xc3)
            return;
        bytes[count++] = (char)(first < 0x80 ? first : first << 6 | (text.chars[++at] & 0x3f));
    }
    *call->result = (Pickled){PICKLED_BYTES, .text = {bytes, count}};
}

// (dtype, data)
static void rebuild_scalar(const PickledCall *call) {
    const SavedArray scalar = {argument(call, 0), &(Pickled){PICKLED_TUPLE}, argument(call, 1), .role = ROLE_SCALAR};
    rebuild_array(call->heap, call->result, &scalar);
}

// (data, dtype, shape, order)
static void rebuild_whole_array(const PickledCall *call) {
    const char *order = pickled_chars(argument(call, 3));
    if (strcmp(order, "C") == 0 || strcmp(order, "F") == 0)
        rebuild_array(
            call->heap, call->result,
            &(SavedArray){argument(call, 1), argument(call, 2), argument(call, 0), *order == 'F', ROLE_ARRAY});
}

static const struct {
    const char *name;
    void (*rebuild)(const PickledCall *call);
} builders[] = {
    {"torch._utils._rebuild_tensor_v2", rebuild_tensor},
    {"torch._utils._rebuild_tensor", rebuild_tensor},
    {"torch._utils._rebuild_tensor_v3", rebuild_typed_tensor},
    {"torch._tensor._rebuild_from_type", rebuild_subclass},
    {"torch._tensor._rebuild_from_type_v2", rebuild_subclass},
    {"torch._utils._rebuild_parameter", rebuild_parameter},
    {"torch._utils._rebuild_parameter_with_state", rebuild_parameter},
    {"torch.nn.parameter.Parameter", rebuild_parameter},
    {"torch._utils._rebuild_device_tensor_from_cpu_tensor", rebuild_device_tensor},
    {"torch._utils._rebuild_device_tensor_from_numpy", rebuild_device_tensor},
    {"torch._utils._rebuild_xla_tensor", rebuild_device_tensor},
    {"torch.torch_version.TorchVersion", rebuild_string},
    {"collections.OrderedDict", rebuild_ordered_dict},
    {"collections.Counter", rebuild_counter},
    {"collections.defaultdict", rebuild_default_dict},
    {"argparse.Namespace", rebuild_namespace},
    {"builtins.set", rebuild_set},
    {"builtins.frozenset", rebuild_frozenset},
    {"builtins.bytes", rebuild_empty_bytes},
    {"_codecs.encode", rebuild_bytes},
    {"numpy._core.multiarray.scalar", rebuild_scalar},
    {"numpy._core.numeric._frombuffer", rebuild_whole_array},
};

void rebuild_from_call(PickleHeap *heap, Pickled *object) {
    for (int i = 0; i < COUNT_OF(builders); i++)
        if (strcmp(object->object->class_name.chars, builders[i].name) == 0) {
            builders[i].rebuild(&(PickledCall){heap, object, object->object->arguments});
            return;
        }
}

// Such as torch.FloatTensor and torch.cuda.HalfTensor.
static bool is_tensor_class(PickledText name) {
    const int64_t ending = (int64_t)strlen("Tensor");
    return strncmp(name.chars, "torch.", strlen("torch.")) == 0 &&
           strcmp(name.chars + name.length - ending, "Tensor") == 0;
}

void rebuild_from_state(PickleHeap *heap, Pickled *value, Pickled *state) {
    if (value->kind == PICKLED_NAMESPACE && is_mapping(state) && state != value &&
        heap_spend_steps(heap, state->items.count))
        pickled_append(heap, &value->items, state->items.items, state->items.count);
    if (value->kind == PICKLED_ORDERED_DICT || value->kind == PICKLED_OBJECT)
        value->state = state;
    if (value->kind != PICKLED_OBJECT)
        return;
    const PickledCall call = {heap, value, state};
    const char *name = value->object->class_name.chars;
    const bool is_parameter = strcmp(name, "torch.nn.parameter.Parameter") == 0;
    if (strcmp(name, "numpy._core.multiarray._reconstruct") == 0) // (version, shape, dtype, is_fortran, data)
        rebuild_array(heap, value,
                      &(SavedArray){argument(&call, 2), argument(&call, 1), argument(&call, 4),
                                    is_true(argument(&call, 3)), ROLE_ARRAY});
    // The other two are from before PyTorch 0.4. A variable's state is (data, grad, hooks, requires_grad, volatile).
    else if (is_parameter || strcmp(name, "torch.autograd.variable.Variable") == 0)
        become_tensor(value, copy_as(heap, argument(&call, 0), is_parameter ? ROLE_PARAMETER : ROLE_TENSOR),
                      argument(&call, 3));
    else if (pickled_count(state) == 4 && is_tensor_class(value->object->class_name))
        become_tensor(value, view_of(&call, NULL), &heap->none);
}
