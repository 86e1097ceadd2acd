// Plans: captured functions, optimised and replayed.
#pragma once

#include "core/tensor/tensor.h"

// See bk_plans_notify.
void plans_notify(uint64_t token);
