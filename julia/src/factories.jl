# Making, copying and converting tensors.

for (f, op) in ((:zeros, "zeros"), (:ones, "ones"), (:rand, "rand"), (:randn, "randn"))
    @eval begin
        Base.$f(place::Device, T::Type, size::Dims) = call($op; size = reversed(size), dtype = T, device = place)
        Base.$f(place::Device, T::Type, size::Integer...) = $f(place, T, Dims(size))
        Base.$f(place::Device, size::Dims) = $f(place, Float32, size)
        Base.$f(place::Device, extent::Integer, size::Integer...) = $f(place, Float32, Dims((extent, size...)))
    end
end

function Base.similar(tensor::Tensor, T::Type = eltype(tensor), size::Dims = size(tensor))
    return call("empty"; size = reversed(size), dtype = T, device = device(tensor))
end
Base.similar(tensor::Tensor, size::Dims) = similar(tensor, eltype(tensor), size)
Base.similar(tensor::Tensor, T::Type, extent::Integer, size::Integer...) = similar(tensor, T, Dims((extent, size...)))
Base.similar(tensor::Tensor, extent::Integer, size::Integer...) = similar(tensor, Dims((extent, size...)))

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
