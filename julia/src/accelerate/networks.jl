# Network functions by the conventions of NNlib, Flux and Lux, for the extensions. Sizes are in Julia's order, and `pad` is
# (before, after) for each dimension.

"NNlib convolves, and the library correlates."
flip_kernel(weight::Tensor) = reverse(weight; dims = 1:ndims(weight)-2)

function convolve(x::AbstractArray, weight::AbstractArray; flips::Bool, options...)
    input, kernel = promoted(x, weight)
    return Traced(conv(input, flips ? flip_kernel(kernel) : kernel; options...))
end

"The gradient of `convolve` for an input with the spatial size `extents`."
function convolve_transposed(x::AbstractArray, weight::AbstractArray, extents::Dims; flips::Bool, stride, pad, dilation, groups)
    input, kernel = promoted(x, weight)
    whole(d) = (size(x, d) - 1) * stride[d] + (size(weight, d) - 1) * dilation[d] + 1
    cropped = Int[side for d in eachindex(extents) for side in (pad[2d-1], whole(d) - pad[2d-1] - extents[d])]
    return Traced(conv_transpose(input, flips ? flip_kernel(kernel) : kernel; stride, pad = cropped, dilation, groups))
end

function upsample_nearest(x::Traced, factors::Tuple)
    length(factors) <= ndims(x) - 2 || return repeat(x; inner = ntuple(d -> get(factors, d, 1), ndims(x)))
    return Traced(call("interpolate", untraced(x); size = as_shape(ntuple(d -> size(x, d) * get(factors, d, 1), ndims(x) - 2))))
end

function upsample_linear(x::Traced, extents; align_corners::Bool)
    mode = ("linear", "bilinear", "trilinear")[ndims(x)-2]
    return Traced(call("interpolate", untraced(x); size = as_shape(extents), mode, align_corners))
end

"`table[:, ..., indices]` for indices of any size."
function gather_columns(table::Traced, indices::AbstractArray{<:Integer})
    columns = table[ntuple(_ -> :, ndims(table) - 1)..., vec(indices)]
    return reshape(columns, size(table)[1:end-1]..., size(indices)...)
end

"What dropout multiplies by. It draws as NNlib and Lux do, so that a seed drops the same elements."
function dropout_mask(generator::Random.AbstractRNG, x::Traced{T}, p::Real, dims) where {T}
    0 <= p <= 1 || refuse(:argument, "dropout takes a probability, not ", p)
    extents = dims isa Colon ? size(x) : ntuple(d -> d in dims ? size(x, d) : 1, ndims(x))
    return ifelse.(Random.rand!(generator, similar(x, extents)) .> T(p), T(1 / (1 - p)), zero(T))
end

"Batch norm or instance norm. Gives the result, and the running statistics after the call or `nothing`."
function normalize_channels(op::String, x::Traced, scale, bias, running::Tuple; training::Bool, momentum, eps::Real)
    like_x(array) = array === nothing ? nothing : cast(eltype(x), as_tensor(array, device(x)))
    statistics = map(each -> each === nothing ? nothing : copy(detach(like_x(each))), running)
    flag = op == "batch_norm" ? :training : :use_input_stats
    y = call(op, untraced(x), statistics..., like_x(scale), like_x(bias); flag => training || running[1] === nothing, momentum, eps)
    return Traced(y), map(each -> each === nothing ? nothing : Traced(each), statistics)
end

"Centres and scales over `dims`, with `eps` added to the variance."
function standardize(x::Traced, dims, eps::Real)
    tensor = untraced(x)
    leading = dims isa Colon ? ndims(x) : Int[dims...] == 1:length(dims) ? length(dims) : 0
    1 <= leading <= ndims(x) && return Traced(call("layer_norm", tensor; normalized_shape = as_shape(size(x)[1:leading]), eps))
    return Traced((tensor .- mean(tensor; dims)) ./ sqrt.(var(tensor; dims, corrected = false) .+ eps))
end

"NNlib's activations by name, as functions of a number or of the elements of a tensor."
const NNLIB_ACTIVATIONS = (;
    relu, relu6, leakyrelu, elu, celu, selu, swish, mish, hardswish, hardtanh, softplus, softsign, tanhshrink, softshrink,
    σ = sigmoid, sigmoid_fast = sigmoid, hardσ = hardsigmoid, logσ = logsigmoid, tanh_fast = tanh, gelu_erf = gelu,
    gelu_tanh = Base.Fix2(gelu, :tanh), gelu_sigmoid = Base.Fix2(gelu, :tanh))
