"""Reading and writing by index."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from briki import _host, _tensor, _types
from briki._call import call, call_in_place, call_outputs, is_number
from briki._functions import numpy_keywords
from briki._types import Number, index_of
from briki.errors import OutOfRangeError, Unsupported, WrongTypeError

if TYPE_CHECKING:
    from briki._tensor import Tensor

__all__ = [
    "argwhere",
    "gather",
    "index_add",
    "index_copy",
    "index_put",
    "index_select",
    "masked_select",
    "nonzero",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "unique",
    "unique_consecutive",
]

_WHOLE = slice(None)
_LONG_LIST = 32


@numpy_keywords
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return call("gather", input, index, dim=dim)


@numpy_keywords
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Tensor | None = None, *, value: Number | None = None
) -> Tensor:
    return call("scatter", input, index, value if src is None else src, dim=dim)


@numpy_keywords
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return call("scatter_add", input, index, src, dim=dim)


@numpy_keywords
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return call("scatter_reduce", input, index, src, dim=dim, reduce=reduce, include_self=include_self)


@numpy_keywords
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    return call("index_select", input, index, dim=dim)


@numpy_keywords
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    return call("index_add", input, index, source, dim=dim, alpha=alpha)


@numpy_keywords
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return call("index_copy", input, index, source, dim=dim)


def index_put(input: Tensor, indices: tuple[Tensor, ...], values: Tensor, accumulate: bool = False) -> Tensor:
    return call("index_put", input, values, *_positions(list(indices)), accumulate=accumulate)


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The result's size depends on the values, so this waits for the device."""
    if as_tuple:
        return call("nonzero", input if input.dim() else input.unsqueeze(0)).unbind(1)
    return call("nonzero", input)


def argwhere(input: Tensor) -> Tensor:
    return call("nonzero", input)


def _distinct(input: Tensor, return_inverse: bool, return_counts: bool, **attrs: Any) -> Any:
    results = call_outputs("unique", 3 if return_counts else 2 if return_inverse else 1, input, **attrs)
    wanted = tuple(each for each, is_wanted in zip(results, (True, return_inverse, return_counts)) if is_wanted)
    return wanted if len(wanted) > 1 else wanted[0]


@numpy_keywords
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """As in PyTorch, the values are sorted whatever `sorted` says."""
    return _distinct(input, return_inverse, return_counts, dim=dim)


@numpy_keywords
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _distinct(input, return_inverse, return_counts, dim=dim, consecutive=True)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    shape = np.broadcast_shapes(input.shape, mask.shape)
    return input.broadcast_to(shape).reshape(-1)[mask.broadcast_to(shape).reshape(-1).nonzero(as_tuple=True)]


def _is_mask(item: Any) -> bool:
    return isinstance(item, _tensor.Tensor) and item.dtype in (_types.boolean, _types.uint8)


def _is_position(item: Any) -> bool:
    return isinstance(item, _tensor.Tensor) and not item.dim() and item.dtype in (_types.int64, _types.int32)


def _item(item: Any) -> Any:
    """None, an ellipsis, a slice, an int, or a tensor."""
    if item is None or item is ... or isinstance(item, (slice, _tensor.Tensor)):
        return item
    if isinstance(item, (list, tuple, range)):
        return _host.tensor(item, dtype=None if item else _types.int64)
    if isinstance(item, (bool, np.bool_)):
        return _host.tensor(item)
    if isinstance(item, np.ndarray) and (item.ndim or item.dtype.kind != "i"):
        return _host.as_tensor(item)
    if not hasattr(item, "__index__"):
        raise WrongTypeError(f"cannot index with a {type(item).__name__}: use integers, slices, None, ... or tensors")
    return index_of(item)


def _items(key: Any) -> list[Any]:
    """As in PyTorch, a short list that holds more than numbers stands for a tuple."""
    is_tuple = isinstance(key, tuple) or (
        isinstance(key, list) and len(key) < _LONG_LIST and not all(map(is_number, key))
    )
    return [_item(item) for item in (key if is_tuple else [key])]


def _read_positions(items: list[Any]) -> list[Any]:
    """A 0-d tensor acts as its integer, so that the result is a view."""
    try:
        return [(0 if item.is_meta else int(item)) if _is_position(item) else item for item in items]
    except Unsupported:
        # An export has no values to read. Gathering gives the same elements, unless there are other index tensors.
        if all(_is_position(item) for item in items if isinstance(item, _tensor.Tensor)):
            return items
        raise


def _bound(index: int) -> int:
    return max(-(2**62), min(index, 2**62)) if type(index) is int else index


def _sliced(input: Tensor, dim: int, part: slice) -> Tensor:
    ends = (0, part.start), (2**62, part.stop), (1, part.step)
    start, stop, step = (usual if n is None else _bound(index_of(n)) for usual, n in ends)
    return call("slice", input, dim=dim, start=start, stop=stop, step=step)


def _resolve(input: Tensor, items: list[Any]) -> tuple[Tensor, list[Tensor | None]]:
    """The view that the integers and slices give, and for each of its leading axes an index, a mask or None."""
    spare = input.dim() - sum(x.dim() if _is_mask(x) else x is not None and x is not ... for x in items)
    if spare < 0:
        raise OutOfRangeError(f"too many indices for a tensor of shape {list(input.shape)}")
    indices: list[Tensor | None] = []
    dim = 0
    for item in items:
        width = 1
        if item is ...:
            width, spare = spare, 0
        elif item is None:
            input = input.unsqueeze(dim)
        elif isinstance(item, int):
            input, width = input.select(dim, item), 0
        elif isinstance(item, slice):
            input = input if item == _WHOLE else _sliced(input, dim, item)
        elif _is_mask(item):
            if not item.dim():
                input, item = input.unsqueeze(dim), item.unsqueeze(0)
            width = item.dim()
            if item.shape != input.shape[dim : dim + width]:
                raise OutOfRangeError(f"mask {list(item.shape)} does not fit {list(input.shape)} at axis {dim}")
        indices += [item.to(input.device)] if isinstance(item, _tensor.Tensor) else [None] * width
        dim += width
    while indices and indices[-1] is None:
        indices.pop()
    return input, indices


def _positions(indices: list[Any]) -> list[Tensor | None]:
    return [each for index in indices for each in (nonzero(index, as_tuple=True) if _is_mask(index) else [index])]


def _get(input: Tensor, key: Any) -> Tensor:
    if type(key) is int:
        return call("select", input, dim=0, index=key)
    view, indices = _resolve(input, _read_positions(_items(key)))
    if indices:
        return call("index", view, *_positions(indices))
    return view.broadcast_to(view.shape) if view is input else view


def _put(input: Tensor, key: Any, value: Any) -> None:
    items = _items(key)
    if sum(isinstance(item, _tensor.Tensor) for item in items) > 1:  # a lone index need not be waited for
        items = _read_positions(items)
    view, indices = _resolve(input, items)
    if not is_number(value):
        value = _host.as_tensor(value, view.dtype, view.device)
    single = is_number(value) or not value.dim()
    if not indices:
        while not single and value.dim() > view.dim() and value.shape[0] == 1:
            value = value.squeeze(0)
        call_in_place("fill" if is_number(value) else "copy", view, value)
    elif single and _is_mask(mask := indices[-1]) and all(index is None for index in indices[:-1]):
        assert mask is not None  # this form needs no positions, so it can be compiled
        trailing = view.dim() - mask.dim() - (len(indices) - 1)
        view.masked_fill_(mask.bool().reshape(*mask.shape, *[1] * trailing), value)
    else:
        call_in_place("index_put", view, value, *_positions(indices))
