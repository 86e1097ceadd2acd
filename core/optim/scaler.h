// The gradient scaler for f16. It decides everything on the device, so it never waits and a plan can hold it.
#pragma once

#include "core/optim/optimizer.h"

typedef struct bk_scaler Scaler;

extern const ObjectKind scaler_kind;

Scaler *scaler_new(Scope *scope, Attrs attrs);
Tensor *scaler_scale(Scope *scope, Scaler *scaler, Tensor *loss);
void scaler_unscale(Scope *scope, Scaler *scaler, Optimizer *optimizer);
void scaler_step(Scope *scope, Scaler *scaler, Optimizer *optimizer);
void scaler_update(Scope *scope, Scaler *scaler);
void scaler_state(Scope *scope, const Scaler *scaler, Dict *state);
