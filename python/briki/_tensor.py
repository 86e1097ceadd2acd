"""The tensor."""

from __future__ import annotations

from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

from briki import _host, _types
from briki._call import adopt, call, call_in_place, call_or_keep, handle_of, tensor_array
from briki._context import context
from briki._library import OUT, Handle, checked
from briki._types import DTYPES, Size, device_at, device_name

_describe = checked("bk_tensor_describe", c_void_p, POINTER(c_int32), POINTER(c_int32), c_void_p, c_void_p)
_device = checked("bk_tensor_device", c_void_p, OUT)
_history = checked("bk_tensor_history", c_void_p, POINTER(c_int32), POINTER(c_char_p))
_set_requires_grad = checked("bk_tensor_set_requires_grad", c_void_p, c_int32)
_grad = checked("bk_tensor_grad", c_void_p, c_void_p, OUT)
_set_grad = checked("bk_tensor_set_grad", c_void_p, c_void_p, c_void_p)
_backward = checked("bk_backward", c_void_p, c_void_p, c_void_p, c_int32, c_int32)


class Tensor:
    _handle: Handle

    def _describe(self) -> tuple[_types.dtype, Size, tuple[int, ...]]:
        code, rank, shape, strides = c_int32(), c_int32(), (c_int64 * 8)(), (c_int64 * 8)()
        _describe(self._handle, code, rank, shape, strides)
        return DTYPES[code.value], Size(shape[: rank.value]), tuple(strides[: rank.value])

    @property
    def dtype(self) -> _types.dtype:
        return self._describe()[0]

    @property
    def shape(self) -> Size:
        return self._describe()[1]

    def stride(self) -> tuple[int, ...]:
        return self._describe()[2]

    def numel(self) -> int:
        return self.shape.numel()

    @property
    def device(self) -> _types.device:
        place = c_void_p()
        _device(self._handle, place)
        return device_at(place.value)

    @property
    def requires_grad(self) -> bool:
        flag = c_int32()
        _history(self._handle, flag, None)
        return bool(flag.value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        _set_requires_grad(self._handle, requires_grad)
        return self

    @property
    def grad(self) -> Tensor | None:
        handle = Handle()
        _grad(context(), self._handle, handle)
        return adopt(handle) if handle else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _set_grad(context(), self._handle, None if value is None else handle_of(value, "grad"))

    def backward(self, gradient: Tensor | None = None) -> None:
        _backward(context(), tensor_array([self], "root"), tensor_array([gradient], "gradient"), 1, 0)

    def detach(self) -> Tensor:
        return call("detach", self)

    def to(self, dtype: Any = None, device: Any = None, copy: bool = False) -> Tensor:
        result = call_or_keep("to", self, dtype=dtype, device=device and device_name(device))
        return call("clone", self) if copy and result is self else result

    def cpu(self) -> Tensor:
        return self.to(device="cpu")

    def copy_(self, src: Tensor) -> Tensor:
        return call_in_place("copy", self, src)

    def item(self) -> Any:
        return _host.read(self).item()

    numpy = _host.to_numpy
