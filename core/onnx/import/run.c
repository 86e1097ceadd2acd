// A model's forward pass.
#include "core/io/nested/value.h"
#include "core/onnx/import/model.h"
#include "core/onnx/quantized/deferred.h"

// A loop that never ends could not be interrupted, so a pass has a limit on the iterations of all its loops together.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
enum { MOST_ITERATIONS = 1000 };
#else
enum { MOST_ITERATIONS = 1000000 };
#endif

struct Pass {
    const OnnxModel *model;
    Slot *slots; // one for each value, with a reference
    Device *device;
    bool training;
    Watcher *watcher; // may be null
    int iterations;
};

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
static void evaluate(Scope *scope, Slot *slot) {
    if (slot->deferred && !slot->tensor)
        slot->tensor = retain(slot_values(scope, *slot));
}

static bool check_kinds(const Task *task) {
    for (int i = 0; i < task->node->input_count; i++) {
        const InputPort port = operator_input(task->node->kind, i);
        const SlotKind given = input_slot(task, i).kind, wanted = port.sequence ? SLOT_SEQUENCE : SLOT_TENSOR;
        REQUIRE(task->scope, given == wanted || port.any_kind, BK_ERROR_TYPE, "input %d is %s, but must be %s", i,
                slot_kind_text(given), slot_kind_text(wanted));
    }
    return !task->scope->error;
}

static void run_task(Task *task, Pass *pass) {
    Scope *scope = task->scope;
    if (!task->node->kind->quantizes) {
        if (run_on_integers(task))
            return;
        for (int i = 0; i < task->node->input_count; i++)
            if (task->node->inputs[i] != ABSENT)
                evaluate(scope, &pass->slots[task->node->inputs[i]]);
        if (!task->node->kind->wiring)
            choose_precision(task, pass->model);
    }
    // TF32 has float16's precision and float32's range.
    const int64_t tf32 = mode_swap(scope, BK_MODE_TF32, task->half_type ? 1 : scope->context->modes[BK_MODE_TF32]);
    if (task->on_host)
        run_on_host(task);
    else
        task->node->kind->run(task);
    mode_swap(scope, BK_MODE_TF32, tf32);
}

static Slot result_of(const Task *task, int position) {
    if (task->handed)
        return position < task->handed->slots.count ? task->handed->slots.items[position] : (Slot){0};
    Slot made = task_output(task, position);
    made.on_host = task->on_host;
    made.widened = made.tensor && is_widened(task, position);
    return made;
}

static void run_node(Scope *outer, Pass *pass, const OnnxNode *node) {
    Scope scope;
    scope_nest(&scope, outer);
    const bool on_host = !node->kind->wiring && runs_on_host(pass, node);
    Task task = {&scope,         node,        pass->model->opset, on_host ? pass->model->host : pass->device,
                 pass->training, pass->slots, .on_host = on_host, .pass = pass};
    Tensor *few[MAX_FIXED_OUTPUTS] = {0};
    task.out = node->output_count <= COUNT_OF(few)
                   ? few
                   : scope_allocate(&scope, (size_t)node->output_count, sizeof(Tensor *));
    Deferred *few_deferred[MAX_FIXED_OUTPUTS] = {0};
    if (!on_host)
        task.deferred =
            task.out == few ? few_deferred : scope_allocate(&scope, (size_t)node->output_count, sizeof(Deferred *));
    if (check_kinds(&task))
        run_task(&task, pass);
    const bool was_quantized = reads_quantized(&task);
    for (int i = 0; i < node->output_count && !scope.error; i++) {
        Slot made = result_of(&task, i);
        made.was_quantized |= was_quantized;
        if (REQUIRE(&scope, slot_is_given(made), BK_ERROR_FORMAT, "it has no output %d", i))
            set_slot(&pass->slots[node->outputs[i]], made);
    }
    if (pass->watcher && !scope.error)
        pass->watcher->after_node(pass->watcher, &task);
    const char *name = *node->name ? node->name : pass->model->values.items[node->outputs[0]].name;
    scope_check(outer, error_prefix(scope_close(&scope), "%s node \"%s\"", node->kind->name, name));
}

static void run_nodes(Scope *scope, Pass *pass, int position, int end) {
    while (position < end && !scope->error) {
        const OnnxNode *node = &pass->model->nodes.items[position];
        run_node(scope, pass, node);
        for (int value = node->first_drop; value != ABSENT; value = pass->model->values.items[value].next_drop)
            set_slot(&pass->slots[value], (Slot){0});
        position += 1 + node->inner_count;
    }
}

// ---- Subgraphs ----

static void drop_own_values(Pass *pass, const Subgraph *graph, OnnxPorts ports) {
    for (int i = 0; i < ports.count; i++) {
        const OnnxValue *value = &pass->model->values.items[ports.items[i].value];
        if (value->depth == graph->depth && !value->tensor)
            set_slot(&pass->slots[ports.items[i].value], (Slot){0});
    }
}

void run_subgraph(const Task *task, const Subgraph *graph, const Slot *inputs, SlotList *results) {
    Pass *pass = task->pass;
    if (task->scope->error)
        return;
    for (int i = 0; i < graph->inputs.count; i++)
        set_slot(&pass->slots[graph->inputs.items[i].value], inputs[i]);
    slot_list_clear(results);
    run_nodes(task->scope, pass, graph->first, graph->end);
    for (int i = 0; i < graph->outputs.count && !task->scope->error; i++) {
        Slot *slot = &pass->slots[graph->outputs.items[i].value];
        evaluate(task->scope, slot);
        slot_list_add(task->scope, results, *slot);
    }
    drop_own_values(pass, graph, graph->inputs);
    drop_own_values(pass, graph, graph->outputs);
}

bool count_iteration(const Task *task) {
    return REQUIRE(task->scope, task->pass->iterations++ < MOST_ITERATIONS, BK_ERROR_UNSUPPORTED,
                   "the model's loops pass the limit of %d iterations in one call", MOST_ITERATIONS);
}

Slot host_slot(const Task *task, DType dtype, int rank, int64_t value) {
    int64_t element = 0;
    store_int(&element, dtype, 0, value);
    Observer *paused = capture_pause(task->scope);
    Tensor *made = tensor_from_host(task->scope, &(Spec){dtype, rank, {1}, task->pass->model->host}, &element);
    capture_resume(task->scope, paused);
    return (Slot){made, .on_host = true};
}

// ---- The whole model ----

static void set_inputs(Scope *scope, Pass *pass, Arguments inputs) {
    for (int port = 0, next = 0; port < inputs.port_count; next += tensors_at(inputs, port++)) {
        const int length = length_at(inputs, port);
        SlotList *list = length >= 0 ? slot_list_new(scope) : NULL;
        for (int i = 0; i < length; i++)
            slot_list_add(scope, list, (Slot){inputs.tensors.items[next + i]});
        set_slot(&pass->slots[pass->model->inputs.items[port].value],
                 length == ONE_TENSOR       ? (Slot){inputs.tensors.items[next]}
                 : length == EMPTY_OPTIONAL ? (Slot){.kind = SLOT_EMPTY_OPTIONAL}
                                            : sequence_of(list));
    }
}

// The caller may change an output in place, so it must not be a view of what the model holds.
static Tensor *as_output(Scope *scope, const Pass *pass, Slot slot) {
    const OnnxModel *model = pass->model;
    Tensor *result = slot_on_device(scope, slot, pass->device);
    result = slot.widened ? cast(scope, result, BK_F16) : result;
    for (int i = 0; i < model->values.count; i++)
        if (model->values.items[i].tensor && model->values.items[i].tensor->storage == result->storage)
            result = call_named(scope, "clone", TENSORS(result), NO_ATTRS);
    return call_named(scope, "contiguous", TENSORS(result), NO_ATTRS);
}

static Arguments take_outputs(Scope *scope, const Pass *pass, int count) {
    int *lengths = scope_allocate(scope, (size_t)count, sizeof *lengths);
    Arguments outputs = {.port_count = count, .lengths = lengths};
    size_t total = 0;
    for (int port = 0; port < count && !scope->error; port++) {
        const Slot slot = pass->slots[pass->model->outputs.items[port].value];
        lengths[port] = slot.kind == SLOT_TENSOR     ? ONE_TENSOR
                        : slot.kind == SLOT_SEQUENCE ? slot.length
                                                     : EMPTY_OPTIONAL;
        total += (size_t)tensors_at(outputs, port);
    }
    REQUIRE(scope, total <= MAX_NESTED_VALUES, BK_ERROR_UNSUPPORTED,
            "the model's outputs hold more than the limit of %d tensors", MAX_NESTED_VALUES);
    Tensor **tensors = (Tensor **)scope_allocate(scope, total, sizeof(Tensor *));
    outputs.tensors.items = tensors;
    for (int port = 0; port < count && !scope->error; port++) {
        const Slot slot = pass->slots[pass->model->outputs.items[port].value];
        for (int i = 0; i < tensors_at(outputs, port); i++)
            tensors[outputs.tensors.count++] = as_output(scope, pass, slot.list ? element_at(slot, i) : slot);
    }
    return scope->error ? (Arguments){0} : outputs;
}

static Arguments run_pass(Scope *scope, Layer *layer, Arguments inputs, int output_count, Watcher *watcher) {
    const OnnxModel *model = layer->data;
    check_call(scope, model, inputs, output_count);
    refresh_mirrors(scope, model);
    Pass pass = {model, scope_allocate(scope, (size_t)model->values.count, sizeof(Slot)),
                 .training = layer_trains(scope, layer), watcher};
    if (scope->error)
        return (Arguments){0};
    pass.device = model->first_state     ? model->first_state->device
                  : inputs.tensors.count ? inputs.tensors.items[0]->device
                                         : model->device;
    for (int i = 0; i < model->values.count; i++) {
        const OnnxValue *value = &model->values.items[i];
        set_slot(&pass.slots[i], (Slot){value->tensor, value->on_host, !value->on_host});
    }
    set_inputs(scope, &pass, inputs);
    run_nodes(scope, &pass, 0, model->nodes.count);
    const Arguments outputs = take_outputs(scope, &pass, output_count);
    for (int i = 0; i < model->values.count; i++)
        set_slot(&pass.slots[i], (Slot){0});
    return outputs;
}

Arguments call_model(Scope *scope, Layer *layer, Arguments inputs, int output_count) {
    return run_pass(scope, layer, inputs, output_count, NULL);
}

void run_model(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    take_tensors(scope, layer->data, call_model(scope, layer, plain_arguments(inputs), output_count), outputs);
}

void watch_model(Scope *scope, Layer *layer, Tensors inputs, Watcher *watcher) {
    run_pass(scope, layer, plain_arguments(inputs), 0, watcher);
}
