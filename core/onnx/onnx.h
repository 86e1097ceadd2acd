// ONNX models as layers, and forward passes as ONNX models.
#pragma once

#include "base/text.h"
#include "core/io/nested/value.h"
#include "core/layers/layer.h"

extern const LayerType onnx_layer;

// The scope owns the layer, which is null if it fails.
Layer *onnx_load(Scope *scope, const char *path, Device *device);
Layer *onnx_decode(Scope *scope, const void *data, size_t bytes, Device *device);

// See bk_onnx_run. The layer has the type above.
Nested *onnx_run(Scope *scope, Layer *layer, const Nested *inputs);

typedef struct {
    const char *const *float_layers;
    int float_layer_count;
    double max_error;
} QuantizeOptions;

// See bk_onnx_quantize.
void onnx_quantize(Scope *scope, const char *source, Tensors samples, const QuantizeOptions *options,
                   const char *target, Text *report);

// See bk_onnx_describe. The layer has the type above.
void onnx_describe(const Layer *layer, int *input_count, int *output_count, Text *json);

// See bk_onnx_save.
void onnx_save(Scope *scope, bk_recording *const *graphs, int count, const Dict *names, int opset, const char *path);
