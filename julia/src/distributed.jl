# Data-parallel training in the processes that mpirun starts.

communicator(; options...) = Handle(@checked bk_communicator_open(new_attrs(attributes(options)), _))

"""
    world(; timeout = 1800)

Joins the job, and gives this process's `rank` and `local_rank`, from 0 as in MPI, and the `size` and `local_size` of the job.
"""
function world(; options...)
    rank, size, local_rank, local_size = (Ref{Int32}() for _ in 1:4)
    @checked bk_communicator_describe(communicator(; options...), rank, size, local_rank, local_size)
    return map(value -> Int(value[]), (; rank, size, local_rank, local_size))
end

"Like `device`, except that a GPU without an index is this process's own."
local_device(name::AbstractString = "auto") = Device(@checked bk_communicator_device(communicator(), name::Cstring, _))

"""
    Replica(model; bucket_cap_mb = 25, broadcast_buffers = true, find_unused_parameters = false)

Gives `model` the values of rank 0. While the replica lives, `backward!` averages the gradients over the processes. Use it in
place of the model, after moving that to its device.
"""
struct Replica
    model::Any
    handle::Handle
end

function Replica(model; options...)
    trained, others, attrs = new_dict(unique_state(model, true)), new_dict(unique_state(model, false)), new_attrs(attributes(options))
    return Replica(model, Handle(@checked bk_replica_new(context(), communicator(), trained, others, attrs, _)))
end

(replica::Replica)(inputs...; options...) = replica.model(inputs...; options...)
children(replica::Replica) = Part["" => replica.model]

"Calls `f` with gradients only accumulating in this process. The next `backward!` after it averages the sums."
function nosync(f, replica::Replica)
    @checked bk_replica_set_sync(replica.handle, 0::Int32)
    try
        return f()
    finally
        @checked bk_replica_set_sync(replica.handle, 1::Int32)
    end
end
