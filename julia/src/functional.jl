# The functions of neural networks, under NNlib's names. Given only arrays, they run on the CPU and give an array.

function along(op::String, x::Data, dims::Integer)
    1 <= dims <= ndims(x) || refuse(:argument, "dims = ", dims, " is not a dimension of a ", summary(x))
    return like_first(call(op, x; dim = ndims(x) - dims), x)
end

softmax(x::Data; dims::Integer = 1) = along("softmax", x, dims)
logsoftmax(x::Data; dims::Integer = 1) = along("log_softmax", x, dims)

const OPTION_NAMES = Dict(:pad => :padding, :outpad => :output_padding, :pad_mode => :padding_mode,
                          :track_stats => :track_running_stats, :scale => :scale_factor)

window_of(weight::Data) = Int[size(weight)[1:end-2]...]

"Flux's keywords as the library's attributes. Others keep their names, and the library refuses what it does not know."
function translate(options::Attributes, spatial::Int = 0)
    settings = Attributes()
    for (name, value) in options
        if value isa Union{Tuple,AbstractVector}
            given = Any[value...]
            paired = name === :pad && length(given) == 2spatial # (before, after) for each dimension
            value = paired ? Any[given[2dim-side] for dim in spatial:-1:1 for side in (1, 0)] : reverse!(given)
        end
        push!(settings, Attribute(get(OPTION_NAMES, name, name), value))
    end
    return settings
end

function windowed(op::String, inputs::Vector{Any}, window::Vector{Int}, options::Attributes)
    resolved = resolve_pad(options, window, op == "conv_transpose")
    is_negative(option(resolved, :pad, 0)) && return windowed_with_negative_pad(op, inputs, window, resolved)::Tensor
    return run_op(op, inputs, push!(translate(resolved, length(window)), :dims => length(window)), 1)[1]
end

"""
    conv(x, weight, bias = nothing; stride = 1, pad = 0, dilation = 1, groups = 1, pad_mode = :zeros)

`x` is (width, height, in, batch) and `weight` (kw, kh, in ÷ groups, out), or likewise with other numbers of spatial
dimensions. The kernel is never flipped. `pad` is a number, one for each dimension, (before, after) for each, `:same` or
[`SamePad()`](@ref). A negative one crops.
"""
function conv(x::Data, weight::Data, bias = nothing; options...)
    return like_first(windowed("conv", Any[x, weight, bias], window_of(weight), attributes(options)), x, weight, bias)
end

"Like [`conv`](@ref), with `outpad`, and a `weight` of size (kw, kh, out ÷ groups, in)."
function conv_transpose(x::Data, weight::Data, bias = nothing; options...)
    return like_first(windowed("conv_transpose", Any[x, weight, bias], window_of(weight), attributes(options)), x, weight, bias)
end

function pool(op::String, x::Data, window, options)
    extents = window isa Integer ? fill(Int(window), max(ndims(x) - 2, 0)) : Int[window...]
    return like_first(windowed(op, Any[x], extents, push!(attributes(options), :kernel_size => window)), x)
end

"`maxpool(x, window; stride = window, pad = 0, dilation = 1, ceil_mode = false)`"
maxpool(x::Data, window; options...) = pool("max_pool", x, window, options)

"`meanpool(x, window; stride = window, pad = 0, count_include_pad = true, ceil_mode = false)`"
meanpool(x::Data, window; options...) = pool("avg_pool", x, window, options)

"""
    batchnorm(x, scale = nothing, bias = nothing; running_mean, running_var, training = true, momentum = 0.1, eps = 1e-5)

Normalises each channel, which is the last dimension but one. Training updates the running statistics, if they are given.
"""
function batchnorm(x::Data, scale = nothing, bias = nothing; running_mean = nothing, running_var = nothing,
                   training::Bool = true, options...)
    running = (running_mean, running_var)
    place = device_among(Any[x, scale, bias, running...])
    held = map(each -> operand(each, place), running)
    y = call("batch_norm", x, held..., scale, bias; training, options...)
    for (given, tensor) in zip(running, held)
        training && given isa AbstractArray && copyto!(given, tensor)
    end
    return like_first(y, x, scale, bias, running...)
end

"`instancenorm(x, scale = nothing, bias = nothing; eps = 1e-5)` normalises each channel of each sample."
function instancenorm(x::Data, scale = nothing, bias = nothing; eps::Real = 1e-5)
    return like_first(call("instance_norm", x, nothing, nothing, scale, bias; eps), x, scale, bias)
end

"`groupnorm(x, groups, scale = nothing, bias = nothing; eps = 1e-5)` normalises each group of channels of each sample."
function groupnorm(x::Data, groups::Integer, scale = nothing, bias = nothing; eps::Real = 1e-5)
    return like_first(call("group_norm", x, scale, bias; num_groups = groups, eps), x, scale, bias)
end

"`layernorm(x, scale = nothing, bias = nothing; eps = 1e-5)` normalises over the first dimension, or all that `scale` has."
function layernorm(x::Data, scale = nothing, bias = nothing; eps::Real = 1e-5)
    normalized_shape = scale === nothing ? size(x, 1) : as_shape(size(scale))
    return like_first(call("layer_norm", x, scale, bias; normalized_shape, eps), x, scale, bias)
end

"The position, from 1, of the largest score along the first dimension. Given `labels`, an array of those at these positions."
function onecold(scores::Data)
    positions = from_one(call("argmax", scores; dim = -1))
    scores isa Union{Tensor,StandsForTensor} && return like_inputs(positions, scores)
    found = take_array(positions)::Array{Int,ndims(scores) - 1}
    return scores isa AbstractVector ? found[] : found
end

function onecold(scores::Data, labels)
    length(labels) == size(scores, 1) || refuse(:shape, "there are ", length(labels), " labels for a ", summary(scores))
    return getindex.(Ref(labels), scores isa Tensor ? on_host(onecold(scores)) : onecold(scores))
end

"`onehotbatch(labels, 1:classes)` has a new first dimension, with `true` at each label."
function onehotbatch(labels::Data, classes::AbstractUnitRange{<:Integer})
    positions = from_zero(labels .+ (1 - first(classes)), device_among(Any[labels]))
    hot = like_inputs(cast(Bool, call("one_hot", positions; num_classes = length(classes))), labels)
    return labels isa Union{Tensor,StandsForTensor} ? hot : hot::Array{Bool,ndims(labels) + 1}
end
