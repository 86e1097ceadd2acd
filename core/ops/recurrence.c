// One product takes the inputs of all steps to their gates. Each step is then a product with the state, and one map.
#include "core/ops/recurrence.h"

#include "core/ops/common.h"

// What stays the same from step to step.
typedef struct {
    const Cell *cell;
    Text formula, reset_formula;
    Tensor *weights[2], *biases[2]; // for the state. A GRU that resets first has its candidate's apart
    Tensor *peepholes[3];
    Tensor *limit;
} Stepper;

static void unbind_into(Scope *scope, Tensor *x, int axis, Tensor **parts, int count) {
    call_op_outputs(scope, op_find("unbind"), TENSORS(x), ATTRS(int_attr("dim", axis)), parts, count);
}

// x times the weights, as a view for each gate in PyTorch's order.
static void multiply_into_gates(Scope *scope, const Cell *cell, Tensor *x, Tensor *weight, Tensor *bias, int count,
                                Tensor **gates) {
    Tensor *product = call_named(scope, "linear", TENSORS(x, weight, bias), NO_ATTRS), *stored[MAX_GATES];
    Spec split = spec_of(product);
    split.shape[split.rank] = split.shape[split.rank - 1] / count;
    split.shape[split.rank - 1] = count;
    unbind_into(scope, reshape(scope, product, split.rank + 1, split.shape), -2, stored, count);
    for (int gate = 0; gate < count; gate++)
        gates[gate] = stored[cell->in_onnx_order && count > 1 ? onnx_gate(cell->kind, gate) : gate];
}

// Adds the statements for `name` = activation(sum).
static void add_unit(Text *text, const char *name, const char *activation, const char *sum, bool clips) {
    text_add(text, clips ? "%s_in = minimum(maximum(%s, -limit), limit); %s = " : "%s_in = %s; %s = ", name, sum, name);
    for (const char *at = activation; *at;) {
        const int plain = (int)strcspn(at, "#");
        text_add(text, at[plain] ? "%.*s%s_in" : "%.*s", plain, at, name);
        at += plain + (at[plain] == '#');
    }
    text_add(text, "; ");
}

// In every formula, x0 to x3 are the gates' parts from the input, and h0 to h3 those from the state.
#define STEP_INPUTS "x0, x1, x2, x3, h0, h1, h2, h3, old, peep_in, peep_out, peep_forget, limit: "

static void write_formulas(Stepper *self) {
    const Cell *cell = self->cell;
    const char *gate = cell->gate_activation ? cell->gate_activation : "sigmoid(#)";
    const char *candidate = cell->candidate_activation ? cell->candidate_activation : "tanh(#)";
    const bool clips = cell->limit != 0, peeps = cell->peepholes;
    Text *text = &self->formula;
    text_add(text, STEP_INPUTS);
    if (cell->kind == CELL_PLAIN) {
        add_unit(text, "h", candidate, "x0 + h0", clips);
        text_add(text, "h");
    } else if (cell->kind == CELL_GRU) {
        Text *resetting = cell->resets_first ? &self->reset_formula : text;
        text_add(&self->reset_formula, STEP_INPUTS);
        add_unit(resetting, "r", gate, "x0 + h0", clips);
        text_add(&self->reset_formula, "r * old");
        add_unit(text, "z", gate, "x1 + h1", clips);
        add_unit(text, "n", candidate, cell->resets_first ? "x2 + h2" : "x2 + r * h2", clips);
        text_add(text, "n + z * (old - n)");
    } else {
        add_unit(text, "i", gate, peeps ? "x0 + h0 + peep_in * old" : "x0 + h0", clips);
        if (cell->couples_gates)
            text_add(text, "f = 1 - i; ");
        else
            add_unit(text, "f", gate, peeps ? "x1 + h1 + peep_forget * old" : "x1 + h1", clips);
        add_unit(text, "g", candidate, "x2 + h2", clips);
        text_add(text, "c = f * old + i * g; ");
        add_unit(text, "o", gate, peeps ? "x3 + h3 + peep_out * c" : "x3 + h3", clips);
        add_unit(text, "s", cell->output_activation ? cell->output_activation : "tanh(#)", "c", false);
        text_add(text, "o * s; c");
    }
}

static void prepare_stepper(Scope *scope, Stepper *self) {
    const Cell *cell = self->cell;
    write_formulas(self);
    scope_check_memory(scope, !self->formula.failed && !self->reset_formula.failed);
    self->weights[0] = cell->weight_hh;
    self->biases[0] = cell->bias_hh;
    const int64_t hidden = cell->weight_hh->shape[0] / gate_count(cell->kind);
    for (int i = 0; cell->resets_first && i < 2; i++) {
        const int64_t start = i ? 2 * hidden : 0, stop = (2 + i) * hidden;
        self->weights[i] = slice(scope, cell->weight_hh, 0, start, stop, 1);
        self->biases[i] = cell->bias_hh ? slice(scope, cell->bias_hh, 0, start, stop, 1) : NULL;
    }
    if (cell->peepholes)
        unbind_into(scope, cell->peepholes, 0, self->peepholes, 3);
    self->limit = cell->limit != 0 ? number(scope, cell->limit) : NULL;
}

static CellState take_step(Scope *scope, const Stepper *self, Tensor *const x[MAX_GATES], CellState old) {
    const Cell *cell = self->cell;
    Tensor *inputs[] = {x[0],
                        x[1],
                        x[2],
                        x[3],
                        NULL,
                        NULL,
                        NULL,
                        NULL,
                        cell->kind == CELL_LSTM ? old.c : old.h,
                        self->peepholes[0],
                        self->peepholes[1],
                        self->peepholes[2],
                        self->limit};
    const Tensors all = {inputs, COUNT_OF(inputs)};
    Tensor **from_state = inputs + MAX_GATES, *outputs[FORMULA_MAX_OUTPUTS] = {0};
    multiply_into_gates(scope, cell, old.h, self->weights[0], self->biases[0],
                        gate_count(cell->kind) - cell->resets_first, from_state);
    if (cell->resets_first)
        multiply_into_gates(scope, cell, formula(scope, text_chars(&self->reset_formula), all), self->weights[1],
                            self->biases[1], 1, &from_state[2]);
    formula_outputs(scope, text_chars(&self->formula), all, NULL, outputs);
    if (cell->projection)
        outputs[0] = call_named(scope, "linear", TENSORS(outputs[0], cell->projection), NO_ATTRS);
    return (CellState){outputs[0], cell->kind == CELL_LSTM ? outputs[1] : NULL};
}

static Tensor *choose(Scope *scope, Tensor *condition, Tensor *a, Tensor *b) {
    return a && condition ? FORMULA(scope, "condition, a, b: condition ? a : b", condition, a, b) : a;
}

// The step's temporaries end with it, unless a gradient needs them.
static CellState advance(Scope *scope, const Stepper *self, Tensor *const x[MAX_GATES], Tensor *active, CellState old) {
    Scope step;
    scope_nest(&step, scope);
    CellState state = take_step(&step, self, x, old);
    state.h = choose(&step, active, state.h, old.h);
    state.c = choose(&step, active, state.c, old.c);
    if (!step.error)
        state = (CellState){scope_own(scope, retain(state.h)), state.c ? scope_own(scope, retain(state.c)) : NULL};
    return scope_check(scope, scope_close(&step)) ? state : old;
}

// (steps, batch, 1): whether each sequence has that step.
static Tensor *active_steps(Scope *scope, const Tensor *x, Tensor *lengths) {
    if (!require_indices(scope, lengths, "lengths") || !require_vector(scope, x, lengths, "lengths", x->shape[1]))
        return failed_tensor();
    return formula_with(scope, "step, length, limit: step < checked(length, limit)",
                        TENSORS(positions_along(scope, x->device, 3, 0, x->shape[0]), along_axis(scope, lengths, 1, 3),
                                integer(scope, x->shape[0] + 1)),
                        OPTIONS(.compute = BK_I64, .dtypes = {BK_BOOL}));
}

static Tensor *or_zeros(Scope *scope, Tensor *state, const Tensor *x, int64_t width) {
    return state ? state : tensor_full(scope, &(Spec){x->dtype, 2, {x->shape[1], width}, x->device}, ROW_MAJOR, 0);
}

Tensor *run_recurrence(Scope *scope, const Cell *cell, Tensor *x, Tensor *lengths, CellState *state) {
    const int gates = gate_count(cell->kind);
    if (!REQUIRE(scope, x->shape[0] >= 1 && x->shape[0] <= INT32_MAX / 8, BK_ERROR_SHAPE,
                 "a sequence cannot have %" PRId64 " steps.", x->shape[0]))
        return failed_tensor();
    const int steps = (int)x->shape[0];
    // A row for each step: the gates' parts from the input, whether the step is active, and the outputs.
    Tensor **table = (Tensor **)scope_allocate(scope, (size_t)steps * (MAX_GATES + 2), sizeof(Tensor *));
    if (!table)
        return failed_tensor();
    Tensor **actives = table + (ptrdiff_t)steps * MAX_GATES, **outputs = actives + steps, *from_input[MAX_GATES];
    Tensor *active = lengths ? active_steps(scope, x, lengths) : NULL, *zero = integer(scope, 0);
    if (active)
        unbind_into(scope, active, 0, actives, steps);
    // Padding may hold anything, even NaN, which would reach the weights' gradients.
    multiply_into_gates(scope, cell, choose(scope, active, x, zero), cell->weight_ih, cell->bias_ih, gates, from_input);
    for (int gate = 0; gate < gates; gate++)
        unbind_into(scope, from_input[gate], 0, table + (ptrdiff_t)gate * steps, steps);

    Stepper stepper = {cell};
    prepare_stepper(scope, &stepper);
    state->h = or_zeros(scope, state->h, x, cell->weight_hh->shape[1]);
    state->c = cell->kind == CELL_LSTM ? or_zeros(scope, state->c, x, cell->weight_hh->shape[0] / gates) : NULL;
    for (int count = 0; count < steps && !scope->error; count++) {
        const int step = cell->reverse ? steps - 1 - count : count;
        Tensor *parts[MAX_GATES];
        for (int gate = 0; gate < MAX_GATES; gate++)
            parts[gate] = table[gate * steps + step];
        *state = advance(scope, &stepper, parts, actives[step], *state);
        outputs[step] = state->h;
    }
    text_free(&stepper.formula);
    text_free(&stepper.reset_formula);
    // As in ONNX Runtime, an empty sequence ends in zeros.
    state->h = choose(scope, actives[0], state->h, zero);
    state->c = choose(scope, actives[0], state->c, zero);
    return choose(scope, active, call_named(scope, "stack", (Tensors){outputs, steps}, NO_ATTRS), zero);
}
