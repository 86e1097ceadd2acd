// LSTM, GRU and RNN.
#include <strings.h>

#include "core/onnx/operators/operator.h"
#include "core/ops/recurrence.h"

enum { X, W, R, B, LENGTHS, FIRST_H, FIRST_C, PEEPHOLES }; // the inputs
enum { FORWARD, REVERSE, BIDIRECTIONAL };

typedef struct {
    const char *name, *formula;
    float alpha, beta; // the only values that it can be given, or 0 if it takes none
} Activation;

static const Activation activations[] = {
    {"Sigmoid", "sigmoid(#)"},
    {"Tanh", "tanh(#)"},
    {"Relu", "relu(#)"},
    {"Softsign", "# / (1 + abs(#))"},
    {"HardSigmoid", "clip(0.2 * # + 0.5, 0, 1)", 0.2F, 0.5F},
};

static CellKind kind_of(const OnnxNode *node) {
    return node->kind->name[0] == 'L' ? CELL_LSTM : node->kind->name[0] == 'G' ? CELL_GRU : CELL_PLAIN;
}

static int activations_per_cell(const OnnxNode *node) { return MAX(gate_count(kind_of(node)) - 1, 1); }

static Texts activation_names(const OnnxNode *node) {
    const Option *option = node_option(node, "activations");
    return option ? option->texts : (Texts){0};
}

// Null if there is none.
static const Activation *find_activation(const char *name) {
    for (int i = 0; i < COUNT_OF(activations); i++)
        if (strcasecmp(activations[i].name, name) == 0)
            return &activations[i];
    return NULL;
}

static bool is_default(const OnnxNode *node, const char *name, int position, float usual) {
    const Option *option = node_option(node, name);
    return !option || position >= option->floats.count || (float)option->floats.items[position] == usual;
}

// The lists of parameters hold values only for the activations that take them.
static const char *recurrent_lacks(const OnnxNode *node, int opset) {
    (void)opset;
    const Texts names = activation_names(node);
    for (int i = 0, taken = 0; i < names.count; i++) {
        const Activation *found = find_activation(names.items[i]);
        if (!found)
            return "with other activations than Sigmoid, Tanh, Relu, Softsign and HardSigmoid";
        if (found->alpha != 0 && !(is_default(node, "activation_alpha", taken, found->alpha) &&
                                   is_default(node, "activation_beta", taken++, found->beta)))
            return "with a HardSigmoid whose alpha and beta are not the default";
    }
    return NULL;
}

static void set_activations(const OnnxNode *node, int direction, Cell *cell) {
    const Texts names = activation_names(node);
    const int count = activations_per_cell(node);
    const char **slots[] = {&cell->gate_activation, &cell->candidate_activation, &cell->output_activation};
    for (int i = 0; names.count && i < count; i++) {
        const Activation *found = find_activation(names.items[direction * count + i]);
        *slots[i + (cell->kind == CELL_PLAIN)] = found ? found->formula : NULL;
    }
}

// Null if it is absent. With `swapped`, the file has its first two axes the other way round.
static Tensor *checked_input(const Task *task, int position, const char *name, const Spec *wanted, bool swapped) {
    Tensor *x = task_input(task, position);
    x = x && swapped && x->rank == 3 ? transpose(task->scope, x, 0, 1) : x;
    REQUIRE(task->scope, !x || (has_shape(x, wanted->rank, wanted->shape) && x->dtype == wanted->dtype), BK_ERROR_SHAPE,
            "%s is %s %s, but must be %s %s", name, dtype_name(x->dtype), SHAPE_TEXT(x), dtype_name(wanted->dtype),
            SHAPE_TEXT(wanted));
    return x;
}

// Null stays null.
static Tensor *part_for(Scope *scope, Tensor *x, int index) {
    return x ? drop_axes(scope, slice(scope, x, 0, index, index + 1, 1), AXIS(0)) : NULL;
}

static void run_recurrent(Task *task) {
    Scope *scope = task->scope;
    const CellKind kind = kind_of(task->node);
    const bool batch_first = int_option(task, "layout");
    const int64_t way = int_option(task, "direction");
    const int directions = way == BIDIRECTIONAL ? 2 : 1, listed = activation_names(task->node).count;
    Tensor *x = task_input(task, X);
    const Tensor *form = input_slot(task, R).tensor ? input_slot(task, R).tensor : task_input(task, R);
    if (!require_rank(task, x, 3, 3) || !require_rank(task, form, 3, 3) ||
        !REQUIRE(scope, !listed || listed >= directions * activations_per_cell(task->node), BK_ERROR_FORMAT,
                 "it lists too few activations"))
        return;
    x = batch_first ? transpose(scope, x, 0, 1) : x;
    const int64_t hidden = form->shape[2], rows = gate_count(kind) * hidden;
    const double limit = float_option(task, "clip");
    REQUIRE(scope, !has_option(task, "hidden_size") || int_option(task, "hidden_size") == hidden, BK_ERROR_SHAPE,
            "hidden_size is %" PRId64 ", but R has the shape %s", int_option(task, "hidden_size"), SHAPE_TEXT(form));
    REQUIRE(scope, !has_option(task, "clip") || limit > 0, BK_ERROR_ARGUMENT, "clip must be positive");
    const Spec state_spec = {x->dtype, 3, {directions, x->shape[1], hidden}};
    Tensor *w = checked_input(task, W, "W", &(Spec){x->dtype, 3, {directions, rows, x->shape[2]}}, false);
    Tensor *r = checked_input(task, R, "R", &(Spec){x->dtype, 3, {directions, rows, hidden}}, false);
    Tensor *b = checked_input(task, B, "B", &(Spec){x->dtype, 2, {directions, 2 * rows}}, false);
    Tensor *peepholes = checked_input(task, PEEPHOLES, "P", &(Spec){x->dtype, 2, {directions, 3 * hidden}}, false);
    Tensor *h = checked_input(task, FIRST_H, "initial_h", &state_spec, batch_first);
    Tensor *c = checked_input(task, FIRST_C, "initial_c", &state_spec, batch_first);
    b = b ? RESHAPE(scope, b, 2L * directions, rows) : NULL;
    peepholes = peepholes ? RESHAPE(scope, peepholes, directions, 3, hidden) : NULL;

    Tensor *results[3][2] = {0}; // Y, Y_h and Y_c, for each direction
    for (int direction = 0; direction < directions && !scope->error; direction++) {
        Cell cell = {kind,
                     .reverse = way == REVERSE || direction,
                     .weight_ih = part_for(scope, w, direction),
                     .weight_hh = part_for(scope, r, direction),
                     .bias_ih = part_for(scope, b, 2 * direction),
                     .bias_hh = part_for(scope, b, 2 * direction + 1),
                     .in_onnx_order = true,
                     .resets_first = kind == CELL_GRU && !int_option(task, "linear_before_reset"),
                     .couples_gates = int_option(task, "input_forget"),
                     .peepholes = part_for(scope, peepholes, direction),
                     .limit = limit};
        set_activations(task->node, direction, &cell);
        CellState state = {part_for(scope, h, direction), part_for(scope, c, direction)};
        results[0][direction] = run_recurrence(scope, &cell, x, task_input(task, LENGTHS), &state);
        results[1][direction] = state.h;
        results[2][direction] = state.c;
    }
    for (int i = 0; i < task->node->output_count && !scope->error; i++) {
        for (int direction = 0; i == 0 && batch_first && direction < directions; direction++)
            results[0][direction] = transpose(scope, results[0][direction], 0, 1);
        task->out[i] = call_named(scope, "stack", (Tensors){results[i], directions},
                                  ATTRS(int_attr("dim", (i == 0) + batch_first)));
    }
}

#define SHARED_INPUTS "x, w, r, b?, lengths?, h?"
#define SHARED_OPTIONS                                                                                                 \
    "activation_alpha:floats activation_beta:floats activations:strings clip:float "                                   \
    "direction:forward|reverse|bidirectional hidden_size:int layout:flag output_sequence:flag "

const Operator recurrent_operators[] = {
    {"GRU", run_recurrent, SHARED_INPUTS, SHARED_OPTIONS "linear_before_reset:flag", .outputs = 2,
     .lacks = recurrent_lacks},
    {"LSTM", run_recurrent, SHARED_INPUTS ", c?, peepholes?", SHARED_OPTIONS "input_forget:flag", .outputs = 3,
     .lacks = recurrent_lacks},
    {"RNN", run_recurrent, SHARED_INPUTS, SHARED_OPTIONS, .outputs = 2, .lacks = recurrent_lacks},
    {0},
};
