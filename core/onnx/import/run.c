// A model's forward pass.
#include "core/onnx/import/model.h"
#include "core/onnx/quantized/deferred.h"

typedef struct {
    const OnnxModel *model;
    Slot *slots; // one for each value, with a reference
    Device *device;
    bool training;
    Watcher *watcher; // may be null
} Pass;

static void check_input(Scope *scope, const OnnxModel *model, const OnnxPort *port, const Tensor *x) {
    const char *name = model->values.items[port->value].name;
    if (!REQUIRE(scope, x && x->storage, BK_ERROR_ARGUMENT, "the input \"%s\" must be a tensor", name))
        return;
    // The layer may have been converted to another floating type.
    REQUIRE(scope, !port->dtype || x->dtype == port->dtype || (dtype_is_float(x->dtype) && dtype_is_float(port->dtype)),
            BK_ERROR_TYPE, "the input \"%s\" is %s, but the model takes %s", name, dtype_name(x->dtype),
            dtype_name(port->dtype));
    bool fits = port->rank < 0 || port->rank == x->rank;
    for (int axis = 0; fits && axis < port->rank; axis++)
        fits = port->shape[axis] < 0 || port->shape[axis] == x->shape[axis];
    REQUIRE(scope, fits, BK_ERROR_SHAPE,
            "the input \"%s\" has shape %s, but the model takes %s, where -1 is any size. To vary a size, export the "
            "model with that axis dynamic",
            name, SHAPE_TEXT(x), SHAPE_TEXT(port));
}

static void set_slot(Slot *slot, Slot value) {
    retain(value.tensor);
    retain(value.deferred);
    release(slot->tensor);
    release(slot->deferred);
    *slot = value;
}

static bool runs_on_host(const Pass *pass, const OnnxNode *node) {
    bool on_host = true, reads_data = false;
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] != ABSENT && !operator_input(node->kind, i).form_only) {
            reads_data = true;
            on_host &= pass->slots[node->inputs[i]].on_host;
        }
    return on_host && (node->steers || (node->input_count && !reads_data && !node->kind->random));
}

static void run_on_host(Task *task) {
    Scope *scope = task->scope;
    Observer *paused = capture_pause(scope);
    const int64_t autocast = mode_swap(scope, BK_MODE_AUTOCAST_CPU, 0);
    task->node->kind->run(task);
    mode_swap(scope, BK_MODE_AUTOCAST_CPU, autocast);
    capture_resume(scope, paused);
}

static bool reads_quantized(const Task *task) {
    bool found = false;
    for (int i = 0; i < task->node->input_count; i++)
        found |= input_slot(task, i).was_quantized && !operator_input(task->node->kind, i).form_only;
    return found;
}

// The slot keeps the values, for the nodes that follow.
static void evaluate_inputs(Scope *scope, Pass *pass, const OnnxNode *node) {
    for (int i = 0; i < node->input_count; i++) {
        Slot *slot = node->inputs[i] == ABSENT ? NULL : &pass->slots[node->inputs[i]];
        if (slot && slot->deferred && !slot->tensor)
            slot->tensor = retain(slot_values(scope, *slot));
    }
}

static void run_task(Task *task, Pass *pass, bool on_host) {
    Scope *scope = task->scope;
    if (!task->node->kind->quantizes) {
        if (run_on_integers(task))
            return;
        evaluate_inputs(scope, pass, task->node);
        choose_precision(task, pass->model);
    }
    // TF32 has float16's precision and float32's range.
    const int64_t tf32 = mode_swap(scope, BK_MODE_TF32, task->half_type ? 1 : scope->context->modes[BK_MODE_TF32]);
    if (on_host)
        run_on_host(task);
    else
        task->node->kind->run(task);
    mode_swap(scope, BK_MODE_TF32, tf32);
}

// True if the nodes up to its `skips_to` are to be skipped.
static bool run_node(Scope *outer, Pass *pass, const OnnxNode *node) {
    Scope scope;
    scope_nest(&scope, outer);
    const bool on_host = !node->skips_to && runs_on_host(pass, node);
    Task task = {&scope,         node,       pass->model->opset, on_host ? pass->model->host : pass->device,
                 pass->training, pass->slots};
    Tensor *few[MAX_FIXED_OUTPUTS] = {0};
    task.out = node->output_count <= COUNT_OF(few)
                   ? few
                   : scope_allocate(&scope, (size_t)node->output_count, sizeof(Tensor *));
    Deferred *few_deferred[MAX_FIXED_OUTPUTS] = {0};
    if (!on_host)
        task.deferred =
            task.out == few ? few_deferred : scope_allocate(&scope, (size_t)node->output_count, sizeof(Deferred *));
    bool skips = false;
    if (node->skips_to) {
        evaluate_inputs(&scope, pass, node);
        skips = !node->input_count || !int_input(&task, 0, 0);
    } else if (!scope.error) {
        run_task(&task, pass, on_host);
    }
    const bool was_quantized = reads_quantized(&task);
    for (int i = 0; i < node->output_count && !scope.error; i++) {
        Slot made = task_output(&task, i);
        made.on_host = on_host;
        made.widened = made.tensor && is_widened(&task, i);
        made.was_quantized |= was_quantized;
        if (REQUIRE(&scope, slot_is_given(made), BK_ERROR_FORMAT, "it has no output %d", i))
            set_slot(&pass->slots[node->outputs[i]], made);
    }
    if (pass->watcher && !scope.error)
        pass->watcher->after_node(pass->watcher, &task);
    const char *name =
        *node->name || !node->output_count ? node->name : pass->model->values.items[node->outputs[0]].name;
    scope_check(outer, error_prefix(scope_close(&scope), "%s node \"%s\"", node->kind->name, name));
    return skips;
}

static void drop_finished(Pass *pass, const int *values, int count, int position) {
    for (int i = 0; i < count; i++)
        if (values[i] != ABSENT && pass->model->values.items[values[i]].last_use == position)
            set_slot(&pass->slots[values[i]], (Slot){0});
}

static void run_nodes(Scope *scope, Pass *pass) {
    for (int position = 0; position < pass->model->nodes.count && !scope->error;) {
        const OnnxNode *node = &pass->model->nodes.items[position];
        const bool skips = run_node(scope, pass, node);
        drop_finished(pass, node->inputs, node->input_count, position);
        drop_finished(pass, node->outputs, node->output_count, position);
        position = skips ? node->skips_to : position + 1;
    }
}

// The caller may change an output in place, so it must not be a view of what the model holds.
static Tensor *as_output(Scope *scope, const OnnxModel *model, Tensor *result) {
    for (int i = 0; i < model->values.count; i++)
        if (model->values.items[i].tensor && model->values.items[i].tensor->storage == result->storage)
            result = call_named(scope, "clone", TENSORS(result), NO_ATTRS);
    return call_named(scope, "contiguous", TENSORS(result), NO_ATTRS);
}

void check_call(Scope *scope, const OnnxModel *model, Tensors inputs, int output_count) {
    REQUIRE(scope, inputs.count == model->inputs.count, BK_ERROR_ARGUMENT, "the model takes %d inputs, but got %d",
            model->inputs.count, inputs.count);
    REQUIRE(scope, output_count <= model->outputs.count, BK_ERROR_ARGUMENT,
            "the model has %d outputs, but %d were asked for", model->outputs.count, output_count);
    for (int i = 0; i < inputs.count && !scope->error; i++)
        check_input(scope, model, &model->inputs.items[i], inputs.items[i]);
}

static void run_pass(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count, Watcher *watcher) {
    const OnnxModel *model = layer->data;
    check_call(scope, model, inputs, output_count);
    Pass pass = {model, scope_allocate(scope, (size_t)model->values.count, sizeof(Slot)),
                 .training = layer_trains(scope, layer), watcher};
    if (scope->error)
        return;
    pass.device = model->first_state ? model->first_state->device
                  : inputs.count     ? inputs.items[0]->device
                                     : model->device;
    for (int i = 0; i < model->values.count; i++) {
        const OnnxValue *value = &model->values.items[i];
        set_slot(&pass.slots[i], (Slot){value->tensor, value->on_host, !value->on_host});
    }
    for (int i = 0; i < inputs.count; i++)
        set_slot(&pass.slots[model->inputs.items[i].value], (Slot){inputs.items[i]});

    run_nodes(scope, &pass);
    for (int i = 0; i < output_count && !scope->error; i++) {
        const Slot slot = pass.slots[model->outputs.items[i].value];
        Tensor *result = slot_on_device(scope, slot, pass.device);
        outputs[i] = as_output(scope, model, slot.widened ? cast(scope, result, BK_F16) : result);
    }
    for (int i = 0; i < model->values.count; i++)
        set_slot(&pass.slots[i], (Slot){0});
}

void run_model(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    run_pass(scope, layer, inputs, outputs, output_count, NULL);
}

void watch_model(Scope *scope, Layer *layer, Tensors inputs, Watcher *watcher) {
    run_pass(scope, layer, inputs, NULL, 0, watcher);
}
