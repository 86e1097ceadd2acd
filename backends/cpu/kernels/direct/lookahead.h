// Tells the microkernel what the next block will read and write, so that memory works while the core multiplies.
#pragma once

#include "backends/cpu/kernels/direct/gather.h"

#define memory_behind VARIANT(memory_behind)
#define look_at_source VARIANT(look_at_source)
#define look_at_target VARIANT(look_at_target)

// The Args that are laid out like one of a job's views: its own, and the dense operands of its offer.
typedef struct {
    int count;
    int args[MAX_STREAMS / 2], sizes[MAX_STREAMS / 2];
    int64_t partner; // as in a Source
} ViewMemory;

ViewMemory memory_behind(const Job *job, int view);

// Each adds the ranges that block `next` is the first to touch, in all channels.
void look_at_source(const Gather *gather, int64_t next, const ViewMemory *memory, const Arg *args, Streams *streams);
void look_at_target(const Gather *gather, int64_t next, const ViewMemory *memory, const Arg *args, Streams *streams);
