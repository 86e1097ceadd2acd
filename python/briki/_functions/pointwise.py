"""Functions of corresponding elements that need more than their records give. The rest are in elementwise.py."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from briki._call import call
from briki._functions.elementwise import abs, eq, isnan, mul, neg
from briki._functions.indexing import nonzero
from briki._functions.promotion import call_promoting
from briki._types import Number

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = [
    "absolute", "add", "addcdiv", "addcmul", "allclose", "clamp", "clamp_max", "clamp_min", "clip", "div", "divide",
    "equal", "isclose", "lerp", "masked_fill", "multiply", "nan_to_num", "negative", "pow", "sub", "subtract", "where",
]  # fmt: skip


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


def where(condition: Tensor, input: Tensor | Number | None = None, other: Tensor | Number | None = None) -> Any:
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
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
