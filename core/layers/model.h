// Models: layers compiled for inference. See the bk_model_* calls. A null context stands for the default modes.
#pragma once

#include "core/layers/layer.h"
#include "core/plan/plan.h"

typedef struct bk_model Model;
typedef struct Workroom Workroom;

struct bk_model {
    Object object;
    Layer *layer;
    Plan *plan;
    Device *host;
    SpinLock lock;  // guards `idle`
    Workroom *idle; // a list, as long as the most runs that there have been at once
};

extern const ObjectKind model_kind;

bk_error *model_new(Layer *layer, Model **model);

// The caller owns the outputs.
bk_error *model_run(Context *context, Model *model, Tensors inputs, Tensor **outputs, int output_count);
bk_error *model_run_into(Context *context, Model *model, Tensors inputs, Tensors outputs);

// Row-major values in the caller's memory. The device of `spec` is not read.
typedef struct {
    Spec spec;
    void *data;
} HostArray;

// Computes on `device`. The output may have any shape with as many elements as the layer's first.
bk_error *model_run_on_arrays(Context *context, Model *model, Device *device, const HostArray *input,
                              const HostArray *output);
