"""The globals and enclosing variables that a compiled function reads, since it may be called again with others."""

from __future__ import annotations

import dis
import itertools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from briki._tree import constant

Fingerprint = tuple[Hashable, ...]

_BY_VALUE = (int, float, str)  # all else is known by its id


def _globals_read(code: types.CodeType) -> Iterator[str]:
    """Not `co_names`, in which `optimizer.step` would pass for a loop's counter `step`."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_read(inner)


def _layers(function: object) -> Iterator[types.FunctionType]:
    """The function, and those that it stands for as a method or a decorator."""
    function = getattr(function, "__func__", function)
    if isinstance(function, types.FunctionType):
        yield function
        yield from _layers(getattr(function, "__wrapped__", None))


class Variables:
    def __init__(self, function: object) -> None:
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.cells: list[types.CellType] = []
        for layer in _layers(function):
            scope, names = layer.__globals__, dict.fromkeys(_globals_read(layer.__code__))
            self.globals += [(scope, name) for name in names if not isinstance(scope.get(name), types.ModuleType)]
            self.cells += layer.__closure__ or ()

    def _values(self) -> list[Any]:
        values = [scope.get(name) for scope, name in self.globals]
        for cell in self.cells:
            try:
                values.append(cell.cell_contents)
            except ValueError:
                values.append(None)
        return values

    def fingerprint(self) -> Fingerprint:
        return tuple([constant(each) if type(each) in _BY_VALUE else id(each) for each in self._values()])

    def watch(self, on_death: Callable[[Any], object]) -> list[object]:
        """A new object may get a dead one's id. While the result is kept, each value lives or tells of its death."""
        watchers: list[object] = []
        for value in self._values():
            try:
                watchers.append(weakref.ref(value, on_death))
            except TypeError:
                watchers.append(value)
        return watchers

    def ignore_changes_since(self, before: Fingerprint) -> None:
        """What the function sets itself is its host code's doing, which runs only at capture."""
        same = [old == new for old, new in zip(before, self.fingerprint())]
        if len(same) == len(before) and not all(same):
            self.cells = list(itertools.compress(self.cells, same[len(self.globals) :]))
            self.globals = list(itertools.compress(self.globals, same))
