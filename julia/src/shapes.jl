# Rearranging tensors. Results share memory wherever the library's op is a view.

const Data = Union{Tensor,AbstractArray}

function Base.reshape(tensor::Tensor, size::Tuple{Vararg{Union{Integer,Colon}}})
    any(extent -> extent isa Integer && extent < 0, size) && refuse(:shape, "the size ", size, " is negative")
    return call("reshape", tensor; shape = reversed(map(extent -> extent isa Colon ? -1 : extent, size)))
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
Base.adjoint(tensor::Tensor) = transpose(tensor)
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
    return call("roll", tensor; shifts = Int[shifts...], dims = axes_of(tensor, 1:length(shifts)))
end

function Base.repeat(tensor::Tensor, counts::Integer...)
    return call("tile", tensor; dims = reversed(counts))
end

function concatenate(parts, dim::Integer)
    place = device_among(Any[parts...])
    rank = max(dim, maximum(ndims, parts))
    tensors = Any[with_rank(as_tensor(part, place), rank) for part in parts]
    return call("cat", tensors...; dim = axis(tensors[1], dim))
end

Base.cat(first::Tensor, rest::Data...; dims) = concatenate((first, rest...), dims isa Val ? typeof(dims).parameters[1] : dims)
Base.vcat(first::Tensor, rest::Data...) = concatenate((first, rest...), 1)
Base.hcat(first::Tensor, rest::Data...) = concatenate((first, rest...), 2)
Base.cat(first::AbstractArray, second::Tensor, rest::Data...; dims) = concatenate((first, second, rest...), dims)
Base.vcat(first::AbstractArray, second::Tensor, rest::Data...) = concatenate((first, second, rest...), 1)
Base.hcat(first::AbstractArray, second::Tensor, rest::Data...) = concatenate((first, second, rest...), 2)

function Base.stack(parts::Union{AbstractVector{Tensor},Tuple{Tensor,Vararg{Tensor}}}; dims = :)
    isempty(parts) && refuse(:argument, "there are no tensors to stack")
    return call("stack", parts...; dim = dims isa Colon ? 0 : axis(first(parts), dims, ndims(first(parts)) + 1))
end
