// A producer is the part of a map that computes one value. Passes move it into the value's readers.
#pragma once

#include "core/plan/passes/passes.h"

enum { MOST_READERS = 4 };

// How many additions for each element take as long as storing and loading it, on the step's device.
int round_trip_cost(const Ir *ir, int step);

BoundMap *step_map(const Step *step); // its map or its epilogue, or null

// False unless the value is one elementwise output of a map.
bool producer_of(const Ir *ir, int value, BoundMap *producer);

// The reader's map with every read of the producer's output replaced by the producer.
bool substitute(const Ir *ir, const BoundMap *producer, int reader, BoundMap *result);
void replace_step_map(Ir *ir, int reader, const BoundMap *bound);

// The steps that read a value. Gives their number, or -1 if there are too many.
int list_readers(const Ir *ir, int number, int readers[MOST_READERS]);

// Whether a maximum or minimum is taken of the value. It must then be computed only once: a second computation may
// round differently, and no element would equal the extreme that its gradient looks for.
bool feeds_extreme(const Ir *ir, int number);
