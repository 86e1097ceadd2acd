// Maps that no walk over two axes suits, and that are faster as other maps.
#pragma once

#include "backends/cpu/cpu.h"

// Leaves `*kernel` null for any other job.
bk_error *prepare_rewritten(const Job *job, Kernel **kernel);
