"""The dictionaries in which a module keeps its parameters, buffers, children and hooks."""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, TypeVar

from briki._watch import note_change

if TYPE_CHECKING:
    from briki.nn.modules.module import Module

K = TypeVar("K")
V = TypeVar("V")


class Registry(OrderedDict[K, V]):
    """Mirrors entries named by strings as attributes of its module, which read ten times faster than by `__getattr__`.

    It does so itself, since scripts also edit `_modules` and its kin directly.
    """

    def __init__(self, owner: Module, entries: Any = ()) -> None:
        self._owner = weakref.ref(owner)
        super().__init__(entries)

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        if (owner := self._owner()) is not None and isinstance(key, str):
            vars(owner)[key] = value

    def __delitem__(self, key: K) -> None:
        super().__delitem__(key)
        if (owner := self._owner()) is not None and isinstance(key, str):
            vars(owner).pop(key, None)

    def pop(self, key: K, *default: Any) -> Any:
        if key not in self and default:
            return default[0]
        value = self[key]
        del self[key]
        return value

    def popitem(self, last: bool = True) -> tuple[K, V]:
        if not self:
            raise KeyError("dictionary is empty")
        key = next(reversed(self) if last else iter(self))
        return key, self.pop(key)

    def move_to_end(self, key: K, last: bool = True) -> None:
        super().move_to_end(key, last)
        note_change()  # the order is no part of the dictionary that is watched

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def copy(self) -> Any:
        return OrderedDict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


class RemovableHandle:
    """Removes a hook, when asked or at the end of a `with` block."""

    _ids = itertools.count()

    def __init__(self, hooks: OrderedDict[int, Any]) -> None:
        self.id = next(each for each in self._ids if each not in hooks)  # unpickled hooks keep their numbers
        self._hooks = hooks

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
