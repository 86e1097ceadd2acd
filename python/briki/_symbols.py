"""Sizes that an exported file computes for itself. The library does their arithmetic and keeps the guards."""

from __future__ import annotations

import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_void_p
from types import FrameType
from typing import Any

import numpy as np

from briki import _call
from briki._context import context
from briki._library import OUT, Handle, checked, text_of
from briki.errors import Unsupported

_extent = checked("bk_tensor_extent", c_void_p, c_void_p, c_int32, OUT)
_apply = checked("bk_number_apply", c_void_p, c_char_p, c_void_p, c_void_p, OUT)
_read = checked("bk_number_read", c_void_p, c_void_p, POINTER(c_int64), POINTER(c_double))
_describe = checked("bk_number_describe", c_void_p, c_void_p, POINTER(c_int32), OUT)
_describe_tensor = checked("bk_tensor_describe", c_void_p, POINTER(c_int32), c_void_p, c_void_p, c_void_p)

_F64 = 2  # BK_F64


class _UnhashableError(Unsupported, TypeError):
    """A TypeError too, so that caches pass it by."""


def user_line() -> str:
    """The innermost that is not Briki's or NumPy's."""
    frame: FrameType | None = sys._getframe()
    while frame and package_of(frame) in ("briki", "numpy"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}" if frame else ""


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _value_of(handle: Handle, kind: type) -> Any:
    integer, real = c_int64(), c_double()
    _read(context(), handle, integer, real)
    return real.value if kind is float else integer.value


def _adopt(handle: Handle) -> Any:
    """A symbol, or the number that it has come to."""
    code, is_symbol = c_int32(), c_int32()
    _describe_tensor(handle, code, None, None, None)
    _describe(context(), handle, is_symbol, None)
    kind = float if code.value == _F64 else int
    return Symbol(handle, kind) if is_symbol else _value_of(handle, kind)


def extents_of(tensor: Handle, rank: int) -> list[Any]:
    handles = [Handle() for _ in range(rank)]
    for axis, handle in enumerate(handles):
        _extent(context(), tensor, axis, handle)
    return [_adopt(handle) for handle in handles]


def apply(function: str, a: Any, b: Any = None) -> Any:
    """See `bk_number_apply`."""
    result = Handle()
    _apply(context(), function.encode(), _call.number_handle(a), None if b is None else _call.number_handle(b), result)
    return _adopt(result)


def _operator(function: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not _call.is_number(other):
            return NotImplemented
        return apply(function, other, self) if reflected else apply(function, self, other)

    return method


def _operators(function: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function), _operator(function, reflected=True)


def _comparison(function: str) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        return bool(_plain(apply(function, self, other))) if _call.is_number(other) else NotImplemented

    return method


def _plain(number: Any) -> Any:
    """The example's value, which the file then insists on."""
    return _value_of(number._handle, number._kind) if isinstance(number, Symbol) else number


def _unary(function: str) -> Callable[..., Any]:
    return lambda self: apply(function, self)


class Symbol:
    """Passes for an `int` or a `float`. It is no subclass, whose value C code would read unseen."""

    __slots__ = ("_handle", "_kind")

    def __init__(self, handle: Handle, kind: type) -> None:
        self._handle, self._kind = handle, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __neg__, __abs__ = _unary("neg"), _unary("abs")
    __floor__, __ceil__, __trunc__ = _unary("floor"), _unary("ceil"), _unary("trunc")
    sqrt, rint = _unary("sqrt"), _unary("round")  # NumPy's functions call these
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    __eq__: Any = _comparison("eq")
    __ne__: Any = _comparison("ne")

    def __pos__(self) -> Symbol:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        return apply("round", self) if digits is None else round(_plain(self), digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __lshift__(self, count: Any) -> Any:
        return self * 2**count

    def __rlshift__(self, other: Any) -> Any:
        return other * 2**self

    def __rshift__(self, count: Any) -> Any:
        return self // 2**count

    def __and__(self, mask: Any) -> Any:
        """The masks that keep or clear the low bits are arithmetic."""
        if not isinstance(mask, (int, np.integer)):
            return NotImplemented
        mask = mask.__index__()
        if mask >= 0 and not mask & (mask + 1):
            return self % (mask + 1)
        return self - self % -mask if mask < 0 and not -mask & ~mask else _plain(self) & mask

    __rand__ = __and__

    def __or__(self, other: Any) -> Any:
        return self + other - (self & other)

    __ror__ = __or__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(_plain(apply("trunc", self)))

    def __float__(self) -> float:
        return float(_plain(self))

    def __index__(self) -> int:
        if self._kind is float:
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(_plain(self))

    def __hash__(self) -> int:
        raise _UnhashableError(f"export: the size {self} at {user_line()} is dynamic, so it cannot be a key")

    def __deepcopy__(self, memo: Any) -> Symbol:
        return self

    def __copy__(self) -> Symbol:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._kind, (_plain(self),)

    def __repr__(self) -> str:
        text = Handle()
        _describe(context(), self._handle, None, text)
        return text_of(text)

    def __format__(self, spec: str) -> str:
        return repr(self)
