# From this package's layers to Flux's.

"""
    to_flux(model)

A Flux model that computes what `model` does, with copies of its values. A layer or a keyword that Flux lacks is an error. It
needs `using Flux`.
"""
to_flux(_...) = refuse(:argument, "to_flux(model) needs `using Flux` first")

struct FluxExport
    flux::Module
    arrays::Dict{Pointer,Pair{Symbol,Any}} # by tensor, with the form that its values took
end

to_flux(@nospecialize(model), flux::Module) = export_layer(FluxExport(flux, Dict()), model)

function export_array(state::FluxExport, tensor::Tensor, form::Symbol = :plain)
    known_form, array = get!(() -> form => in_form(read_values(tensor), form), state.arrays, address(tensor))
    known_form === form && return array
    :flipped in (known_form, form) && refuse(:unsupported, "two layers share a ", summary(tensor), ", but would need it in two forms in Flux")
    return transpose(array)
end
export_array(::FluxExport, ::Nothing) = false

"Of a function, or of any struct that the user wrote."
function export_layer(state::FluxExport, @nospecialize f)
    isempty(leaves(f)) || refuse(:unsupported, "Flux has no layer like ", f isa Layer ? f : kind_of(f))
    f === gelu && return state.flux.gelu_erf
    f === NNLIB_ACTIVATIONS.gelu_tanh && return state.flux.gelu
    return f isa Activation || f in (flatten, softmax, logsoftmax) ? getglobal(state.flux, nameof(f)) : f
end

function export_layer(state::FluxExport, chain::Chain)
    layers = Tuple(Any[export_layer(state, each) for each in chain.layers])
    return state.flux.Chain(isempty(chain.names) ? layers : NamedTuple{Tuple(chain.names)}(layers))
end
function export_layer(state::FluxExport, skip::SkipConnection)
    return state.flux.SkipConnection(export_layer(state, skip.layers), export_layer(state, skip.connection))
end
function export_layer(state::FluxExport, parallel::Parallel)
    return state.flux.Parallel(export_layer(state, parallel.connection), Tuple(Any[export_layer(state, each) for each in parallel.layers]))
end

function export_layer(state::FluxExport, layer::MultiHeadAttention)
    parts = (layer.q_proj, layer.k_proj, layer.v_proj, layer.attn_drop === identity ? Dropout(0.0) : layer.attn_drop, layer.out_proj)
    return state.flux.MultiHeadAttention(layer.nheads, Any[export_layer(state, part) for part in parts]...)
end

function export_layer(state::FluxExport, hosted::Hosted)
    tensors = stand_ins(hosted)
    return map_arrays((_, array) -> export_array(state, tensors[array]), hosted.layer)
end

"The keywords that the layer was made with. Any that is not `known` would give other numbers in Flux."
function flux_options(layer::Layer, known::Symbol...; window::Vector{Int} = Int[])
    options = resolve_pad(core(layer).options, window, layer isa ConvTranspose)
    for (name, _) in options
        name in (known..., :bias, :device, :dtype) ||
            refuse(:unsupported, "Flux's ", nameof(typeof(layer)), " has nothing like `", name, "` in ", layer)
    end
    return (; (name => value isa AbstractVector ? Tuple(value) : value for (name, value) in options if name in known)...)
end

flux_type(state::FluxExport, layer::Layer) = getglobal(state.flux, nameof(typeof(layer)))
flux_activation(state::FluxExport, layer::Layer) = export_layer(state, core(layer).activation)

function export_layer(state::FluxExport, layer::Dense)
    return state.flux.Dense(export_array(state, layer.weight, :transposed), export_array(state, layer.bias), flux_activation(state, layer))
end

export_layer(state::FluxExport, layer::Embedding) =
    option(core(layer).settings, :padding_idx, -1) < 0 ? state.flux.Embedding(export_array(state, layer.weight)) :
    refuse(:unsupported, "Flux's Embedding has nothing like `padding`")

function export_layer(state::FluxExport, layer::Union{Conv,ConvTranspose})
    options = flux_options(layer, :stride, :pad, :dilation, :groups, :outpad; window = window_of(layer.weight))
    weight, bias = export_array(state, layer.weight, :flipped), export_array(state, layer.bias)
    return flux_type(state, layer)(weight, bias, flux_activation(state, layer); options...)
end

function export_layer(state::FluxExport, layer::Union{MaxPool,MeanPool})
    window = core(layer).arguments[1]
    return flux_type(state, layer)(window; flux_options(layer, :stride, :pad; window = Int[window...])...)
end

function export_layer(state::FluxExport, layer::Union{GlobalMaxPool,GlobalMeanPool,AdaptiveMaxPool,AdaptiveMeanPool,PixelShuffle,Dropout})
    own = core(layer)
    layer isa Union{AdaptiveMaxPool,AdaptiveMeanPool} && !all(isone, own.arguments[1]) &&
        refuse(:unsupported, "Flux has other windows than ", layer, " where the sizes do not divide. Use a pooling with a fixed window")
    twin = flux_type(state, layer)(own.arguments...; flux_options(layer)...)
    return layer isa Dropout ? with_fields(twin; active = own.training) : twin
end

function export_layer(state::FluxExport, layer::Upsample)
    mode, options = core(layer).arguments[1], flux_options(layer, :scale, :size, :align_corners)
    mode === :nearest || get(options, :align_corners, false) || refuse(:unsupported, "Flux always aligns corners, which ", layer, " does not")
    return state.flux.Upsample(mode; Base.structdiff(options, (; align_corners = true))...)
end

function export_layer(state::FluxExport, layer::Union{BatchNorm,InstanceNorm,GroupNorm})
    own = core(layer)
    options = map(value -> value isa Bool ? value : Float32(value), flux_options(layer, :affine, :track_stats, :momentum, :eps))
    twin = flux_type(state, layer)(own.arguments..., flux_activation(state, layer); options...)
    names = (γ = :weight, β = :bias, μ = :running_mean, σ² = :running_var)
    arrays = (field => export_array(state, getproperty(layer, name)) for (field, name) in pairs(names) if name in propertynames(layer))
    return with_fields(twin; arrays..., active = own.training)
end

function export_layer(state::FluxExport, layer::LayerNorm)
    extents, σ, affine = Tuple(core(layer).arguments[1]), flux_activation(state, layer), :weight in propertynames(layer)
    twin = state.flux.LayerNorm(extents, σ; affine, eps = Float32(sqrt(get(flux_options(layer, :eps), :eps, 1e-5))))
    return affine ? with_fields(twin; diag = state.flux.Scale(export_array(state, layer.weight), export_array(state, layer.bias), σ)) : twin
end
