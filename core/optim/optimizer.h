// Optimizers. All that a step reads is in tensors, so that a plan can replay it without any host code.
#pragma once

#include "core/optim/rules.h"
#include "core/plan/version.h"
#include "core/tensor/dict.h"

typedef struct bk_optimizer Optimizer;

// A full set of hyperparameters, and what follows from them.
typedef struct {
    Attr attrs[MAX_ATTRS];
    int count;
    Update update;
} Settings;

typedef struct {
    Settings settings;
    ARRAY(Tensor *) rates; // the rule's rates as an f64 vector, on each device that has needed them
} Group;

// Each is null until a step needs it.
typedef struct {
    Tensor *step, *moments[MAX_MOMENTS];
} State;

typedef struct {
    Tensor *tensor;
    int group;
    State state;
} Parameter;

struct bk_optimizer {
    Object object;
    const Rule *rule;
    Version *version; // of what a step does, apart from the values of tensors
    Settings defaults;
    ARRAY(Group) groups;
    ARRAY(Parameter) parameters; // group after group
    // For a gradient scaler: whether it found a gradient that is not finite, and its round when it looked.
    Tensor *overflowed, *unscaled_in;
};

extern const ObjectKind optimizer_kind;

Optimizer *optimizer_new(Scope *scope, const char *kind, Attrs defaults);
Optimizer *optimizer_for_layer(Scope *scope, const char *kind, Attrs defaults, const bk_layer *layer);
void optimizer_add_group(Scope *scope, Optimizer *optimizer, Tensors parameters, Attrs overrides);
// `changes` holds one set for each group. All are checked before any is made.
void optimizer_set(Scope *scope, Optimizer *optimizer, const Attrs *changes);
void optimizer_zero_grad(Scope *scope, Optimizer *optimizer);
// Changes nothing where `skip`, a 0-d tensor that may be null, is not 0.
void optimizer_step(Scope *scope, Optimizer *optimizer, Tensor *skip);

void optimizer_state(Scope *scope, const Optimizer *optimizer, Dict *state);
void optimizer_load_state(Scope *scope, Optimizer *optimizer, const Dict *state);

double schedule_rate(Scope *scope, const char *kind, Attrs attrs, int64_t epoch, double initial, double current);

// ---- Shared by the files of this folder ----

static inline Attrs settings_attrs(const Settings *settings) { return (Attrs){settings->attrs, settings->count}; }
static inline double attr_number(const Attr *attr, int index) {
    return attr->kind == VALUE_FLOATS ? attr->floats[index] : (double)attr->ints[index];
}

// The group's rates on `device`, borrowed.
Tensor *group_rates(Scope *scope, const Rule *rule, Group *group, Device *device);
void state_release(State *state);

// Makes sure, at once even during a capture, that `*slot` holds a 0-d tensor on `device`. A new one starts as `value`.
void keep_scalar(Scope *scope, Tensor **slot, Device *device, DType dtype, double value);
// `value` as a fresh tensor with the type, device and memory order of `model`.
Tensor *copy_like(Scope *scope, const Tensor *model, Tensor *value);
