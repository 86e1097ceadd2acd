// How an operator gets at its attributes and inputs.
#include "core/onnx/quantized/deferred.h"
#include "core/tensor/observer.h"

enum { LONGEST_LIST = 1 << 20 };

const Option *node_option(const OnnxNode *node, const char *name) {
    for (int i = 0; name && i < node->option_count; i++)
        if (strcmp(node->options[i].name, name) == 0)
            return &node->options[i];
    return NULL;
}

static const Option *option_or_zero(const Task *task, const char *name) {
    static const Option zero;
    const Option *option = node_option(task->node, name);
    return option ? option : &zero;
}

bool has_option(const Task *task, const char *name) { return node_option(task->node, name); }
int64_t int_option(const Task *task, const char *name) { return option_or_zero(task, name)->integer; }
double float_option(const Task *task, const char *name) { return option_or_zero(task, name)->real; }
Ints ints_option(const Task *task, const char *name) { return option_or_zero(task, name)->ints; }

static int axis_of(const Task *task, int64_t axis, int rank) {
    return REQUIRE(task->scope, axis >= -rank && axis < rank, BK_ERROR_INDEX,
                   "axis %" PRId64 " is out of range for %d axes", axis, rank)
               ? (int)(axis < 0 ? axis + rank : axis)
               : 0;
}

int axis_option(const Task *task, const char *name, int rank) { return axis_of(task, int_option(task, name), rank); }

// Row-major, in the tensor's own type. Null if the scope fails.
static void *read_slot(Scope *scope, Slot slot) {
    if (!slot.on_host &&
        !capture_split(scope, "runs a model in which a size or setting depends on the values of the inputs"))
        return NULL;
    void *values = scope_allocate(scope, (size_t)element_count(slot.tensor), (size_t)dtype_size(slot.tensor->dtype));
    Observer *paused = capture_pause(scope);
    tensor_read(scope, slot.tensor, values);
    capture_resume(scope, paused);
    return scope->error ? NULL : values;
}

Tensor *slot_on_device(Scope *scope, Slot slot, Device *device) {
    if (!slot.on_host)
        return slot_values(scope, slot);
    Spec spec = spec_of(slot.tensor);
    spec.device = device;
    return tensor_from_host(scope, &spec, read_slot(scope, slot));
}

Slot input_slot(const Task *task, int position) {
    const bool given = position < task->node->input_count && task->node->inputs[position] != ABSENT;
    return given ? task->slots[task->node->inputs[position]] : (Slot){0};
}

Tensor *task_input(const Task *task, int position) {
    const Slot slot = input_slot(task, position);
    Tensor *x = slot_on_device(task->scope, slot, task->device);
    return slot.tensor && task->half_type && slot_dtype(slot) == BK_F16 ? task_cast(task, x, task->half_type) : x;
}

Tensor *task_operand(const Task *task, int position, const Tensor *beside) {
    const Slot slot = input_slot(task, position);
    if (!slot.on_host || element_count(slot.tensor) != 1 || slot.tensor->rank > beside->rank ||
        slot.tensor->dtype == BK_BOOL || dtype_is_float(slot.tensor->dtype) != dtype_is_float(beside->dtype))
        return task_input(task, position);
    if (dtype_is_float(slot.tensor->dtype))
        return number(task->scope, float_input_or(task, position, 0));
    return integer(task->scope, int_input(task, position, 0));
}

// Gives the values, and in `*room` 8 bytes for each.
static const void *read_list(const Task *task, Slot slot, void **room, int *count) {
    const int64_t length = element_count(slot.tensor);
    if (!REQUIRE(task->scope, length <= LONGEST_LIST, BK_ERROR_SHAPE, "an input of shape %s is too long for a list",
                 SHAPE_TEXT(slot.tensor)))
        return NULL;
    const void *values = read_slot(task->scope, slot);
    *room = scope_allocate(task->scope, (size_t)length, sizeof(int64_t));
    *count = task->scope->error ? 0 : (int)length;
    return values;
}

Ints slot_ints(const Task *task, Slot slot) {
    void *items = NULL;
    int count = 0;
    const void *values = read_list(task, slot, &items, &count);
    for (int i = 0; i < count; i++)
        ((int64_t *)items)[i] = load_int(values, slot.tensor->dtype, i);
    return (Ints){items, count, true};
}

Ints ints_input(const Task *task, int position, const char *name) {
    const Slot slot = input_slot(task, position);
    return slot.tensor ? slot_ints(task, slot) : ints_option(task, name);
}

Floats floats_input(const Task *task, int position, const char *name) {
    const Slot slot = input_slot(task, position);
    if (!slot.tensor)
        return option_or_zero(task, name)->floats;
    void *items = NULL;
    int count = 0;
    const void *values = read_list(task, slot, &items, &count);
    for (int i = 0; i < count; i++)
        ((double *)items)[i] = load_float(values, slot.tensor->dtype, i);
    return (Floats){items, count, true};
}

static bool is_single(const Task *task, int position, int count) {
    return REQUIRE(task->scope, count == 1, BK_ERROR_SHAPE, "input %d has %d values, but needs one", position, count);
}

int64_t int_input(const Task *task, int position, int64_t fallback) {
    const Ints list = ints_input(task, position, NULL);
    return list.given && is_single(task, position, list.count) ? list.items[0] : fallback;
}

double float_input_or(const Task *task, int position, double fallback) {
    const Tensor *given = input_slot(task, position).tensor;
    if (given && given->kind == TENSOR_NUMBER)
        return given->value.real;
    const Floats list = floats_input(task, position, NULL);
    return list.given && is_single(task, position, list.count) ? list.items[0] : fallback;
}

bool require_modest(const Task *task, Ints list, const char *name, int count) {
    REQUIRE(task->scope, list.count == count, BK_ERROR_SHAPE, "%s has %d values, but needs %d", name, list.count,
            count);
    for (int i = 0; i < list.count; i++)
        REQUIRE(task->scope, list.items[i] >= -INT32_MAX && list.items[i] <= INT32_MAX, BK_ERROR_SHAPE,
                "%s holds %" PRId64 ", which is too large", name, list.items[i]);
    return !task->scope->error;
}

int list_axes(const Task *task, Ints list, int rank, int axes[MAX_RANK]) {
    const int count = list.given ? list.count : rank;
    uint32_t seen = 0;
    for (int i = 0; i < count; i++) {
        const int axis = list.given ? axis_of(task, list.items[i], rank) : i;
        if (!REQUIRE(task->scope, !(seen & AXIS(axis)), BK_ERROR_ARGUMENT, "axis %d is named twice", axis))
            return 0;
        seen |= AXIS(axis);
        axes[i] = axis;
    }
    return count;
}

uint32_t axes_mask(const Task *task, Ints list, int rank) {
    int axes[MAX_RANK];
    uint32_t mask = 0;
    for (int i = list_axes(task, list, rank, axes) - 1; i >= 0; i--)
        mask |= AXIS(axes[i]);
    return mask;
}

Attr axes_attr(const char *name, uint32_t axes) {
    Attr attr = ints_attr(name, NULL, 0);
    for (int axis = 0; axis < MAX_RANK; axis++)
        if (axes & AXIS(axis))
            attr.ints[attr.count++] = axis;
    return attr;
}

Spec listed_spec(const Task *task, Ints list, DType dtype) {
    Spec spec = {dtype, .device = task->device};
    if (REQUIRE(task->scope, list.count <= MAX_RANK, BK_ERROR_UNSUPPORTED, "a tensor has at most %d axes, not %d",
                MAX_RANK, list.count))
        for (; spec.rank < list.count; spec.rank++)
            spec.shape[spec.rank] = list.items[spec.rank];
    return spec;
}

bool require_rank(const Task *task, const Tensor *x, int least, int most) {
    return REQUIRE(task->scope, x->rank >= least && x->rank <= most, BK_ERROR_SHAPE,
                   "an input of shape %s must have at %s %d axes", SHAPE_TEXT(x), x->rank < least ? "least" : "most",
                   x->rank < least ? least : most);
}

Tensor *task_reshape(const Task *task, Tensor *x, int rank, const int64_t *shape) {
    return CALL(task, "reshape", ATTRS(ints_attr("shape", shape, rank)), x);
}

Tensor *task_permute(const Task *task, Tensor *x, int rank, const int64_t *axes) {
    return CALL(task, "permute", ATTRS(ints_attr("dims", axes, rank)), x);
}

Tensor *task_slice(const Task *task, Tensor *x, int axis, int64_t start, int64_t stop, int64_t step) {
    return CALL(task, "slice",
                ATTRS(int_attr("dim", axis), int_attr("start", start), int_attr("stop", stop), int_attr("step", step)),
                x);
}

Tensor *task_cast(const Task *task, Tensor *x, DType dtype) {
    return x->dtype == dtype ? x : CALL(task, "to", ATTRS(int_attr("dtype", dtype)), x);
}

Tensor *task_vector(const Task *task, DType dtype, int64_t count, const void *values) {
    return tensor_from_host(task->scope, &(Spec){dtype, 1, {count}, task->device}, values);
}
