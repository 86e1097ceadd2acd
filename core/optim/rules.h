// The update rules. Each writes its arithmetic as part of a formula, for the hyperparameters in force.
#pragma once

#include "core/ops/attrs.h"

enum { MAX_MOMENTS = 3, MAX_RATES = 5 };

// What a rule makes of its hyperparameters.
typedef struct {
    // Statements over `p`, `g`, `step` (counted from 1), the moments and the rates. They name `new_p`, and
    // `new_<moment>` for each moment in use.
    Text statements;
    bool uses_moment[MAX_MOMENTS];
    bool uses_step;
} Update;

// One number among the hyperparameters that formulas read from the device.
typedef struct {
    const char *name; // in formulas
    const char *attr;
    int index;
} Rate;

typedef struct {
    const char *name;
    const AttrSchema *schema;
    Attrs defaults; // those that the schema cannot hold
    // A parameter's state tensors, which start as zeros, under PyTorch's names. Those of a null name are never used.
    const char *moments[MAX_MOMENTS];
    bool saves_step; // the step count is part of the saved state
    Rate rates[MAX_RATES];
    // Fails the scope on hyperparameters that the schema lets through but the rule cannot take.
    void (*write)(Scope *scope, Attrs settings, Update *update);
    int required_moments; // the first so many come with the step count, whatever the hyperparameters
} Rule;

const Rule *rule_find(Scope *scope, const char *name);

// The whole formula. Its inputs are p, g, step, skip, then all moments and all rates; its outputs are p and the moments
// in use. A `guarded` one leaves them as they are where `skip` is not 0.
void rule_formula(const Rule *rule, const Update *update, bool guarded, Text *text);
enum { FIRST_MOMENT_INPUT = 4, FIRST_RATE_INPUT = FIRST_MOMENT_INPUT + MAX_MOMENTS };
enum { UPDATE_INPUTS = FIRST_RATE_INPUT + MAX_RATES };
