// float16 ends at 65504, which the square of 256 passes. So what the nodes of a float16 model hand each other is kept
// in float32, as on ONNX Runtime's CPU, and only the model's outputs are rounded.
#include "core/onnx/import/model.h"

// As in type promotion, 0-d tensors count for less, and least the constants that converting a layer leaves alone.
static int say_in_type(InputPort port, Slot slot) {
    return port.gives_type ? 4 : slot.tensor->rank ? 3 : slot.on_host ? 1 : 2;
}

// Such a product is most of a network's work, and a GPU does it many times faster in float16.
static bool multiplies_weights_on_gpu(const Task *task, const OnnxModel *model) {
    const bool scales = has_option(task, "alpha") && float_option(task, "alpha") != 1;
    return task->node->kind->half_rule == HALF_MULTIPLIES && !task->device->backend->host_memory && !scales &&
           (model->values.items[task->node->inputs[0]].known || model->values.items[task->node->inputs[1]].known);
}

void choose_precision(Task *task, const OnnxModel *model) {
    const Operator *kind = task->node->kind;
    const Context *context = task->scope->context;
    // Autocast chooses types itself.
    if (context->modes[task->device->backend->is_gpu ? BK_MODE_AUTOCAST_CUDA : BK_MODE_AUTOCAST_CPU])
        return;
    bool gives_half = false, any_widened = false;
    for (int i = 0, most_say = 0; i < task->node->input_count; i++) {
        const Slot slot = input_slot(task, i);
        const InputPort port = operator_input(kind, i);
        if (!slot.tensor || port.read || port.form_only || (!dtype_is_float(slot.tensor->dtype) && !port.gives_type))
            continue;
        const int say = say_in_type(port, slot);
        if (say >= most_say)
            gives_half = slot_dtype(slot) == BK_F16 && (gives_half || say > most_say);
        most_say = MAX(most_say, say);
        any_widened |= slot.widened;
    }
    const bool exact = kind->half_rule == HALF_SELECTS && !any_widened && !int_option(task, "reduction");
    if (gives_half && !exact)
        task->half_type = multiplies_weights_on_gpu(task, model) ? BK_F16 : BK_F32;
}

bool is_widened(const Task *task, int output) {
    return task->half_type == BK_F32 && task->out[output]->dtype == BK_F32 &&
           !(output && task->node->kind->half_rule == HALF_GIVES_STATISTICS);
}
