"""Versions of Python's built-in functions that keep a symbol one.

`int`, `float` and `len` must give plain numbers, `min` and `max` compare, and `type` sees through a symbol. So during
an export, a module whose functions use them gets these among its globals. For other arguments they are the originals.
"""

from __future__ import annotations

import dis
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from briki._call import is_number
from briki._symbols import Symbol, apply, package_of
from briki._tensor import Tensor


class _Twin(type):
    """The class of stand-ins for classes. Each is equal to its original, and has the same instances."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__base__ or object)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__base__ or object)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def _keeping_symbols(original: Callable[..., Any], function: str, count: int = 1) -> Callable[..., Any]:
    def call(*values: Any, **options: Any) -> Any:
        if len(values) != count or options or not any(isinstance(each, Symbol) for each in values):
            return original(*values, **options)
        return apply(function, *values) if count == 1 else apply(function, apply("float", values[0]), values[1])

    return call


def _twin(original: type, make: Callable[..., Any], **members: Any) -> type:
    return _Twin(original.__name__, (original,), {"__new__": lambda _, *a, **k: make(*a, **k), **members})


_INT = _twin(int, _keeping_symbols(int, "trunc"), dtype=np.dtype(int))
_FLOAT = _twin(float, _keeping_symbols(float, "float"), dtype=np.dtype(float))


def _type_of(*values: Any, **options: Any) -> Any:
    """So that `type(x) is int` still holds."""
    if len(values) != 1:
        return type(*values, **options)
    found = values[0].__class__ if isinstance(values[0], Symbol) else type(values[0])
    return _INT if found is int else _FLOAT if found is float else found


def _extreme(function: str, builtin: Callable[..., Any]) -> Callable[..., Any]:
    def find(*values: Any, **options: Any) -> Any:
        if len(values) == 1 and isinstance(values[0], Iterable):
            values = (list(values[0]),)
        listed = values[0] if len(values) == 1 and isinstance(values[0], list) else values
        if options or not any(isinstance(x, Symbol) for x in listed) or not all(map(is_number, listed)):
            return builtin(*values, **options)
        result, *others = listed
        for other in others:
            result = apply(function, result, other)
        return result

    return find


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


_MATH = ModuleType("math")
vars(_MATH).update(vars(math), sqrt=_keeping_symbols(math.sqrt, "sqrt"), pow=_keeping_symbols(math.pow, "pow", 2))

_TYPES = {"int": _INT, "float": _FLOAT, "type": _twin(type, _type_of, __class_getitem__=lambda _, item: type[item])}
# By the name that code uses, what its module gets.
_STAND_INS: dict[str, dict[str, Any]] = {
    "int": _TYPES,
    "float": _TYPES,
    "len": {"len": _length},
    "min": {"min": _extreme("minimum", min)},
    "max": {"max": _extreme("maximum", max)},
    "math": {"math": _MATH},
}


_LEFT_ALONE = {"briki", "numpy", *sys.stdlib_module_names}


def _globals_read(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}


@contextmanager
def keeping_symbols() -> Iterator[None]:
    """Serves the module of each function that this thread enters."""
    changed: list[tuple[dict[str, Any], str]] = []
    seen: set[tuple[CodeType, int]] = set()

    def serve(frame: FrameType, event: str, _: object) -> None:
        code, names = frame.f_code, frame.f_globals
        if event != "call" or package_of(frame) in _LEFT_ALONE or (code, id(names)) in seen:
            return
        seen.add((code, id(names)))
        # A module that is still being imported would keep them for good.
        if not code.co_flags & inspect.CO_OPTIMIZED or getattr(names.get("__spec__"), "_initializing", False):
            return
        for used in _STAND_INS.keys() & _globals_read(code):
            wanted = _STAND_INS[used]
            if all(names.get(name) is math if name == "math" else name not in names for name in wanted):
                changed.extend((names, name) for name in wanted)
                names.update(wanted)

    profiler = sys.getprofile()
    try:
        sys.setprofile(serve)
        yield
    finally:
        if hasattr(profiler, "enable"):  # cProfile's, before Python 3.12
            profiler.enable()  # type: ignore[union-attr]
        else:
            sys.setprofile(profiler)
        for names, name in changed:
            if name == "math":
                names[name] = math
            else:
                names.pop(name, None)
