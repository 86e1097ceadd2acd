"Named tensors in order, as in PyTorch's `state_dict`, with named strings beside them in `metadata`."
struct State <: AbstractDict{String,Tensor}
    names::Vector{String}
    tensors::Dict{String,Tensor}
    metadata::Dict{String,String}
end
State() = State(String[], Dict{String,Tensor}(), Dict{String,String}())

function State(entries)
    state = State()
    for (name, value) in (entries isa NamedTuple ? pairs(entries) : entries)
        value isa Union{Data,Number} || refuse(:type, "\"", name, "\" is a ", typeof(value), ", not a tensor or an array")
        state[String(name)] = as_stored(value)
    end
    return state
end
State(state::State) = state

as_stored(@nospecialize value) = value isa Number ? Tensor(value) : as_tensor(value, cpu())

Base.length(state::State) = length(state.names)
Base.get(state::State, name, default) = get(state.tensors, name, default)
Base.iterate(state::State, i::Int = 1) = i > length(state) ? nothing : (state.names[i] => state.tensors[state.names[i]], i + 1)

function Base.setindex!(state::State, tensor::Tensor, name::AbstractString)
    haskey(state.tensors, name) || push!(state.names, name)
    state.tensors[name] = tensor
    return state
end

function Base.delete!(state::State, name::AbstractString)
    filter!(!=(name), state.names)
    delete!(state.tensors, name)
    return state
end

function Base.show(io::IO, ::MIME"text/plain", state::State)
    print(io, "Briki.State with ", length(state), " tensors")
    foreach(((name, tensor),) -> print(io, "\n  ", repr(name), " => ", summary(tensor)), state)
end

function new_dict(state::State)
    dict = Handle(@checked bk_dict_new(_))
    for (name, tensor) in state
        @checked bk_dict_set(dict, name::Cstring, tensor)
    end
    for (name, value) in state.metadata
        @checked bk_dict_set_string(dict, name::Cstring, value::Cstring)
    end
    return dict
end

"Calls `f` with the library's form of `state`, which must not hold the tensors until some later collection."
function with_dict(f, state::State)
    dict = new_dict(state)
    try
        return f(dict)
    finally
        free!(dict)
    end
end

function take_state(pointer::Pointer)
    dict, state = Handle(pointer), State()
    tensors, strings, name, value = Ref{Int64}(), Ref{Int64}(), Ref{Ptr{UInt8}}(), Ref{Ptr{UInt8}}()
    @checked bk_dict_count(dict, tensors, strings)
    for index in 0:tensors[]-1
        tensor = adopt(@checked bk_dict_at(dict, index::Int64, name, _))
        state[unsafe_string(name[])] = tensor
    end
    for index in 0:strings[]-1
        @checked bk_dict_string_at(dict, index::Int64, name, value)
        state.metadata[unsafe_string(name[])] = unsafe_string(value[])
    end
    free!(dict)
    return state
end

function assign!(target::State, source::State, strict::Bool)
    with_dict(target) do to
        with_dict(from -> @checked(bk_dict_assign(context(), to, from, strict::Int32)), source)
    end
end
