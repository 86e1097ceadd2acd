"""Reductions, scans and orderings along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from briki import _tensor, _types
from briki._call import call, call_outputs
from briki._functions import named, numpy_keywords
from briki._functions.promotion import call_promoting
from briki._types import Ints
from briki.errors import ArgumentError, Unsupported

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "argsort", "count_nonzero", "cumprod", "cumsum", "log_softmax",
    "logsumexp", "max", "mean", "min", "norm", "prod", "softmax", "sort", "std", "std_mean", "sum", "topk", "var",
    "var_mean",
]  # fmt: skip


class _Selection(NamedTuple):
    values: Tensor
    indices: Tensor


@numpy_keywords
def sum(input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: _types.dtype | None = None) -> Tensor:
    return call("sum", input, dim=dim, keepdim=keepdim, dtype=dtype)


@numpy_keywords
def mean(input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: _types.dtype | None = None) -> Tensor:
    return call("mean", input, dim=dim, keepdim=keepdim, dtype=dtype)


@numpy_keywords
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: _types.dtype | None = None) -> Tensor:
    return call("prod", input, dim=dim, keepdim=keepdim, dtype=dtype)


def _plain(op: str) -> Callable[..., Tensor]:
    @numpy_keywords
    def function(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
        return call(op, input, dim=dim, keepdim=keepdim)

    return named(op, function)


amax = _plain("amax")
amin = _plain("amin")
argmax = _plain("argmax")
argmin = _plain("argmin")


@numpy_keywords
def logsumexp(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return call_promoting("logsumexp", input, dim=dim, keepdim=keepdim)


def _logical(op: str) -> Callable[..., Tensor]:
    @numpy_keywords
    def function(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
        """Unlike in other reductions, an empty list means no axes."""
        if isinstance(dim, (tuple, list)) and not dim:
            return call(op, input.unsqueeze(0), dim=0)
        return call(op, input, dim=dim, keepdim=keepdim)

    return named(op, function)


any = _logical("any")
all = _logical("all")


def _spread(op: str, count: int) -> Callable[..., Any]:
    @numpy_keywords
    def function(
        input: Tensor,
        dim: Ints | None = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if unbiased is not None and correction is not None:
            raise ArgumentError(f"{op}: give unbiased or correction, not both")
        correction = correction if unbiased is None else int(unbiased)
        outputs = call_outputs(op, count, input, dim=dim, keepdim=keepdim, correction=correction)
        return outputs[0] if count == 1 else tuple(outputs)

    return named(op, function)


var: Callable[..., Tensor] = _spread("var", 1)
std: Callable[..., Tensor] = _spread("std", 1)
var_mean: Callable[..., tuple[Tensor, Tensor]] = _spread("var_mean", 2)
std_mean: Callable[..., tuple[Tensor, Tensor]] = _spread("std_mean", 2)


@numpy_keywords
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: _types.dtype | None = None,
) -> Tensor:
    if isinstance(p, str) and p != "fro":
        raise Unsupported(f"norm: p must be a number or 'fro', not {p!r}")
    return call("norm", input, p=None if p == "fro" else p, dim=dim, keepdim=keepdim, dtype=dtype)


def _extreme(op: str, pairwise: str) -> Callable[..., Any]:
    @numpy_keywords
    def function(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
        """Of all elements; along an axis, with indices; or of two tensors."""
        if isinstance(dim, _tensor.Tensor):
            return call(pairwise, input, dim)
        if dim is None:
            return call("a" + op, input, keepdim=keepdim)
        return _Selection(*call_outputs(op, 2, input, dim=dim, keepdim=keepdim))

    return named(op, function)


max = _extreme("max", "maximum")
min = _extreme("min", "minimum")


@numpy_keywords
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> _Selection:
    """The values come sorted, which `sorted=False` allows too."""
    return _Selection(*call_outputs("topk", 2, input, k=k, dim=dim, largest=largest))


@numpy_keywords
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> _Selection:
    """Always stable."""
    return _Selection(*call_outputs("sort", 2, input, dim=dim, descending=descending))


@numpy_keywords
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    return call("argsort", input, dim=dim, descending=descending)


@numpy_keywords
def cumsum(input: Tensor, dim: int, *, dtype: _types.dtype | None = None) -> Tensor:
    return call("cumsum", input, dim=dim, dtype=dtype)


@numpy_keywords
def cumprod(input: Tensor, dim: int, *, dtype: _types.dtype | None = None) -> Tensor:
    return call("cumprod", input, dim=dim, dtype=dtype)


@numpy_keywords
def softmax(input: Tensor, dim: int, dtype: _types.dtype | None = None) -> Tensor:
    return call("softmax", input, dim=dim, dtype=dtype)


@numpy_keywords
def log_softmax(input: Tensor, dim: int, dtype: _types.dtype | None = None) -> Tensor:
    return call("log_softmax", input, dim=dim, dtype=dtype)


@numpy_keywords
def count_nonzero(input: Tensor, dim: Ints | None = None) -> Tensor:
    return call("count_nonzero", input, dim=dim)
