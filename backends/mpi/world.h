// The plug-in's view of the job, and the parts that its files share.
#pragma once

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include "backends/transport.h"

typedef struct {
    MPI_Comm peers; // a communicator of its own, so that no message meets another library's
    Membership member;
    bool threaded; // MPI may be called from a second thread
    _Atomic double timeout;
} World;

extern World world;

bk_error *mpi_error(int status, const char *call); // null for success
#define CALL_MPI(function, ...) mpi_error(function(__VA_ARGS__), #function)

// ---- exchange.c: collectives on host memory, one at a time ----

bk_error *exchange_open(void);
bk_error *exchange(const Collective *collective, const void *in, void *out);
// Tells ranks that are waiting in a collective that this one will never come, or waits until they leave too.
void exchange_leave(void);
bool exchange_is_stuck(void); // a message is pending for good, so MPI cannot be finalised

// Combines `part_count` arrays that follow each other, in order.
void combine_parts(const Collective *collective, const void *parts, int part_count, int64_t count, void *out);

extern const Channel host_channel;
bk_error *nccl_channel(Device *device, const Channel **channel);

// Widens a binding that the launcher chose by default, and counts the ranks on the same cores.
bk_error *share_cores(MPI_Comm machine, Membership *member);
