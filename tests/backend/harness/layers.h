// Random dense layers, and the offers that plans make them.
#pragma once

#include "tests/backend/harness/harness.h"

typedef enum { BARE, BIAS_RESIDUAL_RELU, LEAKY, SCALED, STATISTICS, MASKED_SUMS, OFFER_COUNT } Offer;

Map make_offer(Offer offer, const View *view, int64_t channels);
int channel_input(Map *map, DType dtype);

Geometry random_geometry(void);
Job random_matmul(DType dtype);

// An input of few channels may lie in planes, and be a slice.
void scatter_input(View *x);

// Large enough for several blocks, spans, slices and pieces of the depth.
extern const Geometry large_layers[];
extern const int large_layer_count;
