// The state_dict() of a pickled torch.nn.Module, found from its attributes.
#pragma once

#include "core/io/pytorch/pickled.h"

// False if `value` is no module. Else `pairs` gets the names and the tensors, in PyTorch's order.
bool module_state_dict(PickleHeap *heap, Pickled *value, PickledList *pairs);
