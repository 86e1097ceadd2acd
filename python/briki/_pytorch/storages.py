"""PyTorch's storages, and the tensors that view them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from briki import _host, _types
from briki._pytorch.unpickle import Budget
from briki._tensor import Tensor
from briki.errors import FormatError, Unsupported

MAX_RANK = 8


def checked_sizes(sizes: Any) -> tuple[int, ...]:
    if isinstance(sizes, tuple) and len(sizes) > MAX_RANK:
        raise Unsupported(f"a tensor has {len(sizes)} axes, which is over the limit of {MAX_RANK}")
    if not isinstance(sizes, tuple) or not all(type(size) is int and 0 <= size < 2**53 for size in sizes):
        raise FormatError("a size, stride or offset is negative, too large or not an integer")
    return tuple(sizes)


@dataclass(frozen=True, eq=False)
class StorageType:
    dtype: _types.dtype


@dataclass(eq=False)
class View:
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tensors: list[tuple[Tensor, bool]] = field(default_factory=list)  # each with its requires_grad

    def move(self, move: Callable[[Tensor], Tensor]) -> None:
        """Moves the values once, so that tied tensors stay tied."""
        moved = move(self.tensors[0][0].detach())
        for tensor, _ in self.tensors:
            tensor.data = moved


@dataclass(frozen=True)
class Destination:
    device: _types.DeviceLike | None
    memory: Budget


@dataclass(eq=False)
class Storage:
    dtype: _types.dtype
    count: int
    start: int = 0
    views: dict[Any, View] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize

    def window(self, start: Any, count: Any) -> Storage:
        """A part of this storage, as old files have."""
        if sum(checked_sizes((start, count))) > self.count:
            raise FormatError("a view reaches outside its storage")
        return Storage(self.dtype, count, start, self.views)

    def view(self, offset: Any, shape: Any, strides: Any) -> View:
        (offset,), shape, strides = checked_sizes((offset,)), checked_sizes(shape), checked_sizes(strides)
        last = offset + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        if all(shape) and last >= self.count:
            raise FormatError(f"a tensor of shape {list(shape)} reaches outside its storage of {self.count} elements")
        geometry = self.start + offset, shape, strides
        return self.views.setdefault(geometry, View(*geometry))

    def fill(self, data: Any, byte_order: str, destination: Destination) -> None:
        """Gives each view a dense copy, which its tensors share."""
        size = self.dtype.itemsize
        words = np.dtype(f"{byte_order}u{size}")
        for view in self.views.values():
            destination.memory.spend(math.prod(view.shape) * size)
            if all(view.shape):
                strided: Any = np.ndarray(view.shape, words, data, view.offset * size, [s * size for s in view.strides])
            else:
                strided = np.empty(view.shape, words)
            dense = strided != 0 if self.dtype is _types.boolean else strided.astype(f"=u{size}", "C", copy=False)
            values = _host.from_bits(dense, self.dtype, destination.device)
            for tensor, requires_grad in view.tensors:
                tensor._handle = values.detach()._handle
                tensor.requires_grad = requires_grad
