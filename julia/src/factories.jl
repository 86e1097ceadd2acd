# Making, copying and converting tensors.

const Extents = Tuple{Vararg{Integer}}

for (f, op) in ((:zeros, "zeros"), (:ones, "ones"), (:rand, "rand"), (:randn, "randn"))
    @eval begin
        Base.$f(place::Device, T::Type, size::Extents) = call($op; size = as_shape(size), dtype = T, device = place)
        Base.$f(place::Device, T::Type, size::Integer...) = $f(place, T, size)
        Base.$f(place::Device, size::Extents) = $f(place, Float32, size)
        Base.$f(place::Device, extent::Integer, size::Integer...) = $f(place, Float32, (extent, size...))
    end
end

function Base.similar(tensor::Tensor, T::Type = eltype(tensor), size::Extents = size(tensor))
    return call("empty"; size = as_shape(size), dtype = T, device = device(tensor))
end
Base.similar(tensor::Tensor, size::Extents) = similar(tensor, eltype(tensor), size)
Base.similar(tensor::Tensor, T::Type, extent::Integer, size::Integer...) = similar(tensor, T, (extent, size...))
Base.similar(tensor::Tensor, extent::Integer, size::Integer...) = similar(tensor, (extent, size...))

Base.zero(tensor::Tensor) = call("zeros_like", tensor)
Base.copy(tensor::Tensor) = call("clone", tensor)
Base.fill!(tensor::Tensor, value::Real) = call!("fill", tensor, value)
Random.rand!(tensor::Tensor) = call!("uniform", tensor)
Random.randn!(tensor::Tensor) = call!("normal", tensor)

function Base.copyto!(target::Tensor, source::Union{Tensor,AbstractArray})
    length(source) == length(target) || refuse(:shape, "cannot copy a ", summary(source), " into a ", summary(target))
    return call!("copy", target, reshape(source, size(target)))
end
Base.copyto!(target::AbstractArray, source::Tensor) = copyto!(target, Array(source))

"The tensor with elements of type `T`."
cast(T::Type, tensor::Tensor) = call("to", tensor; dtype = T)

"The same memory without its history, so that no gradient flows through it."
Base.detach(tensor::Tensor) = call("detach", tensor)
