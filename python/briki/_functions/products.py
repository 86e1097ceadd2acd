"""Matrix products."""

from __future__ import annotations

import string
from typing import TYPE_CHECKING, Any

from briki._call import call
from briki.errors import ArgumentError

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = ["addmm", "baddbmm", "bmm", "dot", "einsum", "matmul", "mm", "mv", "outer"]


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


def _letters(subscripts: Any) -> str:
    letters: dict[Any, str] = {...: "...", **dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))}
    if not isinstance(subscripts, (list, tuple)) or not all(each in letters for each in subscripts):
        raise ArgumentError(f"einsum: expected an equation, or subscripts from 0 to 51 and ..., not {subscripts!r:.80}")
    return "".join(map(letters.__getitem__, subscripts))


def einsum(*args: Any) -> Tensor:
    """`einsum(equation, *operands)`, or each operand followed by its list of subscripts, and then the result's."""
    if len(args) < 2:
        raise ArgumentError("einsum: it needs an equation and an operand")
    if isinstance(args[0], str):
        operands = args[1] if len(args) == 2 and isinstance(args[1], (list, tuple)) else args[1:]
        return call("einsum", *operands, equation=args[0].replace(" ", ""))
    output = f"->{_letters(args[-1])}" if len(args) % 2 else ""
    return call("einsum", *args[:-1:2], equation=",".join(map(_letters, args[1::2])) + output)
