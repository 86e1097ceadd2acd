"NNlib's functions for tensors, and for the arrays that stand for them in an accelerated model. They give NNlib's numbers."
module BrikiNNlibExt

import Briki, NNlib
using Briki: Element, Tensor, Traced, on_arrays, on_tensors, untraced
using NNlib: ConvDims, DepthwiseConvDims, PoolDims
using Random: AbstractRNG

for (name, f) in pairs(Briki.NNLIB_ACTIVATIONS)
    isdefined(NNlib, name) && @eval NNlib.$name(x::Element, options::Real...) = $f(x, options...)
end
for name in NNlib.ACTIVATIONS
    @eval NNlib.$name(x::Tensor, options::Real...) = NNlib.$name.(x, options...)
end

"Pairs of operands of which at least one is a `T`."
mixed(T) = ((T, T), (T, Array), (Array, T))

geometry(dims::ConvDims) = (; stride = NNlib.stride(dims), pad = NNlib.padding(dims), dilation = NNlib.dilation(dims))
conv_options(dims::ConvDims) = (; geometry(dims)..., groups = NNlib.groupcount(dims), flips = !NNlib.flipkernel(dims))

for (X, W) in mixed(Traced)
    @eval begin
        NNlib.conv(x::$X{S,N}, w::$W{T,N}, dims::ConvDims) where {S,T,N} = Briki.convolve(x, w; conv_options(dims)...)
        function NNlib.∇conv_data(x::$X{S,N}, w::$W{T,N}, dims::ConvDims) where {S,T,N}
            return Briki.convolve_transposed(x, w, NNlib.input_size(dims); conv_options(dims)...)
        end
        function NNlib.depthwiseconv(x::$X{S,N}, w::$W{T,N}, dims::DepthwiseConvDims) where {S,T,N}
            return Briki.convolve(x, reshape(w, size(w)[1:N-2]..., 1, :); conv_options(dims)..., groups = size(w, N))
        end
        NNlib.batched_mul(x::$X{S,3}, w::$W{T,3}) where {S,T} = Traced(Briki.batched_mul(Briki.promoted(x, w)...))
    end
end

NNlib.maxpool(x::Traced, dims::PoolDims) = on_tensors(Briki.maxpool, x, NNlib.kernel_size(dims); geometry(dims)...)
function NNlib.meanpool(x::Traced, dims::PoolDims; count_include_pad::Bool = true)
    (; stride, pad, dilation) = geometry(dims)
    all(isone, dilation) || Briki.refuse(:unsupported, "mean pooling has no dilation")
    return on_tensors(Briki.meanpool, x, NNlib.kernel_size(dims); stride, pad, count_include_pad)
end

for f in (:softmax, :logsoftmax)
    @eval NNlib.$f(x::Tensor; dims = 1) = Briki.$f(x; dims)
    @eval NNlib.$f(x::Traced; dims = 1) = on_tensors(Briki.$f, x; dims)
end
NNlib.logsumexp(x::Union{Tensor,Traced}; dims = :) = (y = Briki.logsumexp(untraced(x); dims); x isa Tensor ? y : Briki.traced_or_number(y))

NNlib.upsample_nearest(x::Traced, factors::NTuple{S,<:Integer}) where {S} = Briki.upsample_nearest(x, factors)
function NNlib.upsample_linear(x::Traced{<:AbstractFloat}; size, align_corners::Bool = true)
    return Briki.upsample_linear(x, size; align_corners)
end
NNlib.gather(table::Traced, indices::AbstractArray{<:Integer}) = Briki.gather_columns(table, indices)
NNlib.batched_transpose(x::Traced{<:Any,3}) = PermutedDimsArray(x, (2, 1, 3))
NNlib.batched_adjoint(x::Traced{<:Any,3}) = PermutedDimsArray(x, (2, 1, 3))
NNlib.dropout(generator::AbstractRNG, x::Traced, p::Real; dims = :) = p == 0 ? x : x .* Briki.dropout_mask(generator, x, p, dims)
NNlib.within_gradient(::Union{Tensor,Traced}) = Briki.mode(:grad) != 0

for (X, G) in mixed(Traced), N in 4:5
    @eval NNlib.grid_sample(x::$X{T,$N}, grid::$G; padding_mode = :zeros) where {T} = on_tensors(Briki.grid_sample, x, grid; padding_mode)
end
NNlib.unfold(x::Traced{T,N}, size::NTuple{K}; options...) where {T,K,N} = on_tensors(Briki.unfold, x, size; options...)
NNlib.fold(x::Traced{T,3}, image::NTuple{N}, size::NTuple{K}; options...) where {T,K,N} = on_tensors(Briki.fold, x, image, size; options...)

# For a tensor, NNlib's own methods sort out the arguments.
for f in (:upsample_nearest, :upsample_linear, :pixel_shuffle, :gather, :dropout, :batched_transpose, :batched_adjoint, :batched_vec,
          :pad_zeros, :pad_constant, :pad_repeat, :pad_reflect, :pad_symmetric, :pad_circular, :dot_product_attention, :make_causal_mask,
          :grid_sample, :unfold, :fold)
    @eval NNlib.$f(x::Tensor, arguments...; options...) = on_arrays(NNlib.$f, x, arguments...; options...)
end
for f in (:conv, :depthwiseconv, :∇conv_data, :batched_mul, :DenseConvDims, :DepthwiseConvDims), (X, W) in mixed(Tensor)
    @eval NNlib.$f(x::$X, w::$W, arguments::ConvDims...; options...) = on_arrays(NNlib.$f, x, w, arguments...; options...)
end
for f in (:maxpool, :meanpool, :PoolDims), Window in (PoolDims, Tuple{Vararg{Integer}})
    @eval NNlib.$f(x::Tensor, window::$Window; options...) = on_arrays(NNlib.$f, x, window; options...)
end
NNlib.dropout(generator::AbstractRNG, x::Tensor, p::Real; options...) = on_arrays(NNlib.dropout, generator, x, p; options...)
NNlib.bias_act!(σ::Function, x::Tensor, bias) = σ.(x .+ bias)

end
