// The rule for lstm, gru and rnn: one node for each layer, which takes sequences of any length.
#include "core/onnx/export/writer.h"
#include "core/ops/rnn.h"

static Name add_concat(Writer *writer, const Name *parts, int count, int axis) {
    if (count == 1)
        return parts[0];
    Name y = add_node(writer, "Concat", parts, count);
    set_int(writer, "axis", axis);
    return y;
}

// The `count` tensors from `position` on of each of a layer's cells, with their gates in ONNX's order.
static Name gathered_weights(Writer *writer, const RnnForm *form, int layer, int position, int count, int64_t hidden) {
    const int gates = gate_count(form->kind);
    Name cells[2];
    for (int direction = 0; direction < form->directions; direction++) {
        Name parts[2 * MAX_GATES];
        for (int i = 0; i < count; i++) {
            Name weight = input_name(writer, first_weight(form, layer, direction) + position + i);
            for (int gate = 0; gate < gates; gate++)
                parts[i * gates + onnx_gate(form->kind, gate)] = add_slice(
                    writer, weight, 0, constant(writer, gate * hidden), constant(writer, (gate + 1) * hidden));
        }
        cells[direction] = NODE(writer, "Unsqueeze", add_concat(writer, parts, count * gates, 0), INTS(writer, 0));
    }
    return add_concat(writer, cells, form->directions, 0);
}

// Null if the call has none.
static Name first_state(Writer *writer, const RnnForm *form, int layer, int which) {
    Name state = which < form->states ? input_name(writer, 1 + which) : NULL;
    if (state && input_spec(writer, 0)->rank == 2)
        state = NODE(writer, "Unsqueeze", state, INTS(writer, 1));
    const int64_t start = (int64_t)layer * form->directions;
    return state && form->layers > 1
               ? add_slice(writer, state, 0, constant(writer, start), constant(writer, start + form->directions))
               : state;
}

// Gives (steps, batch, outputs), and the last h and c in `last`.
static Name add_layer(Writer *writer, const RnnForm *form, int layer, Name x, Name last[2]) {
    static const char *const relus[] = {"Relu", "Relu"};
    const int64_t hidden = fixed(writer, input_extent(writer, first_weight(form, 0, 0) + 1, 1));
    Name inputs[7] = {x};
    inputs[1] = gathered_weights(writer, form, layer, 0, 1, hidden);
    inputs[2] = gathered_weights(writer, form, layer, 1, 1, hidden);
    inputs[3] = form->has_biases ? gathered_weights(writer, form, layer, 2, 2, hidden) : NULL;
    inputs[4] = input_as(writer, lengths_input(form), BK_I32);
    for (int which = 0; which < 2; which++)
        inputs[5 + which] = first_state(writer, form, layer, which);
    Name y = add_wide_node(writer, writer->rule->text, inputs, COUNT_OF(inputs), 1 + form->states);
    for (int which = 0; which < form->states; which++)
        last[which] = add_output(writer);
    set_int(writer, "hidden_size", hidden);
    set_text(writer, "direction", form->directions == 2 ? "bidirectional" : "forward");
    if (form->kind == CELL_GRU)
        set_int(writer, "linear_before_reset", 1);
    Pb__Attribute *activations =
        attr_int(writer->call->attrs, "nonlinearity") ? add_attribute(writer, "activations", PB_STRINGS) : NULL;
    if (activations) {
        activations->texts = (char **)relus;
        activations->n_texts = (size_t)form->directions;
    }
    if (form->directions == 1)
        return NODE(writer, "Squeeze", y, INTS(writer, 1));
    y = add_transpose(writer, y, 4, 1, 2);
    return NODE(writer, "Reshape", y, INTS(writer, 0, 0, 2 * hidden));
}

static Name write_recurrent(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    const RnnForm form = rnn_form(writer->call->op, attrs);
    const int layers = (int)form.layers;
    if (form.projected_size)
        return cannot(writer, "with proj_size");
    if (layers > 1 && attr_int(attrs, "training") && attr_float(attrs, "dropout") != 0)
        return cannot(writer, "with dropout in training");
    Name *states = (Name *)scope_allocate(writer->scope, 2 * (size_t)layers, sizeof(Name));
    if (!states)
        return "";
    const bool has_batch = input_spec(writer, 0)->rank == 3;
    Name x = input_name(writer, 0);
    x = has_batch ? add_transpose(writer, x, 3, 0, form.batch_first) : NODE(writer, "Unsqueeze", x, INTS(writer, 1));
    for (int layer = 0; layer < layers; layer++) {
        Name last[2] = {0};
        x = add_layer(writer, &form, layer, x, last);
        states[layer] = last[0];
        states[layers + layer] = last[1];
    }
    for (int which = 0; which < form.states; which++) {
        if (!output_is_needed(writer, 1 + which))
            continue;
        Name all = add_concat(writer, which ? states + layers : states, layers, 0);
        set_output(writer, 1 + which, has_batch ? all : NODE(writer, "Squeeze", all, INTS(writer, 1)));
    }
    return has_batch ? add_transpose(writer, x, 3, 0, form.batch_first) : NODE(writer, "Squeeze", x, INTS(writer, 1));
}

const ExportRule recurrent_rules[] = {
    {"gru", write_recurrent, "GRU"},
    {"lstm", write_recurrent, "LSTM"},
    {"rnn", write_recurrent, "RNN"},
    {0},
};
