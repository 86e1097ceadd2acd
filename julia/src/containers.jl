"""
    Chain(layers...)
    Chain(; name = layer, ...)

Calls layers and functions one after the other. It is indexed by position from 1, or by name.
"""
struct Chain
    layers::Vector{Any}
    names::Vector{Symbol} # empty if they have none
    Chain(layers::Vector{Any}, names::Vector{Symbol}) = new(layers, names)
end

Chain(@nospecialize(first), @nospecialize rest...) = Chain(Any[first, rest...], Symbol[])
Chain(layers::AbstractVector) = Chain(collect(Any, layers), Symbol[])
Chain(; named...) = Chain(Any[values(named)...], Symbol[keys(named)...])

"Whether `f` gives a tensor of its own and keeps no other, so that what it is given can be freed behind it."
is_built_in(@nospecialize f) = f isa Union{Layer,Activation,typeof(flatten)}

@noinline function at_layer(error::BrikiError, chain::Chain, position::Int)
    layer, name = chain[position], isempty(chain.names) ? position : repr(chain.names[position])
    return BrikiError(error.code, "in layer $name of the Chain, $(layer isa Layer ? layer : kind_of(layer)): $(error.message)")
end

function (chain::Chain)(@nospecialize x)
    disposable = false
    note_input(x)
    for (position, layer) in enumerate(chain.layers)
        y = try
            layer(x)
        catch cause
            rethrow(cause isa BrikiError ? at_layer(cause, chain, position) : cause)
        end
        disposable && is_built_in(layer) && free!(x::Tensor) # the next layer then reuses memory that is still in cache
        x, disposable = y, is_built_in(layer) && y isa Tensor
    end
    return x
end
(chain::Chain)(x, y, rest...) = chain((x, y, rest...))

Base.length(chain::Chain) = length(chain.layers)
Base.iterate(chain::Chain, i::Int = 1) = iterate(chain.layers, i)
Base.firstindex(::Chain) = 1
Base.lastindex(chain::Chain) = length(chain)
Base.getindex(chain::Chain, i::Integer) = chain.layers[i]
Base.getindex(chain::Chain, run::AbstractVector) = Chain(chain.layers[run], isempty(chain.names) ? Symbol[] : chain.names[run])
function Base.getindex(chain::Chain, name::Symbol)
    position = findfirst(==(name), chain.names)
    return position === nothing ? throw(KeyError(name)) : chain.layers[position]
end

labels(chain::Chain) = isempty(chain.names) ? fill("", length(chain)) : ["$name = " for name in chain.names]

Base.show(io::IO, chain::Chain) = print(io, "Chain(", join(labels(chain) .* repr.(chain.layers), ", "), ")")

function Base.show(io::IO, ::MIME"text/plain", chain::Chain)
    println(io, "Chain(")
    foreach((label, layer) -> println(io, "    ", label, repr(layer), ","), labels(chain), chain.layers)
    print(io, ")  # ", sum(length, values(unique_state(chain, true)); init = 0), " parameters")
end

"`SkipConnection(layers, connection = +)` gives `connection(layers(x), x)`."
struct SkipConnection
    layers::Any
    connection::Any
end
SkipConnection(layers) = SkipConnection(layers, +)

(skip::SkipConnection)(@nospecialize x) = skip.connection(skip.layers(x), x)

"`Parallel(connection, layers...)` gives `connection` of what each layer makes of the input, or of its own input."
struct Parallel
    connection::Any
    layers::Vector{Any}
    Parallel(connection, layers...) = new(connection, Any[layers...])
end

(parallel::Parallel)(@nospecialize x) = parallel.connection(Any[layer(x) for layer in parallel.layers]...)
(parallel::Parallel)(x, y, rest...) = parallel((x, y, rest...))
function (parallel::Parallel)(inputs::Tuple)
    count = length(parallel.layers)
    length(inputs) == count || refuse(:argument, "a Parallel of ", count, " layers cannot take ", length(inputs), " inputs")
    return parallel.connection(Any[layer(x) for (layer, x) in zip(parallel.layers, inputs)]...)
end

Base.show(io::IO, skip::SkipConnection) = print(io, "SkipConnection(", repr(skip.layers), ", ", repr(skip.connection), ")")
Base.show(io::IO, parallel::Parallel) = print(io, "Parallel(", join(repr.([parallel.connection; parallel.layers]), ", "), ")")
