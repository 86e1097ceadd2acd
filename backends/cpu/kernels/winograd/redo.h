// Computes directly what the guards have marked, once the transforms are done with the rest of the workspace.
#pragma once

#include "backends/cpu/kernels/winograd/scheme.h"

#define redo_tiles VARIANT(redo_tiles)
#define redo_tiles_workspace VARIANT(redo_tiles_workspace)
#define redo_taps VARIANT(redo_taps)
#define redo_taps_workspace VARIANT(redo_taps_workspace)

// Both are false if the whole job is to run as direct convolution. Workspaces are in elements.

// Stores the outputs of the marked tiles, which the transforms have left out, and runs their epilogue.
bool redo_tiles(const Scheme *scheme, const Operands *operands);
int64_t redo_tiles_workspace(const Scheme *scheme);

// Replaces the marked taps of a weight gradient.
bool redo_taps(const Scheme *scheme, const Operands *operands);
int64_t redo_taps_workspace(const Scheme *scheme);
