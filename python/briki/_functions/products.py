"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING

from briki._call import call

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = ["addmm", "baddbmm", "bmm", "dot", "matmul", "mm", "mv", "outer"]


def matmul(input: Tensor, other: Tensor) -> Tensor:
    return call("matmul", input, other)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return call("mm", input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return call("bmm", input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    return call("mv", input, vec)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    return call("dot", input, tensor)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return call("outer", input, vec2)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return call("addmm", input, mat1, mat2, beta=beta, alpha=alpha)


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return call("baddbmm", input, batch1, batch2, beta=beta, alpha=alpha)
