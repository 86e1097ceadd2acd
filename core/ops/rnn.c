#include "core/ops/rnn.h"

#include "core/ops/common.h"

RnnForm rnn_form(const Op *op, Attrs attrs) {
    const CellKind kind = *(const CellKind *)op->data;
    return (RnnForm){kind,
                     .layers = attr_int(attrs, "num_layers"),
                     .directions = attr_int(attrs, "bidirectional") ? 2 : 1,
                     .states = kind == CELL_LSTM ? 2 : 1,
                     .has_biases = attr_int(attrs, "bias"),
                     .batch_first = attr_int(attrs, "batch_first"),
                     .projected_size = attr_int(attrs, "proj_size")};
}

static int64_t output_size(const RnnForm *form, int64_t hidden_size) {
    return form->projected_size ? form->projected_size : hidden_size;
}

RnnWeight rnn_weight(const RnnForm *form, int layer, int position, int64_t input_size, int64_t hidden_size) {
    const int64_t rows = gate_count(form->kind) * hidden_size, outputs = output_size(form, hidden_size);
    const RnnWeight weights[] = {{"weight_ih", 2, {rows, layer ? form->directions * outputs : input_size}},
                                 {"weight_hh", 2, {rows, outputs}},
                                 {"bias_ih", 1, {rows}},
                                 {"bias_hh", 1, {rows}},
                                 {"weight_hr", 2, {outputs, hidden_size}}};
    return weights[position < 2 || form->has_biases ? position : position + 2];
}

// Gives the hidden size.
static int64_t check_weights(Scope *scope, const Call *call, const RnnForm *form) {
    const Tensor *x = call->in[0];
    const int first = first_weight(form, 0, 0), given = call->input_count - first, each = weights_per_cell(form);
    if (!REQUIRE(scope, form->layers <= given && form->layers * form->directions * each == given, BK_ERROR_ARGUMENT,
                 "takes %d weights for each layer and direction, but got %d in all.", each, given))
        return 0;
    const Tensor *weight_ih = call->in[first];
    if (!REQUIRE(scope, weight_ih->rank == 2, BK_ERROR_SHAPE, "weight_ih %s must be a matrix.",
                 SHAPE_TEXT(weight_ih)) ||
        !REQUIRE(scope, x->shape[x->rank - 1] == weight_ih->shape[1], BK_ERROR_SHAPE,
                 "input %s has %" PRId64 " features, but input_size is %" PRId64 ".", SHAPE_TEXT(x),
                 x->shape[x->rank - 1], weight_ih->shape[1]))
        return 0;
    const int64_t hidden_size = weight_ih->shape[0] / gate_count(form->kind);
    REQUIRE(scope, form->projected_size < MAX(hidden_size, 1), BK_ERROR_ARGUMENT,
            "proj_size must be below the hidden size, %" PRId64 ".", hidden_size);
    for (int i = 0; i < given && !scope->error; i++) {
        const int layer = i / each / form->directions;
        const RnnWeight wanted = rnn_weight(form, layer, i % each, weight_ih->shape[1], hidden_size);
        const Tensor *weight = call->in[first + i];
        REQUIRE(scope, has_shape(weight, wanted.rank, wanted.shape), BK_ERROR_SHAPE,
                "%s of layer %d has shape %s, but must have %s.", wanted.name, layer, SHAPE_TEXT(weight),
                SHAPE_TEXT(&wanted));
        require_same_type(scope, x, weight, wanted.name);
    }
    return hidden_size;
}

// Fills `parts` with a view for each layer and direction, unless the state is null. `x` is (steps, batch, features).
static void split_state(Scope *scope, const Call *call, int which, const Tensor *x, int64_t width, Tensor **parts,
                        int count) {
    Tensor *state = call->in[1 + which];
    const char *name = which ? "the cell state" : "the hidden state";
    const bool has_batch = call->in[0]->rank == 3;
    const Spec wanted = {.rank = 2 + has_batch, .shape = {count, has_batch ? x->shape[1] : width, width}};
    if (state && require_same_type(scope, x, state, name) &&
        REQUIRE(scope, has_shape(state, wanted.rank, wanted.shape), BK_ERROR_SHAPE,
                "%s has shape %s, but must have %s for input %s.", name, SHAPE_TEXT(state), SHAPE_TEXT(&wanted),
                SHAPE_TEXT(call->in[0])))
        call_op_outputs(scope, op_find("unbind"), TENSORS(has_batch ? state : unsqueeze(scope, state, 1)), NO_ATTRS,
                        parts, count);
}

static Cell cell_of(const Call *call, const RnnForm *form, int layer, int direction) {
    Tensor *const *weights = call->in + first_weight(form, layer, direction);
    return (Cell){form->kind,
                  .reverse = direction,
                  .weight_ih = weights[0],
                  .weight_hh = weights[1],
                  .bias_ih = form->has_biases ? weights[2] : NULL,
                  .bias_hh = form->has_biases ? weights[3] : NULL,
                  .projection = form->projected_size ? weights[weights_per_cell(form) - 1] : NULL,
                  .candidate_activation = attr_int(call->attrs, "nonlinearity") ? "relu(#)" : NULL};
}

static void run_rnn(Scope *scope, Call *call) {
    const RnnForm form = rnn_form(call->op, call->attrs);
    const double dropout = attr_float(call->attrs, "dropout");
    Tensor *x = call->in[0];
    const bool has_batch = x->rank == 3;
    if (!REQUIRE(scope, x->rank == 2 || has_batch, BK_ERROR_SHAPE, "input %s must have 3 axes, or 2 without a batch.",
                 SHAPE_TEXT(x)) ||
        !REQUIRE(scope, dropout <= 1, BK_ERROR_ARGUMENT, "dropout is %g, but must be from 0 to 1.", dropout))
        return;
    const int64_t hidden_size = check_weights(scope, call, &form);
    const int count = scope->error ? 0 : (int)form.layers * form.directions;
    Tensor **h = (Tensor **)scope_allocate(scope, 2 * (size_t)count, sizeof(Tensor *));
    if (!h)
        return;
    Tensor **c = h + count;
    x = !has_batch ? unsqueeze(scope, x, 1) : form.batch_first ? transpose(scope, x, 0, 1) : x;
    split_state(scope, call, 0, x, output_size(&form, hidden_size), h, count);
    if (form.kind == CELL_LSTM)
        split_state(scope, call, 1, x, hidden_size, c, count);

    for (int layer = 0; layer < form.layers && !scope->error; layer++) {
        if (layer && dropout != 0 && attr_int(call->attrs, "training"))
            x = call_named(scope, "dropout", TENSORS(x), ATTRS(float_attr("p", dropout)));
        Tensor *outputs[2];
        for (int direction = 0; direction < form.directions; direction++) {
            const int index = layer * form.directions + direction;
            const Cell cell = cell_of(call, &form, layer, direction);
            CellState state = {h[index], c[index]};
            outputs[direction] = run_recurrence(scope, &cell, x, call->in[lengths_input(&form)], &state);
            h[index] = state.h;
            c[index] = state.c;
        }
        x = form.directions == 1 ? outputs[0] : concatenate(scope, (Tensors){outputs, 2}, 2);
    }

    call->out[0] = !has_batch ? drop_axes(scope, x, AXIS(1)) : form.batch_first ? transpose(scope, x, 0, 1) : x;
    for (int which = 0; which < form.states && 1 + which < call->output_count; which++) {
        Tensor *last = call_named(scope, "stack", (Tensors){which ? c : h, count}, NO_ATTRS);
        call->out[1 + which] = has_batch ? last : drop_axes(scope, last, AXIS(1));
    }
}

// clang-format off
#define STACKING {"num_layers", ATTR_INT, ATTR_POSITIVE, 1}, {"bias", ATTR_FLAG, 0, 1}, {"batch_first", ATTR_FLAG}, \
                 {"dropout", ATTR_FLOAT, ATTR_NOT_NEGATIVE}, {"training", ATTR_FLAG, 0, 1}, {"bidirectional", ATTR_FLAG}
// clang-format on
#define RECURRENT(kind)                                                                                                \
    .types = FLOAT_TYPES, .autocast = AUTOCAST_LOWER, .run = run_rnn, .data = &(const CellKind) { kind }

static const Op rnn_ops[] = {
    {.name = "lstm",
     .summary = "Long short-term memory over (steps, batch, features), with the weights of each layer and direction.",
     .inputs = "x, h?, c?, lengths?, weights...",
     .outputs = "y, h, c",
     .attrs = SCHEMA(STACKING, {"proj_size", ATTR_INT, ATTR_NOT_NEGATIVE}),
     RECURRENT(CELL_LSTM)},
    {.name = "gru",
     .summary = "Gated recurrent units, called as lstm is.",
     .inputs = "x, h?, lengths?, weights...",
     .outputs = "y, h",
     .attrs = SCHEMA(STACKING),
     RECURRENT(CELL_GRU)},
    {.name = "rnn",
     .summary = "Elman's recurrent layers, called as lstm is.",
     .inputs = "x, h?, lengths?, weights...",
     .outputs = "y, h",
     .attrs = SCHEMA(STACKING, {"nonlinearity", ATTR_CHOICE, .choices = "tanh|relu"}),
     RECURRENT(CELL_PLAIN)},
};
REGISTER_OP_TABLE(rnn_ops)
