// What the losses share.
#pragma once

#include "core/ops/common.h"

typedef enum { REDUCTION_MEAN, REDUCTION_SUM, REDUCTION_NONE, REDUCTION_BATCH_MEAN } Reduction;

#define REDUCTION_ATTR                                                                                                 \
    { "reduction", ATTR_CHOICE, .choices = "mean|sum|none" }

static inline Reduction reduction_of(const Call *call) { return (Reduction)attr_int(call->attrs, "reduction"); }
