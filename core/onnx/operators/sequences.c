// Operators on sequences and optionals. They hand tensors on, and only the two that cut and join touch any.
#include "core/onnx/operators/operator.h"

static void run_construct(Task *task) {
    SlotList *list = slot_list_new(task->scope);
    for (int i = 0; i < task->node->input_count; i++)
        slot_list_add(task->scope, list, input_slot(task, i));
    hand_on(task, sequence_of(list));
}

static void run_length(Task *task) {
    const int64_t length = input_slot(task, 0).length;
    task->out[0] = tensor_from_host(task->scope, &(Spec){BK_I64, .device = task->device}, &length);
}

// From an input, and `last` without one. Fails the scope if it is out of range.
static int read_position(const Task *task, int input, int last) {
    const int length = input_slot(task, 0).length;
    const int64_t position = int_input(task, input, last);
    return REQUIRE(task->scope, position >= -length && position <= last, BK_ERROR_INDEX,
                   "position %" PRId64 " is out of range for a sequence of %d tensors", position, length)
               ? (int)(position < 0 ? position + length : position)
               : 0;
}

static void run_at(Task *task) {
    const Slot sequence = input_slot(task, 0);
    const int position = read_position(task, 1, sequence.length - 1);
    if (!task->scope->error)
        hand_on(task, element_at(sequence, position));
}

static void add_elements(Scope *scope, SlotList *list, Slot sequence, int first, int end) {
    for (int i = first; i < end && !scope->error; i++)
        slot_list_add(scope, list, element_at(sequence, i));
}

static void run_insert(Task *task) {
    Scope *scope = task->scope;
    Slot sequence = input_slot(task, 0);
    const Slot x = input_slot(task, 1);
    const int position = read_position(task, 2, sequence.length);
    // Other sequences on the same list end earlier, so they do not see what is appended.
    const bool appends = sequence.list && position == sequence.list->slots.count;
    SlotList *list = appends ? sequence.list : slot_list_new(scope);
    if (!appends)
        add_elements(scope, list, sequence, 0, position);
    slot_list_add(scope, list, x);
    add_elements(scope, list, sequence, position, sequence.length);
    sequence.list = list;
    sequence.length++;
    sequence.on_host &= x.on_host;
    hand_on(task, sequence);
}

static void run_erase(Task *task) {
    const Slot sequence = input_slot(task, 0);
    const int position = read_position(task, 1, sequence.length - 1);
    SlotList *list = slot_list_new(task->scope);
    add_elements(task->scope, list, sequence, 0, position);
    add_elements(task->scope, list, sequence, position + 1, sequence.length);
    hand_on(task, sequence_of(list));
}

static bool add_up_to(Ints sizes, int64_t extent) {
    for (int i = 0; i < sizes.count && extent >= 0; i++)
        extent = sizes.items[i] < 0 ? -1 : extent - sizes.items[i];
    return extent == 0;
}

// A vector lists the sizes of the parts, and a scalar is the size of all but the last.
static void run_split(Task *task) {
    Scope *scope = task->scope;
    Slot part = placed_input(task, 0);
    Tensor *x = part.tensor;
    const int axis = axis_option(task, "axis", x->rank);
    const Ints sizes = ints_input(task, 1, NULL);
    const bool listed = sizes.given && input_slot(task, 1).tensor->rank;
    const bool drops_axis = !sizes.given && !int_option(task, "keepdims");
    const int64_t extent = x->shape[axis], each = sizes.count ? sizes.items[0] : 1;
    REQUIRE(scope, listed ? add_up_to(sizes, extent) : each > 0, BK_ERROR_SHAPE,
            "the sizes %s do not split axis %d of input %s", LIST_TEXT(sizes.items, MIN(sizes.count, MAX_RANK)), axis,
            SHAPE_TEXT(x));
    SlotList *list = slot_list_new(scope);
    for (int64_t i = 0, start = 0; !scope->error && (listed ? i < sizes.count : start < extent); i++) {
        const int64_t size = listed ? sizes.items[i] : MIN(each, extent - start);
        part.tensor = slice(scope, x, axis, start, start + size, 1);
        part.tensor = drops_axis ? drop_axes(scope, part.tensor, AXIS(axis)) : part.tensor;
        slot_list_add(scope, list, part);
        start += size;
    }
    hand_on(task, sequence_of(list));
}

static void run_concat(Task *task) {
    hand_on(task, join_sequence(task, input_slot(task, 0), int_option(task, "new_axis") ? "stack" : "cat",
                                int_option(task, "axis")));
}

static void run_optional(Task *task) {
    const Slot x = input_slot(task, 0);
    hand_on(task, slot_is_given(x) ? x : (Slot){.on_host = true, .kind = SLOT_EMPTY_OPTIONAL});
}

static void run_has_element(Task *task) {
    const Slot x = input_slot(task, 0);
    const bool has = slot_is_given(x) && x.kind != SLOT_EMPTY_OPTIONAL;
    task->out[0] = tensor_from_host(task->scope, &(Spec){BK_BOOL, .device = task->device}, &has);
}

static void run_get_element(Task *task) {
    if (REQUIRE(task->scope, input_slot(task, 0).kind != SLOT_EMPTY_OPTIONAL, BK_ERROR_ARGUMENT,
                "the optional is empty"))
        hand_on(task, input_slot(task, 0));
}

const Operator sequence_operators[] = {
    {"ConcatFromSequence", run_concat, "sequence*", "axis:int new_axis:flag"},
    {"SequenceAt", run_at, "sequence*, position!"},
    {"SequenceConstruct", run_construct, "parts..."},
    {"SequenceEmpty", run_construct, "", "dtype:type"},
    {"SequenceErase", run_erase, "sequence*, position!?"},
    {"SequenceInsert", run_insert, "sequence*, x, position!?"},
    {"SequenceLength", run_length, "sequence*#"},
    {"SplitToSequence", run_split, "x, sizes!?", "axis:int keepdims:flag=1"},
    {"Optional", run_optional, "x@?", "type:value_type"},
    {"OptionalGetElement", run_get_element, "x@"},
    {"OptionalHasElement", run_has_element, "x@#?"},
    {0},
};
