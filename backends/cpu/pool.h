// The thread pool's set-up. Kernels use it through parallel_for, in cpu.h.
#pragma once

#include "base/error.h"

// An error if BRIKI_NUM_THREADS is set to something other than a thread count.
bk_error *pool_check_environment(void);
