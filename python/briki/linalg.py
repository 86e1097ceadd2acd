"""Norms of vectors."""

from __future__ import annotations

from briki import _types
from briki._tensor import Tensor
from briki._types import Ints
from briki.errors import Unsupported

__all__ = ["norm", "vector_norm"]


def vector_norm(
    x: Tensor, ord: float = 2, dim: Ints | None = None, keepdim: bool = False, *, dtype: _types.dtype | None = None
) -> Tensor:
    return x.norm(ord, dim, keepdim, dtype=dtype)


def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: _types.dtype | None = None,
) -> Tensor:
    """Of matrices, only the Frobenius norm."""
    axes = input.dim() if dim is None else len(_types.ints_of((dim,)))
    if axes > 1 and ord not in (None, "fro"):
        raise Unsupported(f"linalg.norm: a matrix norm of order {ord!r}. For that of the elements, use vector_norm")
    return input.norm(ord, dim, keepdim, dtype=dtype)
