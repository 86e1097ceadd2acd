// What the ops share whose results' sizes depend on values.
#pragma once

#include "core/ops/common.h"

// A row of coordinates for each element that is not zero. Waits for the device, and reads only their count.
Tensor *nonzero_coordinates(Scope *scope, Tensor *x);
// The same for a vector, as a vector.
Tensor *nonzero_positions(Scope *scope, Tensor *vector);
