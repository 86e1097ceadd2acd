"""Complex tensors and their parts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from briki._call import call, call_or_keep
from briki._functions.promotion import call_promoting

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = [
    "angle", "complex", "conj", "conj_physical", "imag", "is_complex", "polar", "real", "resolve_conj",
    "view_as_complex", "view_as_real",
]  # fmt: skip


def is_complex(input: Tensor) -> bool:
    return input.dtype.is_complex


def complex(real: Tensor, imag: Tensor) -> Tensor:
    return call("complex", real, imag)


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    return complex(abs * angle.cos(), abs * angle.sin())


def view_as_real(input: Tensor) -> Tensor:
    return call("view_as_real", input)


def view_as_complex(input: Tensor) -> Tensor:
    return call("view_as_complex", input)


def real(input: Tensor) -> Tensor:
    return call_or_keep("real", input)


def imag(input: Tensor) -> Tensor:
    return call("imag", input)


def angle(input: Tensor) -> Tensor:
    return call_promoting("angle", input)


def conj(input: Tensor) -> Tensor:
    """A copy, where PyTorch gives a view that is conjugated on each use."""
    return call_or_keep("conj", input)


conj_physical = conj


def resolve_conj(input: Tensor) -> Tensor:
    return input
