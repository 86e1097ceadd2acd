// The classes and functions that stand for tensors, arrays and containers. Any other object is left as it is, and so is
// one of these whose parts are not the expected ones.
#pragma once

#include "core/io/pytorch/pickled.h"

// Both change the value in place, since the pickle may already refer to it.
void rebuild_from_call(PickleHeap *heap, Pickled *object);
void rebuild_from_state(PickleHeap *heap, Pickled *value, Pickled *state);
