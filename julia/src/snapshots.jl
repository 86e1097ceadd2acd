# The library's objects in a deep copy, a serialized stream or a precompiled package, where a pointer would mean nothing.
#
# Julia copies an owner's other fields. `take_snapshot` gives what only the library knows, and `rebuild` makes a new owner
# from both.

struct TensorSnapshot
    type::DataType
    shape::Vector{Int64}
    bytes::Vector{UInt8}
    device::Device
    is_parameter::Bool
end

function take_snapshot(tensor::Tensor)
    T, place = eltype(tensor), device(tensor)
    bytes = Vector{UInt8}(undef, place.name === :meta ? 0 : length(tensor) * sizeof(T === BFloat16 ? Float16 : T))
    GC.@preserve bytes isempty(bytes) || download(tensor, Pointer(pointer(bytes)), length(bytes))
    return TensorSnapshot(T, shape(tensor), bytes, place, is_parameter(tensor))
end

function rebuild(::Tensor, saved::TensorSnapshot)
    data = isempty(saved.bytes) ? C_NULL : Pointer(pointer(saved.bytes))
    return requires_grad!(GC.@preserve(saved, upload(data, type_code(saved.type), saved.shape, saved.device)), saved.is_parameter)
end

function take_snapshot(own::LayerCore)
    isempty(own.kind) && refuse(:unsupported, "an ONNX model cannot be copied, serialized or precompiled. Call load_onnx again, ",
                                "which a package does in its __init__, and keep trained weights with Briki.save")
    return ()
end

function rebuild(own::LayerCore, ::Tuple{})
    tensors = [own.parameters..., own.buffers...]
    layer = new_layer(own.kind, isempty(tensors) ? own.settings : push!(filter(!=(:device) ∘ first, own.settings), :device => "meta"))
    for (name, tensor) in tensors
        @checked bk_layer_set_tensor(layer, name::Cstring, tensor)
    end
    send_mode(layer, own.training)
    return layer
end

take_snapshot(owner::Union{Optimizer,GradScaler}) = state(owner)
rebuild(scaler::GradScaler, saved::State) = load!(GradScaler(scaler.settings), saved)

function rebuild(optimizer::Optimizer, saved::State)
    twin = new_optimizer(optimizer.name, optimizer.defaults)
    foreach(group -> push_group!(twin, group, new_attrs(Attributes())), optimizer.groups)
    return load!(twin, saved)
end

function take_snapshot(::Handle)
    refuse(:unsupported, "only tensors, models and optimizers can be copied, serialized or precompiled. Make a compiled function, ",
           "a Replica or a Problem in the process that uses it, which a package does in its __init__")
end

const RESTORING = ReentrantLock()

"Builds the object of an owner that has none, and gives its pointer."
@noinline function restore!(@nospecialize owner::Owner)
    return @lock RESTORING begin
        is_freed(owner) && refuse(:argument, "this tensor has been freed by free!, or was stored by something other than serialize ",
                                  "and Briki.save")
        owner.snapshot isa BrikiError && throw(owner.snapshot)
        if (@atomic owner.pointer) == C_NULL
            # In a context of its own, this is no part of a capture and leaves the random generator alone.
            made = with_context(() -> rebuild(owner, owner.snapshot), Context(C_NULL))
            @atomic owner.pointer = take_pointer!(made)
            manage(owner).snapshot = nothing
        end
        @atomic owner.pointer
    end
end

"Runs just before Julia writes the image of a package that uses this one. Julia then stores each pointer as null."
function snapshot_all()
    GC.gc()
    while !isempty(MADE_WHILE_PRECOMPILING)
        owner = pop!(MADE_WHILE_PRECOMPILING).value
        (owner === nothing || is_freed(owner)) && continue
        owner.snapshot = try
            take_snapshot(owner)
        catch refusal # kept for whoever uses it, as it may well be garbage
            refusal isa BrikiError || rethrow()
            refusal
        end
    end
end

"Julia 1.10 writes the image before its exit hooks run, but it first waits for tasks and timers."
function snapshot_before_output()
    atexit(snapshot_all)
    @static VERSION < v"1.11" && errormonitor(@async begin
        while Core.Compiler.track_newly_inferred.x # while the package's code is being evaluated
            sleep(0.01)
        end
        snapshot_all()
    end)
    return nothing
end

function Serialization.serialize(stream::Serialization.AbstractSerializer, owner::Owner)
    saved = haskey(stream.table, owner) ? nothing : take_snapshot(owner)
    Serialization.serialize_cycle_header(stream, owner) && return
    for name in fieldnames(typeof(owner))
        Serialization.serialize(stream, name === :snapshot ? saved : getproperty(owner, name))
    end
end

function Serialization.deserialize(stream::Serialization.AbstractSerializer, T::Type{<:Owner})
    owner = invoke(Serialization.deserialize, Tuple{Serialization.AbstractSerializer,DataType}, stream, T)
    restore!(owner)
    return owner
end

function Base.deepcopy_internal(tensor::Tensor, seen::IdDict)
    context().differentiating && mode(:grad) != 0 && has_history(tensor) &&
        refuse(:autograd, "a deepcopy of a ", summary(tensor), " would leave it out of this gradient. Use copy, or detach it first")
    return get!(() -> requires_grad!(consuming(copy, detach(tensor)), is_parameter(tensor)), seen, tensor)
end

function Base.deepcopy_internal(owner::Owner, seen::IdDict)
    haskey(seen, owner) && return seen[owner]
    owner isa Optimizer && !all(tensor -> haskey(seen, tensor), held_tensors(owner)) &&
        refuse(:unsupported, "a copy of an optimizer alone would train no model. Use deepcopy((model, optimizer))")
    saved = Base.deepcopy_internal(take_snapshot(owner), seen)
    twin = invoke(Base.deepcopy_internal, Tuple{Any,IdDict}, owner, seen)
    take_pointer!(twin) # which is the original's
    twin.snapshot = saved
    restore!(twin)
    return twin
end
