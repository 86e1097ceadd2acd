// What the environment says of the program that started this process.
#pragma once

#include "base/error.h"

bool started_by_mpi(void);

// Fails if a launcher started more processes than the `joined` that have found each other.
bk_error *check_all_joined(int joined);
