"""Arguments and results without their tensors: what must be the same for one call to stand for another."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np

from briki import _types
from briki._tensor import Tensor
from briki._tree import constant

_EXACT = frozenset((int, float, bool, str, bytes, type(None), _types.Size, _types.dtype, _types.device))
_PLAIN = _EXACT | {complex, _types.memory_format}
_DEEPEST = 8  # which also ends a cycle
_OWN_ATTRIBUTES = frozenset(("_handle", "_described"))


def is_plain(value: object) -> bool:
    """Whether it cannot change, and holds nothing that can."""
    return type(value) in _PLAIN or (type(value).__module__ == "numpy" and isinstance(value, (np.number, np.bool_)))


def is_bare(tensor: Tensor) -> bool:
    """Whether the user has given it no attributes."""
    return vars(tensor).keys() <= _OWN_ATTRIBUTES


def _is_named_tuple(value: object) -> bool:
    """Of a class that makes an equal one from the items, without any code of the user's."""
    kind = type(value)
    return isinstance(value, tuple) and "_fields" in vars(kind) and kind.__bases__ == (tuple,)


def _fields(value: Any) -> dict[str, Any] | None:
    """Those of a dataclass that holds nothing else."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    if isinstance(value, (dict, list, tuple, set, BaseException)):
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
        self.outline: Hashable = self._take(value, 0)

    def _items(self, kind: str, value: object, items: dict[Any, Any], depth: int) -> Any:
        self.containers.append(value)
        return kind, type(value), tuple([(key, self._take(item, depth + 1)) for key, item in items.items()])

    def _take(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return None if kind is Tensor else ("subclass", kind, None)
        if kind in _EXACT:
            return constant(value)
        if is_plain(value):
            return repr(value), kind, value  # which tells 0.0 from -0.0
        if depth < _DEEPEST:
            if kind is tuple or kind is list or _is_named_tuple(value):
                self.containers.append(value)
                return "sequence", kind, tuple([self._take(item, depth + 1) for item in value])
            is_dict = kind is dict or (kind is OrderedDict and not vars(value))
            if is_dict and all(type(key) in (str, int) for key in value):
                return self._items("dict", value, value, depth)
            if (fields := _fields(value)) is not None:
                return self._items("fields", value, fields, depth)
        self.objects.append(value)
        return "object", kind, id(value)

    def types(self) -> set[type]:
        return {type(each) for each in (*self.tensors, *self.containers)}

    def mutables(self) -> list[Any]:
        return [each for each in self.containers if not isinstance(each, tuple)]
