# From Flux's layers to this package's. They are known by their names and fields, so that this file needs no Flux.

"""
    from_flux(model)

A model of this package's layers that computes what a Flux `model` does, with copies of its arrays. A layer that has no twin
here runs its own code on tensors. It needs `using Flux`, and [`to_flux`](@ref) goes back.
"""
from_flux(_...) = refuse(:argument, "from_flux(model) needs `using Flux` first")

struct FluxImport
    flux::Module
    rule_functions::Tuple
    trained::Base.IdSet{Any}                   # the arrays that Flux would train
    tensors::IdDict{Any,Pair{Symbol,Tensor}}   # by array, with the form that its values took
end

function from_flux(@nospecialize(model), flux::Module, rule_functions::Tuple = ())
    trained = Base.IdSet{Any}(Any[owner_of(array) for array in flux.trainables(model)])
    return import_layer(FluxImport(flux, rule_functions, trained, IdDict()), model)
end

function import_layer(state::FluxImport, @nospecialize given)
    layer = unwrapped(given)
    layer isa Function && return import_function(state, layer)
    twin = parentmodule(typeof(layer)) === state.flux ? import_as(Val(nameof(typeof(layer))), state, layer) : nothing
    twin === nothing && return hosted(state, layer)
    twin isa Layer && hasproperty(layer, :active) && trainmode!(twin, layer.active)
    return twin
end

is_from(f::Function, packages::Symbol...) = nameof(Base.moduleroot(parentmodule(f))) in packages

import_activation(f) = f isa Function && is_from(f, :NNlib) ? get(NNLIB_ACTIVATIONS, nameof(f), f) : f

function import_function(state::FluxImport, @nospecialize f::Function)
    (import_activation(f) isa Activation || (nfields(f) == 0 && is_from(f, :Base, :Core))) && return import_activation(f)
    is_from(f, :Flux, :MLUtils, :NNlib) || return hosted(state, f)
    return nameof(f) in (:flatten, :softmax, :logsoftmax) ? getglobal(Briki, nameof(f)) : hosted(state, f)
end

"The tensor for an array in a `form`: `:plain`, `:transposed` or `:flipped`. Ties stay ties."
function import_array(state::FluxImport, array::AbstractArray, form::Symbol = :plain)
    if array isa Union{LinearAlgebra.Adjoint,LinearAlgebra.Transpose} && form !== :flipped && parent(array) isa Matrix
        return import_array(state, parent(array), form === :plain ? :transposed : :plain)
    end
    known_form, tensor = get!(state.tensors, array) do
        form => requires_grad!(upload(in_form(array, form), cpu()), owner_of(array) in state.trained)
    end
    known_form === form || refuse(:unsupported, "two layers share a ", summary(array), ", but would need it in two forms here. Use accelerate")
    return tensor
end

function in_form(array::AbstractArray, form::Symbol)
    form === :flipped && return reverse(array; dims = ntuple(identity, ndims(array) - 2))
    return form === :transposed ? permutedims(array) : array
end

function hosted(state::FluxImport, @nospecialize layer)
    arrays, tensors, types = Any[], State(), Base.IdSet{DataType}()
    own = map_arrays(layer) do path, array
        tensors[path] = import_array(state, array)
        last(push!(arrays, Array(array)))
    end
    holds_any(each -> (each isa Type || push!(types, typeof(each)); false), layer)
    rule = find_gradient_rule(types, state.rule_functions)
    rule === nothing || refuse(:autograd, "cannot convert ", kind_of(layer), ", because ", rule, ". Use custom_gradient, or accelerate")
    return Hosted(own, arrays, tensors, Dropout(0))
end

"Gives `layer` the arrays under the library's names. A `false` or `nothing` is one that it lacks."
function with_arrays(state::FluxImport, layer::Layer, form::Symbol = :plain; arrays...)
    own = core(layer)
    for (name, array) in arrays
        array isa AbstractArray || continue
        tensor = import_array(state, array, name === :weight ? form : :plain)
        @checked bk_layer_set_tensor(own, name::Cstring, tensor)
        (haskey(own.parameters, String(name)) ? own.parameters : own.buffers)[String(name)] = tensor
    end
    return layer
end

import_as(::Val, ::FluxImport, _) = nothing

function import_as(::Val{:Chain}, state::FluxImport, chain)
    return Chain(Any[import_layer(state, each) for each in chain.layers], chain.layers isa NamedTuple ? [keys(chain.layers)...] : Symbol[])
end
import_as(::Val{:SkipConnection}, state::FluxImport, skip) = SkipConnection(import_layer(state, skip.layers), import_layer(state, skip.connection))
function import_as(::Val{:Parallel}, state::FluxImport, parallel)
    length(parallel.layers) > 1 || return nothing # one layer would take any number of inputs
    return Parallel(import_layer(state, parallel.connection), (import_layer(state, each) for each in parallel.layers)...)
end

function import_as(::Val{:Dense}, state::FluxImport, (; weight, bias, σ))
    layer = Dense(size(weight, 2) => size(weight, 1), import_activation(σ); bias = bias !== false)
    return with_arrays(state, layer, :transposed; weight, bias)
end

import_as(::Val{:Embedding}, state::FluxImport, (; weight)) = with_arrays(state, Embedding(size(weight, 2) => size(weight, 1)); weight)

function import_as(::Union{Val{:Conv},Val{:CrossCor},Val{:ConvTranspose}}, state::FluxImport, layer)
    (; weight, bias, σ, stride, pad, dilation) = layer
    kind, groups = nameof(typeof(layer)), hasproperty(layer, :groups) ? layer.groups : 1
    window, channels = size(weight)[1:end-2], size(weight)[end-1] * groups => size(weight)[end]
    options = (; stride, pad, dilation, groups, bias = bias !== false)
    twin = kind === :ConvTranspose ? ConvTranspose(window, reverse(channels), import_activation(σ); options..., layer.outpad) :
           Conv(window, channels, import_activation(σ); options...)
    return with_arrays(state, twin, kind === :CrossCor ? :plain : :flipped; weight, bias)
end

function import_as(::Val{:MultiHeadAttention}, state::FluxImport, layer)
    parts = Any[import_layer(state, each) for each in (layer.q_proj, layer.k_proj, layer.v_proj, layer.attn_drop, layer.out_proj)]
    return all(part -> part isa Layer, parts) ? MultiHeadAttention(layer.nheads, parts...) : nothing
end

import_as(::Val{:MaxPool}, ::FluxImport, (; k, pad, stride)) = MaxPool(k; pad, stride)
import_as(::Val{:MeanPool}, ::FluxImport, (; k, pad, stride)) = MeanPool(k; pad, stride)
import_as(::Val{:GlobalMaxPool}, ::FluxImport, _) = GlobalMaxPool()
import_as(::Val{:GlobalMeanPool}, ::FluxImport, _) = GlobalMeanPool()
# Other sizes have other windows in Flux.
import_as(::Val{:AdaptiveMaxPool}, ::FluxImport, (; out)) = all(isone, out) ? AdaptiveMaxPool(out) : nothing
import_as(::Val{:AdaptiveMeanPool}, ::FluxImport, (; out)) = all(isone, out) ? AdaptiveMeanPool(out) : nothing
import_as(::Val{:Dropout}, ::FluxImport, (; p, dims)) = dims isa Colon ? Dropout(p) : nothing

function import_as(::Val{:Upsample}, ::FluxImport, layer)
    mode = typeof(layer).parameters[1]
    extent = layer.scale === nothing ? (; layer.size) : (; layer.scale)
    return mode === :nearest ? Upsample(mode; extent...) : Upsample(mode; extent..., align_corners = true)
end

function import_as(::Union{Val{:BatchNorm},Val{:InstanceNorm}}, state::FluxImport, layer)
    (; chs, λ, affine, track_stats, momentum) = layer
    twin = getglobal(Briki, nameof(typeof(layer)))(chs, import_activation(λ); affine, track_stats, momentum, eps = layer.ϵ)
    return with_arrays(state, twin; weight = layer.γ, bias = layer.β, running_mean = layer.μ, running_var = layer.σ²)
end

function import_as(::Val{:GroupNorm}, state::FluxImport, layer)
    twin = GroupNorm(layer.chs, layer.G, import_activation(layer.λ); layer.affine, eps = layer.ϵ)
    return with_arrays(state, twin; weight = layer.γ, bias = layer.β)
end

function import_as(::Val{:LayerNorm}, state::FluxImport, layer)
    twin = LayerNorm(layer.size, import_activation(layer.λ); layer.affine, eps = Float64(layer.ϵ)^2) # as Flux squares it
    return layer.affine ? with_arrays(state, twin; weight = layer.diag.scale, bias = layer.diag.bias) : twin
end
