"""Conversion between Python's dictionaries and the library's."""

from __future__ import annotations

from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p

from briki._call import adopt, handle_of
from briki._context import context
from briki._library import OUT, Handle, checked
from briki._tensor import Tensor
from briki.errors import ArgumentError

_new = checked("bk_dict_new", OUT)
_set = checked("bk_dict_set", c_void_p, c_char_p, c_void_p)
_set_string = checked("bk_dict_set_string", c_void_p, c_char_p, c_char_p)
_count = checked("bk_dict_count", c_void_p, POINTER(c_int64), POINTER(c_int64))
_at = checked("bk_dict_at", c_void_p, c_int64, POINTER(c_char_p), OUT)
_string_at = checked("bk_dict_string_at", c_void_p, c_int64, POINTER(c_char_p), POINTER(c_char_p))
_assign = checked("bk_dict_assign", c_void_p, c_void_p, c_void_p, c_int32)


def _encoded(text: object) -> bytes:
    if not isinstance(text, str) or "\0" in text:
        raise ArgumentError(f"expected a string without NUL characters, not {text!r}")
    return text.encode()


def _decoded(text: c_char_p) -> str:
    return (text.value or b"").decode(errors="replace")


def _counts(handle: Handle) -> tuple[int, int]:
    tensors, strings = c_int64(), c_int64()
    _count(handle, tensors, strings)
    return tensors.value, strings.value


def new_dict(tensors: Mapping[str, Tensor], strings: Mapping[str, str] | None = None) -> Handle:
    handle = Handle()
    _new(handle)
    for name, tensor in tensors.items():
        _set(handle, _encoded(name), handle_of(tensor, repr(name)))
    for name, string in (strings or {}).items():
        _set_string(handle, _encoded(name), _encoded(string))
    return handle


def tensors_of(handle: Handle) -> dict[str, Tensor]:
    tensors = {}
    for index in range(_counts(handle)[0]):
        name, tensor = c_char_p(), Handle()
        _at(handle, index, name, tensor)
        tensors[_decoded(name)] = adopt(tensor)
    return tensors


def strings_of(handle: Handle) -> dict[str, str]:
    strings = {}
    for index in range(_counts(handle)[1]):
        name, value = c_char_p(), c_char_p()
        _string_at(handle, index, name, value)
        strings[_decoded(name)] = _decoded(value)
    return strings


def assign(target: Mapping[str, Tensor], source: Mapping[str, Tensor], strict: bool) -> None:
    """Copies each tensor into its namesake, or raises and changes nothing."""
    _assign(context(), new_dict(target), new_dict(source), bool(strict))
