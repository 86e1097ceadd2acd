// The lengths of a Fourier transform as symbols, for its extents and its export.
#pragma once

#include "core/graph/graph.h"
#include "core/ops/fft.h"

// How many frequencies a one-sided spectrum has.
static inline Symbol halved_length(Symbols *symbols, Symbol length) {
    return symbol_line(symbols, symbol_floor_div(symbols, length, symbol_int(symbols, 2)), 1, 1);
}

// The signal's, along the transform's axis of that position.
static inline Symbol fourier_length(OpGraph *graph, const GraphCall *call, const Fourier *fourier, int position) {
    if (fourier->lengths[position] != WHOLE_AXIS)
        return graph_attr(graph, call, "s", position);
    const Symbol extent = graph->values.items[call->inputs[0]].extents[fourier->axes[position]];
    return fourier->inverse && is_halved(fourier, position) ? symbol_line(&graph->symbols, extent, 2, -2) : extent;
}
