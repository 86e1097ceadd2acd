// Putting one job together. Add its views in order, fill in its settings, and submit it.
#pragma once

#include "core/launch/submit.h"

typedef struct {
    Job job;
    Binding bindings[JOB_MAX_VIEWS + 3]; // with room for a bias epilogue
    Storage *weights;
} JobCall;

// With the strides of `place`. A null tensor is an input that is left out.
void job_add_tensor(JobCall *call, const Tensor *tensor, Placement place);
// For a dense placement. Axes of extent 1 get the strides that they would have, so that equal jobs look equal.
void job_add_channels_last(JobCall *call, const Tensor *tensor, Placement place);
void job_add_row_major(JobCall *call, DType dtype, int rank, const int64_t *shape, Placement place);
// A plain number or a random key, for one of the record's `numbers`.
void job_add_number(JobCall *call, const Tensor *number);

// Lets the backend keep a packed form of the tensor behind the job's weights, if it has any. Call it after the views.
void job_set_weights(const Scope *scope, JobCall *call, Tensor *weights);

// False if the backend declined the job's offers, and nothing ran.
bool job_submit(Scope *scope, Device *device, JobCall *call);
