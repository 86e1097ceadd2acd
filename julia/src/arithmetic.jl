# Arithmetic without dots, under the rules for arrays. A 0-dimensional tensor counts as a number.

function require_number(f, tensor::Tensor)
    ndims(tensor) == 0 || refuse(:shape, f, " takes a number here, not a ", summary(tensor), ". Broadcast it with a dot")
    return tensor
end

function require_same_size(f, x, y)
    size(x) == size(y) && return
    refuse(:shape, f, " takes equal sizes, not ", size(x), " and ", size(y), f in (+, -) ? ". Broadcast it with a dot" : "")
end

for (f, op) in UNARY_OPS
    if f in (:isnan, :isinf, :isfinite) # for branching on, like comparisons
        @eval Base.$f(x::Tensor) = $f(read_number(require_number($f, x)))
    elseif !(f in (:-, :round))
        @eval Base.$f(x::Tensor) = call($op, require_number($f, x))
    end
end
Base.round(x::Tensor; options...) = isempty(options) ? call("round", require_number(round, x)) : round(read_number(x); options...)
for f in (:round, :floor, :ceil, :trunc)
    @eval Base.$f(::Type{T}, x::Tensor) where {T<:Integer} = $f(T, read_number(x))
end
Base.float(x::Tensor) = is_inexact(x) ? x : cast(Float32, x)
Base.iszero(x::Tensor) = all(iszero, read_values(x))
Base.clamp(x::Tensor, low::Real, high::Real) = call("clamp", require_number(clamp, x), low, high)
Base.:-(x::Tensor) = promoting("neg", Any[x])
Base.:+(x::Tensor) = x

for (A, B) in ((Tensor, Tensor), (Tensor, AbstractArray), (AbstractArray, Tensor), (Tensor, Real), (Real, Tensor))
    @eval begin
        Base.:+(x::$A, y::$B) = (require_same_size(+, x, y); promoting("add", Any[x, y]))
        Base.:-(x::$A, y::$B) = (require_same_size(-, x, y); promoting("sub", Any[x, y]))
        Base.:*(x::$A, y::$B) = ndims(x) == 0 || ndims(y) == 0 ? promoting("mul", Any[x, y]) : matrix_product(x, y)
        Base.:/(x::$A, y::$B) = (require_same_size(/, 0, y); call("div", x, y))
        Base.:(==)(x::$A, y::$B) = on_host(x) == on_host(y)
        Base.isapprox(x::$A, y::$B; options...) = isapprox(on_host(x), on_host(y); options...)
    end
end

for (A, B) in ((Tensor, Tensor), (Tensor, Real), (Real, Tensor))
    for (f, op) in ((:^, "pow"), (:max, "maximum"), (:min, "minimum"))
        @eval Base.$f(x::$A, y::$B) = call($op, as_number($f, x), as_number($f, y))
    end
    for f in (:<, :<=, :isless)
        @eval Base.$f(x::$A, y::$B) = $f(read_number(x), read_number(y))
    end
end

as_number(f, value) = value isa Tensor ? require_number(f, value) : value
on_host(value) = !(value isa Tensor) ? value : ndims(value) == 0 ? read_number(value) : read_values(value)

# As keys, tensors go by identity, like their hash.
Base.isequal(x::Tensor, y::Tensor) = x === y

function require_inner_sizes(f, x::Data, y::Data)
    is_exporting() || size(x, 2) == size(y, 1) ||
        refuse(:shape, f, " cannot multiply sizes ", size(x), " and ", size(y), ": ", size(x, 2), " columns against ", size(y, 1), " rows")
end

# The library sees each matrix transposed, and (AB)ᵀ = BᵀAᵀ.
function matrix_product(x::Data, y::Data)
    max(ndims(x), ndims(y)) <= 2 || refuse(:shape, "* takes matrices and vectors. Use batched_mul, or .* for elements")
    require_inner_sizes(*, x, y)
    return call("matmul", y, ndims(x) == 1 ? reshape(x, :, 1) : x)
end

"Matrix products over the first two dimensions, broadcast over the others."
function batched_mul(x::Data, y::Data)
    min(ndims(x), ndims(y)) >= 2 || refuse(:shape, "batched_mul takes matrices, not sizes ", size(x), " and ", size(y))
    require_inner_sizes(batched_mul, x, y)
    product = call("matmul", y, x)
    return x isa Tensor || y isa Tensor ? product : like_inputs(product, Val(max(ndims(x), ndims(y))), x, y)
end

for (A, B) in ((Tensor, Tensor), (Tensor, AbstractArray), (AbstractArray, Tensor))
    @eval LinearAlgebra.dot(x::$A, y::$B) = call("dot", conj(vec(x)), vec(y))
end
LinearAlgebra.norm(x::Tensor, p::Real = 2) = call("norm", x; p)
LinearAlgebra.tril(x::Tensor, diagonal::Integer = 0) = call("triu", x; diagonal = -diagonal)
LinearAlgebra.triu(x::Tensor, diagonal::Integer = 0) = call("tril", x; diagonal = -diagonal)
