// The processes of a job, and collectives among them as launches.
#pragma once

#include "backends/transport.h"
#include "core/ops/attrs.h"
#include "core/tensor/tensor.h"

typedef struct bk_communicator Communicator;

// There is one, which lives as long as the process.
struct bk_communicator {
    Object object;
    Membership member;
    const Transport *transport; // null without a launcher
};

extern const ObjectKind communicator_kind;

// Joins the job on the first call. Null once the scope has failed.
const Communicator *communicator_open(Scope *scope, Attrs attrs);
bk_error *communicator_device(const Communicator *communicator, const char *name, Device **device);

// These take the type and the count from the tensor, and track no gradient. `out` and `data` are contiguous.
void launch_collective(Scope *scope, const Communicator *communicator, Collective collective, Tensor *in, Tensor *out);
// In place, beside later work. `data` must live, and be left alone, until finish_collectives() has been given it.
// Both need a transport.
void start_collective(Scope *scope, const Communicator *communicator, Collective collective, Tensor *data);
void finish_collectives(Scope *scope, const Communicator *communicator, Tensor *data);
