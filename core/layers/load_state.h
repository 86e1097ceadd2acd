// Loading saved tensors into the state of a layer.
#pragma once

#include "core/tensor/dict.h"

// See bk_dict_assign.
void dict_assign(Scope *scope, const Dict *target, const Dict *source, bool strict);
