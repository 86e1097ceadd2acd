// The CPU's kernel for a JOB_MAP.
#pragma once

#include "backends/cpu/cpu.h"

bk_error *prepare_maps(const Job *job, Kernel **kernel);
