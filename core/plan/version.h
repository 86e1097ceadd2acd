// Versions: how layers and optimizers tell the plans that use them of a change.
#pragma once

#include "core/tensor/observer.h"

// Changes with state of the library's own that a replay depends on, such as a layer's mode.
typedef struct {
    Object object;
    _Atomic uint64_t value;
    Tensor *watched; // may be null
} Version;

Version *version_new(Scope *scope); // the caller owns it; null if the scope fails
// One that changes whenever the tensor's values may have.
Version *version_watching(Scope *scope, Tensor *tensor);
uint64_t version_value(Version *version);
// A switch that is flipped back brings the old version back, and so its replays.
static inline void version_flip(Version *version) { version->value ^= 1; }
static inline void version_advance(Version *version) { version->value += 2; }
// Replays of the call that is being captured, if any, hold only while the version stays as it is.
void capture_depends_on(Scope *scope, Version *version);
