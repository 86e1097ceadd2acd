# A tensor in the guise of an array, so that code which was written for arrays runs on it. Whatever has no method here ends up
# asking for a single element, which is refused. So such code either runs as tensor ops or fails, and is never wrong.

"An array that was given from outside. All the places that hold it see what one of them writes."
mutable struct Source
    const array::AbstractArray
    written::Union{Tensor,Nothing}
end

"A write gives it another tensor, and changes no memory. So a run that fails halfway has left the real arrays as they were."
mutable struct Traced{T,N} <: StandsForTensor{T,N}
    tensor::Tensor
    const source::Union{Source,Nothing}
    is_aliased::Bool # it is a view, or has one, which a write would not reach
end

function Traced(tensor::Tensor, source::Union{Source,Nothing} = nothing)
    return Traced{eltype(tensor),ndims(tensor)}(tensor, source, false)
end

Base.size(x::Traced{T,N}) where {T,N} = (sizes = extents(untraced(x)); ntuple(dim -> Int(sizes[N+1-dim])::Int, N))
Base.size(x::Traced, dim::Integer) = Int(size(untraced(x), dim))::Int
Base.show(io::IO, x::Traced) = is_freed(x.tensor) ? print(io, "Briki.Traced without values") : summary(io, x)
Base.show(io::IO, ::MIME"text/plain", x::Traced) = show(io, x)
Base.showarg(io::IO, ::Traced{T}, toplevel) where {T} = print(io, toplevel ? "" : "::", "Briki.Traced{", T, "}")

function untraced(x::Traced)
    tensor = x.source === nothing ? x.tensor : something(x.source.written, x.tensor)
    is_freed(tensor) && refuse(:unsupported, "this array was kept in a global variable by an accelerated model, and ",
                               "has no values after the call. Return it from the model instead")
    return tensor
end
untraced(@nospecialize value) = value

as_tensor(x::Traced, ::Device) = untraced(x)
device(x::Traced) = device(untraced(x))
as_array(result::Tensor, ::Traced) = traced_or_number(result)

"Calls a function of tensors, and gives an array."
on_tensors(f, arguments...; options...) = Traced(f(map(untraced, arguments)...; options...)::Tensor)

"Calls a function of arrays, and gives tensors."
function on_arrays(@nospecialize(f), @nospecialize(arguments...); options...)
    passed = map_nested(each -> each isa Tensor && ndims(each) > 0 ? Traced(each) : each, arguments)
    return map_nested(untraced, f(passed...; options...))
end

"A reduction to one number stays a tensor, which does arithmetic as a number does."
traced_or_number(tensor::Tensor) = ndims(tensor) == 0 ? tensor : Traced(tensor)

function as_view(x::Traced, tensor::Tensor)
    part = Traced(tensor)
    x.is_aliased = part.is_aliased = true
    return part
end

function overwrite!(x::Traced{T}, tensor::Tensor) where {T}
    x.is_aliased && refuse(:unsupported, "it writes to an array that shares its memory with another")
    size(tensor) == size(x) || (tensor = call("expand", tensor; shape = as_shape(size(x))))
    x.source === nothing ? (x.tensor = cast(T, tensor)) : (x.source.written = cast(T, tensor))
    return x
end

# ---- Broadcasts ----

struct TracedStyle <: Broadcast.BroadcastStyle end

Broadcast.BroadcastStyle(::Type{<:Traced}) = TracedStyle()
Broadcast.BroadcastStyle(::TracedStyle, ::Union{Broadcast.AbstractArrayStyle,Broadcast.Style{Tuple},TensorStyle}) = TracedStyle()
Broadcast.instantiate(tree::Broadcast.Broadcasted{TracedStyle}) = tree

"In the library a number does not widen a tensor, and makes `Float32` of a mask."
function widen_operands!(operands::Vector{Any})
    place, only_masks = device_among(operands), all(each -> !(each isa Tensor) || eltype(each) === Bool, operands)
    map!(operands, operands) do each
        each isa Tensor && eltype(each) !== Bool && return cast(Float64, each)
        return each isa AbstractFloat && only_masks ? Tensor(Float64(each); device = place) : each
    end
end

function Base.copy(@nospecialize tree::Broadcast.Broadcasted{TracedStyle})
    generator = copy(Random.default_rng())
    values = Any[each isa Tuple ? collect(each) : Broadcast.materialize(each) for each in tree.args]
    # Adding the `false` that stands for no bias is common enough to skip.
    tree.f === (+) && length(values) == 2 && values[1] isa Traced{<:AbstractFloat} && values[2] === false && return copy(values[1])
    T = any(each -> each isa Tensor, values) ? Any : Broadcast.combine_eltypes(tree.f, (values...,))
    operands = Any[untraced(each) for each in values]
    T === Float64 && widen_operands!(operands)
    result = copy(Broadcast.Broadcasted{TensorStyle}(tree.f, (operands...,)))
    generator == Random.default_rng() || refuse(:unsupported, "it draws a random number for each element of a broadcast")
    return Traced(isconcretetype(T) && T <: Stored ? cast(T, result) : result)
end

function Broadcast.materialize!(x::Traced, @nospecialize tree::Broadcast.Broadcasted)
    values = Broadcast.materialize(Broadcast.instantiate(tree))
    return values isa Real ? fill!(x, values) : overwrite!(x, as_tensor(values, device(x)))
end

Broadcast.materialize!(x::Traced, tree::Broadcast.Broadcasted{TensorStyle}) = overwrite!(x, copy(tree))

function Broadcast.materialize!(::TracedStyle, target, ::Broadcast.Broadcasted)
    refuse(:unsupported, "it writes a result into a ", summary(target), " that is no part of the model")
end

Base.map(f, x::Traced, rest::Traced...) = (foreach(y -> require_same_size(map, x, y), rest); f.(x, rest...))
