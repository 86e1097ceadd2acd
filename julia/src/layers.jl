# Layers, under Flux's names. Each holds a layer of the library, which draws PyTorch's initial values.

const PARAMETERS, BUFFERS = 1, 2

mutable struct LayerCore <: Owner
    @atomic pointer::Pointer
    snapshot::Any
    const parameters::State
    const buffers::State
    const activation::Any
    const kind::String
    const settings::Attributes # with `kind`, what makes another like it
    const arguments::Vector{Any} # with `options`, how the user wrote it
    const options::Attributes
    const has_negative_pad::Bool # which the library's layers do not take
    device::Device # where arrays go
    training::Union{Bool,Nothing} # nothing is the automatic mode
end

function LayerCore(handle::Handle, @nospecialize(activation), kind::String, settings::Attributes, arguments::Vector{Any},
                   options::Attributes, place::Device, training::Union{Bool,Nothing} = nothing; has_negative_pad::Bool = false)
    own(which) = take_state(@checked bk_layer_state(handle, which::Int32, _))
    parameters, buffers = own(PARAMETERS), own(BUFFERS)
    send_mode(handle, training)
    return manage(LayerCore(take_pointer!(handle), nothing, parameters, buffers, activation, kind, settings, arguments, options,
                            has_negative_pad, place, training))
end

send_mode(layer::Owner, training::Bool) = @checked bk_layer_set_training(layer, training::Int32)
send_mode(layer::Owner, ::Nothing) = @checked bk_layer_set_automatic(layer)

function new_layer(kind::String, settings::Attributes)
    relieve_pressure()
    return Handle(@checked bk_layer_new(context(), kind::Cstring, new_attrs(settings), _))
end

"`fixed` are attributes in the library's terms, and `options` the user's keywords."
function LayerCore(kind::String, arguments::Vector{Any}, @nospecialize(activation), options::Attributes, window::Vector{Int},
                   fixed::Attributes)
    resolved = resolve_pad(options, window, kind == "conv_transpose")
    has_negative_pad = is_negative(option(resolved, :pad, 0))
    settings = append!(translate(has_negative_pad ? with_option(resolved, :pad, 0) : resolved, length(window)), fixed)
    place = cpu()
    for (name, value) in options
        name === :device && (place = device(value)::Device)
    end
    return LayerCore(new_layer(kind, settings), activation, kind, settings, arguments, options, place; has_negative_pad)
end

"A layer of the library. Its tensors are its properties, such as `weight`, `bias` and `running_mean`."
abstract type Layer end

core(@nospecialize layer::Layer) = getfield(layer, :core)::LayerCore

function Base.getproperty(@nospecialize(layer::Layer), name::Symbol)
    own = core(layer)
    found = get(own.parameters, String(name), get(own.buffers, String(name), nothing))
    found === nothing && name !== :bias && refuse(:argument, layer, " has no ", name)
    return found
end
Base.propertynames(layer::Layer) = Tuple(Symbol.([core(layer).parameters.names; core(layer).buffers.names]))

function forward(own::LayerCore, inputs::Vector{Any}, count::Int)
    outputs = fill(C_NULL, count)
    foreach(note_input, inputs)
    with_operands(inputs, device_among(inputs, own.device)) do operands
        @checked bk_layer_forward(context(), own, operands, length(inputs)::Int32, outputs, count::Int32)
    end
    return Tensor[adopt(output) for output in outputs]
end

function forward_as_function(own::LayerCore, x::Data)
    note_input(x)
    options = filter(each -> !(each.first in (:bias, :device, :dtype)), own.options)
    weights = isempty(own.parameters) ? () : (own.parameters["weight"], get(own.parameters, "bias", nothing))
    isempty(weights) && push!(options, :kernel_size => own.arguments[1])
    return windowed(own.kind, Any[as_tensor(x, own.device), weights...], Int[own.arguments[1]...], options)
end

function forward(own::LayerCore, inputs::Vector{Any})
    y, f = own.has_negative_pad ? forward_as_function(own, inputs[1]) : forward(own, inputs, 1)[1], own.activation
    f === identity || (y = f isa Activation ? consuming(f, y) : consuming(z -> apply(own.activation, Any[Element(z)]), y))
    y.from_layer = true
    return y
end

(layer::Layer)(x::Data) = forward(core(layer), Any[x])

function Base.show(io::IO, layer::Layer)
    own = core(layer)
    words = [repr.(own.arguments); own.activation === identity ? String[] : [repr(own.activation)]]
    print(io, nameof(typeof(layer)), "(", join(words, ", "), isempty(own.options) ? "" : "; ")
    print(io, join(("$name = $(repr(value))" for (name, value) in own.options), ", "), ")")
end

is_training(own::LayerCore) = @something own.training mode(:grad) != 0

function set_training!(own::LayerCore, training::Union{Bool,Nothing})
    send_mode(own, training)
    own.training = training
    return nothing
end

"Makes `tensor` show the memory of `source`, and keeps its identity."
set_data!(tensor::Tensor, source::Tensor) = @checked bk_tensor_set_data(context(), tensor, source)

for name in (:Dense, :Conv, :ConvTranspose, :Embedding, :PReLU, :Dropout, :Upsample, :PixelShuffle, :MaxPool, :MeanPool,
             :AdaptiveMaxPool, :AdaptiveMeanPool, :GlobalMaxPool, :GlobalMeanPool, :BatchNorm, :InstanceNorm, :GroupNorm,
             :LayerNorm, :OpLayer)
    @eval struct $name <: Layer
        core::LayerCore
        $name(core::LayerCore) = new(core)
    end
end

function make(::Type{T}, kind::String, arguments::Vector{Any}, @nospecialize(activation), options, window::Vector{Int} = Int[];
              fixed...) where {T}
    return T(LayerCore(kind, arguments, activation, attributes(options), window, attributes(fixed)))
end

const Channels = Pair{<:Integer,<:Integer}
const Window = Tuple{Integer,Vararg{Integer}}

"As in Flux, `init` is given the size of Flux's weight, and the bias then starts at zero."
function initialized(layer::Layer, @nospecialize init)
    init === nothing && return layer
    wanted = layer isa Dense ? reverse(size(layer.weight)) : size(layer.weight)
    values = init(wanted...)
    values isa Data && size(values) == wanted || refuse(:shape, "init must give an array of size ", wanted, ", not a ", summary(values))
    copyto!(layer.weight, layer isa Dense ? permutedims(values) : values)
    layer.bias === nothing || fill!(layer.bias, 0)
    return layer
end

"`Dense(in => out, σ = identity; bias = true, init)` acts on the first dimension. Its weight has the size (in, out)."
function Dense(sizes::Channels, @nospecialize(σ = identity); init = nothing, options...)
    return initialized(make(Dense, "linear", Any[sizes], σ, options; in_features = sizes[1], out_features = sizes[2]), init)
end

for (T, kind) in ((:Conv, "conv"), (:ConvTranspose, "conv_transpose"))
    @eval function $T(window::Window, channels::Channels, @nospecialize(σ = identity); init = nothing, options...)
        layer = make($T, $kind, Any[window, channels], σ, options, Int[window...]; in_channels = channels[1],
                     out_channels = channels[2], kernel_size = reversed(window), dims = length(window))
        return initialized(layer, init)
    end
end

@doc "`Conv(window, in => out, σ = identity; bias = true, init, ...)`, with the keywords of [`conv`](@ref). It never flips." Conv
@doc "`ConvTranspose(window, in => out, σ = identity; bias = true, init, ...)`: see [`conv_transpose`](@ref)." ConvTranspose
const CrossCor = Conv

for (T, kind, setting) in ((:MaxPool, "max_pool", :kernel_size), (:MeanPool, "avg_pool", :kernel_size),
                           (:AdaptiveMaxPool, "adaptive_max_pool", :output_size),
                           (:AdaptiveMeanPool, "adaptive_avg_pool", :output_size))
    @eval function $T(window::Window; options...)
        return make($T, $kind, Any[window], identity, options, Int[window...]; $setting = reversed(window), dims = length(window))
    end
end

GlobalMaxPool() = make(GlobalMaxPool, "adaptive_max_pool", Any[], identity, (;); output_size = 1)
GlobalMeanPool() = make(GlobalMeanPool, "adaptive_avg_pool", Any[], identity, (;); output_size = 1)

"""
    BatchNorm(channels, σ = identity; affine = true, track_stats = true, momentum = 0.1, eps = 1e-5, sync = false)

With `sync` it trains on the statistics of all the processes' batches together.
"""
function BatchNorm(channels::Integer, @nospecialize(σ = identity); sync::Bool = false, options...)
    return make(BatchNorm, sync ? "sync_batch_norm" : "batch_norm", Any[channels], σ, options; num_features = channels)
end

"`InstanceNorm(channels, σ = identity; affine = false, track_stats = false, momentum = 0.1, eps = 1e-5)`"
function InstanceNorm(channels::Integer, @nospecialize(σ = identity); options...)
    return make(InstanceNorm, "instance_norm", Any[channels], σ, options; num_features = channels)
end

"`GroupNorm(channels, groups, σ = identity; affine = true, eps = 1e-5)`"
function GroupNorm(channels::Integer, groups::Integer, @nospecialize(σ = identity); options...)
    return make(GroupNorm, "group_norm", Any[channels, groups], σ, options; num_channels = channels, num_groups = groups)
end

"`LayerNorm(size, σ = identity; affine = true, bias = true, eps = 1e-5)` normalises over the first dimensions."
function LayerNorm(size::Union{Integer,Window}, @nospecialize(σ = identity); affine::Bool = true, options...)
    return make(LayerNorm, "layer_norm", Any[size], σ, options; normalized_shape = reversed(size), elementwise_affine = affine)
end

"`PReLU(channels = 1; init = 0.25)` is a leaky ReLU that learns its slopes."
PReLU(channels::Integer = 1; options...) = make(PReLU, "prelu", Any[channels], identity, options; num_parameters = channels)

"`Dropout(p; channels = false)` drops single elements, or whole channels."
function Dropout(p::Real; channels::Bool = false)
    layer = make(Dropout, channels ? "channel_dropout" : "dropout", Any[p], identity, (;); p)
    channels && push!(core(layer).options, :channels => true)
    return layer
end

"`Upsample(mode = :nearest; scale, size, align_corners = false)` takes one of `scale` and `size`."
Upsample(mode::Symbol = :nearest; options...) = make(Upsample, "interpolate", Any[mode], identity, options; mode)

PixelShuffle(factor::Integer) = make(PixelShuffle, "pixel_shuffle", Any[factor], identity, (;); upscale_factor = factor)

"`Embedding(count => width; padding, init)` gives a column for each index from 1. The column `padding` is not trained."
function Embedding(sizes::Channels; padding::Union{Integer,Nothing} = nothing, init = nothing, options...)
    padding === nothing || padding >= 1 || refuse(:argument, "padding = ", padding, " must count from 1")
    layer = make(Embedding, "embedding", Any[sizes], identity, options; num_embeddings = sizes[1], embedding_dim = sizes[2],
                 padding_idx = padding === nothing ? nothing : padding - 1)
    return initialized(layer, init)
end

function (layer::Embedding)(indices::Data)
    return consuming(shifted -> forward(core(layer), Any[shifted]), from_zero(indices, core(layer).device))
end

"`OpLayer(op; attributes...)` makes a layer of any op, in the library's terms as for [`call`](@ref)."
function OpLayer(kind::Union{AbstractString,Symbol}; options...)
    settings = attributes(options)
    return OpLayer(LayerCore(new_layer(String(kind), settings), identity, String(kind), settings, Any[kind], settings,
                             device(get(options, :device, "cpu"))))
end

(layer::OpLayer)(x::Data, y, rest...) = forward(core(layer), Any[x, y, rest...])
