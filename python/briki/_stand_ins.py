"""What `load` gives for the objects in PyTorch's files, whose classes it never imports or calls."""

from __future__ import annotations

import collections
import datetime
import decimal
import pathlib
import reprlib
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from briki import _types


class StandIn:
    """An object of a class that Briki does not know, or such a class itself. It has the object's attributes."""

    __module__ = "briki.serialization"
    pickled_class = ""
    pickled_args: tuple[Any, ...] = ()  # what the class would have been called with
    pickled_state: Any = None  # usually the dictionary of its attributes

    def _sources(self) -> list[Any]:
        state = self.pickled_state
        return [*(state if isinstance(state, tuple) else [state]), self]  # a class with slots has two dictionaries

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):  # a file has no say in Python's protocols
            for source in self._sources():
                if isinstance(source, Mapping) and name in source:
                    return source[name]
        raise AttributeError(f"the stand-in for a {self.pickled_class} holds no {name!r}. Briki runs no file's code")

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        names = f" with {', '.join(map(str, self.pickled_state)):.200}" if isinstance(self.pickled_state, dict) else ""
        items = f" of {len(self)} items" if isinstance(self, (dict, list)) else ""
        arguments = reprlib.repr(self.pickled_args) if self.pickled_args else ""
        return f"<StandIn {self.pickled_class}{arguments}{items}{names}>"

    def __hash__(self) -> int:
        return id(self)  # even as a list or dictionary, since the object may have been a key


class StandInList(StandIn, list[Any]):  # type: ignore[misc]
    pass


class StandInDict(StandIn, OrderedDict[Any, Any]):  # type: ignore[misc]
    pass


class StandInModule(StandInDict):
    """A torch.nn.Module, which as a dictionary is its state_dict."""

    def _sources(self) -> list[Any]:
        state = self.pickled_state if isinstance(self.pickled_state, dict) else {}
        return [state, *map(state.get, ("_parameters", "_buffers", "_modules"))]

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(self)


def stand_in(name: str, kind: type[StandIn] = StandIn, state: Any = None) -> StandIn:
    value = kind()
    value.pickled_class, value.pickled_state = name, state
    return value


def _device(kind: str, index: int | None = None) -> _types.device | str:
    name = kind if index is None else f"{kind}:{index}"
    return _types.device(name) if kind in ("cpu", "cuda", "meta") else name


def _size(sizes: tuple[int, ...]) -> _types.Size:
    return _types.Size(map(int.__index__, sizes))


_NONE = type(None)
_TIME = (bytes, str, datetime.timezone)

# Classes that are plain data, each with the types that its arguments may have: with others, a small file could ask for
# any amount of work.
PLAIN_CLASSES: dict[type, tuple[type, ...]] = {
    complex: (float, int),
    range: (int,),
    slice: (int, _NONE),
    collections.deque: (tuple, list, int, _NONE),
    datetime.date: _TIME,
    datetime.datetime: _TIME,
    datetime.time: _TIME,
    datetime.timedelta: (int,),
    datetime.timezone: (datetime.timedelta, str),
    decimal.Decimal: (str,),
    pathlib.PureWindowsPath: (str,),
    types.SimpleNamespace: (),
}


def class_name(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


_BUILDERS: dict[str, tuple[Callable[..., Any], tuple[type, ...]]] = {
    **{class_name(kind): (kind, allowed) for kind, allowed in PLAIN_CLASSES.items()},
    "builtins.bytearray": (bytes, (bytes,)),
    "builtins.int": (int, (str,)),
    "builtins.xrange": (range, (int,)),  # as protocol 2 names it
    "pathlib.PosixPath": (pathlib.Path, (str,)),
    "pathlib.PurePosixPath": (pathlib.Path, (str,)),
    "pathlib.WindowsPath": (pathlib.PureWindowsPath, (str,)),
    "torch.Size": (_size, (tuple,)),
    "torch.device": (_device, (str, int)),
}


def plain_object(name: str, arguments: Callable[[], Any]) -> Any:
    """The real object if it is plain data, or else None. Only then are its arguments asked for."""
    if name not in _BUILDERS:
        return _types.DTYPES_BY_NAME.get(name.removeprefix("torch.")) if name.startswith("torch.") else None
    build, allowed = _BUILDERS[name]
    try:
        given = arguments()
        return build(*given) if isinstance(given, tuple) and all(isinstance(each, allowed) for each in given) else None
    except (ValueError, TypeError, ArithmeticError):
        return None
