// A job's offers as the CPU's kernels run them: between a view, and tiles that may have another type.
#pragma once

#include "backends/cpu/cpu.h"

enum { EPILOGUE = 2 }; // offers 0 and 1 are the prologues

static inline const Map *offer_of(const Job *job, int offer) {
    return offer == EPILOGUE ? job->epilogue : job->prologues[offer];
}

static inline const View *view_of_offer(const Job *job, int offer) {
    return &job->views[offer == EPILOGUE ? job_input_count(job) : offer];
}

// In a chain, input 0 may have been widened already.
static inline bool has_narrow_inputs(const Job *job) {
    return dtype_size(job->views[MAX(job_weights(job), 0)].dtype) < (int)sizeof(float);
}

// From one row of the first output to the next, if the epilogue stores them further apart than the view says. Else 0.
static inline int64_t spread_stride(const Job *job) {
    const Map *map = job->epilogue;
    const int64_t stride = map && map->shape[0] > 1 ? map->operands[map->input_count].strides[0] : 0;
    return map && stride > map->shape[1] ? stride : 0;
}

// Max pooling only picks among its floats, and so does its gradient unless windows overlap. Gives their type, or 0.
DType picked_type(const Job *job);

// Whether offer_for_tiles can add its instructions to each offer.
bool offers_have_room(const Job *job);

// The offer, or else a plain copy, with `tile_type` for a prologue's output or an epilogue's input 0. Bytes that become
// floats lose the job's zero point.
Map offer_for_tiles(const Job *job, int offer, DType tile_type);
