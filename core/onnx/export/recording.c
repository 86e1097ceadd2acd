#include "core/onnx/export/recording.h"

#include "core/plan/plan.h"
#include "core/tensor/observer.h"

enum { MOST_FIXED_INPUTS = 8 };

static void destroy_recording(void *object) {
    Recording *recording = object;
    for (int i = 0; i < recording->values.count; i++) {
        release(recording->values.items[i].handle);
        release(recording->values.items[i].constant);
    }
    release(scope_close(&recording->memory));
    free(recording->values.items);
    free(recording->calls.items);
    free(recording->inputs.items);
    free(recording->outputs.items);
    table_free(&recording->current);
    table_free(&recording->storages);
    free(recording);
}

const ObjectKind recording_kind = {"recording", destroy_recording};

static Recording *recording_of(const Scope *scope) {
    return scope->context->observer ? (Recording *)scope->context->observer->recorder : NULL;
}

static void *keep_memory(Scope *scope, size_t count, size_t item_bytes) {
    void *memory = scope_allocate(&recording_of(scope)->memory, count, item_bytes);
    return scope_check_memory(scope, memory) ? memory : NULL;
}

static uint64_t version_of(const Tensor *tensor) { return tensor->storage ? tensor->storage->version : 0; }

static int add_value(Scope *scope, Tensor *handle, Tensor *constant, int call, int view_call) {
    Recording *recording = recording_of(scope);
    const int value = recording->values.count;
    const NotedValue noted = {spec_of(handle), handle, constant, version_of(handle), call, view_call};
    if (scope->error || !scope_check_memory(scope, ARRAY_PUSH(&recording->values, noted)))
        return NOTHING;
    retain(handle);
    retain(constant);
    scope_check_memory(scope, table_put(&recording->current, handle, value));
    if (handle->storage && table_find(&recording->storages, handle->storage) < 0)
        scope_check_memory(scope, table_put(&recording->storages, handle->storage, value));
    return value;
}

// Whether a handle that no noted call made holds what it held before the pass began.
static bool is_outside(const Scope *scope, const Tensor *tensor) {
    const Recording *recording = recording_of(scope);
    const int first = table_find(&recording->storages, tensor->storage);
    if (first < 0)
        return tensor->birth != capture_birth(scope) || !tensor->storage->buffer->pending;
    const NotedValue *value = &recording->values.items[first];
    return value->constant == value->handle && value->version == version_of(tensor);
}

static int find_value(Scope *scope, Tensor *tensor) {
    const Recording *recording = recording_of(scope);
    if (!tensor->storage) // each use of a number is a value, however the caller reuses handles
        return add_value(scope, tensor, tensor, NOTHING, NOTHING);
    const int value = table_find(&recording->current, tensor);
    if (value >= 0)
        return REQUIRE(
                   scope, recording->values.items[value].version == version_of(tensor), BK_ERROR_UNSUPPORTED,
                   "export cannot follow a tensor of shape %s that was changed in place through another tensor on the "
                   "same memory. Make that change out of place",
                   SHAPE_TEXT(tensor))
                   ? value
                   : NOTHING;
    if (!REQUIRE(scope, is_outside(scope, tensor), BK_ERROR_UNSUPPORTED,
                 "export cannot tell how a tensor of shape %s was made: it comes from no op, but from a gradient, an "
                 "uncommon operator of a loaded model, or another view of an input",
                 SHAPE_TEXT(tensor)))
        return NOTHING;
    return add_value(scope, tensor, tensor, NOTHING, NOTHING);
}

static void recording_note_constant(Scope *scope, Tensor *copy, Tensor *constant) {
    add_value(scope, copy, constant, NOTHING, NOTHING);
}

// Gives its number, with every input and output NOTHING.
static int add_call(Scope *scope, NotedCall call) {
    Recording *recording = recording_of(scope);
    const int room = MAX(call.input_count, MOST_FIXED_INPUTS);
    call.inputs = keep_memory(scope, (size_t)room, sizeof(int));
    for (int i = 0; call.inputs && i < room; i++)
        call.inputs[i] = NOTHING;
    return call.inputs && scope_check_memory(scope, ARRAY_PUSH(&recording->calls, call)) ? recording->calls.count - 1
                                                                                         : NOTHING;
}

static int recording_open_call(Scope *scope, const Op *op, Tensors inputs) {
    const int64_t *modes = scope->context->modes;
    REQUIRE(scope, !op->autocast || !(modes[BK_MODE_AUTOCAST_CPU] || modes[BK_MODE_AUTOCAST_CUDA]),
            BK_ERROR_UNSUPPORTED,
            "export cannot follow autocast. Switch it off, or convert the model to the half type");
    const int call = add_call(scope, (NotedCall){op, .promoted = promoted_type(inputs), .input_count = inputs.count});
    for (int i = 0; i < inputs.count && !scope->error; i++)
        if (inputs.items[i])
            recording_of(scope)->calls.items[call].inputs[i] = find_value(scope, inputs.items[i]);
    return call;
}

// Gives a new value to each tensor that the changed one is a view of.
static void store_through_views(Scope *scope, int changed, uint64_t version_before) {
    Recording *recording = recording_of(scope);
    while (!scope->error && recording->values.items[changed].view_call != NOTHING) {
        const NotedCall view = recording->calls.items[recording->values.items[changed].view_call];
        const int whole = table_find(&recording->current, recording->values.items[view.inputs[0]].handle);
        const NotedValue before = recording->values.items[whole];
        if (before.version != version_before || view.output_count != 1)
            return;
        const int call =
            add_call(scope, (NotedCall){view.op, view.attrs, view.promoted, .input_count = 2, .stores = true});
        int *output = keep_memory(scope, 1, sizeof *output);
        if (scope->error)
            return;
        NotedCall *store = &recording->calls.items[call];
        store->inputs[0] = whole;
        store->inputs[1] = changed;
        store->outputs = output;
        store->output_count = 1;
        changed = *output = add_value(scope, before.handle, NULL, call, before.view_call);
    }
}

static void recording_close_call(Scope *scope, int call, Attrs attrs, Tensors outputs, bool in_place) {
    Recording *recording = recording_of(scope);
    if (scope->error)
        return;
    NotedCall *noted = &recording->calls.items[call];
    Attr resolved[MAX_ATTRS];
    attrs = attrs_resolve(scope, noted->op->attrs, attrs, resolved);
    Attr *kept = keep_memory(scope, (size_t)attrs.count, sizeof *kept);
    noted->outputs = keep_memory(scope, (size_t)outputs.count, sizeof(int));
    if (scope->error)
        return;
    noted->attrs = (Attrs){memcpy(kept, resolved, (size_t)attrs.count * sizeof *kept), attrs.count};
    const NotedValue first = noted->inputs[0] == NOTHING ? (NotedValue){0} : recording->values.items[noted->inputs[0]];
    for (; noted->output_count < outputs.count; noted->output_count++) {
        Tensor *output = outputs.items[noted->output_count];
        const bool is_view = output && first.handle && output->storage == first.handle->storage;
        const int view_call = !is_view ? NOTHING : output == first.handle ? first.view_call : call;
        noted->outputs[noted->output_count] = output ? add_value(scope, output, NULL, call, view_call) : NOTHING;
    }
    if (in_place && !scope->error)
        store_through_views(scope, noted->outputs[0], first.version);
}

static void add_port(Scope *scope, NotedPorts *ports, const char *name, int value) {
    char *copy = keep_memory(scope, strlen(name) + 1, 1);
    if (copy && REQUIRE(scope, *name, BK_ERROR_ARGUMENT, "an input or output has an empty name"))
        scope_check_memory(scope, ARRAY_PUSH(ports, (NotedPort){memcpy(copy, name, strlen(name) + 1), value}));
}

void recording_begin(Scope *scope, const Dict *inputs) {
    Plan *plan = NULL;
    if (!REQUIRE(scope, !scope->context->observer, BK_ERROR_CAPTURE, "the context is already capturing"))
        return;
    Recording *recording = scope_own(scope, object_new(&recording_kind, sizeof *recording));
    if (recording && scope_check(scope, plan_new(&plan)) && scope_own(scope, plan))
        plan_begin(scope, plan, 0, NO_TENSORS, NULL);
    if (scope->error)
        return;
    recording->recorder.open_call = recording_open_call;
    recording->recorder.close_call = recording_close_call;
    recording->recorder.add_constant = recording_note_constant;
    scope->context->observer->recorder = retain(recording);
    for (int i = 0; i < inputs->tensors.count; i++) {
        const DictEntry *entry = &inputs->tensors.items[i];
        REQUIRE(scope, table_find(&recording->current, entry->tensor) < 0, BK_ERROR_ARGUMENT,
                "the input \"%s\" is the same tensor as another. Clone it", entry->name);
        add_port(scope, &recording->inputs, entry->name, add_value(scope, entry->tensor, NULL, NOTHING, NOTHING));
    }
    if (scope->error)
        plan_cancel(scope->context);
}

Recording *recording_end(Scope *scope, const Dict *outputs) {
    Recording *recording = recording_of(scope);
    if (!REQUIRE(scope, recording, BK_ERROR_CAPTURE, "the context is not recording"))
        return NULL;
    if (outputs) {
        REQUIRE(scope, outputs->tensors.count, BK_ERROR_ARGUMENT, "a model needs an output");
        for (int i = 0; i < outputs->tensors.count && !scope->error; i++)
            add_port(scope, &recording->outputs, outputs->tensors.items[i].name,
                     find_value(scope, outputs->tensors.items[i].tensor));
        scope_own(scope, retain(recording));
    }
    plan_cancel(scope->context);
    return outputs && !scope->error ? recording : NULL;
}
