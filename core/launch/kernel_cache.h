// Prepared kernels, kept so that an algorithm is chosen once for each shape.
#pragma once

#include "backends/backend.h"

// Gives a new reference, or null if the backend declines the job's offers.
bk_error *kernel_for(Device *device, const Job *job, Kernel **kernel);
