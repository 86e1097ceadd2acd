// What batch, instance, group and layer norm have in common: (x - mean) / deviation * weight + bias.
#pragma once

#include "core/ops/common.h"

typedef enum { NORM_BATCH, NORM_INSTANCE, NORM_GROUP, NORM_LAYER } NormKind;

typedef struct {
    NormKind kind;
    int64_t count; // of groups, or of the axes that a layer norm runs over
    double eps;
} Norm;

// Gives the result, then the means and the biased variances. `weight` and `bias` may be null.
void standardize(Scope *scope, Tensor *x, Tensor *weight, Tensor *bias, Norm norm, Tensor *outputs[3]);

// With known statistics, one for each channel.
Tensor *standardize_with(Scope *scope, Tensor *x, Tensor *mean, Tensor *variance, Tensor *weight, Tensor *bias,
                         double eps);
