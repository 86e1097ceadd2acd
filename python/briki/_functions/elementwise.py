"""The elementwise ops. Written by scripts/bind_ops.py from the records in core/ops: do not edit."""

# fmt: off
# ruff: noqa: E501, RUF022, RUF100
from __future__ import annotations

from typing import TYPE_CHECKING, Any

from briki._call import call_in_place
from briki._functions.promotion import call_promoting
from briki._types import Number

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = [
    "abs", "acos", "asin", "atan", "atan2", "atanh", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "ceil",
    "cos", "cosh", "eq", "erf", "erfinv", "exp", "exp2", "expm1", "floor", "floor_divide", "fmod", "frac", "ge", "gt",
    "isfinite", "isinf", "isnan", "le", "log", "log10", "log1p", "log2", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logit", "lt", "maximum", "minimum", "mul", "ne", "neg", "reciprocal", "relu", "remainder", "round",
    "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc", "xlogy",
]


def abs(input: Tensor) -> Tensor:
    """The absolute value."""
    return call_promoting("abs", input)


def acos(input: Tensor) -> Tensor:
    """The inverse cosine."""
    return call_promoting("acos", input)


def asin(input: Tensor) -> Tensor:
    """The inverse sine."""
    return call_promoting("asin", input)


def atan(input: Tensor) -> Tensor:
    """The inverse tangent."""
    return call_promoting("atan", input)


def atan2(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The angle of the point (other, x)."""
    return call_promoting("atan2", input, other)


def atanh(input: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return call_promoting("atanh", input)


def bitwise_and(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The bits that both have."""
    return call_promoting("bitwise_and", input, other)


def bitwise_not(input: Tensor) -> Tensor:
    """Flips every bit."""
    return call_promoting("bitwise_not", input)


def bitwise_or(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The bits that either has."""
    return call_promoting("bitwise_or", input, other)


def bitwise_xor(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The bits that just one has."""
    return call_promoting("bitwise_xor", input, other)


def ceil(input: Tensor) -> Tensor:
    """Rounds up."""
    return call_promoting("ceil", input)


def cos(input: Tensor) -> Tensor:
    """The cosine."""
    return call_promoting("cos", input)


def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return call_promoting("cosh", input)


def eq(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x == other."""
    return call_promoting("eq", input, other)


def erf(input: Tensor) -> Tensor:
    """The error function."""
    return call_promoting("erf", input)


def erfinv(input: Tensor) -> Tensor:
    """The inverse of the error function."""
    return call_promoting("erfinv", input)


def exp(input: Tensor) -> Tensor:
    """e to the power x."""
    return call_promoting("exp", input)


def exp2(input: Tensor) -> Tensor:
    """2 to the power x."""
    return call_promoting("exp2", input)


def expm1(input: Tensor) -> Tensor:
    """exp(x) - 1, accurate near zero."""
    return call_promoting("expm1", input)


def floor(input: Tensor) -> Tensor:
    """Rounds down."""
    return call_promoting("floor", input)


def floor_divide(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x / other, rounded down."""
    return call_promoting("floor_divide", input, other)


def fmod(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The remainder with the sign of x."""
    return call_promoting("fmod", input, other)


def frac(input: Tensor) -> Tensor:
    """The part after the point."""
    return call_promoting("frac", input)


def ge(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x >= other."""
    return call_promoting("ge", input, other)


def gt(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x > other."""
    return call_promoting("gt", input, other)


def isfinite(input: Tensor) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    return call_promoting("isfinite", input)


def isinf(input: Tensor) -> Tensor:
    """Whether x is infinite."""
    return call_promoting("isinf", input)


def isnan(input: Tensor) -> Tensor:
    """Whether x is NaN."""
    return call_promoting("isnan", input)


def le(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x <= other."""
    return call_promoting("le", input, other)


def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
    return call_promoting("log", input)


def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return call_promoting("log10", input)


def log1p(input: Tensor) -> Tensor:
    """log(1 + x), accurate near zero."""
    return call_promoting("log1p", input)


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return call_promoting("log2", input)


def logical_and(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """Whether both are non-zero."""
    return call_promoting("logical_and", input, other)


def logical_not(input: Tensor) -> Tensor:
    """Whether x is zero."""
    return call_promoting("logical_not", input)


def logical_or(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """Whether either is non-zero."""
    return call_promoting("logical_or", input, other)


def logical_xor(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """Whether just one is non-zero."""
    return call_promoting("logical_xor", input, other)


def logit(input: Tensor) -> Tensor:
    """The inverse of the sigmoid."""
    return call_promoting("logit", input)


def lt(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x < other."""
    return call_promoting("lt", input, other)


def maximum(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The larger of two, or NaN."""
    return call_promoting("maximum", input, other)


def minimum(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The smaller of two, or NaN."""
    return call_promoting("minimum", input, other)


def mul(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x * other."""
    return call_promoting("mul", input, other)


def ne(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x != other."""
    return call_promoting("ne", input, other)


def neg(input: Tensor) -> Tensor:
    """-x."""
    return call_promoting("neg", input)


def reciprocal(input: Tensor) -> Tensor:
    """1 / x."""
    return call_promoting("reciprocal", input)


def relu(input: Tensor) -> Tensor:
    """max(x, 0)."""
    return call_promoting("relu", input)


def remainder(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """The remainder with the sign of other."""
    return call_promoting("remainder", input, other)


def round(input: Tensor) -> Tensor:
    """Rounds to the nearest integer, halves to even."""
    return call_promoting("round", input)


def rsqrt(input: Tensor) -> Tensor:
    """1 / sqrt(x)."""
    return call_promoting("rsqrt", input)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return call_promoting("sigmoid", input)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1."""
    return call_promoting("sign", input)


def sin(input: Tensor) -> Tensor:
    """The sine."""
    return call_promoting("sin", input)


def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return call_promoting("sinh", input)


def sqrt(input: Tensor) -> Tensor:
    """The square root."""
    return call_promoting("sqrt", input)


def square(input: Tensor) -> Tensor:
    """x * x."""
    return call_promoting("square", input)


def tan(input: Tensor) -> Tensor:
    """The tangent."""
    return call_promoting("tan", input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return call_promoting("tanh", input)


def trunc(input: Tensor) -> Tensor:
    """Rounds towards zero."""
    return call_promoting("trunc", input)


def xlogy(input: Tensor | Number, other: Tensor | Number) -> Tensor:
    """x * log(other), and 0 where x is 0."""
    return call_promoting("xlogy", input, other)


class ElementwiseMethods:
    abs = abs
    acos = acos
    asin = asin
    atan = atan
    atan2 = atan2
    atanh = atanh
    bitwise_and = bitwise_and
    bitwise_not = bitwise_not
    bitwise_or = bitwise_or
    bitwise_xor = bitwise_xor
    ceil = ceil
    cos = cos
    cosh = cosh
    eq = eq
    erf = erf
    erfinv = erfinv
    exp = exp
    exp2 = exp2
    expm1 = expm1
    floor = floor
    floor_divide = floor_divide
    fmod = fmod
    frac = frac
    ge = ge
    gt = gt
    isfinite = isfinite
    isinf = isinf
    isnan = isnan
    le = le
    log = log
    log10 = log10
    log1p = log1p
    log2 = log2
    logical_and = logical_and
    logical_not = logical_not
    logical_or = logical_or
    logical_xor = logical_xor
    logit = logit
    lt = lt
    maximum = maximum
    minimum = minimum
    mul = mul
    ne = ne
    neg = neg
    reciprocal = reciprocal
    relu = relu
    remainder = remainder
    round = round
    rsqrt = rsqrt
    sigmoid = sigmoid
    sign = sign
    sin = sin
    sinh = sinh
    sqrt = sqrt
    square = square
    tan = tan
    tanh = tanh
    trunc = trunc
    xlogy = xlogy

    def abs_(self: Any) -> Tensor:
        return call_in_place("abs", self)

    def acos_(self: Any) -> Tensor:
        return call_in_place("acos", self)

    def asin_(self: Any) -> Tensor:
        return call_in_place("asin", self)

    def atan_(self: Any) -> Tensor:
        return call_in_place("atan", self)

    def atan2_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("atan2", self, other)

    def atanh_(self: Any) -> Tensor:
        return call_in_place("atanh", self)

    def bitwise_and_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("bitwise_and", self, other)

    def bitwise_not_(self: Any) -> Tensor:
        return call_in_place("bitwise_not", self)

    def bitwise_or_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("bitwise_or", self, other)

    def bitwise_xor_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("bitwise_xor", self, other)

    def ceil_(self: Any) -> Tensor:
        return call_in_place("ceil", self)

    def cos_(self: Any) -> Tensor:
        return call_in_place("cos", self)

    def cosh_(self: Any) -> Tensor:
        return call_in_place("cosh", self)

    def eq_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("eq", self, other)

    def erf_(self: Any) -> Tensor:
        return call_in_place("erf", self)

    def erfinv_(self: Any) -> Tensor:
        return call_in_place("erfinv", self)

    def exp_(self: Any) -> Tensor:
        return call_in_place("exp", self)

    def exp2_(self: Any) -> Tensor:
        return call_in_place("exp2", self)

    def expm1_(self: Any) -> Tensor:
        return call_in_place("expm1", self)

    def floor_(self: Any) -> Tensor:
        return call_in_place("floor", self)

    def floor_divide_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("floor_divide", self, other)

    def fmod_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("fmod", self, other)

    def frac_(self: Any) -> Tensor:
        return call_in_place("frac", self)

    def ge_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("ge", self, other)

    def gt_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("gt", self, other)

    def isfinite_(self: Any) -> Tensor:
        return call_in_place("isfinite", self)

    def isinf_(self: Any) -> Tensor:
        return call_in_place("isinf", self)

    def isnan_(self: Any) -> Tensor:
        return call_in_place("isnan", self)

    def le_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("le", self, other)

    def log_(self: Any) -> Tensor:
        return call_in_place("log", self)

    def log10_(self: Any) -> Tensor:
        return call_in_place("log10", self)

    def log1p_(self: Any) -> Tensor:
        return call_in_place("log1p", self)

    def log2_(self: Any) -> Tensor:
        return call_in_place("log2", self)

    def logical_and_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("logical_and", self, other)

    def logical_not_(self: Any) -> Tensor:
        return call_in_place("logical_not", self)

    def logical_or_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("logical_or", self, other)

    def logical_xor_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("logical_xor", self, other)

    def logit_(self: Any) -> Tensor:
        return call_in_place("logit", self)

    def lt_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("lt", self, other)

    def maximum_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("maximum", self, other)

    def minimum_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("minimum", self, other)

    def mul_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("mul", self, other)

    def ne_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("ne", self, other)

    def neg_(self: Any) -> Tensor:
        return call_in_place("neg", self)

    def reciprocal_(self: Any) -> Tensor:
        return call_in_place("reciprocal", self)

    def relu_(self: Any) -> Tensor:
        return call_in_place("relu", self)

    def remainder_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("remainder", self, other)

    def round_(self: Any) -> Tensor:
        return call_in_place("round", self)

    def rsqrt_(self: Any) -> Tensor:
        return call_in_place("rsqrt", self)

    def sigmoid_(self: Any) -> Tensor:
        return call_in_place("sigmoid", self)

    def sign_(self: Any) -> Tensor:
        return call_in_place("sign", self)

    def sin_(self: Any) -> Tensor:
        return call_in_place("sin", self)

    def sinh_(self: Any) -> Tensor:
        return call_in_place("sinh", self)

    def sqrt_(self: Any) -> Tensor:
        return call_in_place("sqrt", self)

    def square_(self: Any) -> Tensor:
        return call_in_place("square", self)

    def tan_(self: Any) -> Tensor:
        return call_in_place("tan", self)

    def tanh_(self: Any) -> Tensor:
        return call_in_place("tanh", self)

    def trunc_(self: Any) -> Tensor:
        return call_in_place("trunc", self)

    def xlogy_(self: Any, other: Tensor | Number) -> Tensor:
        return call_in_place("xlogy", self, other)
