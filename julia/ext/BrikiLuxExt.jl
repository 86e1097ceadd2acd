"Makes an accelerated model a Lux layer, and runs LuxLib's fused functions as tensor ops."
module BrikiLuxExt

import Briki, Lux
using Briki: Engine, Traced
using Lux: LuxCore, LuxLib, NNlib
using Random: AbstractRNG

"Its parameters and states are those of `layer`."
struct Accelerated{L<:Lux.AbstractLuxLayer} <: Lux.AbstractLuxWrapperLayer{:layer}
    layer::L
    engine::Engine
end

Briki.with_engine(layer::Lux.AbstractLuxLayer, engine::Engine) = Accelerated(layer, engine)
Briki.wrap_layer(layer::Lux.AbstractLuxLayer, engine::Engine) = Accelerated(Briki.unwrapped(layer), engine)
Briki.unwrapped(fast::Accelerated) = getfield(fast, :layer)
Briki.engine_of(fast::Accelerated) = getfield(fast, :engine)
Briki.explain(fast::Accelerated; options...) = Briki.explain(Briki.engine_of(fast); options...)
Base.getproperty(fast::Accelerated, name::Symbol) = name in (:layer, :engine) ? getfield(fast, name) : getproperty(getfield(fast, :layer), name)
Base.show(io::IO, fast::Accelerated) = print(io, "accelerate(", repr(fast.layer), ")")
Base.show(io::IO, type::MIME"text/plain", fast::Accelerated) = show(io, type, Briki.Accelerated(fast.layer, fast.engine))

(fast::Accelerated)(x, ps, st) = Briki.run_model(Briki.engine_of(fast), getfield(fast, :layer), (x, ps, st), (;))

function Briki.run_in_parts(engine::Engine, chain::Lux.Chain, (x, ps, st)::Tuple, ::NamedTuple{()})
    after = st
    for (run, part) in Briki.chain_runs(engine, length(chain))
        names = keys(st)[run]
        pick(tree) = length(run) == 1 ? getproperty(tree, names[1]) : NamedTuple{names}(map(name -> getproperty(tree, name), names))
        layers = pick(chain.layers)
        x, state = Briki.run_model(part, length(run) == 1 ? layers : Lux.Chain(layers, nothing), (x, pick(ps), pick(st)), (;))
        after = merge(after, length(run) == 1 ? NamedTuple{names}((state,)) : state)
    end
    return x, after
end

# This keeps LuxLib from its loops over elements, in the functions that have no method below.
LuxLib.Traits.ArrayInterface.fast_scalar_indexing(::Type{<:Traced}) = false

Lux.LuxOps.rsqrt(x::Briki.Element) = Briki.rsqrt(x)

const OptionalVector = Union{Nothing,AbstractVector}
const Training = LuxLib.API.TrainingType

is_training(training, x::Traced) = training === nothing ? NNlib.within_gradient(x) : training isa Union{Val{true},Lux.True}

"The bias is for the last dimension but one."
biased(σ, x::Traced, bias) = σ.(bias === nothing ? x : x .+ reshape(bias, ntuple(d -> d == max(ndims(x) - 1, 1) ? (:) : 1, ndims(x))))

for f in (:bias_activation, :bias_activation!!)
    @eval LuxLib.$f(σ::F, x::Traced, bias::OptionalVector) where {F} = biased(σ, x, bias)
end
for f in (:fast_activation, :fast_activation!!)
    @eval LuxLib.$f(σ::F, x::Traced) where {F} = σ.(x)
end
LuxLib.fused_dense_bias_activation(σ::F, weight::Traced{<:Any,2}, x::AbstractMatrix, bias::OptionalVector) where {F} = biased(σ, weight * x, bias)
function LuxLib.fused_conv_bias_activation(σ::F, weight::Traced{T,N}, x::AbstractArray{S,N}, bias::OptionalVector,
                                           dims::NNlib.ConvDims) where {F,S,T,N}
    return biased(σ, NNlib.conv(x, weight, dims), bias)
end
LuxLib.Impl.∇conv_data(x::Traced, weight::Traced, dims::NNlib.ConvDims) = NNlib.∇conv_data(x, weight, dims)

for (f, op) in ((:batchnorm, "batch_norm"), (:instancenorm, "instance_norm"))
    @eval function LuxLib.$f(x::Traced, scale::OptionalVector, bias::OptionalVector, mean::OptionalVector, variance::OptionalVector,
                             training::Training, σ::F, momentum::Union{Nothing,Number}, eps) where {F}
        y, after = Briki.normalize_channels($op, x, scale, bias, (mean, variance); training = is_training(training, x), momentum, eps)
        return σ.(y), (; running_mean = after[1], running_var = after[2])
    end
end
function LuxLib.groupnorm(x::Traced, scale::OptionalVector, bias::OptionalVector, groups::Int, σ::F, eps) where {F}
    return σ.(Briki.groupnorm(x, groups, scale, bias; eps))
end
function LuxLib.layernorm(x::Traced, scale::Union{Nothing,AbstractArray}, bias::Union{Nothing,AbstractArray}, σ::F, dims, eps) where {F}
    y = Briki.standardize(x, dims === nothing ? (1:ndims(scale)) : dims, eps)
    return σ.(scale === nothing ? y : y .* scale .+ bias)
end

function LuxLib.dropout(generator::AbstractRNG, x::Traced, p::T, training::Training, ::T, dims) where {T}
    is_training(training, x) || return x, x, generator
    generator = LuxCore.replicate(generator)
    mask = Briki.dropout_mask(generator, x, p, dims)
    return x .* mask, mask, generator
end

end
