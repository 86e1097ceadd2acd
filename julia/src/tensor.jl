"""
    Tensor(array; device = "cpu")

An array of the library, on some device, that can have a gradient. On the CPU it shares the memory of a strided `array`.
`Array(tensor)` copies the values back.

It is not an `AbstractArray`, whose fallbacks would work one element at a time and lose the gradient without a word.
"""
mutable struct Tensor <: Owner
    @atomic pointer::Pointer
    snapshot::Any
    from_layer::Bool # a layer gave it

    global function adopt(pointer::Pointer)
        tensor, deferral = manage(new(pointer, nothing, false)), context().deferral
        deferral === nothing || push!(deferral.made, WeakRef(tensor))
        return tensor
    end
end

"An array that holds a tensor, so that code for arrays can run on that."
abstract type StandsForTensor{T,N} <: AbstractArray{T,N} end

adopt_or_nothing(pointer::Pointer) = pointer == C_NULL ? nothing : adopt(pointer)

"The library's bf16, for `autocast` and `Briki.cast`. Its values come to Julia as `Float32`."
struct BFloat16 end

const Stored = Union{Float64,Float32,Float16,Int64,Int32,Int16,Int8,UInt16,UInt8,Bool,ComplexF32,ComplexF64} # what an `Array` can share
const ELEMENT_TYPES = DataType[] # by the library's code for each

"Fills `ELEMENT_TYPES` from the library's table, whose names are Julia's in lower case."
function read_element_types()
    full_name(T) = T <: Complex ? "complex$(8 * sizeof(T))" : lowercase(String(nameof(T)))
    by_name = Dict(full_name(T) => T for T in [BFloat16; Base.uniontypes(Stored)])
    empty!(ELEMENT_TYPES)
    for code in 1:@ccall(libbriki.bk_dtype_count()::Int32)
        name = Ref{Ptr{UInt8}}()
        @checked bk_dtype_describe(code::Int32, C_NULL, name, C_NULL, C_NULL)
        push!(ELEMENT_TYPES, by_name[unsafe_string(name[])])
    end
end

const MAX_RANK = 8

function type_code(@nospecialize T::Type)
    for (code, known) in enumerate(ELEMENT_TYPES)
        known === T && return code
    end
    refuse(:type, "a tensor cannot hold ", T, ". Its types are ", join(nameof.(ELEMENT_TYPES), ", "))
end

function Base.eltype(tensor::Tensor)
    code = Ref{Int32}()
    @checked bk_tensor_describe(tensor, code, C_NULL, C_NULL, C_NULL)
    return ELEMENT_TYPES[code[]]
end

is_floating(tensor::Tensor) = eltype(tensor) <: Union{AbstractFloat,BFloat16}

"The size reversed, as the library has it."
function shape(tensor::Tensor)
    rank, extents = Ref{Int32}(), Vector{Int64}(undef, MAX_RANK)
    @checked bk_tensor_describe(tensor, C_NULL, rank, extents, C_NULL)
    return resize!(extents, rank[])
end

function Base.ndims(tensor::Tensor)
    rank = Ref{Int32}()
    @checked bk_tensor_describe(tensor, C_NULL, rank, C_NULL, C_NULL)
    return Int(rank[])
end

function Base.strides(tensor::Tensor)
    is_exporting() && foreach(plain, extents(tensor)) # strides hold for this size alone
    steps = Vector{Int64}(undef, ndims(tensor))
    @checked bk_tensor_describe(tensor, C_NULL, C_NULL, C_NULL, steps)
    return (reverse!(steps)...,)
end

extents(tensor::Tensor) = is_exporting() ? symbolic_shape(tensor) : shape(tensor)

Base.size(tensor::Tensor) = (reverse!(extents(tensor))...,)
Base.size(tensor::Tensor, dim::Integer) = dim > ndims(tensor) ? 1 : extents(tensor)[axis(tensor, dim)+1]
Base.axes(tensor::Tensor, dim::Integer) = Base.OneTo(size(tensor, dim))
Base.length(tensor::Tensor) = foldl(*, extents(tensor); init = 1)
Base.isempty(tensor::Tensor) = length(tensor) == 0

"The library's number for a Julia dimension."
function axis(tensor::Tensor, dim::Integer, rank::Int = ndims(tensor))
    1 <= dim <= rank || refuse(:argument, "dimension ", dim, " is not between 1 and ", rank, ", for a ", summary(tensor))
    return rank - Int(dim)
end

device(tensor::Tensor) = Device(@checked bk_tensor_device(tensor, _))

function Base.summary(io::IO, tensor::Tensor)
    is_freed(tensor) && return print(io, "freed Tensor")
    print(io, Base.dims2string(size(tensor)), " ", is_complex(tensor) ? eltype(tensor) : nameof(eltype(tensor)), " Tensor on ", device(tensor))
    requires_grad(tensor) && print(io, " that requires a gradient")
    return nothing
end

has_values(tensor::Tensor) = !is_freed(tensor) && !is_exporting() && string(device(tensor)) != "meta"

function Base.show(io::IO, tensor::Tensor)
    has_values(tensor) || return summary(io, tensor)
    print(io, "Tensor(")
    show(io, on_host(tensor))
    print(io, ")")
end

function Base.show(io::IO, ::MIME"text/plain", tensor::Tensor)
    summary(io, tensor)
    has_values(tensor) && !isempty(tensor) || return
    values = read_values(tensor)
    print(io, ":\n", ndims(values) == 0 ? " " : "")
    Base.print_array(IOContext(io, :typeinfo => eltype(values), :compact => get(io, :compact, ndims(values) > 1)), values)
end
