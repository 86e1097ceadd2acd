# Tensors from and to Julia's arrays.

const Shareable = StridedArray{<:Stored}

owner_of(array::AbstractArray) = parent(array) === array ? array : owner_of(parent(array))

function wrap(array::Shareable)
    owner = owner_of(array)
    # A reshaped vector holds on to the memory, which `push!` could otherwise move.
    anchor = owner isa Vector ? reshape(owner, 1, length(owner)) : owner
    extents, steps = reversed(size(array)), reversed(strides(array))
    return wrap(anchor, Pointer(pointer(array)), type_code(eltype(array)), extents, steps)
end

function wrap(@nospecialize(anchor), data::Pointer, code::Int, extents::Vector{Int64}, steps::Vector{Int64})
    prepare_sharing()
    return entrust(anchor) do destructor, user
        adopt(@checked bk_tensor_wrap(cpu(), code::Int32, length(extents)::Int32, extents, steps, data, destructor, user, _))
    end
end

reversed(values) = reverse!(Int64[values...])

"The same for an attribute, which may hold symbols."
as_shape(@nospecialize size) = reverse!(Any[size...])

dense(array::Array{<:Stored}) = array
function dense(array::AbstractArray{T}) where {T}
    T <: Stored && return Array{T}(array)
    T <: Union{Signed,Unsigned} && return Array{Int64}(array)
    refuse(:type, "a tensor cannot hold ", T, ". Convert the array to Float32, Float64 or Int")
end

function upload(array::AbstractArray, place::Device)
    values = dense(array)
    return GC.@preserve values upload(Pointer(pointer(values)), type_code(eltype(values)), reversed(size(values)), place)
end

function upload(data::Pointer, code::Int, extents::Vector{Int64}, place::Device)
    relieve_pressure()
    return adopt(@checked bk_tensor_new(context(), place, code::Int32, length(extents)::Int32, extents, data, _))
end

# An export would take shared memory for a tensor of the model.
can_share(array, place::Device) = array isa Shareable && !isempty(array) && place == cpu() && !is_exporting()

function Tensor(array::AbstractArray; device = "cpu")
    place = Briki.device(device)
    return can_share(array, place) ? wrap(array) : upload(array, place)
end
Tensor(value::Number; device = "cpu") = upload(fill(value), Briki.device(device))

"An array that was passed in place of a tensor. Sharing a vector would stop Julia 1.10 from ever resizing it."
function share_or_upload(array::AbstractArray, place::Device)
    return can_share(array, place) && !(owner_of(array) isa Vector) ? wrap(array) : upload(array, place)
end

"The same for one that is only read. A copy lets a compiled call be replayed, as its guard compares the array."
as_tensor(array::AbstractArray, place::Device) = is_vouched() ? upload(array, place) : share_or_upload(array, place)
as_tensor(tensor::Tensor, ::Device) = tensor

"A value on the host is a constant, so inside `gradient` its term would be lost."
function require_no_gradient_lost(tensor::Tensor)
    context().differentiating && mode(:grad) != 0 && requires_grad(tensor) || return
    refuse(:autograd, "reading a ", summary(tensor), " on the host would leave it out of this gradient. Keep computing with the ",
           "tensor, where Float32.(t) converts it, or read detach(t) if it is only to be logged")
end

Base.Array(tensor::Tensor) = (require_no_gradient_lost(tensor); read_values(tensor))

function read_values(tensor::Tensor)
    T = eltype(tensor)
    T === BFloat16 && return take_array(cast(Float32, detach(tensor)))
    return download(tensor, T, size(tensor))
end

function download(tensor::Tensor, ::Type{T}, size::Dims) where {T}
    array = Array{T}(undef, size)
    GC.@preserve array download(tensor, Pointer(pointer(array)), sizeof(array))
    return array
end

function download(tensor::Tensor, data::Pointer, bytes::Int)
    prepare_split(tensor)
    @checked bk_tensor_read(context(), tensor, data, bytes::Int64)
end

take_array(tensor::Tensor) = (array = Array(tensor); free!(tensor); array)

Base.Array{T}(tensor::Tensor) where {T} = convert(Array{T}, Array(tensor))
Base.Array{T,N}(tensor::Tensor) where {T,N} = convert(Array{T,N}, Array(tensor))
(::Type{Array{T,N} where T})(tensor::Tensor) where {N} = convert(Array{T,N} where {T}, Array(tensor))
Base.convert(::Type{A}, tensor::Tensor) where {A<:Array} = A(tensor)
Base.collect(tensor::Tensor) = Array(tensor)

Base.only(tensor::Tensor) = (require_no_gradient_lost(tensor); read_number(tensor))

function read_number(tensor::Tensor)
    length(tensor) == 1 || refuse(:shape, "a ", summary(tensor), " is not one number")
    return read_values(tensor)[1]
end
read_number(value::Real) = value

for T in Base.uniontypes(Stored)
    @eval (::Type{$T})(tensor::Tensor) = $T(only(tensor))
    @eval Base.convert(::Type{$T}, tensor::Tensor) = $T(tensor)
end

"""
    borrow(f, tensor)

Calls `f` with the tensor's own memory: an `Array` on the CPU, and the address of the first element on a GPU. `f` may write
to it, but must not keep it.
"""
function borrow(f, tensor::Tensor)
    T, data = eltype(tensor), Ref(C_NULL)
    require_no_gradient_lost(tensor)
    T <: Stored || refuse(:type, "Julia has no arrays of ", T)
    is_contiguous(tensor) || refuse(:argument, "borrow needs a contiguous tensor. Make one with copy")
    prepare_split(tensor)
    loan = Handle(@checked bk_tensor_borrow(context(), tensor, data, _))
    try
        on_host = string(device(tensor)) in ("cpu", "reference")
        return f(on_host ? unsafe_wrap(Array, Ptr{T}(data[]), size(tensor)) : data[])
    finally
        free!(loan)
    end
end

function is_contiguous(tensor::Tensor)
    wanted = Base.size_to_strides(1, size(tensor)...)
    return all(extent <= 1 || step == want for (extent, step, want) in zip(size(tensor), strides(tensor), wanted))
end
