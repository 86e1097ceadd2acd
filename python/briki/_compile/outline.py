"""Arguments and results without their tensors: what must be the same for one call to stand for another."""

from __future__ import annotations

import dataclasses
import numbers
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

from briki import _types
from briki._tensor import Tensor
from briki._tree import constant

_PLAIN = (int, float, complex, bool, str, bytes, type(None), _types.Size, _types.dtype, _types.device)
_DEEPEST = 8  # which also ends a cycle
_OWN_ATTRIBUTES = frozenset(("_handle", "_described"))


def is_plain(value: object) -> bool:
    """Whether it cannot change, and holds nothing that can."""
    return type(value) in _PLAIN or (type(value).__module__ == "numpy" and isinstance(value, numbers.Number))


def is_bare(tensor: Tensor) -> bool:
    """Whether the user has given it no attributes."""
    return vars(tensor).keys() <= _OWN_ATTRIBUTES


def _fields(value: Any) -> dict[str, Any] | None:
    """Those of a dataclass that holds nothing else."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    names = [field.name for field in dataclasses.fields(value)]
    state = vars(value) if hasattr(value, "__dict__") else {name: getattr(value, name, None) for name in names}
    return state if list(state) == names else None


class Parts:
    """A value taken apart. Without `objects`, `_tree.put_together` can make it again from the outline."""

    def __init__(self, value: object) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []  # those that the outline knows only by their identity
        self.containers: list[object] = []
        self.outline = self._take(value, 0)

    def _items(self, kind: str, value: object, items: dict[Any, Any], depth: int) -> Hashable:
        self.containers.append(value)
        return kind, type(value), tuple([(key, self._take(item, depth + 1)) for key, item in items.items()])

    def _take(self, value: Any, depth: int) -> Hashable:
        kind = type(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return None if kind is Tensor else ("subclass", kind, None)
        if is_plain(value):
            return constant(value)
        if depth < _DEEPEST:
            is_named = isinstance(value, tuple) and hasattr(kind, "_fields") and not getattr(value, "__dict__", None)
            if kind is tuple or kind is list or is_named:
                self.containers.append(value)
                return "sequence", kind, tuple([self._take(item, depth + 1) for item in value])
            if (kind is dict or kind is OrderedDict) and all(type(key) in (str, int) for key in value):
                return self._items("dict", value, value, depth)
            if (fields := _fields(value)) is not None:
                return self._items("fields", value, fields, depth)
        self.objects.append(value)
        return "object", kind, id(value)

    def roots(self) -> Iterator[object]:
        """Where a function that is given the value can find more than the outline says."""
        yield from self.objects
        yield from {type(each) for each in (*self.tensors, *self.containers)}
