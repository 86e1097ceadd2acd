// Jobs that between them reach every CUDA generator and library call. They are run on a GPU, and compiled without one.
#pragma once

#include "tests/backend/harness/harness.h"

enum { MAX_CASES = 1024, MAX_CASE_MAPS = 5 };

typedef struct {
    char name[96];
    Job job;
    Map maps[MAX_CASE_MAPS];
    bool needs_tensor_cores; // a card that has none for the job's type declines its offers
} Case;

// Those whose names contain `filter`, which may be null.
int make_cases(const char *filter, Case **cases);
