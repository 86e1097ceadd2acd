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

Base.rand(place::Device, size::Dims) = rand(place, Float32, size) # or Random's method would fit as well

function Base.similar(tensor::Tensor, T::Type = eltype(tensor), size::Extents = size(tensor))
    return call("empty"; size = as_shape(size), dtype = T, device = device(tensor))
end
Base.similar(tensor::Tensor, size::Extents) = similar(tensor, eltype(tensor), size)
Base.similar(tensor::Tensor, T::Type, extent::Integer, size::Integer...) = similar(tensor, T, (extent, size...))
Base.similar(tensor::Tensor, extent::Integer, size::Integer...) = similar(tensor, (extent, size...))

Base.zero(tensor::Tensor) = call("zeros_like", tensor)
Base.copy(tensor::Tensor) = call("clone", tensor)

"Calls `f`, which writes to `target`. Setting a parameter outside `gradient` is no step of a computation, and has no gradient."
setting(f, target::Tensor) = is_parameter(target) && !context().differentiating ? nograd(f)::Tensor : f()

Base.fill!(tensor::Tensor, value::Real) = setting(() -> call!("fill", tensor, value), tensor)
Random.rand!(tensor::Tensor) = setting(() -> call!("uniform", tensor), tensor)
Random.randn!(tensor::Tensor) = setting(() -> call!("normal", tensor), tensor)

function Base.copyto!(target::Tensor, source::Union{Tensor,AbstractArray})
    length(source) == length(target) || refuse(:shape, "cannot copy a ", summary(source), " into a ", summary(target))
    return setting(() -> call!("copy", target, reshape(source, size(target))), target)
end
Base.copyto!(target::AbstractArray, source::Tensor) = copyto!(target, Array(source))

"The tensor with elements of type `T`."
cast(T::Type, tensor::Tensor) = call("to", tensor; dtype = T)

"The same memory without its history, so that no gradient flows through it."
Base.detach(tensor::Tensor) = call("detach", tensor)
