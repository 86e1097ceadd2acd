# The arguments of a compiled call: arrays become tensors, and what the function does to those reaches the caller's own.

const DEEPEST_NESTING = 16 # which also ends the walk of a vector that holds itself

is_numeric(@nospecialize value) = value isa AbstractArray && eltype(value) <: Number

function is_list(@nospecialize value)
    value isa AbstractVector && !is_numeric(value) && !isbitstype(eltype(value)) || return false
    return !(value isa Vector) || all(i -> isassigned(value, i), eachindex(value))
end

items_of(@nospecialize value) = value isa Union{Tuple,NamedTuple} ? Any[getfield(value, i) for i in 1:nfields(value)] : Any[value...]

are_identical(a::Vector, b::Vector) = length(a) == length(b) && all(i -> a[i] === b[i], eachindex(a))

"How many ops have written to the tensor's memory."
function write_count(tensor::Tensor)
    count = Ref{Int64}()
    @checked bk_tensor_write_count(tensor, count)
    return count[]
end

"What the function gets in place of an array or of a vector of arrays."
struct StandIn
    original::Any
    passed::Any
    before::Union{Int64,Vector{Any}} # a tensor's write count, or a vector's items
end

struct Substitution
    place::Device
    logs::Vector{WeakRef} # vectors that the function has filled before
    stand_ins::Vector{StandIn}
    empty_vectors::Vector{Any}
end
Substitution(place::Device, logs::Vector{WeakRef}) = Substitution(place, logs, StandIn[], Any[])

function substitute!(done::Substitution, @nospecialize(value), depth::Int = 0)
    (value isa Tensor || isbits(value) || depth > DEEPEST_NESTING) && return value
    if value isa Union{Tuple,NamedTuple}
        items = items_of(value)
        passed = Any[substitute!(done, each, depth + 1) for each in items]
        return are_identical(items, passed) ? value : value isa Tuple ? (passed...,) : NamedTuple{keys(value)}((passed...,))
    end
    value isa AbstractArray || return value
    value isa Vector && isempty(value) && return last(push!(done.empty_vectors, value))
    for log in done.logs
        log.value === value && return value
    end
    for known in done.stand_ins
        known.original === value && return known.passed
    end
    if eltype(value) <: Union{Stored,Signed,Unsigned}
        tensor = share_or_upload(value, done.place)::Tensor
        return last(push!(done.stand_ins, StandIn(value, tensor, write_count(tensor)))).passed
    end
    is_list(value) || return value
    items = items_of(value)
    passed = Any[substitute!(done, each, depth + 1) for each in items]
    are_identical(items, passed) && return value
    return last(push!(done.stand_ins, StandIn(value, map(identity, passed), passed))).passed
end

function original_of(done::Substitution, @nospecialize passed)
    for known in done.stand_ins
        known.passed === passed && return known.original
    end
    return passed
end

function write_back(done::Substitution)
    for (; original, passed, before) in done.stand_ins
        if passed isa Tensor
            is_freed(passed) || write_count(passed) == before || copyto!(original, read_values(passed))
        elseif !are_identical(items_of(passed), before::Vector{Any})
            copy!(original, Any[original_of(done, each) for each in passed])
        end
    end
end

free_stand_ins!(done::Substitution) = foreach(known -> known.passed isa Tensor && free!(known.passed), done.stand_ins)
