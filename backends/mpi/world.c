// Joining and leaving the job.
#include "backends/mpi/world.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/platform.h"

World world = {.peers = MPI_COMM_NULL};

static pid_t joined_process;

bk_error *mpi_error(int status, const char *call) {
    if (status == MPI_SUCCESS)
        return NULL;
    char reason[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(status, reason, &length);
    return fail(BK_ERROR_IO, "%s failed: %s", call, reason);
}

// MPI_Finalize calls this first, whichever library calls that.
static int leave(MPI_Comm self, int key, void *value, void *extra) {
    (void)self, (void)key, (void)value, (void)extra;
    release(host_channel.finish(NULL));
    exchange_leave();
    return MPI_SUCCESS;
}

// A process that exits without finalising makes the launcher end the whole job, which is what a failure should do.
static void finalize(void) {
    int finalized = 1;
    if (getpid() == joined_process && !exchange_is_stuck() && MPI_Finalized(&finalized) == MPI_SUCCESS && !finalized)
        MPI_Finalize();
}

// Whoever starts MPI ends it, so that this plug-in and mpi4py can come in either order.
static bk_error *start_mpi(void) {
    int started, finalized, level;
    TRY(CALL_MPI(MPI_Finalized, &finalized));
    if (finalized)
        return fail(BK_ERROR_IO, "MPI has already been finalised in this process");
    TRY(CALL_MPI(MPI_Initialized, &started));
    if (!started) {
        TRY(CALL_MPI(MPI_Init_thread, NULL, NULL, MPI_THREAD_MULTIPLE, &level));
        joined_process = getpid();
        if (!at_successful_exit(finalize))
            return out_of_memory();
    }
    TRY(CALL_MPI(MPI_Query_thread, &level));
    world.threaded = level == MPI_THREAD_MULTIPLE;
    return NULL;
}

static bk_error *meet_neighbours(MPI_Comm machine, Membership *member) {
    TRY(CALL_MPI(MPI_Comm_rank, machine, &member->local_rank));
    TRY(CALL_MPI(MPI_Comm_size, machine, &member->local_size));
    return share_cores(machine, member);
}

static bk_error *join(Membership *membership) {
    Membership *member = &world.member;
    TRY(start_mpi());
    TRY(CALL_MPI(MPI_Comm_dup, MPI_COMM_WORLD, &world.peers));
    TRY(CALL_MPI(MPI_Comm_set_errhandler, world.peers, MPI_ERRORS_RETURN));
    TRY(CALL_MPI(MPI_Comm_rank, world.peers, &member->rank));
    TRY(CALL_MPI(MPI_Comm_size, world.peers, &member->size));
    MPI_Comm machine;
    TRY(CALL_MPI(MPI_Comm_split_type, world.peers, MPI_COMM_TYPE_SHARED, member->rank, MPI_INFO_NULL, &machine));
    bk_error *error = meet_neighbours(machine, member);
    MPI_Comm_free(&machine);
    TRY(error);
    TRY(exchange_open());
    int key;
    TRY(CALL_MPI(MPI_Comm_create_keyval, MPI_COMM_NULL_COPY_FN, leave, &key, NULL));
    TRY(CALL_MPI(MPI_Comm_set_attr, MPI_COMM_SELF, key, NULL));
    *membership = *member;
    return NULL;
}

static void set_timeout(double seconds) { world.timeout = seconds; }

static bk_error *find_channel(Device *device, const Channel **channel) {
    if (!device->backend->host_memory)
        return nccl_channel(device, channel);
    *channel = &host_channel;
    return NULL;
}

BK_API const Transport bk_plugin_transport = {BK_VERSION, join, set_timeout, find_channel};
