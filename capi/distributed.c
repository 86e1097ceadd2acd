#include "capi/check.h"
#include "core/distributed/replica.h"

bk_error *bk_communicator_open(const bk_attrs *attrs, bk_communicator **communicator) {
    EXPECT_OR_NULL(attrs, attrs_kind);
    EXPECT_POINTER(communicator);
    Scope scope;
    scope_open(&scope, NULL);
    const Communicator *opened = communicator_open(&scope, attrs_of(attrs));
    if (opened)
        *communicator = retain(opened);
    return error_prefix(scope_close(&scope), "joining the job");
}

bk_error *bk_communicator_describe(const bk_communicator *communicator, int32_t *rank, int32_t *size,
                                   int32_t *local_rank, int32_t *local_size) {
    EXPECT(communicator, communicator_kind);
    if (rank)
        *rank = communicator->member.rank;
    if (size)
        *size = communicator->member.size;
    if (local_rank)
        *local_rank = communicator->member.local_rank;
    if (local_size)
        *local_size = communicator->member.local_size;
    return NULL;
}

bk_error *bk_communicator_device(const bk_communicator *communicator, const char *name, bk_device **device) {
    EXPECT(communicator, communicator_kind);
    EXPECT_POINTER(name);
    EXPECT_POINTER(device);
    return communicator_device(communicator, name, device);
}

bk_error *bk_replica_new(bk_context *context, bk_communicator *communicator, const bk_dict *parameters,
                         const bk_dict *buffers, const bk_attrs *attrs, bk_replica **replica) {
    EXPECT(context, context_kind);
    EXPECT(communicator, communicator_kind);
    EXPECT(parameters, dict_kind);
    EXPECT_OR_NULL(buffers, dict_kind);
    EXPECT_OR_NULL(attrs, attrs_kind);
    EXPECT_POINTER(replica);
    Scope scope;
    scope_open(&scope, context);
    Replica *made = replica_new(&scope, communicator, parameters, buffers, attrs_of(attrs));
    if (!scope.error)
        *replica = retain(made);
    return error_prefix(scope_close(&scope), "data parallelism");
}

bk_error *bk_replica_set_sync(bk_replica *replica, int32_t sync) {
    EXPECT(replica, replica_kind);
    replica_set_sync(replica, sync);
    return NULL;
}
