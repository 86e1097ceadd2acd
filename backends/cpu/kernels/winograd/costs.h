// What a scheme is expected to take, in cycles of wall-clock time.
#pragma once

#include "backends/cpu/kernels/winograd/scheme.h"

#define tile_costs_of VARIANT(tile_costs_of)
#define scheme_cycles VARIANT(scheme_cycles)

// What follows from the tiles alone, whatever the blocks.
typedef struct {
    double points, taps, tiles;
    double needed;                // the share of the products that is not skipped
    double redone;                // the cycles for each tile to redo those at the border, on average
    double pixels;                // of a tile
    double input, output, filter; // the cycles to transform one channel of one tile, or one filter
    double least;                 // no blocking takes fewer cycles
} TileCosts;

TileCosts tile_costs_of(const Scheme *scheme);
double scheme_cycles(const Scheme *scheme, const TileCosts *tiles);
