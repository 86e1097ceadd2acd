"""Versions of Python's built-in functions that keep a symbol one.

`int`, `float` and `len` must give plain numbers, `min` and `max` compare, and `type` sees through a symbol. So during
an export, a module whose functions use them gets stand-ins among its globals. Without a symbol among the arguments, a
stand-in does what the original does.
"""

from __future__ import annotations

import dis
import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from briki._call import is_number
from briki._symbols import Symbol, apply, package_of
from briki._tensor import Tensor


class _StandInClass(type):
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


def _stand_in_class(original: type, make: Callable[..., Any], **members: Any) -> type:
    return _StandInClass(original.__name__, (original,), {"__new__": lambda _, *a, **k: make(*a, **k), **members})


_INT = _stand_in_class(int, _keeping_symbols(int, "trunc"), dtype=np.dtype(int))
_FLOAT = _stand_in_class(float, _keeping_symbols(float, "float"), dtype=np.dtype(float))
_NUMBERS = {"int": _INT, "float": _FLOAT}


@functools.lru_cache(maxsize=256)
def _globals_read(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}


def _type_of(*values: Any, **options: Any) -> Any:
    """Gives a stand-in only to a function that sees it as `int` or `float`, so that `type(x) is int` still holds."""
    if len(values) != 1:
        return type(*values, **options)
    found = values[0].__class__ if isinstance(values[0], Symbol) else type(values[0])
    caller = sys._getframe(2)
    if (found is int or found is float) and found.__name__ in _globals_read(caller.f_code):
        return _NUMBERS[found.__name__] if caller.f_globals.get("int") is _INT else found
    return found


def _needs_real_classes(code: CodeType) -> bool:
    """Whether it has a test such as `self.kind is float`, which a stand-in would fail. `type(x) is float` is none."""
    steps = list(dis.get_instructions(code))
    calls_type = "type" in _globals_read(code)
    return any(
        not (calls_type and before.opname.startswith("CALL"))
        for before, step, after in zip(steps, steps[1:], steps[2:])
        if step.opname == "LOAD_GLOBAL" and step.argval in _NUMBERS and after.opname == "IS_OP"
    )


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

_TYPE = {"type": _stand_in_class(type, _type_of, __class_getitem__=lambda _, item: type[item])}
# For each name that a function reads, the globals that its module gets.
_STAND_INS: dict[str, dict[str, Any]] = {
    "int": _NUMBERS | _TYPE,
    "float": _NUMBERS | _TYPE,
    "type": _TYPE,
    "len": {"len": _length},
    "min": {"min": _extreme("minimum", min)},
    "max": {"max": _extreme("maximum", max)},
    "math": {"math": _MATH},
}

_LEFT_ALONE = {"briki", "numpy", *sys.stdlib_module_names}
_ONE_AT_A_TIME = threading.RLock()  # or one export would take away the stand-ins that another is using


def _is_original(names: dict[str, Any], name: str) -> bool:
    return names.get(name) is math if name == "math" else name not in names


def _restore(names: dict[str, Any], stand_ins: dict[str, Any]) -> None:
    for name, stand_in in stand_ins.items():
        if names.get(name) is not stand_in:
            continue
        if name == "math":
            names[name] = math
        else:
            del names[name]


@contextmanager
def keeping_symbols() -> Iterator[None]:
    """Gives stand-ins to the module of each function that this thread enters, and takes them back at the end."""
    changed: list[tuple[dict[str, Any], dict[str, Any]]] = []
    seen: set[tuple[CodeType, int]] = set()
    with_real_classes: set[int] = set()  # the ids of modules' globals

    def on_call(frame: FrameType, event: str, _: object) -> None:
        code, names = frame.f_code, frame.f_globals
        if event != "call" or package_of(frame) in _LEFT_ALONE or (code, id(names)) in seen:
            return
        seen.add((code, id(names)))
        # A module that is still being imported would keep them for good.
        if not code.co_flags & inspect.CO_OPTIMIZED or getattr(names.get("__spec__"), "_initializing", False):
            return
        used = _STAND_INS.keys() & _globals_read(code)
        if used & _NUMBERS.keys() and _needs_real_classes(code):
            with_real_classes.add(id(names))
            _restore(names, _NUMBERS)
        for name in used - _NUMBERS.keys() if id(names) in with_real_classes else used:
            wanted = _STAND_INS[name]
            if all(_is_original(names, each) or names.get(each) is wanted[each] for each in wanted):
                changed.append((names, wanted))
                names.update(wanted)

    profiler = sys.getprofile()
    with _ONE_AT_A_TIME:
        try:
            sys.setprofile(on_call)
            yield
        finally:
            if hasattr(profiler, "enable"):  # cProfile's, before Python 3.12
                profiler.enable()  # type: ignore[union-attr]
            else:
                sys.setprofile(profiler)
            for names, stand_ins in changed:
                _restore(names, stand_ins)
