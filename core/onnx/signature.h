// What the file of a loaded model declares of its inputs and outputs. Each layer here has the type `onnx_layer`.
#pragma once

#include "core/layers/model.h"
#include "core/onnx/operators/operator.h"

typedef enum { ONNX_INPUTS, ONNX_OUTPUTS } OnnxSide;

OnnxPorts onnx_ports(const Layer *layer, OnnxSide side);
const char *onnx_port_name(const Layer *layer, const OnnxPort *port);
// An error if an input or an output is a sequence.
bk_error *onnx_check_plain_ports(const Layer *layer);

// See bk_model_predict.
bk_error *onnx_predict(Context *context, Model *model, const void *input, int64_t input_bytes, void *output,
                       int64_t output_bytes);
