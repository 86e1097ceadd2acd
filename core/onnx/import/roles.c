// Shape arithmetic runs on the host, where a plan's capture can read it. Everything else runs on the device.
#include "core/autograd/autograd.h"
#include "core/graph/graph.h"
#include "core/onnx/import/model.h"

// A loop hands values back to its start, so one sweep over the nodes may not tell all. Real models need two or three.
enum { MOST_SWEEPS = 16 };

static void mark_inputs(OnnxModel *model) {
    for (int position = 0; position < model->nodes.count; position++) {
        const OnnxNode *node = &model->nodes.items[position];
        for (int i = 0; i < node->input_count; i++) {
            if (node->inputs[i] == ABSENT)
                continue;
            const InputPort port = operator_input(node->kind, i);
            OnnxValue *value = &model->values.items[node->inputs[i]];
            value->read |= port.read;
            value->statistic |= port.statistic;
            value->quantization |= port.quantization;
        }
    }
}

static bool gives_known(const OnnxModel *model, const OnnxNode *node) {
    bool known = !node->kind->random;
    for (int i = 0; known && i < node->input_count; i++)
        known = node->inputs[i] == ABSENT || model->values.items[node->inputs[i]].known ||
                operator_input(node->kind, i).form_only;
    return known;
}

// True if a handover has changed anything.
static bool sweep_known(OnnxModel *model, bool trusts_handovers) {
    OnnxValue *values = model->values.items;
    bool changed = false;
    for (int position = 0, next = 0; position <= model->nodes.count; position++) {
        for (; next < model->handovers.count && model->handovers.items[next].position == position; next++) {
            const Handover *handover = &model->handovers.items[next];
            const bool known = trusts_handovers && values[handover->from].known;
            changed |= values[handover->to].known && !known;
            values[handover->to].known &= known;
        }
        const OnnxNode *node = position < model->nodes.count ? &model->nodes.items[position] : NULL;
        if (node && !node->kind->wiring && !gives_known(model, node))
            for (int i = 0; i < node->output_count; i++)
                values[node->outputs[i]].known = false;
    }
    return changed;
}

static void find_known(OnnxModel *model) {
    int sweeps = 0;
    while (sweep_known(model, sweeps < MOST_SWEEPS))
        sweeps++;
}

// A scale or zero point that is one number is best known on the host, where it can be folded into others.
static bool may_be_one_number(Scope *outer, Tensor *tensor) {
    if (!tensor || tensor->rank != 1 || !tensor->shape[0] || tensor->shape[0] > LONGEST_HOST_PARAMETER)
        return !tensor;
    Scope scope;
    scope_nest(&scope, outer);
    const size_t size = (size_t)dtype_size(tensor->dtype), count = (size_t)tensor->shape[0];
    char *values = scope_allocate(&scope, count, size);
    tensor_read(&scope, tensor, values);
    const bool uniform = !scope.error && memcmp(values, values + size, (count - 1) * size) == 0;
    return scope_check(outer, scope_close(&scope)) && uniform;
}

// Whether the value is computed from extents and plain numbers in at most `steps` nodes. `makers` gives each value's.
static bool follows_from_extents(const OnnxModel *model, const OnnxNode *const *makers, int value, int steps) {
    const Tensor *constant = model->values.items[value].tensor;
    const OnnxNode *node = makers[value];
    if (constant)
        return !constant->rank ||
               (element_count(constant) == 1 && model->values.items[value].source == SOURCE_CONSTANT);
    if (!node || !steps || !is_listed("Cast Div Gather Pow Reciprocal Shape Slice Sqrt Squeeze", node->kind->name))
        return false;
    bool follows = true;
    for (int i = 0; i < node->input_count && follows; i++) {
        const InputPort port = operator_input(node->kind, i);
        follows = node->inputs[i] == ABSENT || port.form_only || port.read ||
                  follows_from_extents(model, makers, node->inputs[i], steps - 1);
    }
    return follows;
}

// Exporters compute attention's scale from the size of a head. On the host it is a plain number, which a fused op
// takes.
static void find_scales(Scope *scope, OnnxModel *model) {
    enum { MOST_STEPS = 10 };
    const OnnxNode **makers = (const OnnxNode **)scope_allocate(scope, (size_t)model->values.count, sizeof *makers);
    for (int position = 0; makers && position < model->nodes.count; position++) {
        const OnnxNode *node = &model->nodes.items[position];
        for (int i = 0; i < node->output_count; i++)
            makers[node->outputs[i]] = node;
        // The same goes for the 0 that they put in place of NaN in the probabilities.
        const OnnxNode *test = is_listed("Where", node->kind->name) ? makers[node->inputs[0]] : NULL;
        if (test && is_listed("IsNaN", test->kind->name))
            model->values.items[node->inputs[1]].steers |= follows_from_extents(model, makers, node->inputs[1], 0);
        for (int i = 0; i < node->input_count && is_listed("Div Mul", node->kind->name); i++) {
            const int value = node->inputs[i];
            if (value != ABSENT && makers[value] && is_listed("Div Pow Reciprocal Sqrt", makers[value]->kind->name))
                model->values.items[value].steers |=
                    model->values.items[value].known && follows_from_extents(model, makers, value, MOST_STEPS);
        }
    }
}

static void steer_node(OnnxValue *values, OnnxNode *node) {
    for (int i = 0; i < node->output_count && !node->kind->wiring; i++)
        node->steers |= values[node->outputs[i]].steers;
    for (int i = 0; node->steers && i < node->input_count; i++)
        if (node->inputs[i] != ABSENT && !operator_input(node->kind, i).form_only)
            values[node->inputs[i]].steers |= values[node->inputs[i]].known;
}

// Backwards. True if a handover has changed anything.
static bool sweep_steering(OnnxModel *model) {
    OnnxValue *values = model->values.items;
    bool changed = false;
    for (int position = model->nodes.count, next = model->handovers.count - 1; position >= 0; position--) {
        if (position < model->nodes.count)
            steer_node(values, &model->nodes.items[position]);
        for (; next >= 0 && model->handovers.items[next].position == position; next--) {
            const Handover *handover = &model->handovers.items[next];
            changed |= values[handover->to].steers && !values[handover->from].steers;
            values[handover->from].steers |= values[handover->to].steers;
        }
    }
    return changed;
}

static void spread_steering(OnnxModel *model) {
    int sweeps = 0;
    while (sweeps < MOST_SWEEPS && sweep_steering(model))
        sweeps++;
}

static void find_steering(Scope *scope, OnnxModel *model) {
    for (int i = 0; i < model->nodes.count; i++)
        model->nodes.items[i].steers = false;
    for (int i = 0; i < model->values.count; i++) {
        OnnxValue *value = &model->values.items[i];
        value->steers =
            value->known && (value->read || (value->quantization && may_be_one_number(scope, value->tensor)));
    }
    spread_steering(model);
}

// Counts as known whatever is so along some choice of branches.
static void widen_known(OnnxModel *model) {
    OnnxValue *values = model->values.items;
    for (int position = 0, next = 0; position <= model->nodes.count; position++) {
        for (; next < model->handovers.count && model->handovers.items[next].position == position; next++) {
            const Handover *handover = &model->handovers.items[next];
            values[handover->to].known |= handover->chosen && values[handover->from].known;
        }
        const OnnxNode *node = position < model->nodes.count ? &model->nodes.items[position] : NULL;
        for (int i = 0; node && !node->kind->wiring && i < node->output_count; i++)
            values[node->outputs[i]].known |= gives_known(model, node);
    }
}

// Settings are not state: scalars, and what leads to something that the host reads, even along only one branch.
// This decides the keys of checkpoints, so it must not change for a model that loads.
static void find_settings(Scope *scope, OnnxModel *model) {
    find_known(model);
    widen_known(model);
    find_steering(scope, model);
    for (int i = 0; i < model->values.count; i++) {
        OnnxValue *value = &model->values.items[i];
        value->on_host = value->tensor && (value->steers || value->tensor->rank == 0);
    }
}

// `users` has the current node at each depth. What a subgraph reads from outside must last until its node has ended.
static void find_last_uses(OnnxModel *model, const Subgraph *graph, int *users) {
    OnnxValue *values = model->values.items;
    for (int position = graph->first; position < graph->end; position += 1 + model->nodes.items[position].inner_count) {
        const OnnxNode *node = &model->nodes.items[position];
        users[graph->depth] = position;
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i] != ABSENT)
                values[node->inputs[i]].last_use = users[values[node->inputs[i]].depth];
        for (int i = 0; i < node->output_count; i++)
            values[node->outputs[i]].last_use = position;
        for (int i = 0; i < node->option_count; i++)
            if (node->options[i].graph)
                find_last_uses(model, node->options[i].graph, users);
    }
    users[graph->depth] = ABSENT;
    for (int i = 0; i < graph->outputs.count; i++)
        values[graph->outputs.items[i].value].last_use = users[values[graph->outputs.items[i].value].depth];
}

static void list_drops(OnnxModel *model) {
    find_last_uses(model, &(Subgraph){.end = model->nodes.count, .outputs = model->outputs}, (int[MAX_NESTING + 1]){0});
    for (int position = 0; position < model->nodes.count; position++)
        model->nodes.items[position].first_drop = ABSENT;
    for (int i = 0; i < model->values.count; i++) {
        OnnxValue *value = &model->values.items[i];
        if (value->tensor || value->last_use == ABSENT) // a loop needs its stored tensors again
            continue;
        value->next_drop = model->nodes.items[value->last_use].first_drop;
        model->nodes.items[value->last_use].first_drop = i;
    }
}

// Takes the tensor's memory to the device, and makes it part of the layer's state.
static void add_state(Loader *loader, Layer *layer, int number, Tensor *tensor) {
    OnnxModel *model = loader->model;
    const OnnxValue *value = &model->values.items[number];
    const bool learns = value->source == SOURCE_INITIALIZER && dtype_is_float(tensor->dtype) && !value->statistic &&
                        !value->quantization;
    Scope scope;
    scope_nest(&scope, loader->scope);
    tensor_set_data(&scope, tensor, to_device(&scope, tensor, model->device));
    scope_check(&scope, tensor_set_requires_grad(tensor, learns));
    Text name = {0};
    text_add(&name, "%s", value->name);
    while (!name.failed &&
           (dict_get(layer->parameters, text_chars(&name)) || dict_get(layer->buffers, text_chars(&name))))
        text_add(&name, "_%d", number); // two branches may use one name
    scope_check(&scope, name.failed ? out_of_memory()
                                    : dict_set(learns ? layer->parameters : layer->buffers, text_chars(&name), tensor));
    text_free(&name);
    model->first_state = model->first_state ? model->first_state : tensor;
    scope_check(loader->scope, scope_close(&scope));
}

void assign_roles(Loader *loader, Layer *layer) {
    OnnxModel *model = loader->model;
    mark_inputs(model);
    find_settings(loader->scope, model);
    find_known(model); // narrows it again
    find_steering(loader->scope, model);
    find_scales(loader->scope, model);
    spread_steering(model);
    list_drops(model);
    for (int i = 0; i < model->values.count && !loader->scope->error; i++) {
        OnnxValue *value = &model->values.items[i];
        value->file_dtype = value->tensor ? value->tensor->dtype : 0;
        if (value->tensor && (value->on_host || value->steers) && value->tensor->device != model->host)
            tensor_set_data(loader->scope, value->tensor, to_device(loader->scope, value->tensor, model->host));
        if (!is_state(value))
            continue;
        value->on_host = value->steers;
        Tensor *state = value->on_host ? add_mirror(loader, value->tensor) : value->tensor;
        if (state)
            add_state(loader, layer, i, state);
    }
}
