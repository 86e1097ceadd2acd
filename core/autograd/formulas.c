#include "core/autograd/formulas.h"

#include "core/autograd/node.h"
#include "core/autograd/views.h"
#include "core/formula/request.h"

// The node's saved tensors are the program's inputs, then its outputs, where the derivative reads them.
typedef struct {
    const Program *program;
    DerivativeKey key; // for gradients of all outputs
    Spec space;
    int64_t reduced_count;
    Layout layouts[]; // of the inputs, which their gradients take too
} Payload;

static void request_run(Scope *scope, const Request *request, Tensor **outputs);

// The axes along which `input` was broadcast.
static uint32_t broadcast_axes(const Spec *space, const Spec *input) {
    uint32_t axes = 0;
    for (int axis = 0; axis < space->rank; axis++) {
        const int own = axis + input->rank - space->rank;
        axes |= (uint32_t)(space->shape[axis] != (own < 0 ? 1 : input->shape[own])) << axis;
    }
    return axes;
}

static Tensor *read_value(Scope *scope, const Backward *step, Reading reading) {
    const Payload *payload = step->payload;
    if (reading.kind == READS_REDUCED_COUNT)
        return number(scope, (double)payload->reduced_count);
    if (reading.kind == READS_OUTPUT_GRAD)
        return step->dy[reading.index];
    return step->saved[reading.index + (reading.kind == READS_OUTPUT ? payload->program->input_count : 0)];
}

// Gradients that sum over the same axes share a kernel, and those that sum over none join the first.
static void formula_rule(Scope *scope, const Backward *step) {
    const Payload *payload = step->payload;
    const int input_count = payload->program->input_count;
    DerivativeKey key = payload->key;
    for (int i = 0; i < input_count; i++)
        key.wanted_inputs &= ~((uint32_t)!step->wants[i] << i);
    for (int i = 0; i < payload->program->output_count; i++)
        key.outputs_with_grad &= ~((uint32_t)!step->dy[i] << i);
    const Derivative *derivative = NULL;
    if (!scope_check(scope, program_derive(payload->program, &key, &derivative)))
        return;
    const Program *program = &derivative->program;
    Request request = {program, .space = payload->space};
    for (int i = 0; i < program->input_count; i++)
        request.inputs[i] = read_value(scope, step, derivative->readings[i]);

    uint32_t remaining = 0, axes[PROGRAM_MAX_INPUTS];
    for (int i = 0; i < input_count; i++) {
        if (program->outputs[i] == NO_TERM)
            continue;
        const Term *term = &program->terms.items[program->outputs[i]];
        axes[i] = broadcast_axes(&payload->space, &step->specs[i]);
        if (!axes[i] && term->code == CODE_LOAD && request.inputs[term->args[0]]->storage)
            step->grads[i] = request.inputs[term->args[0]];
        else
            remaining |= 1U << i;
    }
    for (int most = input_count; remaining && !scope->error;) {
        uint32_t joined = 0;
        request.axes = 0;
        for (int i = 0; i < input_count; i++) {
            const bool joins = remaining >> i & 1 && (!axes[i] || !request.axes || axes[i] == request.axes);
            request.results[i] = (Result){0};
            if (!joins || __builtin_popcount(joined) == most)
                continue;
            request.axes |= axes[i];
            request.results[i] =
                (Result){true, axes[i] ? REDUCE_SUM : REDUCE_NONE, step->specs[i].dtype, payload->layouts[i]};
            joined |= 1U << i;
        }
        request_run(scope, &request, step->grads);
        if (scope->error && scope->error->code == BK_ERROR_UNSUPPORTED && __builtin_popcount(joined) > 1) {
            // Together they were too large for one kernel, and nothing has run.
            release(scope->error);
            scope->error = NULL;
            most = __builtin_popcount(joined) / 2;
        } else {
            remaining &= ~joined;
        }
    }
}

static void track(Scope *scope, const Request *request, Tensor **outputs) {
    const Program *program = request->program;
    DerivativeKey key = {0};
    Tensor *differentiable[PROGRAM_MAX_OUTPUTS] = {0}, *sources[PROGRAM_MAX_INPUTS] = {0};
    uint32_t needing = 0;
    for (int i = 0; i < program->input_count; i++)
        needing |= (uint32_t)needs_grad(request->inputs[i]) << i;
    for (int i = 0; i < program->output_count; i++) {
        const Result *result = &request->results[i];
        if (result->wanted && result->into)
            return;
        if (!result->wanted || !dtype_is_float(result->dtype))
            continue;
        key.stored_outputs |= 1U << i;
        key.reduces[i] = (uint8_t)result->reduce;
        if (program->reaches[i] & needing) {
            key.wanted_inputs |= program->reaches[i] & needing;
            key.outputs_with_grad |= 1U << i;
            differentiable[i] = outputs[i];
        }
    }
    const Derivative *derivative = NULL;
    if (!key.wanted_inputs || !scope_check(scope, program_derive(program, &key, &derivative)))
        return;
    for (int i = 0; i < program->input_count; i++)
        sources[i] = key.wanted_inputs >> i & 1 ? request->inputs[i] : NULL;
    Node *node = node_new(scope, "formula", formula_rule, (Tensors){sources, program->input_count},
                          program->output_count, program->input_count + program->output_count,
                          sizeof(Payload) + (size_t)program->input_count * sizeof(Layout));
    if (!node)
        return;
    Payload *payload = node->payload;
    *payload = (Payload){program, key, request->space, request_reduced_count(request)};
    for (int i = 0; i < program->input_count; i++)
        payload->layouts[i] = sources[i] ? layout_of(sources[i]) : (Layout){0};
    node_attach(node, differentiable);
    for (int i = 0; i < derivative->program.input_count; i++) {
        const Reading reading = derivative->readings[i];
        if (reading.kind == READS_INPUT)
            node_save(scope, node, reading.index, request->inputs[reading.index]);
        else if (reading.kind == READS_OUTPUT)
            node_save(scope, node, program->input_count + reading.index, outputs[reading.index]);
    }
}

// Outputs that are not wanted stay as they are.
static void request_run(Scope *scope, const Request *request, Tensor **outputs) {
    MapCall call;
    if (request_lower(scope, request, outputs, &call))
        submit_map(scope, request->space.device, &call);
    if (!scope->error && tracks_gradients(scope, (Tensors){request->inputs, request->program->input_count}))
        track(scope, request, outputs);
}

static bool request_on_one_device(Scope *scope, const Program *program, Tensors inputs, const FormulaOptions *options,
                                  Request *request) {
    if (!make_request(scope, program, inputs, options, request))
        return false;
    for (int i = 0; i < inputs.count; i++)
        if (request_must_move(request, i))
            request->inputs[i] = to_device(scope, inputs.items[i], request->space.device);
    return !scope->error;
}

// Callers may count on the outputs even when the text was never parsed, so they are counted here from the text.
static int count_outputs(const char *text) {
    int count = 0;
    for (const char *at = strchr(text, ':'); at && at[1]; at = strchr(at + 1, ';')) {
        const char *after_name =
            at + 1 + strspn(at + 1, " \n_0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ");
        count += !(after_name[0] == '=' && after_name[1] != '=');
    }
    return MIN(count, FORMULA_MAX_OUTPUTS);
}

void formula_outputs(Scope *scope, const char *text, Tensors inputs, const FormulaOptions *options, Tensor **outputs) {
    static const FormulaOptions defaults;
    const Program *program = NULL;
    Request request;
    if (!scope->error && scope_check(scope, program_parse(text, &program)) &&
        request_on_one_device(scope, program, inputs, options ? options : &defaults, &request))
        request_run(scope, &request, outputs);
    for (int i = scope->error ? count_outputs(text) : 0; i > 0; i--)
        outputs[i - 1] = failed_tensor();
}

Tensor *formula_with(Scope *scope, const char *text, Tensors inputs, const FormulaOptions *options) {
    Tensor *outputs[FORMULA_MAX_OUTPUTS] = {failed_tensor()};
    formula_outputs(scope, text, inputs, options, outputs);
    return outputs[0];
}

Tensor *formula(Scope *scope, const char *text, Tensors inputs) { return formula_with(scope, text, inputs, NULL); }

Tensor *copy_laid_out(Scope *scope, Tensor *x, DType dtype, const Layout *layout) {
    const Program *program = NULL;
    Request request;
    Tensor *copy = failed_tensor();
    const FormulaOptions options = {.compute = x->dtype, .dtypes = {dtype}};
    if (!scope->error && scope_check(scope, program_parse("x: x", &program)) &&
        request_on_one_device(scope, program, TENSORS(x), &options, &request)) {
        request.results[0].layout = layout ? *layout : request.results[0].layout;
        request_run(scope, &request, &copy);
    }
    return scope->error ? failed_tensor() : copy;
}
