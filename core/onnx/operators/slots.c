// Slots, which hold the values between nodes, and lists of them.
#include "core/onnx/operators/operator.h"

void set_slot(Slot *slot, Slot value) {
    retain(value.tensor);
    retain(value.deferred);
    retain(value.list);
    release(slot->tensor);
    release(slot->deferred);
    release(slot->list);
    *slot = value;
}

void slot_list_clear(SlotList *list) {
    while (list->slots.count)
        set_slot(&list->slots.items[--list->slots.count], (Slot){0});
}

static void destroy_list(void *object) {
    SlotList *list = object;
    slot_list_clear(list);
    free(list->slots.items);
    free(list);
}

SlotList *slot_list_new(Scope *scope) {
    static const ObjectKind kind = {"slots", destroy_list};
    return scope->error ? NULL : scope_own(scope, object_new(&kind, sizeof(SlotList)));
}

void slot_list_add(Scope *scope, SlotList *list, Slot slot) {
    if (REQUIRE(scope, list->slots.count < LONGEST_SEQUENCE, BK_ERROR_UNSUPPORTED,
                "a sequence passes the limit of %d tensors", LONGEST_SEQUENCE) &&
        scope_check_memory(scope, ARRAY_PUSH(&list->slots, (Slot){0})))
        set_slot(&list->slots.items[list->slots.count - 1], slot);
}

Slot sequence_of(SlotList *list) {
    Slot sequence = {.on_host = true, .kind = SLOT_SEQUENCE, .length = list ? list->slots.count : 0, .list = list};
    for (int i = 0; i < sequence.length; i++)
        sequence.on_host &= element_at(sequence, i).on_host;
    return sequence;
}

const char *slot_kind_text(SlotKind kind) {
    return kind == SLOT_TENSOR ? "a tensor" : kind == SLOT_SEQUENCE ? "a sequence" : "an empty optional";
}

void hand_on(Task *task, Slot slot) {
    task->handed = task->handed ? task->handed : slot_list_new(task->scope);
    slot_list_add(task->scope, task->handed, slot);
}

Slot placed_input(const Task *task, int position) {
    const Slot slot = input_slot(task, position);
    return (Slot){slot_on_device(task->scope, slot, task->device), task->on_host, .widened = slot.widened,
                  .was_quantized = slot.was_quantized};
}

Slot join_sequence(const Task *task, Slot sequence, const char *op, int64_t axis) {
    Scope *scope = task->scope;
    Tensor **parts = (Tensor **)scope_allocate(scope, (size_t)sequence.length, sizeof(Tensor *));
    Slot joined = {.on_host = task->on_host};
    bool all_half = true;
    REQUIRE(scope, sequence.length, BK_ERROR_SHAPE, "the sequence is empty");
    for (int i = 0; i < sequence.length && !scope->error; i++) {
        const Slot part = element_at(sequence, i);
        parts[i] = slot_on_device(scope, part, task->device);
        all_half &= slot_dtype(part) == BK_F16;
    }
    joined.tensor = call_named(scope, op, (Tensors){parts, sequence.length}, ATTRS(int_attr("dim", axis)));
    joined.widened = all_half && joined.tensor->dtype == BK_F32;
    return joined;
}
