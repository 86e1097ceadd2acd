// Computing a value of a graph for real.
#include "core/graph/graph.h"

static bool has_symbols(const OpGraph *graph, const GraphCall *call) {
    bool found = false;
    for (int i = 0; i < call->attrs.count; i++)
        found |= graph_attr_symbols(graph, &call->attrs.items[i]) != NULL;
    return found;
}

// Marks the values that `value` is made from. False if they cannot be computed.
static bool mark_sources(const OpGraph *graph, int value, bool from_inputs, bool *needed) {
    for (needed[value] = true; value >= 0; value--) {
        const GraphValue *each = &graph->values.items[value];
        const GraphCall *call = each->call == NOTHING ? NULL : &graph->calls.items[each->call];
        if (!needed[value])
            continue;
        const bool varies =
            call ? has_symbols(graph, call) : !each->constant || symbol_varies(&graph->symbols, each->number);
        if ((varies && !from_inputs) || (call && attr_int(call->attrs, "training")))
            return false;
        for (int i = 0; call && i < call->input_count; i++)
            if (call->inputs[i] != NOTHING)
                needed[call->inputs[i]] = true;
    }
    return true;
}

static void run_call(Scope *scope, const OpGraph *graph, const GraphCall *call, Tensor **tensors) {
    Tensor **inputs =
        (Tensor **)scope_allocate(scope, (size_t)call->input_count + (size_t)call->output_count, sizeof(Tensor *));
    if (!inputs)
        return;
    Tensor **outputs = inputs + call->input_count;
    for (int i = 0; i < call->input_count; i++)
        inputs[i] = call->inputs[i] == NOTHING ? NULL : tensors[call->inputs[i]];
    if (call->stores) {
        outputs[0] = clone_tensor(scope, inputs[0]);
        assign(scope, call_op(scope, call->op, TENSORS(outputs[0]), call->attrs), inputs[1]);
    } else if (call->body.owner) {
        call->body.run(scope, &call->body, (Tensors){inputs, call->input_count}, outputs, call->output_count);
    } else {
        call_op_outputs(scope, call->op, (Tensors){inputs, call->input_count}, call->attrs, outputs,
                        call->output_count);
    }
    for (int i = 0; i < call->output_count && !scope->error; i++)
        if (call->outputs[i] != NOTHING)
            tensors[call->outputs[i]] = cast(scope, outputs[i], graph->values.items[call->outputs[i]].spec.dtype);
}

Tensor *graph_evaluate(Scope *scope, const OpGraph *graph, int value, bool from_inputs) {
    Scope inner;
    scope_nest(&inner, scope);
    Observer *paused = capture_pause(&inner);
    const uint64_t draws = inner.context->generator->draws;
    bool *needed = scope_allocate(&inner, (size_t)graph->values.count, sizeof *needed);
    Tensor **tensors = (Tensor **)scope_allocate(&inner, (size_t)graph->values.count, sizeof(Tensor *));
    const bool possible = !scope->error && !inner.error && mark_sources(graph, value, from_inputs, needed);
    for (int i = 0; possible && i <= value && !inner.error; i++) {
        const GraphValue *each = &graph->values.items[i];
        if (needed[i] && each->call == NOTHING)
            tensors[i] = each->constant ? each->constant : each->handle;
        else if (needed[i] && !tensors[i])
            run_call(&inner, graph, &graph->calls.items[each->call], tensors);
    }
    const bool found = possible && !inner.error && inner.context->generator->draws == draws;
    Tensor *result = found ? scope_own(scope, retain(tensors[value])) : NULL;
    capture_resume(&inner, paused);
    return scope_check(scope, scope_close(&inner)) ? result : NULL;
}
