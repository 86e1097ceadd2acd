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

# Narrower and unsigned integers wrap around, and halves round otherwise. Those need the example's value.
_COMPUTED_KINDS = (bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64)
# NumPy's functions that the library has, with its names for them.
_UFUNCS: dict[Any, str] = {
    np.add: "add",
    np.subtract: "sub",
    np.multiply: "mul",
    np.divide: "div",
    np.floor_divide: "floor_divide",
    np.remainder: "remainder",
    np.fmod: "fmod",
    np.power: "pow",
    np.minimum: "minimum",
    np.maximum: "maximum",
    np.negative: "neg",
    np.absolute: "abs",
    np.sqrt: "sqrt",
    np.floor: "floor",
    np.ceil: "ceil",
    np.trunc: "trunc",
    np.rint: "round",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
    np.equal: "eq",
    np.not_equal: "ne",
}


class _UnhashableError(Unsupported, TypeError):
    """Also a TypeError, on which Briki's caches fall back to an uncached call."""


def user_line() -> str:
    """The file and line of the innermost caller outside Briki and NumPy."""
    frame: FrameType | None = sys._getframe()
    while frame and package_of(frame) in ("briki", "numpy"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}" if frame else ""


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _value_of(handle: Handle, kind: type) -> Any:
    integer, real = c_int64(), c_double()
    _read(context(), handle, integer, real)
    return kind(real.value if issubclass(kind, (float, np.floating)) else integer.value)


def _adopt(handle: Handle, kind: type | None = None) -> Any:
    """A symbol, or a plain number if it is the same at all sizes. `kind` is given for NumPy's types."""
    code, is_symbol = c_int32(), c_int32()
    _describe_tensor(handle, code, None, None, None)
    _describe(context(), handle, is_symbol, None)
    kind = kind or (float if code.value == _F64 else int)
    return Symbol(handle, kind) if is_symbol else _value_of(handle, kind)


def extents_of(tensor: Handle, rank: int) -> list[Any]:
    handles = [Handle() for _ in range(rank)]
    for axis, handle in enumerate(handles):
        _extent(context(), tensor, axis, handle)
    return [_adopt(handle) for handle in handles]


def _applied(function: str, a: Handle, b: Handle | None = None) -> Handle:
    result = Handle()
    _apply(context(), function.encode(), a, b, result)
    return result


def apply(function: str, *operands: Any) -> Any:
    """As Python computes it. See `bk_number_apply`."""
    return _adopt(_applied(function, *map(_call.number_handle, operands)))


def _kind_of(number: Any) -> type:
    return number._kind if isinstance(number, Symbol) else type(number)


def _apply_as_numpy(ufunc: np.ufunc, *operands: Any) -> Any:
    """As NumPy computes it, with its type of result and its rounding to float32."""
    kinds = [_kind_of(each) for each in operands]
    function = _UFUNCS.get(ufunc)
    if not function or not all(kind in _COMPUTED_KINDS for kind in kinds):
        return ufunc(*map(_plain, operands))
    ones = [kind(1) for kind in kinds]
    kind = type(ufunc(*ones))
    common = type(np.add(*ones)) if kind is np.bool_ else kind
    handles = [_call.number_handle(each) for each in operands]
    conversion = "float32" if common is np.float32 else "float" if common is np.float64 else None
    result = _applied(function, *(_applied(conversion, each) if conversion else each for each in handles))
    if kind is np.bool_:
        return _value_of(result, kind)
    return _adopt(_applied(conversion, result) if conversion else result, kind)


def _compute(function: str, *operands: Any) -> Any:
    """An operator, which follows NumPy's rules if an operand has one of NumPy's types."""
    if any(issubclass(_kind_of(each), np.generic) for each in operands):
        return _apply_as_numpy(next(ufunc for ufunc, name in _UFUNCS.items() if name == function), *operands)
    return apply(function, *operands)


def _operator(function: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not _call.is_number(other):
            return NotImplemented
        return _compute(function, other, self) if reflected else _compute(function, self, other)

    return method


def _operators(function: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function), _operator(function, reflected=True)


def _comparison(function: str) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        return bool(_plain(_compute(function, self, other))) if _call.is_number(other) else NotImplemented

    return method


def _plain(number: Any) -> Any:
    """The example's value. A guard then refuses the sizes that give another."""
    return _value_of(number._handle, number._kind) if isinstance(number, Symbol) else number


def _unary(function: str) -> Callable[..., Any]:
    return lambda self: apply(function, self)


class Symbol:
    """Passes for an `int` or a `float`. It is no subclass of them, or C code could read its value without a guard."""

    __slots__ = ("_handle", "_kind")

    def __init__(self, handle: Handle, kind: type) -> None:
        self._handle, self._kind = handle, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if issubclass(self._kind, np.integer) else self._kind

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __floor__, __ceil__, __trunc__ = _unary("floor"), _unary("ceil"), _unary("trunc")
    sqrt, rint = _unary("sqrt"), _unary("round")  # NumPy calls these on arrays of symbols
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    __eq__: Any = _comparison("eq")
    __ne__: Any = _comparison("ne")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return getattr(ufunc, method)(*map(_plain, operands), **options)
        if all(map(_call.is_number, operands)):
            return _apply_as_numpy(ufunc, *operands)
        arrays = np.broadcast_arrays(*map(np.asarray, operands))
        rows = zip(*(array.flat for array in arrays))
        results = [ufunc(*(x if _call.is_number(x) else y for x, y in zip(operands, row))) for row in rows]
        return np.array(results).reshape(arrays[0].shape)[()]

    def round(self, decimals: int = 0, out: None = None) -> Any:
        """For `np.round`."""
        if decimals:
            return np.round(_plain(self), decimals)
        return self if self.__class__ is int else np.rint(self)

    def __getattr__(self, name: str) -> Any:
        """Other methods of numbers, such as `bit_length`, need the example's value."""
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(_plain(self), name)

    def astype(self, dtype: Any) -> Any:
        kind = np.dtype(dtype).type
        if kind not in _COMPUTED_KINDS or kind is np.bool_:
            return kind(_plain(self))
        function = "float32" if kind is np.float32 else "float" if kind is np.float64 else "trunc"
        return _adopt(_applied(function, self._handle), kind)

    def __pos__(self) -> Symbol:
        return self

    def __neg__(self) -> Any:
        return _compute("neg", self)

    def __abs__(self) -> Any:
        return _compute("abs", self)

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

    def __xor__(self, other: Any) -> Any:
        return self + other - 2 * (self & other)

    __rxor__ = __xor__

    def __invert__(self) -> Any:
        return -1 - self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(_plain(apply("trunc", self)))

    def __float__(self) -> float:
        return float(_plain(self))

    def __index__(self) -> int:
        if self.__class__ is not int:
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
