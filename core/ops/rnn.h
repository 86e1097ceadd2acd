// The ops lstm, gru and rnn: stacks of recurrent layers, with PyTorch's weights in PyTorch's order.
#pragma once

#include "core/ops/op.h"
#include "core/ops/recurrence.h"

// What a call's op and attributes say.
typedef struct {
    CellKind kind;
    int64_t layers;
    int directions;
    int states; // h, and for an LSTM c. They follow x among the inputs, and y among the outputs
    bool has_biases, batch_first;
    int64_t projected_size; // or 0
} RnnForm;

RnnForm rnn_form(const Op *op, Attrs attrs);

// The weights of one layer in one direction are weight_ih and weight_hh, then any bias_ih and bias_hh, then any
// weight_hr.
static inline int weights_per_cell(const RnnForm *form) {
    return 2 + 2 * form->has_biases + (form->projected_size > 0);
}
// Positions among the op's inputs.
static inline int lengths_input(const RnnForm *form) { return 1 + form->states; }
static inline int first_weight(const RnnForm *form, int layer, int direction) {
    return lengths_input(form) + 1 + (layer * form->directions + direction) * weights_per_cell(form);
}

typedef struct {
    const char *name; // PyTorch's, without the layer and the direction
    int rank;
    int64_t shape[2];
} RnnWeight;

// Weight `position` of a cell in that layer.
RnnWeight rnn_weight(const RnnForm *form, int layer, int position, int64_t input_size, int64_t hidden_size);
