// A producer is the part of a map that computes one value. Passes move it into the value's readers.
#pragma once

#include "core/plan/ir/trace.h"

enum { MOST_READERS = 4 };

// The extra cost for each element that a saved pass over memory pays for, on the step's device.
int cheap_cost(const Trace *trace, int step);

BoundMap *step_map(const Step *step); // its map or its epilogue, or null

// False unless the value is one elementwise output of a map.
bool producer_of(const Trace *trace, int value, BoundMap *producer);

// The reader's map with every read of the producer's output replaced by the producer.
bool substitute(const Trace *trace, const BoundMap *producer, int reader, BoundMap *result);
void replace_step_map(Trace *trace, int reader, const BoundMap *bound);

// Gives their number, or -1 if there are too many.
int list_readers(const Trace *trace, int number, int readers[MOST_READERS]);

// Two computations of one value may round differently, and then neither would equal the maximum of the other.
bool feeds_extreme(const Trace *trace, int number);
