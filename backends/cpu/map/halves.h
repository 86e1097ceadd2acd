// For a map whose stores and reductions want different walks.
#pragma once

#include "backends/cpu/cpu.h"

bk_error *prepare_halves(const Job *job, Kernel **kernel);
