// Data parallelism: each rank has a copy of the model, and backward averages their gradients.
#pragma once

#include "core/distributed/communicator.h"
#include "core/tensor/dict.h"

typedef struct bk_replica Replica;

extern const ObjectKind replica_kind;

// The scope owns the result.
Replica *replica_new(Scope *scope, const Communicator *communicator, const Dict *parameters, const Dict *buffers,
                     Attrs attrs);
void replica_set_sync(Replica *replica, bool sync);

// Fails the scope on every rank, with the first line that differs, unless all give the same lines.
void require_same_lines(Scope *scope, const Communicator *communicator, const Text *lines);
