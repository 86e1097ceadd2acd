"""Copies, and changes of type or device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from briki import _tensor, _types
from briki._call import call, call_or_keep
from briki._types import check_memory_format, checked_dtype, device_name
from briki.errors import WrongTypeError

if TYPE_CHECKING:
    from briki._tensor import Tensor


def clone(input: Tensor, *, memory_format: _types.memory_format | None = None) -> Tensor:
    check_memory_format(memory_format)
    return call("clone", input)


def _destination(
    device: _types.DeviceLike | None = None,
    dtype: _types.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    *,
    memory_format: _types.memory_format | None = None,
) -> tuple[str | None, _types.dtype | None, bool]:
    check_memory_format(memory_format)
    if not isinstance(device, (str, int, _types.device, type(None))):
        raise WrongTypeError(f"to: expected a device, a dtype or a tensor, not {device!r}")
    return None if device is None else device_name(device), None if dtype is None else checked_dtype(dtype), copy


def parse_destination(*args: Any, **kwargs: Any) -> tuple[str | None, _types.dtype | None, bool]:
    """The device, type and `copy` flag from any form of `to`."""
    if args and isinstance(args[0], _types.dtype):
        return _destination(kwargs.pop("device", None), *args, **kwargs)
    if args and isinstance(args[0], _tensor.Tensor):
        return _destination(args[0].device, args[0].dtype, *args[1:], **kwargs)
    return _destination(*args, **kwargs)


def to(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    device, dtype, copy = parse_destination(*args, **kwargs)
    result = call_or_keep("to", input, device=device, dtype=dtype)
    return clone(input) if copy and result is input else result
