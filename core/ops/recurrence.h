// One recurrent layer in one direction, for the ops lstm, gru and rnn and for ONNX's operators.
#pragma once

#include "core/tensor/tensor.h"

typedef enum { CELL_PLAIN, CELL_GRU, CELL_LSTM } CellKind;

enum { MAX_GATES = 4 };

static inline int gate_count(CellKind kind) { return kind == CELL_LSTM ? 4 : kind == CELL_GRU ? 3 : 1; }

// Where ONNX keeps each of PyTorch's gates: input, forget, candidate, output for an LSTM, and reset, update, candidate
// for a GRU.
static inline int onnx_gate(CellKind kind, int gate) {
    static const int places[][MAX_GATES] = {[CELL_GRU] = {1, 0, 2}, [CELL_LSTM] = {0, 2, 3, 1}};
    return places[kind][gate];
}

typedef struct {
    CellKind kind;
    bool reverse;
    // (gates * hidden, inputs), (gates * hidden, outputs), and two of (gates * hidden), which may be null.
    Tensor *weight_ih, *weight_hh, *bias_ih, *bias_hh;
    Tensor *projection; // of an LSTM: (outputs, hidden), or null
    // Formulas of "#": for the gates, for the candidate, and for an LSTM's output. Null is sigmoid, tanh and tanh.
    const char *gate_activation, *candidate_activation, *output_activation;

    // What only ONNX has.
    bool in_onnx_order;
    bool resets_first;  // a GRU resets the state before its product, and not after
    bool couples_gates; // an LSTM forgets as much as it takes in
    Tensor *peepholes;  // of an LSTM: (3, hidden), for the input, output and forget gates. Or null
    double limit;       // if not 0, the gates and the candidate are clipped to it before their activations
} Cell;

// (batch, outputs) and, for an LSTM, (batch, hidden). Null is zeros.
typedef struct {
    Tensor *h, *c;
} CellState;

// From (steps, batch, inputs) to (steps, batch, outputs), and from the first state to the last. The caller has checked
// the shapes of the weights and the state. `lengths` is null or (batch): later steps give zeros, and leave the state
// alone.
Tensor *run_recurrence(Scope *scope, const Cell *cell, Tensor *x, Tensor *lengths, CellState *state);
