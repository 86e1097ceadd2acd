"""Calling an ONNX model that takes or gives sequences or optionals, through the library's nested values."""

from __future__ import annotations

from ctypes import POINTER, c_int32, c_int64, c_void_p
from typing import Any

from briki._call import adopt, handle_of
from briki._context import context
from briki._library import OUT, Handle, addresses, checked

_from_int = checked("bk_value_from_int", c_int32, c_int64, OUT)
_from_tensor = checked("bk_value_from_tensor", c_void_p, OUT)
_from_parts = checked("bk_value_from_parts", c_int32, c_void_p, c_int64, OUT)
_describe = checked("bk_value_describe", c_void_p, POINTER(c_int32), POINTER(c_int64))
_tensor = checked("bk_value_tensor", c_void_p, OUT)
_at = checked("bk_value_at", c_void_p, c_int64, c_void_p, OUT)
_run = checked("bk_onnx_run", c_void_p, c_void_p, c_void_p, OUT)

_NONE, _TENSOR, _LIST = 0, 5, 6


def _packed(value: Any, levels: int) -> Handle:
    """`levels` is how deep lists may still nest."""
    packed = Handle()
    if value is None:
        _from_int(_NONE, 0, packed)
    elif levels and isinstance(value, (list, tuple)):
        parts = [_packed(part, levels - 1) for part in value]
        _from_parts(_LIST, addresses(parts), len(parts), packed)
    else:
        _from_tensor(handle_of(value, "an input"), packed)
    return packed


def _unpacked(packed: Handle) -> Any:
    kind, count = c_int32(), c_int64()
    _describe(packed, kind, count)
    if kind.value == _TENSOR:
        tensor = Handle()
        _tensor(packed, tensor)
        return adopt(tensor)
    parts = [Handle() for _ in range(count.value)]
    for index, part in enumerate(parts):
        _at(packed, index, None, part)
    return None if kind.value == _NONE else [_unpacked(part) for part in parts]


def run_on_values(layer: Handle, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    outputs = Handle()
    _run(context(), layer, _packed(inputs, 2), outputs)
    return tuple(_unpacked(outputs))
