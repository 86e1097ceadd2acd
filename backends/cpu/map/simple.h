// Recognises the offers that kernels can apply in registers. kernels/fusion.h gives their form.
#pragma once

#include "backends/cpu/map/program.h"

typedef enum { TERM_SHIFT, TERM_SCALE, TERM_BIAS, TERM_SLOPE, TERM_LOW, TERM_HIGH, TERM_COUNT } Term;

enum { ABSENT = -1 };

typedef struct {
    Map terms;                  // over the channels: the offer's inputs, and an output for each term that there is
    int8_t outputs[TERM_COUNT]; // their operand numbers, or ABSENT
    int8_t source, residual;    // input numbers
    Map rest;                   // the epilogue, given as its input 0 what the simple part has stored
    bool has_rest;
} SimpleForm;

bool find_simple_form(const Map *offer, const AccessPattern *access, bool is_epilogue, SimpleForm *form);
