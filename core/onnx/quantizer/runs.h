// The runs of a model on the samples, from which the quantiser learns.
#pragma once

#include "core/onnx/quantizer/quantizer.h"

// `layer` is the draft's model, loaded. Each batch of `samples` is as many tensors as it has inputs.

// On the first batch. Fills in what a DraftValue has from a run.
void survey_values(Draft *draft, Layer *layer, Tensors samples);
// Gives each quantised point a histogram and a grid.
void calibrate_points(Quantizer *quantizer, Layer *layer, Tensors samples);
// Sets `noise` and `signal` in each product.
void measure_products(Quantizer *quantizer, Layer *layer, Tensors samples);
// Writes the relative error of each output of `quantized`.
void measure_outputs(Scope *outer, Layer *original, Layer *quantized, Tensors samples, double *errors);

// The root of their ratio, where no noise is no error.
static inline double relative_error(double noise, double signal) { return noise ? sqrt(noise / signal) : 0; }
