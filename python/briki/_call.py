"""The op call. Every eager op passes through here, so the common path does as little as ctypes allows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from ctypes import Array, byref, c_char_p, c_double, c_int32, c_int64, c_void_p, sizeof
from typing import TYPE_CHECKING, Any

import numpy as np

from briki import _symbols, _tensor
from briki._context import thread
from briki._library import OUT, Handle, addresses, checked, declare, raise_error
from briki._types import device, dtype
from briki.errors import ArgumentError, WrongTypeError

if TYPE_CHECKING:
    from briki._tensor import Tensor

_call = declare("bk_call", c_void_p)
_call_in_place = declare("bk_call_in_place", c_void_p)
_attrs_new = checked("bk_attrs_new", c_char_p, OUT)
_set_ints = checked("bk_attrs_set_ints", c_void_p, c_char_p, c_void_p, c_int32)
_set_floats = checked("bk_attrs_set_floats", c_void_p, c_char_p, c_void_p, c_int32)
_set_numbers = checked("bk_attrs_set_numbers", c_void_p, c_void_p, c_char_p, c_void_p, c_int32)
_set_string = checked("bk_attrs_set_string", c_void_p, c_char_p, c_char_p)
_new_float = checked("bk_number_float", c_double, OUT)
_new_int = checked("bk_number_int", c_int64, OUT)
_new_bool = checked("bk_number_bool", c_int32, OUT)
_new_complex = checked("bk_number_complex", c_double, c_double, OUT)

_INTEGERS = (int, np.integer, np.bool_)
_FLOATS = (float, np.floating)
_NUMBERS = (*_INTEGERS, *_FLOATS, complex, np.complexfloating)
_NULL = bytes(sizeof(c_void_p))
_FEW = 8  # inputs, up to which appending to bytes, though quadratic, is quickest
_blank = object.__new__


def int64_of(value: Any) -> int:
    """ctypes would drop the high bits without a word."""
    if not -(2**63) <= int(value) < 2**63:
        raise ArgumentError(f"{value} does not fit in 64 bits")
    return int(value)


def _set_attr(handle: Handle, name: str, value: object) -> None:
    if isinstance(value, (str, device)):
        _set_string(handle, name.encode(), str(value).encode())
        return
    values: Sequence[Any] = value if isinstance(value, (tuple, list)) else [value]
    if isinstance(value, dtype):
        values = [value._code]
    elif isinstance(value, np.ndarray):
        values = value.ravel().tolist()
    if _symbols.Symbol in map(type, values) and all(map(is_number, values)):
        numbers = [number_handle(each) for each in values]
        _set_numbers(thread.context, handle, name.encode(), addresses(numbers), len(numbers))
    elif all(isinstance(each, _INTEGERS) for each in values):
        _set_ints(handle, name.encode(), (c_int64 * len(values))(*map(int64_of, values)), len(values))
    elif all(isinstance(each, _INTEGERS + _FLOATS) for each in values):
        _set_floats(handle, name.encode(), (c_double * len(values))(*values), len(values))
    else:
        raise WrongTypeError(f"{name} cannot be {value!r}")


def new_attrs(**values: object) -> Handle:
    """Attributes from numbers, lists of numbers, strings, types and devices. None is left out."""
    handle = Handle()
    _attrs_new(None, handle)
    for name, value in values.items():
        if value is not None:
            _set_attr(handle, name, value)
    return handle


@functools.lru_cache(maxsize=2048, typed=True)
def _prepared(op: str, /, **attrs: object) -> tuple[bytes, Handle | None]:
    # (2.0, 2.0) is the same key as (2, 2), so it must give the attributes that serve both.
    for name, value in attrs.items():
        if isinstance(value, tuple) and all(_is_real(x) and abs(x) < 2**53 and x == int(x) for x in value):
            attrs[name] = [int(each) for each in value]
    return op.encode(), new_attrs(**attrs) if attrs else None


def _prepare(op: str, attrs: dict[str, Any]) -> tuple[bytes, Handle | None]:
    try:
        return _prepared(op, **attrs)
    except TypeError:
        pass  # a list or a symbol, which cannot be a key, or a bad value
    try:
        return op.encode(), new_attrs(**attrs)
    except WrongTypeError as error:
        raise WrongTypeError(f"{op}: {error}") from None


@functools.lru_cache(maxsize=512, typed=True)
def _number(value: Any, _zero: str = "") -> Handle:
    handle = Handle()
    if isinstance(value, (bool, np.bool_)):
        _new_bool(int(value), handle)
    elif isinstance(value, _INTEGERS):
        _new_int(int64_of(value), handle)
    elif isinstance(value, _FLOATS):
        _new_float(float(value), handle)
    else:
        _new_complex(value.real, value.imag, handle)
    return handle


def _is_real(value: object) -> bool:
    return isinstance(value, _INTEGERS + _FLOATS)


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def number_handle(value: Any) -> Handle:
    if type(value) is _symbols.Symbol:
        return value._handle
    # 0.0 and -0.0 are equal keys, also as one part of a complex number.
    return _number(value) if value and type(value) is not complex else _number(value, repr(value))


def _operand(op: str, value: Any) -> Handle:
    if not is_number(value):
        cure = ". Convert it with briki.tensor" if isinstance(value, (np.ndarray, list, tuple)) else ""
        raise WrongTypeError(f"{op}: expected a tensor, not {type(value).__name__}{cure}")
    return number_handle(value)


def _pack(op: str, inputs: tuple[Any, ...]) -> tuple[bytes, tuple[Handle, ...]]:
    """The C array of inputs, and the numbers in it, which must be held until the call returns."""
    if len(inputs) > _FEW and all(isinstance(value, _tensor.Tensor) for value in inputs):
        return b"".join([value._handle for value in inputs]), ()
    packed = b""
    numbers: tuple[Handle, ...] = ()
    for value in inputs:
        if isinstance(value, _tensor.Tensor):
            packed += value._handle
        elif value is None:
            packed += _NULL
        else:
            numbers += (_operand(op, value),)
            packed += numbers[-1]
    return packed, numbers


def call(op: str, /, *inputs: Any, **attrs: Any) -> Tensor:
    """Runs an op on tensors, numbers and Nones, and gives its first output. An attribute that is None is left out."""
    name, prepared = _prepare(op, attrs) if attrs else _prepared(op)
    packed, _numbers = _pack(op, inputs)
    result = _blank(_tensor.Tensor)
    result._handle = handle = Handle()
    if error := _call(thread.context, name, packed, len(inputs), prepared, byref(handle), 1):
        raise_error(error)
    return result


def call_outputs(op: str, count: int, /, *inputs: Any, **attrs: Any) -> list[Tensor]:
    """Gives the first `count` outputs."""
    name, prepared = _prepare(op, attrs)
    packed, _numbers = _pack(op, inputs)
    outputs = (c_void_p * count)()
    if error := _call(thread.context, name, packed, len(inputs), prepared, outputs, count):
        raise_error(error)
    return [adopt(Handle(address)) for address in outputs]


def call_in_place(op: str, target: Tensor, /, *others: Any, **attrs: Any) -> Tensor:
    """Stores the op's output in `target`, its first input."""
    name, prepared = _prepare(op, attrs)
    packed, _numbers = _pack(op, (target, *others))
    if error := _call_in_place(thread.context, name, packed, 1 + len(others), prepared):
        raise_error(error)
    return target


def call_or_keep(op: str, input: Tensor, /, **attrs: Any) -> Tensor:
    """For an op that may have nothing to do, and then gives the very same object."""
    result = call(op, input, **attrs)
    return input if result._handle.value == input._handle.value else result


def adopt(handle: Handle) -> Tensor:
    result = _blank(_tensor.Tensor)
    result._handle = handle
    return result


def handle_of(value: object, role: str) -> Handle:
    if not isinstance(value, _tensor.Tensor):
        raise WrongTypeError(f"{role} must be a tensor, not {type(value).__name__}")
    return value._handle


def tensor_array(tensors: Sequence[Tensor | None], role: str) -> Array[c_void_p]:
    """A C array, valid while `tensors` live."""
    return addresses([None if each is None else handle_of(each, role) for each in tensors])
