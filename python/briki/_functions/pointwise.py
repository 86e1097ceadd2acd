"""Functions of corresponding elements. Their inputs broadcast."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from briki._call import call
from briki._functions import named
from briki._functions.promotion import call_promoting
from briki._types import Number

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = [
    "abs", "absolute", "acos", "add", "addcdiv", "addcmul", "allclose", "asin", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_not", "bitwise_or", "bitwise_xor", "ceil", "clamp", "clamp_max", "clamp_min", "clip", "cos", "cosh", "div",
    "divide", "eq", "equal", "erf", "exp", "exp2", "expm1", "floor", "floor_divide", "fmod", "frac", "ge", "gt",
    "isclose", "isfinite", "isinf", "isnan", "le", "lerp", "log", "log1p", "log2", "log10", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logit", "lt", "masked_fill", "maximum", "minimum", "mul", "multiply",
    "nan_to_num", "ne", "neg", "negative", "pow", "reciprocal", "relu", "remainder", "round", "rsqrt", "sigmoid",
    "sign", "sin", "sinh", "sqrt", "square", "sub", "subtract", "tan", "tanh", "trunc", "where", "xlogy",
]  # fmt: skip


def _unary(op: str) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        return call_promoting(op, input)

    return named(op, function)


def _binary(op: str) -> Callable[[Tensor | Number, Tensor | Number], Tensor]:
    def function(input: Tensor | Number, other: Tensor | Number) -> Tensor:
        return call_promoting(op, input, other)

    return named(op, function)


neg = _unary("neg")
abs = _unary("abs")
sign = _unary("sign")
floor = _unary("floor")
ceil = _unary("ceil")
round = _unary("round")
trunc = _unary("trunc")
frac = _unary("frac")
square = _unary("square")
reciprocal = _unary("reciprocal")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
exp = _unary("exp")
exp2 = _unary("exp2")
expm1 = _unary("expm1")
log = _unary("log")
log2 = _unary("log2")
log10 = _unary("log10")
log1p = _unary("log1p")
logit = _unary("logit")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
asin = _unary("asin")
acos = _unary("acos")
atan = _unary("atan")
sinh = _unary("sinh")
cosh = _unary("cosh")
tanh = _unary("tanh")
atanh = _unary("atanh")
erf = _unary("erf")
sigmoid = _unary("sigmoid")
relu = _unary("relu")
logical_not = _unary("logical_not")
bitwise_not = _unary("bitwise_not")
isnan = _unary("isnan")
isinf = _unary("isinf")
isfinite = _unary("isfinite")

mul = _binary("mul")
floor_divide = _binary("floor_divide")
remainder = _binary("remainder")
fmod = _binary("fmod")
atan2 = _binary("atan2")
xlogy = _binary("xlogy")
eq = _binary("eq")
ne = _binary("ne")
lt = _binary("lt")
le = _binary("le")
gt = _binary("gt")
ge = _binary("ge")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")


def add(input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    return call_promoting("add", input, other, alpha=None if alpha == 1 else alpha)


def sub(input: Tensor | Number, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    return call_promoting("sub", input, other, alpha=None if alpha == 1 else alpha)


def div(input: Tensor | Number, other: Tensor | Number, *, rounding_mode: str | None = None) -> Tensor:
    return call_promoting("div", input, other, rounding_mode=rounding_mode)


subtract, multiply, divide, negative, absolute = sub, mul, div, neg, abs


def pow(input: Tensor | Number, exponent: Tensor | Number) -> Tensor:
    return call_promoting("pow", input, exponent)


def clamp(input: Tensor, min: Tensor | Number | None = None, max: Tensor | Number | None = None) -> Tensor:
    return call_promoting("clamp", input, min, max)


clip = clamp


def clamp_min(input: Tensor, min: Tensor | Number) -> Tensor:
    return clamp(input, min)


def clamp_max(input: Tensor, max: Tensor | Number) -> Tensor:
    return clamp(input, None, max)


def where(condition: Tensor, input: Tensor | Number, other: Tensor | Number) -> Tensor:
    return call_promoting("where", condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    return call("masked_fill", input, mask, value)


def lerp(input: Tensor, end: Tensor, weight: Tensor | Number) -> Tensor:
    return call("lerp", input, end, weight)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return call("addcmul", input, tensor1, tensor2, value=value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return call("addcdiv", input, tensor1, tensor2, value=value)


def nan_to_num(input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    return call("nan_to_num", input, nan=nan, posinf=posinf, neginf=neginf)


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    close = call("isclose", input, other, rtol=rtol, atol=atol)
    return close | isnan(input) & isnan(other) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool(eq(input, other).all())
