# Rearranging tensors. Results share memory wherever the library's op is a view.

const Data = Union{Tensor,AbstractArray}

function Base.reshape(tensor::Tensor, size::Tuple{Vararg{Union{Integer,Colon}}})
    any(extent -> extent isa Integer && extent < 0, size) && refuse(:shape, "the size ", size, " is negative")
    return call("reshape", tensor; shape = as_shape(map(extent -> extent isa Colon ? -1 : extent, size)))
end
Base.reshape(tensor::Tensor, size::Union{Integer,Colon}...) = reshape(tensor, size)
Base.vec(tensor::Tensor) = reshape(tensor, length(tensor))

"Joins all dimensions but the last, which is the batch."
flatten(tensor::Tensor) = ndims(tensor) > 1 ? call("flatten", tensor; start_dim = 1) : reshape(tensor, 1, length(tensor))
flatten(array::AbstractArray) = reshape(array, :, size(array, ndims(array)))

"With further dimensions of size 1, up to `rank`."
function with_rank(tensor::Tensor, rank::Integer)
    return rank <= ndims(tensor) ? tensor : reshape(tensor, ntuple(dim -> size(tensor, dim), rank))
end

axes_of(tensor::Tensor, dims) = Int[axis(tensor, dim) for dim in Int[dims...]]

Base.permutedims(tensor::Tensor, order) = call("permute", tensor; dims = reverse!(axes_of(tensor, order)))
Base.permutedims(tensor::Tensor) = transpose(tensor)
Base.adjoint(tensor::Tensor) = conj(transpose(tensor))
function Base.transpose(tensor::Tensor)
    ndims(tensor) <= 2 || refuse(:shape, "cannot transpose a ", summary(tensor), ". Use permutedims")
    return ndims(tensor) == 0 ? tensor : permutedims(with_rank(tensor, 2), (2, 1))
end

function Base.dropdims(tensor::Tensor; dims)
    all(dim -> size(tensor, dim) == 1, dims) || refuse(:shape, "dims = ", dims, " of a ", summary(tensor), " must have size 1")
    return isempty(dims) ? tensor : call("squeeze", tensor; dim = axes_of(tensor, dims))
end

Base.reverse(tensor::Tensor; dims = :) = call("flip", tensor; dims = axes_of(tensor, dims isa Colon ? (1:ndims(tensor)) : dims))

function Base.circshift(tensor::Tensor, shifts)
    return call("roll", tensor; shifts = Any[shifts...], dims = axes_of(tensor, 1:length(shifts)))
end

function Base.repeat(tensor::Tensor, counts::Integer...; inner = (), outer = counts)
    wide = with_rank(tensor, length(inner))
    for (dim, repeats) in enumerate(inner)
        repeats == 1 || (wide = call("repeat_interleave", wide; repeats, dim = axis(wide, dim)))
    end
    return isempty(outer) && wide !== tensor ? wide : call("tile", wide; dims = as_shape(isempty(outer) ? 1 : outer))
end
