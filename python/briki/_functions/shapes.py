"""Views, and joining, splitting and rearranging."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from briki._call import call
from briki._functions import numpy_keywords
from briki._types import Ints, boolean, index_of, ints_of
from briki.errors import ArgumentError, OutOfRangeError, ShapeError, WrongTypeError

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = [
    "broadcast_to", "cat", "chunk", "concat", "concatenate", "diff", "flatten", "flip", "meshgrid", "movedim", "narrow",
    "permute", "repeat_interleave", "reshape", "roll", "rot90", "select", "split", "squeeze", "stack", "swapaxes", "t",
    "tensor_split", "tile", "transpose", "tril", "triu", "unbind", "unflatten", "unsqueeze",
]  # fmt: skip


def _axis(op: str, input: Tensor, dim: int) -> int:
    if not -input.dim() <= operator.index(dim) < input.dim():
        raise OutOfRangeError(f"{op}: dim {dim} is out of range for shape {list(input.shape)}")
    return dim % input.dim()


def reshape(input: Tensor, shape: Sequence[int]) -> Tensor:
    return call("reshape", input, shape=ints_of((shape,)))


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return call("flatten", input, start_dim=start_dim, end_dim=end_dim)


@numpy_keywords
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis, shape = _axis("unflatten", input, dim), input.shape
    return reshape(input, (*shape[:axis], *sizes, *shape[axis + 1 :]))


@numpy_keywords
def squeeze(input: Tensor, dim: Ints | None = None) -> Tensor:
    if isinstance(dim, (tuple, list)) and not dim:  # no axes, which the library would take for all
        return broadcast_to(input, input.shape)
    return call("squeeze", input, dim=dim)


@numpy_keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return call("unsqueeze", input, dim=dim)


def permute(input: Tensor, dims: Sequence[int]) -> Tensor:
    return call("permute", input, dims=ints_of((dims,)))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return call("transpose", input, dim0=dim0, dim1=dim1)


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return transpose(input, axis0, axis1)


def t(input: Tensor) -> Tensor:
    if input.dim() > 2:
        raise ShapeError(f"t: expected at most 2 axes, not shape {list(input.shape)}. Use transpose or permute")
    return transpose(input, 0, -1)


def movedim(input: Tensor, source: Ints, destination: Ints) -> Tensor:
    sources, places = ([_axis("movedim", input, dim) for dim in ints_of((dims,))] for dims in (source, destination))
    if not len(sources) == len(places) == len(set(places)):
        raise ArgumentError(f"movedim: cannot move axes {source} to {destination}")
    order = [axis for axis in range(input.dim()) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return permute(input, order)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    return call("expand", input, shape=ints_of((size,)))


@numpy_keywords
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    return call("narrow", input, dim=dim, start=start, length=length)


@numpy_keywords
def select(input: Tensor, dim: int, index: int) -> Tensor:
    return call("select", input, dim=dim, index=index)


def _several(op: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(tensors, (tuple, list)):
        raise WrongTypeError(f"{op}: expected a list or tuple of tensors, not {type(tensors).__name__}")
    return tensors


@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return call("cat", *_several("cat", tensors), dim=dim)


concat = concatenate = cat


@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return call("stack", *_several("stack", tensors), dim=dim)


@numpy_keywords
def split(tensor: Tensor, split_size_or_sections: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    extent = tensor.shape[_axis("split", tensor, dim)]
    if isinstance(split_size_or_sections, Sequence):
        sections = ints_of((split_size_or_sections,))
        if sum(sections) != extent:
            raise ShapeError(f"split: sections {list(sections)} do not add up to axis {dim} of {list(tensor.shape)}")
        ends = itertools.accumulate(sections)
        return tuple(narrow(tensor, dim, end - size, size) for size, end in zip(sections, ends))
    size = index_of(split_size_or_sections)
    if not (size > 0 or size == extent):
        raise ArgumentError(f"split: the size must be positive, not {size}")
    return _parts(tensor, dim, size, -(-extent // size) if extent else 1)


def _parts(input: Tensor, dim: int, size: int, count: int) -> tuple[Tensor, ...]:
    return tuple(call("slice", input, dim=dim, start=part * size, stop=(part + 1) * size) for part in range(count))


@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if chunks <= 0:
        raise ArgumentError(f"chunk: chunks must be positive, not {chunks}")
    extent = input.shape[_axis("chunk", input, dim)]
    size = (extent + chunks - 1) // chunks
    return _parts(input, dim, size, chunks if extent > size * (chunks - 1) or not extent else -(-extent // size))


@numpy_keywords
def tensor_split(
    input: Tensor, indices_or_sections: Any = None, dim: int = 0, *, indices: Any = None, sections: Any = None
) -> tuple[Tensor, ...]:
    """Into so many parts of nearly one size, or at the given indices."""
    given = [each for each in (indices_or_sections, indices, sections) if each is not None]
    if len(given) != 1:
        raise ArgumentError("tensor_split: give either the indices or the number of sections")
    extent, cuts = input.shape[_axis("tensor_split", input, dim)], given[0]
    cuts = cuts.tolist() if hasattr(cuts, "tolist") else cuts
    if not isinstance(cuts, Sequence):
        if (count := index_of(cuts)) <= 0:
            raise ArgumentError(f"tensor_split: the number of sections must be positive, not {count}")
        cuts = [part * (extent // count) + min(part, extent % count) for part in range(1, count)]
    bounds = itertools.pairwise((0, *cuts, None))
    return tuple(call("slice", input, dim=dim, start=start, stop=stop) for start, stop in bounds)


@numpy_keywords
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    axis = _axis("diff", input, dim)
    if n < 0:
        raise ArgumentError(f"diff: the order n must not be negative, but is {n}")
    if not n:
        return call("clone", input)
    parts = [each for each in (prepend, input, append) if each is not None]
    input = cat(parts, axis) if len(parts) > 1 else input
    for _ in range(n):
        later, earlier = call("slice", input, dim=axis, start=1), call("slice", input, dim=axis, stop=-1)
        input = call("logical_xor" if input.dtype is boolean else "sub", later, earlier)
    return input


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """`k` quarter turns, from the first of two axes towards the second."""
    axes = [_axis("rot90", input, dim) for dim in dims]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ArgumentError(f"rot90: dims must be two different axes, not {dims}")
    if not k % 4:
        return call("clone", input)
    return flip(input, axes) if k % 4 == 2 else transpose(flip(input, [axes[k % 4 == 1]]), *axes)


@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(select(input, dim, index) for index in range(input.shape[_axis("unbind", input, dim)]))


def flip(input: Tensor, dims: Ints) -> Tensor:
    return call("flip", input, dims=dims)


def roll(input: Tensor, shifts: Ints, dims: Ints | None = None) -> Tensor:
    return call("roll", input, shifts=shifts, dims=dims)


@numpy_keywords
def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    return call("repeat_interleave", input, repeats=repeats, dim=dim)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return call("tril", input, diagonal=diagonal)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return call("triu", input, diagonal=diagonal)


def tile(input: Tensor, dims: Sequence[int]) -> Tensor:
    return call("tile", input, dims=dims)


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    vectors = tensors[0] if isinstance(tensors[0], (tuple, list)) else tensors
    if indexing not in ("ij", "xy") or any(vector.dim() > 1 for vector in vectors):
        raise ArgumentError("meshgrid: expected vectors, and 'ij' or 'xy' as the indexing")
    shape = [vector.numel() for vector in vectors]
    grids = [vector.reshape(-1, *[1] * (len(shape) - axis - 1)).expand(shape) for axis, vector in enumerate(vectors)]
    return tuple(transpose(grid, 0, 1) if indexing == "xy" and len(shape) > 1 else grid for grid in grids)
