# Base's functions of arrays, for a `Traced`.

const TracedOrArray = Union{Traced,Array}

refuse_elements() = refuse(:unsupported, "it reads or writes single elements of an array")
is_one_element(indices::Tuple) = all(index -> index isa Union{Integer,CartesianIndex}, indices)

function take_part(f, x::Traced, @nospecialize indices::Tuple)
    is_one_element(indices) && refuse_elements()
    return f(untraced(x), map(untraced, indices)...)::Tensor
end

Base.getindex(x::Traced, @nospecialize indices...) = Traced(take_part(getindex, x, indices))
Base.view(x::Traced, @nospecialize indices...) = as_view(x, take_part(Base.maybeview, x, indices))

function Base.setindex!(x::Traced, value, @nospecialize indices...)
    is_one_element(indices) && refuse_elements()
    return overwrite!(x, setindex!(copy(untraced(x)), untraced(value), map(untraced, indices)...))
end

Base.reshape(x::Traced, size::Dims) = as_view(x, reshape(untraced(x), size))
Base.transpose(x::Traced) = as_view(x, transpose(untraced(x)))
Base.adjoint(x::Traced) = transpose(x)
Base.permutedims(x::Traced) = transpose(x)
Base.PermutedDimsArray(x::Traced, order) = as_view(x, permutedims(untraced(x), order))

Base.similar(x::Traced, ::Type{T}, size::Dims) where {T} = Traced(zeros(device(x), T, size))
Base.copy(x::Traced) = Traced(untraced(x))
Base.deepcopy_internal(x::Traced, seen::IdDict) = get!(() -> copy(x), seen, x)
Base.fill!(x::Traced{T}, value) where {T} = overwrite!(x, fill!(similar(untraced(x)), convert(T, value)))

for S in (Traced, Array)
    @eval function Base.copyto!(x::Traced, values::$S)
        length(values) == length(x) || refuse_elements()
        return overwrite!(x, reshape(as_tensor(values, device(x)), size(x)))
    end
end

# Julia's generator draws these, so that a seed gives the numbers that it gives without Briki.
for f in (:rand!, :randn!)
    @eval Random.$f(generator::Random.AbstractRNG, x::Traced{T}) where {T} = copyto!(x, Random.$f(generator, Array{T}(undef, size(x))))
end

Base.permutedims(x::Traced, order) = on_tensors(permutedims, x, order)
Base.reverse(x::Traced; options...) = on_tensors(reverse, x; options...)
Base.cumsum(x::Traced; options...) = on_tensors(cumsum, x; options...)
Base.cumprod(x::Traced; options...) = on_tensors(cumprod, x; options...)
Base.repeat(x::Traced, counts::Integer...; options...) = on_tensors(repeat, x, counts...; options...)
LinearAlgebra.tril(x::Traced, diagonal::Integer = 0) = on_tensors(LinearAlgebra.tril, x, diagonal)
LinearAlgebra.triu(x::Traced, diagonal::Integer = 0) = on_tensors(LinearAlgebra.triu, x, diagonal)
LinearAlgebra.norm(x::Traced, p::Real = 2) = LinearAlgebra.norm(untraced(x), p)
for S in (Real, Dims)
    @eval Base.circshift(x::Traced, shifts::$S) = on_tensors(circshift, x, shifts)
end

for f in (:sum, :prod, :maximum, :minimum)
    @eval Base.$f(x::Traced; options...) = traced_or_number($f(untraced(x); options...))
    @eval Base.$f(g, x::Traced; options...) = $f(g.(x); options...)
end

"The operands as tensors of the type that Julia would promote them to."
function promoted(arrays::AbstractArray...)
    T, place = promote_type(map(eltype, arrays)...), device_among(Any[arrays...])
    return Tensor[cast(T, as_tensor(each, place)) for each in arrays]
end

for (A, B) in ((Traced, Traced), (Traced, Array), (Array, Traced))
    for M in 1:2, N in 1:2
        @eval Base.:*(x::$A{<:Any,$M}, y::$B{<:Any,$N}) = Traced(*(promoted(x, y)...))
    end
    @eval begin
        LinearAlgebra.dot(x::$A, y::$B) = LinearAlgebra.dot(promoted(x, y)...)
        Base.cat(x::$A, y::$B, rest::TracedOrArray...; dims) = Traced(cat(promoted(x, y, rest...)...; dims))
        Base.vcat(x::$A, y::$B, rest::TracedOrArray...) = Traced(vcat(promoted(x, y, rest...)...))
        Base.hcat(x::$A, y::$B, rest::TracedOrArray...) = Traced(hcat(promoted(x, y, rest...)...))
    end
end

for f in (:vcat, :hcat), N in 1:2
    @eval Base.reduce(::typeof($f), parts::Vector{<:Traced{<:Any,$N}}) = Traced($f(promoted(parts...)...))
end
Base.stack(parts::Union{Vector{<:Traced},Slices{<:Traced},Tuple{Traced,Vararg{Traced}}}; dims = :) = Traced(stack(promoted(parts...); dims))

# Where `stack` of a `Vector{Any}` ends up, as in Flux's recurrent layers.
@static if isdefined(Base, :_dim_stack!)
    function Base._dim_stack!(::Val{dims}, whole::Traced, first_part, rest) where {dims}
        return overwrite!(whole, stack(promoted(first_part, rest...); dims))
    end
end
