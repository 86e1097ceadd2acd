# Inside `save_onnx`, a dynamic size is a symbol. The library does the arithmetic, and keeps a guard wherever one is
# compared or becomes a plain number.

struct SymbolicInt <: Signed
    number::Handle
    SymbolicInt(number::Handle) = new(number)
end

struct SymbolicFloat{T<:AbstractFloat} <: AbstractFloat
    number::Handle
    SymbolicFloat{T}(number::Handle) where {T} = new(number)
end

const Symbolic = Union{SymbolicInt,SymbolicFloat}
const PlainInt = Union{Int8,Int16,Int32,Int64,UInt8,UInt16,UInt32,UInt64}
const PlainFloat = Union{Float32,Float64}

number_of(x::Symbolic) = x.number
number_of(x::Integer) = Handle(@checked bk_number_int(Int64(x)::Int64, _))
number_of(x::Real) = Handle(@checked bk_number_float(Float64(x)::Float64, _))

"The example's value. A guard then refuses the sizes that give another."
function plain(x::Symbolic)
    integer, real = Ref{Int64}(), Ref{Float64}()
    @checked bk_number_read(context(), x.number, integer, real)
    return x isa SymbolicInt ? integer[] : plain_type(x)(real[])
end
plain(x::Real) = x

plain_type(::SymbolicFloat{T}) where {T} = T

"The symbol, or the plain number that it has come to."
function simplest(x::Symbolic)
    is_symbol = Ref{Int32}()
    @checked bk_number_describe(context(), x.number, is_symbol, C_NULL)
    return is_symbol[] == 0 ? plain(x) : x
end

function apply_to_numbers(name::String, a::Handle, b::Union{Handle,Pointer} = C_NULL)
    return Handle(@checked bk_number_apply(context(), name::Cstring, a, b, _))
end

integer_result(name::String, operands::Real...) = simplest(SymbolicInt(apply_to_numbers(name, map(number_of, operands)...)))
float_result(T::Type, name::String, operands::Real...) = simplest(as_float(T, apply_to_numbers(name, map(number_of, operands)...)))
as_float(T::Type, number::Handle) = SymbolicFloat{T}(apply_to_numbers(T === Float32 ? "float32" : "float", number))

"The shape, with symbols for the dynamic axes."
function symbolic_shape(tensor::Tensor)
    extent(axis) = simplest(SymbolicInt(Handle(@checked bk_tensor_extent(context(), tensor, axis::Int32, _))))
    return Union{Int,SymbolicInt}[extent(axis) for axis in 0:ndims(tensor)-1]
end

Base.show(io::IO, x::Symbolic) = print(io, take_text(@checked bk_number_describe(context(), x.number, C_NULL, _)))
Base.string(x::Symbolic; options...) = sprint(show, x)
Base.hash(x::Symbolic, seed::UInt) = hash(plain(x), seed)

SymbolicInt(x::Union{Bool,PlainInt}) = SymbolicInt(number_of(x))
SymbolicFloat{T}(x::Union{Bool,PlainInt,PlainFloat,SymbolicInt}) where {T} = as_float(T, number_of(x))
SymbolicFloat{Float32}(x::SymbolicFloat{Float64}) = as_float(Float32, x.number)
SymbolicFloat{Float64}(x::SymbolicFloat{Float32}) = as_float(Float64, x.number)
Base.promote_rule(::Type{SymbolicInt}, ::Type{<:PlainInt}) = SymbolicInt
Base.promote_rule(::Type{SymbolicInt}, ::Type{T}) where {T<:PlainFloat} = SymbolicFloat{T}
Base.promote_rule(::Type{SymbolicFloat{T}}, ::Type{<:Union{PlainInt,SymbolicInt}}) where {T} = SymbolicFloat{T}
Base.promote_rule(::Type{SymbolicFloat{T}}, ::Type{S}) where {T,S<:PlainFloat} = SymbolicFloat{promote_type(T, S)}
Base.promote_rule(::Type{SymbolicFloat{T}}, ::Type{SymbolicFloat{S}}) where {T,S} = SymbolicFloat{promote_type(T, S)}

# `Float32(h)` and `Int(h / 2)` stay symbols. Storing one where only a plain number fits goes through `convert`.
Base.convert(::Type{T}, x::Symbolic) where {T<:PlainFloat} = T(plain(x))
Base.convert(::Type{T}, x::SymbolicFloat) where {T<:PlainInt} = T(plain(x))
(::Type{T})(x::Symbolic) where {T<:PlainFloat} = SymbolicFloat{T}(x)
(::Type{T})(x::SymbolicInt) where {T<:PlainInt} = T(plain(x))
(::Type{T})(x::SymbolicFloat) where {T<:PlainInt} = x == round(x) ? round(T, x) : T(plain(x))
Base.AbstractFloat(x::SymbolicInt) = Float64(x)

for (f, name) in (:+ => "add", :- => "sub", :* => "mul", :min => "minimum", :max => "maximum", :mod => "remainder", :rem => "fmod")
    @eval Base.$f(x::SymbolicInt, y::SymbolicInt) = integer_result($name, x, y)
    @eval Base.$f(x::S, y::S) where {S<:SymbolicFloat} = float_result(plain_type(x), $name, x, y)
end
for (f, name) in (:- => "neg", :abs => "abs")
    @eval Base.$f(x::SymbolicInt) = integer_result($name, x)
    @eval Base.$f(x::SymbolicFloat) = float_result(plain_type(x), $name, x)
end
for (f, name) in (:< => "lt", :<= => "le", :(==) => "eq")
    @eval Base.$f(x::SymbolicInt, y::SymbolicInt) = plain(integer_result($name, x, y)) == 1
    @eval Base.$f(x::S, y::S) where {S<:SymbolicFloat} = plain(integer_result($name, x, y)) == 1
end
for (mode, name) in (:Down => "floor", :Up => "ceil", :ToZero => "trunc", :Nearest => "round")
    Mode = RoundingMode{mode}
    @eval Base.round(x::SymbolicFloat, ::$Mode) = float_result(plain_type(x), $name, x)
    @eval Base.round(::Type{<:PlainInt}, x::SymbolicFloat, ::$Mode) = integer_result($name, x)
    @eval Base.$(Symbol(name))(::Type{<:PlainInt}, x::SymbolicFloat) = integer_result($name, x)
    mode === :Nearest && continue
    @eval Base.div(x::SymbolicInt, y::SymbolicInt, ::$Mode) = integer_result($(name * "_divide"), x, y)
    @eval Base.div(x::S, y::S, ::$Mode) where {S<:SymbolicFloat} = float_result(plain_type(x), $(name * "_divide"), x, y)
end

Base.div(x::SymbolicInt, y::SymbolicInt) = div(x, y, RoundToZero)
Base.div(x::SymbolicInt, y::Union{Int32,Int64}, mode::Union{typeof(RoundDown),typeof(RoundUp)}) = div(x, SymbolicInt(y), mode)
Base.div(x::Union{Int32,Int64}, y::SymbolicInt, mode::Union{typeof(RoundDown),typeof(RoundUp)}) = div(SymbolicInt(x), y, mode)
Base.:/(x::S, y::S) where {S<:SymbolicFloat} = float_result(plain_type(x), "div", x, y)
Base.sqrt(x::SymbolicFloat) = float_result(plain_type(x), "sqrt", x)
Base.:^(x::S, y::S) where {S<:SymbolicFloat} = float_result(plain_type(x), "pow", x, y)
Base.:^(x::SymbolicFloat, y::PlainInt) = float_result(plain_type(x), "pow", x, y)
Base.:^(x::SymbolicInt, y::Union{PlainInt,SymbolicInt}) = y < 0 ? plain(x)^plain(y) : integer_result("pow", x, y)
Base.:^(x::PlainInt, y::SymbolicInt) = SymbolicInt(x)^y
Base.:<<(x::SymbolicInt, count::Int) = count < 0 ? x >> -count : x * (1 << count)
Base.:>>(x::SymbolicInt, count::Int) = count < 0 ? x << -count : fld(x, 1 << count)
Base.clamp(x::Symbolic, low::Real, high::Real) = min(max(x, low), high)
Base.mod1(x::SymbolicInt, y::SymbolicInt) = y > 0 ? mod(x - 1, y) + 1 : mod(x + 1, y) - 1
Base.isnan(x::SymbolicFloat) = x != x

# Base's own would branch on whether the range is empty.
Base.unitrange_last(start::SymbolicInt, stop::SymbolicInt) = max(stop, start - 1)
Base.:(:)(start::SymbolicInt, step::PlainInt, stop::SymbolicInt) = StepRange(start, step, stop)
Base.:(:)(start::SymbolicInt, step::SymbolicInt, stop::SymbolicInt) = StepRange(start, step, stop)
Base.steprange_last(start::SymbolicInt, step, stop) = start + step * max(fld(stop - start, step), -1)

"Whether a rising range is empty or within `1:extent`, as one guard."
function lies_within(range::AbstractRange, extent::Integer)
    inside = integer_result("ge", first(range), 1) * integer_result("le", last(range), extent)
    return max(inside, integer_result("lt", last(range), first(range))) == 1
end
