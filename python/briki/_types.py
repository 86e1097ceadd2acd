"""Element types, devices, sizes and memory formats."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_void_p
from typing import Any, SupportsIndex, overload

import numpy as np

from briki._context import thread
from briki._library import OUT, Handle, checked, declare
from briki.errors import ArgumentError, WrongTypeError

Number = int | float | bool
Ints = int | Sequence[int]


class _Constant:
    """A value that exists once, as `briki.<name>`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"briki.{self._name}"

    def __reduce__(self) -> str:
        return self._name


_describe = checked("bk_dtype_describe", c_int32, *[POINTER(c_char_p)] * 2, *[POINTER(c_int32)] * 2)
_promote = checked("bk_dtype_promote", c_int32, c_int32, POINTER(c_int32))
_KIND_FLOAT, _KIND_SIGNED, _KIND_COMPLEX = 1, 2, 5  # BK_KIND_FLOAT and its kin


class dtype(_Constant):
    """An element type."""

    __module__ = "briki"

    def __init__(self, code: int) -> None:
        short_name, name, kind, size = c_char_p(), c_char_p(), c_int32(), c_int32()
        _describe(code, short_name, name, kind, size)
        super().__init__((name.value or b"").decode())
        self._code = code
        self._short_name = (short_name.value or b"").decode()
        self._numpy = None if self._name == "bfloat16" else np.dtype(self._name)
        self.itemsize = size.value
        self.is_floating_point = kind.value == _KIND_FLOAT
        self.is_complex = kind.value == _KIND_COMPLEX
        self.is_signed = kind.value in (_KIND_FLOAT, _KIND_SIGNED, _KIND_COMPLEX)


DTYPES = {code: dtype(code) for code in range(1, declare("bk_dtype_count", c_int32)() + 1)}
DTYPES_BY_NAME = {each._name: each for each in DTYPES.values()}

# Named for the package's own code, and for type checkers.
float32, float64, bfloat16, float16 = map(DTYPES_BY_NAME.__getitem__, ("float32", "float64", "bfloat16", "float16"))
int64, int32, int16, int8 = map(DTYPES_BY_NAME.__getitem__, ("int64", "int32", "int16", "int8"))
uint16, uint8, boolean = map(DTYPES_BY_NAME.__getitem__, ("uint16", "uint8", "bool"))
complex64, complex128 = map(DTYPES_BY_NAME.__getitem__, ("complex64", "complex128"))
_default_dtype = float32


def get_default_dtype() -> dtype:
    return _default_dtype


def default_complex_dtype() -> dtype:
    return promote_types(_default_dtype, complex64)


def set_default_dtype(d: dtype, /) -> None:
    """Sets the type of new floating tensors and parameters."""
    global _default_dtype
    if not checked_dtype(d).is_floating_point:
        raise WrongTypeError(f"set_default_dtype: {d} is not a floating type")
    _default_dtype = d


def checked_dtype(value: object) -> dtype:
    if not isinstance(value, dtype):
        raise WrongTypeError(f"dtype must be one such as briki.float32, not {value!r}")
    return value


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The type that an op on tensors of both gives."""
    code = c_int32()
    _promote(checked_dtype(type1)._code, checked_dtype(type2)._code, code)
    return DTYPES[code.value]


class finfo:
    """The limits of a floating type."""

    __module__ = "briki"

    def __init__(self, type: dtype | None = None) -> None:
        type = checked_dtype(type or _default_dtype)
        type = {complex64: float32, complex128: float64}.get(type, type)
        if not type.is_floating_point:
            raise WrongTypeError(f"finfo: {type} is not a floating type")
        limits = np.finfo(type._numpy or np.float32)
        self.bits = 8 * type.itemsize
        self.eps = 2.0**-7 if type is bfloat16 else float(limits.eps)
        self.tiny = self.smallest_normal = float(limits.tiny)
        self.max = (2 - self.eps) * 2.0 ** (limits.maxexp - 1)
        self.min = -self.max


class iinfo:
    """The limits of an integer type."""

    __module__ = "briki"

    def __init__(self, type: dtype) -> None:
        if checked_dtype(type).is_floating_point or type.is_complex or type is boolean:
            raise WrongTypeError(f"iinfo: {type} is not an integer type")
        self.bits = 8 * type.itemsize
        self.max: int = 2 ** (self.bits - type.is_signed) - 1
        self.min = -self.max - 1 if type.is_signed else 0


class memory_format(_Constant):
    """A hint that changes nothing: Briki picks each tensor's layout, and hides it."""

    __module__ = "briki"


contiguous_format = memory_format("contiguous_format")
preserve_format = memory_format("preserve_format")
channels_last = memory_format("channels_last")
channels_last_3d = memory_format("channels_last_3d")


def check_memory_format(value: object) -> None:
    if value is not None and not isinstance(value, memory_format):
        raise WrongTypeError(f"memory_format must be one such as briki.channels_last, not {value!r}")


_device_open = checked("bk_device_open", c_char_p, OUT)
_device_name = declare("bk_device_name", c_char_p, c_void_p)


class device:
    """`"cpu"`, `"cuda"`, `"cuda:N"`, `"reference"`, `"meta"`, or `"auto"`, which becomes one of the others."""

    __module__ = "briki"
    type: str
    index: int | None

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        name = f"cuda:{type}" if isinstance(type, int) else str(type) if index is None else f"{type}:{index}"
        if name == "auto":
            name = str(device_at(open_device(name).value))
        if not (match := re.fullmatch(r"(cpu|reference|meta)(?::0)?|(cuda)(?::(\d+))?", name)):
            raise ArgumentError(f"unknown device {name!r}: use cpu, cuda, cuda:N, reference, meta or auto")
        self.type = match[1] or match[2]
        self.index = None if match[3] is None else int(match[3])

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}" + (")" if self.index is None else f", index={self.index})")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and (self.type, self.index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self.type, self.index))


DeviceLike = device | str | int


_current_gpu = "cuda"


@functools.lru_cache(maxsize=64)
def device_name(place: DeviceLike | None) -> str:
    name = "cpu" if place is None else str(device(place))
    return _current_gpu if name == "cuda" else name


def set_current_gpu(gpu: device) -> None:
    global _current_gpu
    if gpu.type != "cuda":
        raise ArgumentError(f"set_device: expected a GPU, not {gpu}")
    _current_gpu = str(gpu)
    device_name.cache_clear()


def open_device(place: DeviceLike | None) -> Handle:
    handle = Handle()
    _device_open(b"auto" if place == "auto" else device_name(place).encode(), handle)
    return handle


@functools.lru_cache(maxsize=64)
def device_at(address: int | None) -> device:
    return device(_device_name(address).decode())


class Size(tuple[int, ...]):
    """A shape."""

    __module__ = "briki"
    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> Any:
        return Size(tuple.__add__(self, other))

    def __repr__(self) -> str:
        return f"briki.Size({list(self)})"


def index_of(value: Any) -> int:
    """As `operator.index`, but the size of a dynamic axis stays a symbol."""
    return value if value.__class__ is int else operator.index(value)


def ints_of(values: tuple[Any, ...]) -> tuple[int, ...]:
    """The integers of `f(2, 3)` or `f((2, 3))`."""
    listed = values[0] if len(values) == 1 and isinstance(values[0], (tuple, list)) else values
    try:
        return tuple(map(index_of if thread.has_symbols else operator.index, listed))
    except TypeError:
        raise WrongTypeError(f"expected integers, not {listed!r}") from None
