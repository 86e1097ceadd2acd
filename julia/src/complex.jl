# Complex tensors. Base's functions for real numbers already reach the library's ops, so these are the others.

is_complex(tensor::Tensor) = eltype(tensor) <: Complex
is_inexact(tensor::Tensor) = is_floating(tensor) || is_complex(tensor)

# As for arrays, these three need no dot.
Base.real(x::Tensor) = is_complex(x) ? call("real", x) : x
Base.imag(x::Tensor) = call(is_complex(x) ? "imag" : "zeros_like", x)
Base.conj(x::Tensor) = is_complex(x) ? call("conj", x) : x
for f in (:real, :imag, :conj)
    @eval Base.$f(x::Element) = Element(is_complex(x.tensor) ? copy($f(x.tensor)) : $f(x.tensor))
end

Base.angle(x::Element) = elementwise("angle", x)
Base.abs2(x::Element) = is_complex(x.tensor) ? abs2(real(x)) + abs2(imag(x)) : elementwise("square", x)
Base.cis(x::Element) = is_complex(x.tensor) ? exp(im * x) : complex(cos(x), sin(x))
Base.complex(x::Element) = is_complex(x.tensor) ? x : complex(x, zero(x))
Base.complex(x::Element, y::Element) = elementwise("complex", x, y)
for f in (:angle, :abs2)
    @eval Base.$f(x::Tensor) = $f(Element(require_number($f, x))).tensor
end

for (A, B) in ((Element, Complex), (Complex, Element)), op in ("add", "sub", "mul", "div", "pow", "eq", "ne")
    @eval Base.$(BASE_NAMES[op])(x::$A, y::$B) = elementwise($op, x, y)
end
Base.:*(x::Tensor, y::Complex) = call("mul", x, y)
Base.:*(x::Complex, y::Tensor) = call("mul", x, y)
Base.:/(x::Tensor, y::Complex) = call("div", x, y)
