// The one path of every op call: checks, autocast, the op itself, and its node.
#include "core/autograd/node.h"
#include "core/launch/placement.h"
#include "core/ops/complex/complex.h"

enum { FEW = 12 };

// One name of an op's `inputs` or `outputs`.
typedef struct {
    const char *name;
    int length;
    bool optional, takes_number, repeats;
} Port;

// Moves `*list` past the port, unless that repeats.
static Port next_port(const char **list) {
    Port port = {*list};
    const char *at = *list;
    for (; *at && *at != ','; at++) {
        port.optional |= *at == '?';
        port.takes_number |= *at == '~';
        port.repeats |= *at == '.';
        port.length += *at != '?' && *at != '~' && *at != '.';
    }
    while (*at == ',' || *at == ' ')
        at++;
    if (!port.repeats)
        *list = at;
    return port;
}

// How many there are when `given` are passed: at least all that do not repeat.
static int count_ports(const char *list, int given, bool *repeats) {
    int count = 0;
    for (*repeats = false; *list && !*repeats; count++)
        *repeats = next_port(&list).repeats;
    return *repeats ? MAX(count, given) : count;
}

// A call in progress, with room for the usual numbers of tensors.
typedef struct {
    Call call;
    Tensor **in;
    bool *wants;
    int output_room;
    Attr attrs[MAX_ATTRS];
    Tensor *few_in[FEW], *few_out[FEW];
    bool few_wants[FEW];
} Frame;

static void check_inputs(Scope *scope, const Op *op, Tensors inputs) {
    const char *list = op->inputs ? op->inputs : "";
    for (int i = 0; i < inputs.count; i++) {
        const Port port = next_port(&list);
        const Tensor *input = inputs.items[i];
        REQUIRE(scope, input || port.optional, BK_ERROR_ARGUMENT, "the input '%.*s' is missing", port.length,
                port.name);
        REQUIRE(scope, !input || input->device || port.takes_number, BK_ERROR_ARGUMENT,
                "the input '%.*s' must be a tensor, not a plain number", port.length, port.name);
    }
    const Tensor *first = inputs.count ? inputs.items[0] : NULL;
    if (first && op->types != ANY_TYPE)
        REQUIRE(scope, dtype_is_float(first->dtype) == (op->types == FLOAT_TYPES), BK_ERROR_TYPE,
                "the input has type %s, but must have %s type", dtype_name(first->dtype),
                op->types == FLOAT_TYPES ? "a floating" : "an integer");
}

static void apply_autocast(Scope *scope, const Op *op, Tensor **inputs, int count) {
    for (int i = 0; i < count && !scope->error; i++) {
        Tensor *input = inputs[i];
        if (!input || !input->device || !dtype_is_float(input->dtype) || input->dtype == BK_F64)
            continue;
        const bool on_gpu = input->device->backend->is_gpu;
        if (op->autocast == AUTOCAST_GPU_F32 && !on_gpu)
            continue;
        const DType half = (DType)scope->context->modes[on_gpu ? BK_MODE_AUTOCAST_CUDA : BK_MODE_AUTOCAST_CPU];
        if (half && i && i == op->filters)
            prefer_channels_last(scope, input);
        if (half)
            inputs[i] = cast(scope, input, op->autocast == AUTOCAST_LOWER ? half : BK_F32);
    }
}

static bool open_frame(Scope *scope, Frame *frame, const Op *op, Tensors inputs, Attrs attrs, int output_count) {
    bool repeats;
    const int count = count_ports(op->inputs ? op->inputs : "", inputs.count, &repeats);
    frame->output_room = count_ports(op->outputs ? op->outputs : "y", output_count, &repeats);
    if (!REQUIRE(scope, inputs.count <= count, BK_ERROR_ARGUMENT, "%d inputs were given, but it takes (%s)",
                 inputs.count, op->inputs ? op->inputs : "") ||
        !REQUIRE(scope, output_count <= frame->output_room, BK_ERROR_ARGUMENT,
                 "%d outputs were asked for, but it has (%s)", output_count, op->outputs ? op->outputs : "y"))
        return false;
    const bool few = count <= FEW && frame->output_room <= FEW;
    frame->in = few ? frame->few_in : scope_allocate(scope, (size_t)count, sizeof(Tensor *));
    frame->wants = few ? frame->few_wants : scope_allocate(scope, (size_t)count, sizeof(bool));
    Tensor **out = few ? frame->few_out : scope_allocate(scope, (size_t)frame->output_room, sizeof(Tensor *));
    if (scope->error)
        return false;
    for (int i = 0; i < count; i++) {
        frame->in[i] = i < inputs.count ? inputs.items[i] : NULL;
        frame->wants[i] = false;
    }
    memset(out, 0, (size_t)frame->output_room * sizeof(Tensor *));
    frame->call = (Call){
        op, attrs_resolve(scope, op->attrs, attrs, frame->attrs), frame->in, out, count, output_count, frame->wants};
    inputs = (Tensors){frame->in, count};
    check_inputs(scope, op, inputs);
    Device *device = op->any_device ? NULL : common_device(scope, inputs);
    for (int i = 0; i < count && device; i++)
        if (frame->in[i] && frame->in[i]->device)
            frame->in[i] = to_device(scope, frame->in[i], device);
    scope->origin = scope->origin ? scope->origin : op->name;
    if (op->autocast && !scope->inside_op)
        apply_autocast(scope, op, frame->in, count);
    scope->inside_op |= !op->is_composition;
    scope->trains |= tracks_gradients(scope, inputs);
    return !scope->error;
}

// The inputs of the op's formula, in `all`.
static Tensors formula_inputs(Scope *scope, const Call *call, Tensor *all[FORMULA_MAX_INPUTS]) {
    int count = 0;
    for (; count < MIN(call->input_count, FORMULA_MAX_INPUTS); count++)
        all[count] = call->in[count];
    for (int i = 0; i < call->attrs.count && count < FORMULA_MAX_INPUTS; i++)
        if (call->op->attrs[i].type == ATTR_FLOAT)
            all[count++] = number(scope, call->attrs.items[i].floats[0]);
    return (Tensors){all, count};
}

// Attributes do not take part in type promotion.
static FormulaOptions formula_options(const Call *call) {
    const Op *op = call->op;
    const DType promoted = promoted_type((Tensors){call->in, call->input_count});
    const DType compute = op->floating && !dtype_is_float(promoted) ? BK_F32 : promoted;
    return (FormulaOptions){.compute = compute, .dtypes = {op->result ? op->result : compute}};
}

static void run_op(Scope *scope, Call *call) {
    if (call->op->formula) {
        Tensor *all[FORMULA_MAX_INPUTS];
        const FormulaOptions options = formula_options(call);
        call->out[0] = formula_with(scope, call->op->formula, formula_inputs(scope, call, all), &options);
        for (int i = 0; i < call->input_count && call->op->grad; i++)
            call->saved[i] = call->in[i];
    } else {
        call->op->run(scope, call);
    }
}

typedef struct {
    const Op *op;
    int attr_count;
    Attr attrs[];
} Payload;

static void op_rule(Scope *scope, const Backward *step) {
    const Payload *payload = step->payload;
    Call call = {payload->op,
                 {payload->attrs, payload->attr_count},
                 .input_count = step->node->input_count,
                 .output_count = step->node->output_count,
                 .wants_grad = step->wants,
                 .specs = step->specs};
    memcpy(call.saved, step->saved, (size_t)step->node->saved_count * sizeof(Tensor *));
    payload->op->grad(scope, &call, step->dy, step->grads);
}

static void run_tracked(Scope *scope, Frame *frame) {
    Call *call = &frame->call;
    for (int i = 0; i < call->input_count; i++)
        frame->wants[i] = needs_grad(call->in[i]);
    mode_swap(scope, BK_MODE_GRAD, 0);
    run_op(scope, call);
    mode_swap(scope, BK_MODE_GRAD, 1);
    for (int i = 0; i < frame->output_room; i++)
        for (int j = 0; j < call->input_count; j++)
            if (call->out[i] && call->out[i] == call->in[j])
                call->out[i] = detach(scope, call->out[i]);
    int saved_count = MAX_SAVED;
    while (saved_count && !call->saved[saved_count - 1])
        saved_count--;
    Node *node = node_new(scope, call->op->name, op_rule, (Tensors){call->in, call->input_count}, frame->output_room,
                          saved_count, sizeof(Payload) + (size_t)call->attrs.count * sizeof(Attr));
    if (!node)
        return;
    Payload *payload = node->payload;
    *payload = (Payload){call->op, call->attrs.count};
    memcpy(payload->attrs, call->attrs.items, (size_t)call->attrs.count * sizeof(Attr));
    node_attach(node, call->out);
    for (int i = 0; i < saved_count; i++)
        node_save(scope, node, i, call->saved[i]);
}

static void run_frame(Scope *scope, Frame *frame) {
    Call *call = &frame->call;
    const uint64_t first = node_sequence_now();
    if (call->op->grad && tracks_gradients(scope, (Tensors){call->in, call->input_count}))
        run_tracked(scope, frame);
    else
        run_op(scope, call);
    for (int i = 0; i < call->output_count && !scope->error; i++) {
        Tensor *output = call->out[i];
        if (output && !output->storage)
            call->out[i] = clone_tensor(scope, output);
        if (output && output->node && output->node->sequence >= first) {
            output->node->name = call->op->name; // what the user called, rather than its last part
            output->node->copy_on_write |= call->op->copy_on_write;
        }
    }
}

static void close_frame(Scope *outer, Scope *inner, const Op *op) {
    bk_error *error = scope_close(inner);
    scope_check(outer, outer->inside_op ? error : error_prefix(error, "%s", op->name));
}

// Whoever listens to a call.
typedef struct {
    const Tracer *tracer;
    const ObserverCalls *observer;
    int traced;
    void *pending;
} Audience;

static Audience announce_call(Scope *scope, const Op *op, Tensors inputs) {
    Audience audience = {op->is_composition ? NULL : tracer_of(scope),
                         observer_of(scope) ? scope->context->observer->calls : NULL};
    audience.pending = audience.observer ? audience.observer->before_call(scope, op, inputs) : NULL;
    audience.traced = audience.tracer ? audience.tracer->open_call(scope, op, inputs) : -1;
    return audience;
}

static void announce_results(Scope *scope, const Audience *audience, Attrs attrs, Tensor **results, int count,
                             bool in_place) {
    if (audience->pending)
        audience->observer->after_call(scope, audience->pending, attrs, count ? results : &(Tensor *){NULL}, in_place);
    if (audience->traced >= 0)
        audience->tracer->close_call(scope, audience->traced, attrs, (Tensors){results, count}, in_place);
}

void call_op_outputs(Scope *scope, const Op *op, Tensors inputs, Attrs attrs, Tensor **outputs, int output_count) {
    if (is_complex_call(scope, op, inputs, attrs)) {
        lower_complex_call(scope, op, inputs, attrs, outputs, output_count);
        return;
    }
    const Audience audience = announce_call(scope, op, inputs);
    Observer *paused = NULL;
    if (audience.traced >= 0 && op->sized_by_values) {
        inputs = audience.tracer->example_inputs(scope, audience.traced);
        paused = capture_pause(scope);
    }
    if (!scope->error) {
        Scope inner;
        Frame frame;
        scope_nest(&inner, scope);
        if (open_frame(&inner, &frame, op, inputs, attrs, output_count))
            run_frame(&inner, &frame);
        for (int i = 0; i < output_count && !inner.error; i++)
            outputs[i] = frame.call.out[i] ? scope_own(scope, retain(frame.call.out[i])) : NULL;
        close_frame(scope, &inner, op);
    }
    if (paused)
        capture_resume(scope, paused);
    announce_results(scope, &audience, attrs, outputs, output_count, false);
    for (int i = 0; i < output_count && scope->error; i++)
        outputs[i] = failed_tensor();
}

Tensor *call_op(Scope *scope, const Op *op, Tensors inputs, Attrs attrs) {
    Tensor *output = NULL;
    call_op_outputs(scope, op, inputs, attrs, &output, 1);
    return output;
}

Tensor *call_named(Scope *scope, const char *name, Tensors inputs, Attrs attrs) {
    const Op *op = op_find(name);
    if (!REQUIRE(scope, op, BK_ERROR_ARGUMENT, "there is no op named '%s'", name))
        return failed_tensor();
    return call_op(scope, op, inputs, attrs);
}

static bool check_storable(Scope *scope, const Tensor *target, DType dtype) {
    const bool loses =
        (dtype_is_float(dtype) && !dtype_is_float(target->dtype)) || (dtype != BK_BOOL && target->dtype == BK_BOOL);
    return REQUIRE(scope, !loses, BK_ERROR_TYPE, "a result of type %s cannot be stored in place in a tensor of type %s",
                   dtype_name(dtype), dtype_name(target->dtype));
}

static void run_in_place(Scope *scope, Frame *frame, Tensor *target) {
    Call *call = &frame->call;
    const Tensors inputs = {call->in, call->input_count};
    const bool tracked = tracks_gradients(scope, inputs);
    if (!REQUIRE(scope, target, BK_ERROR_ARGUMENT, "there is no input to change in place") ||
        !check_in_place(scope, target, tracked && dtype_is_float(target->dtype)))
        return;
    copy_before_write(scope, target);
    if (call->op->in_place && call->in[0] == target) {
        call->op->in_place(scope, call);
    } else if (call->op->formula && !tracked) {
        Tensor *all[FORMULA_MAX_INPUTS];
        FormulaOptions options = formula_options(call);
        options.into[0] = target;
        if (check_storable(scope, target, options.dtypes[0]))
            formula_with(scope, call->op->formula, formula_inputs(scope, call, all), &options);
    } else {
        const uint64_t first = node_sequence_now();
        call->target = !tracked && call->in[0] == target ? target : NULL;
        run_frame(scope, frame);
        Tensor *result = call->out[0];
        if (REQUIRE(scope, result, BK_ERROR_ARGUMENT, "it has no result to store") &&
            check_storable(scope, target, result->dtype) &&
            REQUIRE(scope, has_shape(result, target->rank, target->shape), BK_ERROR_SHAPE,
                    "a result of shape %s cannot be stored in the shape %s", SHAPE_TEXT(result), SHAPE_TEXT(target)))
            store_result(scope, target, result, inputs, first);
    }
}

void call_op_in_place(Scope *scope, const Op *op, Tensors inputs, Attrs attrs) {
    if (is_complex_call(scope, op, inputs, attrs)) {
        lower_complex_call_in_place(scope, op, inputs, attrs);
        return;
    }
    REQUIRE(scope, !op->is_composition && !op->takes_complex, BK_ERROR_UNSUPPORTED,
            "%s: it has no form that works in place", op->name);
    const Audience audience = announce_call(scope, op, inputs);
    if (scope->error)
        return;
    Scope inner;
    Frame frame;
    scope_nest(&inner, scope);
    inner.inside_op = true; // autocast leaves in-place calls alone
    if (open_frame(&inner, &frame, op, inputs, attrs, 1))
        run_in_place(&inner, &frame, inputs.count ? inputs.items[0] : NULL);
    close_frame(scope, &inner, op);
    announce_results(scope, &audience, attrs, &(Tensor *){inputs.count ? inputs.items[0] : NULL}, 1, true);
}
