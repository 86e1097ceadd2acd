// One step: a launch for all step counts, and one for all parameters that share a formula and a device.
#include "core/autograd/autograd.h"
#include "core/autograd/formulas.h"
#include "core/autograd/views.h"
#include "core/optim/optimizer.h"

void keep_scalar(Scope *scope, Tensor **slot, Device *device, DType dtype, double value) {
    if (scope->error || (*slot && (*slot)->device == device))
        return;
    if (*slot)
        capture_split_for(scope, *slot, "moves an optimizer's state between two steps");
    Observer *paused = capture_pause(scope);
    if (*slot) {
        tensor_set_data(scope, *slot, to_device(scope, *slot, device));
    } else {
        Tensor *made = tensor_full(scope, &(Spec){dtype, .device = device}, ROW_MAJOR, value);
        if (!scope->error)
            *slot = retain(made);
    }
    capture_resume(scope, paused);
}

Tensor *copy_like(Scope *scope, const Tensor *model, Tensor *value) {
    Tensor *copy = tensor_new_like(scope, model, model->dtype);
    assign(scope, copy, detach(scope, value));
    return copy;
}

// A moment follows its parameter to another device, type or memory order.
static void keep_moment(Scope *scope, Tensor **slot, const Tensor *parameter) {
    Tensor *moment = *slot;
    if (moment && !REQUIRE(scope, has_shape(moment, parameter->rank, parameter->shape), BK_ERROR_SHAPE,
                           "a parameter has changed its shape from %s to %s, so its state no longer fits",
                           SHAPE_TEXT(moment), SHAPE_TEXT(parameter)))
        return;
    if (moment && moment->device == parameter->device && moment->dtype == parameter->dtype &&
        (order_of(moment) == order_of(parameter) || storage_is_pinned(moment->storage)))
        return;
    if (moment)
        capture_split_for(scope, moment, "moves an optimizer's state between two steps");
    Observer *paused = capture_pause(scope);
    if (moment) {
        tensor_set_data(scope, moment, copy_like(scope, parameter, moment));
    } else {
        moment = tensor_full_like(scope, parameter, 0);
        if (!scope->error)
            *slot = retain(moment);
    }
    capture_resume(scope, paused);
}

static void keep_state(Scope *scope, Parameter *parameter, const Update *update) {
    State *state = &parameter->state;
    // A moment without a count comes from steps that needed none: all that matters is that there were some.
    if (update->uses_step)
        keep_scalar(scope, &state->step, parameter->tensor->device, BK_F32, state->moments[0] != NULL);
    for (int i = 0; i < MAX_MOMENTS; i++)
        if (update->uses_moment[i])
            keep_moment(scope, &state->moments[i], parameter->tensor);
}

static const Update *update_of(const Optimizer *optimizer, const Parameter *parameter) {
    return &optimizer->groups.items[parameter->group].settings.update;
}

// The parameters of one launch, with their operands one set after the other.
typedef struct {
    const Update *update;
    Device *device;
    Tensor *skip;
    int count, output_count;
    Tensor **inputs, **outputs, **count_inputs, **count_outputs;
    int group; // whose `rates` these are, or -1
    Tensor *rates[MAX_RATES];
} Batch;

static void add_to_batch(Scope *scope, Optimizer *optimizer, Batch *batch, const Parameter *parameter, Tensor *grad) {
    if (batch->group != parameter->group) {
        batch->group = parameter->group;
        Tensor *rates = group_rates(scope, optimizer->rule, &optimizer->groups.items[batch->group], batch->device);
        for (int i = 0; i < MAX_RATES; i++)
            batch->rates[i] = tensor_alias(scope, rates, 0, rates->shape, rates->strides, i);
    }
    const size_t set = (size_t)batch->count++;
    Tensor **inputs = batch->inputs + set * UPDATE_INPUTS;
    inputs[0] = batch->outputs[batch->output_count++] = parameter->tensor;
    inputs[1] = grad;
    inputs[2] = batch->count_inputs[2 * set] = batch->count_outputs[set] =
        batch->update->uses_step ? parameter->state.step : NULL;
    inputs[3] = batch->count_inputs[2 * set + 1] = batch->skip;
    for (int i = 0; i < MAX_MOMENTS; i++) {
        Tensor *moment = batch->update->uses_moment[i] ? parameter->state.moments[i] : NULL;
        inputs[FIRST_MOMENT_INPUT + i] = moment;
        if (moment)
            batch->outputs[batch->output_count++] = moment;
    }
    memcpy(inputs + FIRST_RATE_INPUT, batch->rates, sizeof batch->rates);
}

static void launch_batch(Scope *scope, const Rule *rule, const Batch *batch) {
    Text text = {0};
    rule_formula(rule, batch->update, batch->skip, &text);
    scope_check_memory(scope, !text.failed);
    if (batch->update->uses_step)
        formula_each(scope, batch->skip ? "step, skip: skip != 0 ? step : step + 1" : "step, skip: step + 1",
                     batch->count, batch->count_inputs, batch->count_outputs);
    formula_each(scope, text_chars(&text), batch->count, batch->inputs, batch->outputs);
    text_free(&text);
}

// Updates the parameter at `first` and all later ones like it, and clears their entries of `grads`.
static void update_alike(Scope *scope, Optimizer *optimizer, int first, Tensor **grads, Tensor *skip) {
    const Parameter *parameters = optimizer->parameters.items;
    const size_t most = (size_t)(optimizer->parameters.count - first);
    Batch batch = {update_of(optimizer, &parameters[first]), parameters[first].tensor->device, .group = -1};
    batch.skip = skip ? to_device(scope, skip, batch.device) : NULL;
    batch.inputs = scope_allocate(scope, most * UPDATE_INPUTS, sizeof(Tensor *));
    batch.outputs = scope_allocate(scope, most * (1 + MAX_MOMENTS), sizeof(Tensor *));
    batch.count_inputs = scope_allocate(scope, most * 2, sizeof(Tensor *));
    batch.count_outputs = scope_allocate(scope, most, sizeof(Tensor *));
    for (int i = first; i < optimizer->parameters.count && !scope->error; i++) {
        const Update *update = update_of(optimizer, &parameters[i]);
        if (!grads[i] || parameters[i].tensor->device != batch.device ||
            (update != batch.update && strcmp(update->statements.chars, batch.update->statements.chars) != 0))
            continue;
        add_to_batch(scope, optimizer, &batch, &parameters[i], grads[i]);
        grads[i] = NULL;
    }
    if (!scope->error)
        launch_batch(scope, optimizer->rule, &batch);
}

static bool check_gradient(Scope *scope, int index, const Tensor *parameter, const Tensor *grad) {
    return REQUIRE(scope, has_shape(grad, parameter->rank, parameter->shape), BK_ERROR_SHAPE,
                   "parameter %d has shape %s, but its gradient has %s", index, SHAPE_TEXT(parameter),
                   SHAPE_TEXT(grad)) &&
           REQUIRE(scope, grad->device == parameter->device, BK_ERROR_DEVICE,
                   "parameter %d is on %s, but its gradient is on %s", index, parameter->device->name,
                   grad->device->name);
}

void optimizer_step(Scope *scope, Optimizer *optimizer, Tensor *skip) {
    const int count = optimizer->parameters.count;
    capture_depends_on(scope, optimizer->version);
    Tensor **grads = scope_allocate(scope, (size_t)count, sizeof(Tensor *));
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    for (int i = 0; i < count && !scope->error; i++) {
        Parameter *parameter = &optimizer->parameters.items[i];
        grads[i] = tensor_grad(scope, parameter->tensor);
        if (grads[i] && check_gradient(scope, i, parameter->tensor, grads[i]))
            keep_state(scope, parameter, update_of(optimizer, parameter));
    }
    for (int i = 0; i < count && !scope->error; i++)
        if (grads[i])
            update_alike(scope, optimizer, i, grads, skip);
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
}
