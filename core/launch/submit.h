// Where every kernel call is either run or handed to the capture.
#pragma once

#include "core/launch/maps.h"
#include "core/launch/placement.h"

// One Arg, before addresses are known.
typedef struct {
    Buffer *buffer; // null for a value
    Arg arg;        // the value, or the offset into the buffer in bytes
    bool random;    // the value is a random key
} Binding;

typedef struct Submission {
    Device *device;
    const Binding *bindings;
    int binding_count;

    Job *job;         // its modes are filled in here
    Storage *weights; // with Job.constant_weights: where the packed form is kept

    // Instead of a job. It reads the first `read_count` bindings, and updates the rest.
    Kernel *external;
    size_t external_bytes; // of the struct that it starts: two with the same bytes do the same
    int read_count;
    bool recordable;
} Submission;

// False if the backend declined the job's offers, and nothing ran.
bool submit(Scope *scope, const Submission *submission);
// The same at once, with the modes that the job has.
bool run_submission(Scope *scope, const Submission *submission);

typedef struct {
    Map map;
    Binding bindings[MAP_MAX_OPERANDS];
} MapCall;

Binding binding_of(const Placement *place, DType dtype);
int binding_alignment(const Binding *binding);

// Makes operand `position` the memory at `place`, whose strides are over the map's shape.
void map_call_bind(MapCall *call, int position, DType dtype, const Placement *place);
// Normalizes the map first.
void submit_map(Scope *scope, Device *device, MapCall *call);

void count_flops(Context *context, double flops); // of a convolution or a matrix product, done directly

// A copy of `tensor` on another device. Nothing is tracked for gradients.
Tensor *transfer(Scope *scope, Tensor *tensor, Device *device);
