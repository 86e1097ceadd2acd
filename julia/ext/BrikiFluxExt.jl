"Makes an accelerated model a Flux layer, and gives Flux's normalisations their fused forms."
module BrikiFluxExt

import Briki, Flux
using Briki: Accelerated, Engine, Traced, engine_of, unwrapped
using Flux: Functors, Optimisers

# `fast` may also be a gradient or an optimiser's state, which have the model's structure.
function Functors.functor(::Type{Accelerated{M}}, fast) where {M}
    parts, rebuild = Functors.functor(M, unwrapped(fast))
    return parts, fast isa Accelerated ? (new_parts -> Accelerated(rebuild(new_parts), engine_of(fast))) : rebuild
end
Optimisers.trainable(fast::Accelerated) = Optimisers.trainable(unwrapped(fast))
Flux.testmode!(fast::Accelerated, mode) = (Flux.testmode!(unwrapped(fast), mode); fast)
Flux.Adapt.adapt_structure(to, fast::Accelerated) = Accelerated(Flux.Adapt.adapt(to, unwrapped(fast)), engine_of(fast))
Flux.activations(fast::Accelerated, x) = Flux.activations(unwrapped(fast), x)

function Briki.run_in_parts(engine::Engine, chain::Flux.Chain, inputs::Tuple, ::NamedTuple{()})
    x = length(inputs) == 1 ? inputs[1] : inputs
    for (run, part) in Briki.chain_runs(engine, length(chain))
        x = Briki.run_model(part, length(run) == 1 ? chain[first(run)] : chain[run], (x,), (;))
    end
    return x
end

# Their input may be an array that came from no tensor, such as one made of integers, which cannot tell them.
function Briki.in_mode(layer::Union{Flux.Dropout,Flux.AlphaDropout,Flux.BatchNorm,Flux.InstanceNorm}, differentiating::Bool)
    return Briki.with_fields(layer; active = something(layer.active, differentiating))
end

for (L, op) in ((:BatchNorm, "batch_norm"), (:InstanceNorm, "instance_norm"))
    @eval function (layer::Flux.$L)(x::Traced)
        size(x, ndims(x) - 1) == layer.chs || throw(DimensionMismatch("$layer cannot take a $(summary(x))"))
        training = something(layer.active, Flux.NNlib.within_gradient(x))
        running = layer.track_stats ? (layer.μ, layer.σ²) : (nothing, nothing)
        y, after = Briki.normalize_channels($op, x, layer.γ, layer.β, running; training, layer.momentum, eps = layer.ϵ)
        training && layer.track_stats && foreach(copyto!, running, after)
        return layer.λ.(y)
    end
end

function (layer::Flux.GroupNorm)(x::Traced)
    size(x, ndims(x) - 1) == layer.chs || throw(DimensionMismatch("$layer cannot take a $(summary(x))"))
    return layer.λ.(Briki.groupnorm(x, layer.G, layer.γ, layer.β; eps = layer.ϵ))
end

Flux.normalise(x::Traced; dims = ndims(x), eps = 1.0f-5) = Briki.standardize(x, dims, eps^2)

Briki.from_flux(model) = Briki.from_flux(model, Flux, Briki.rule_functions(Flux.Zygote))
Briki.to_flux(model) = Briki.to_flux(model, Flux)

end
