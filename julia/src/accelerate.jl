# `accelerate`: a model of Flux or Lux runs in Briki, and stays its framework's in all else.

include("accelerate/traced.jl")
include("accelerate/arrays.jl")
include("accelerate/networks.jl")
include("accelerate/structure.jl")
include("accelerate/mirror.jl")
include("accelerate/rules.jl")
include("accelerate/engine.jl")
include("accelerate/fallback.jl")

"What `accelerate` gives for a Flux model. It shows that model's fields, and its gradient has that model's structure."
struct Accelerated{M}
    model::M
    engine::Engine
end

"""
    accelerate(model; device = "cpu")

A layer that computes what a Flux or Lux `model` does, with both passes as plans. It shares the model's arrays, and works with
the framework's `gradient`, optimisers, modes and state as the model does. A layer that Briki cannot run stays with its
framework: see [`explain`](@ref).
"""
function accelerate(@nospecialize(model); device = "cpu")
    isempty(leaves(model)) || refuse(:argument, "accelerate is for models of Flux and Lux. For one of Briki's, use compile")
    return with_engine(unwrapped(model), Engine(Briki.device(device)))
end

with_engine(@nospecialize(model), engine::Engine) = Accelerated(model, engine)

unwrapped(fast::Accelerated) = getfield(fast, :model)
engine_of(fast::Accelerated) = getfield(fast, :engine)

(fast::Accelerated)(inputs...; options...) = run_model(engine_of(fast), unwrapped(fast), inputs, values(options))

"""
    explain(accelerated; kernels = false)

Which layers ran in Briki in the last call, and why any other stays with its framework. `kernels` adds each plan's table.
"""
explain(fast::Accelerated; options...) = explain(engine_of(fast); options...)

Base.getproperty(fast::Accelerated, name::Symbol) = getproperty(unwrapped(fast), name)
Base.setproperty!(fast::Accelerated, name::Symbol, value) = setproperty!(unwrapped(fast), name, value)
for f in (:propertynames, :iterate, :length, :keys, :firstindex, :lastindex, :first, :last)
    @eval Base.$f(fast::Accelerated) = $f(unwrapped(fast))
end
Base.getindex(fast::Accelerated, index) = unwrapped(fast)[index]
Base.iterate(fast::Accelerated, state) = iterate(unwrapped(fast), state)

Base.show(io::IO, fast::Accelerated) = print(io, "accelerate(", repr(unwrapped(fast)), ")")
function Base.show(io::IO, type::MIME"text/plain", fast::Accelerated)
    println(io, "Accelerated on ", engine_of(fast).device, ":")
    show(io, type, unwrapped(fast))
end
