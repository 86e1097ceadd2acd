// A cone is the part of a map that computes one value. Passes move it into the value's readers.
#pragma once

#include "core/plan/trace.h"

enum { MOST_READERS = 4 };

// The extra cost for each element that a saved pass over memory pays for, on the step's device.
int cheap_cost(const Trace *trace, int step);

Piece *reader_piece(const Step *step); // its map or its epilogue, or null

// False unless the value is one elementwise output of a map.
bool cone_of(const Trace *trace, int value, Piece *cone);

// The reader's piece with every read of the cone's output replaced by the cone.
bool substitute(const Trace *trace, const Piece *cone, int reader, Piece *result);
void replace_piece(Trace *trace, int reader, const Piece *piece);

// Gives their number, or -1 if there are too many.
int list_readers(const Trace *trace, int number, int readers[MOST_READERS]);

// Two computations of one value may round differently, and then neither would equal the maximum of the other.
bool is_searched(const Trace *trace, int number);
